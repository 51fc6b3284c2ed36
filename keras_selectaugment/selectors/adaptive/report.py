"""What the default selector chose and why, in the user's units."""

import dataclasses
import html
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_selectaugment.augment.policies.ranges import RANGES
from keras_selectaugment.augment.tuned import sampling
from keras_selectaugment.selectors.adaptive.estimates import Z_90, compute_overfitting_interval
from keras_selectaugment.selectors.adaptive.rules import Rule, TunedRule
from keras_selectaugment.selectors.adaptive.state import AdaptiveState

_HEADINGS = "Operation", "Images", "Harm (90% interval)", "Classes"
_LEGEND = (
    "Harm is the fraction of the network's confidence above chance that an operation removes from "
    "held-out images: 0 is harmless, and 1 leaves a guess. A class is named only if its own test "
    "shows that it is harmed more than the others."
)
_MAX_RADIUS = 0.5  # a wider interval that includes 0 runs from harmless to ruinous: not reported
_NO_EVIDENCE = "not enough evidence"


def _get_span(name: str, strength: float) -> float:
    return abs(RANGES["wide"][name].span) * strength


def _describe_shear(strength: float) -> str:
    return f"up to {math.degrees(math.atan(_get_span('shear_x', strength))):.0f} degrees"


def _describe_factor(strength: float) -> str:
    return f"up to {_get_span('color', strength):.0%} more or less"


# For each operation of `Tuned`: its title, and its extent at a strength.
_EFFECTS: dict[str, tuple[str, Callable[[float], str] | None]] = {
    "shear_x": ("Horizontal shear", _describe_shear),
    "shear_y": ("Vertical shear", _describe_shear),
    "translate_x": ("Horizontal translation", lambda s: f"up to {s / 2:.0%} of the width"),
    "translate_y": ("Vertical translation", lambda s: f"up to {s / 2:.0%} of the height"),
    "rotate": ("Rotation", lambda s: f"up to {_get_span('rotate', s):.0f} degrees"),
    "color": ("Saturation", _describe_factor),
    "contrast": ("Contrast", _describe_factor),
    "brightness": ("Brightness", _describe_factor),
    "sharpness": ("Sharpness", _describe_factor),
    "posterize": ("Posterization", lambda s: f"down to {8 - _get_span('posterize', s):.0f} bits"),
    "solarize": ("Solarization", lambda s: f"up to the top {s:.0%} of the range"),
    "auto_contrast": ("Contrast stretch", lambda s: f"blended in up to {s:.0%}"),
    "equalize": ("Equalization", lambda s: f"blended in up to {s:.0%}"),
    "erase": ("Erasing", lambda s: f"up to {s / 3:.0%} of the area"),
    "zoom": ("Zoom", lambda s: f"up to {1 / (1 - sampling.ZOOM * s):.2f}x"),
    "shift": ("Shift", lambda s: f"up to {sampling.SHIFT * s:.1%} of the side"),
    "mirror": ("Horizontal flip", None),
    "upside_down": ("Vertical flip", None),
    "transpose": ("Transposition", None),
    "mixup": ("Mixup", None),
    "cutmix": ("CutMix", None),
}


class Strip(NamedTuple):
    """A few samples side by side."""

    pixels: np.ndarray  # (height, width, channels), from 0 to 1
    masks: np.ndarray | None  # one channel of class indices, or one channel per class
    keypoints: np.ndarray | None = None  # (n, 2): x and y
    boxes: np.ndarray | None = None  # (n, 4): left, top, right and bottom


class Operation(NamedTuple):
    """One operation in a `Report`."""

    name: str
    in_use: bool
    strength: float  # the fraction of the operation's range
    rate: float  # the fraction of the images that get it, outside the `spared` classes
    harm: float | None  # at `tested_strength`; None if there is not enough evidence
    harm_interval: tuple[float, float] | None  # the 90% interval of `harm`
    tested_strength: float
    worst_class: str | None  # None unless a class's own test shows that it is harmed more
    spared: tuple[str, ...]  # the classes that never get it
    reason: str  # why it is not in use
    is_builtin: bool  # whether it is an operation of `Tuned`, and not the user's layer

    def describe_effect(self) -> str:
        """Return text such as "Rotation: up to 51 degrees"."""
        title, describe = _EFFECTS[self.name] if self.is_builtin else (self.name, None)
        return f"{title}: {describe(self.strength)}" if describe and self.in_use else title

    def format_cells(self) -> Sequence[str]:
        harm = _NO_EVIDENCE if self.in_use and self.name not in sampling.MIXING_OPERATIONS else ""
        if self.harm is not None:
            interval = (
                " ({:z.2f} to {:z.2f})".format(*self.harm_interval) if self.harm_interval else ""
            )
            harm = f"{self.harm:z.2f}{interval}"
        classes = f"harms {self.worst_class} most" if self.worst_class is not None else ""
        if self.spared:
            more = f" and {len(self.spared) - 3} more" if len(self.spared) > 3 else ""
            classes = f"not applied to {', '.join(self.spared[:3])}{more}"
        rate = f"{self.rate:.0%}" if self.rate >= 0.005 else "under 1%"
        return (
            self.describe_effect(),
            rate if self.in_use else f"none: {self.reason}",
            harm,
            classes,
        )


@dataclasses.dataclass(repr=False)
class Report:
    """What `SelectAugment.report` returns. It is text in a terminal, and a table in a notebook.

    Attributes:
        overfitting: From 0 to 1: the fraction of the held-out error that training images lack.
        overfitting_interval: Its 90% interval, or None without the scores, as for a loaded policy.
        allowed_harm: The mean harm that one operation may do.
        operations: An `Operation` for each name.
    """

    overfitting: float
    overfitting_interval: tuple[float, float] | None
    allowed_harm: float
    operations: dict[str, Operation]
    is_measured: bool  # False while the mild prior is applied
    history: np.ndarray  # a row for each change: the epoch, overfitting, strengths, then rates
    epoch_count: int
    render_examples: Callable[["Report", Any], dict[str, Strip]]

    def _summarize(self) -> str:
        if not self.is_measured:
            return "There is not enough evidence yet, so augmentation is a mild fixed recipe."
        degree, amount = (
            ("hardly overfits", "light")
            if self.overfitting < 0.2
            else ("overfits moderately", "moderate")
            if self.overfitting < 0.5
            else ("overfits strongly", "strong")
        )
        summary = f"The network {degree} ({self.overfitting:.2f}), so augmentation is {amount}."
        if self.overfitting_interval is None:
            return summary
        lower, upper = self.overfitting_interval
        return f"{summary}\nThe 90% interval of the overfitting is {lower:.2f} to {upper:.2f}."

    def _build_table(self) -> list[Sequence[str]]:
        operations = sorted(self.operations.values(), key=lambda operation: -operation.rate)
        return [_HEADINGS, *(operation.format_cells() for operation in operations)]

    def __repr__(self) -> str:
        rows = self._build_table()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
        return "\n".join([self._summarize(), "", *lines, "", _LEGEND])

    def _repr_html_(self) -> str:
        rows = (
            "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in row)
            for row, tag in ((r, "th" if r is _HEADINGS else "td") for r in self._build_table())
        )
        table = "".join(f"<tr>{row}</tr>" for row in rows)
        return f"<p>{self._summarize()}</p><table>{table}</table><p>{html.escape(_LEGEND)}</p>"

    def plot(self, images: Any = None) -> Any:
        """Plot each operation in use on some images, and how many images got it in each epoch.

        Args:
            images: As the model takes them. By default, some from the latest `fit`, under their
                segmentation masks if they have any.
        """
        from keras_selectaugment.selectors.adaptive.figure import plot_report  # needs Matplotlib

        titles = [
            each._replace(in_use=False).describe_effect() for each in self.operations.values()
        ]
        examples = self.render_examples(self, images)
        return plot_report(titles, self.history, self.epoch_count, examples)


def build_report(
    state: AdaptiveState,
    rule: Rule,
    disabled_reasons: Mapping[str, str],
    class_names: Sequence[str] | None,
    render_examples: Callable[[Report, Any], dict[str, Strip]],
) -> Report:
    rates, tested = rule.compute_applied_rates(state), rule.get_tested_strength(state)
    # The stored harm is per unit of strength, and a continuous operation applies half on average.
    scales = tested / np.where(rule.is_continuous, 2, 1)
    is_undecided = rule.find_undecided_flips(state)

    def get_class_name(index: int) -> str:
        return str(index if class_names is None else class_names[index])

    def build_operation(index: int, name: str) -> Operation:
        in_use = bool(state.settings.rate[index] > 0)
        harm = float(state.harm.value[index] * scales[index])
        radius = float(Z_90 * state.harm.standard_error[index] * scales[index])
        is_measured = radius < max(_MAX_RADIUS, harm)
        has_interval = is_measured and (radius > 0 or state.harm.measurements.serial[index].any())
        reasons = {
            disabled_reasons.get(name, "cannot be used with this task"): rule.is_never[index],
            "changes no pixel": not state.harm.is_applicable[index],
            _NO_EVIDENCE: is_undecided[index] or not state.has_estimates(),
            "harmful": rule.is_flip[index] or (is_measured and state.overfitting.value > 0),
            "not needed": True,
        }
        worst_class, spared = (
            int(state.harm.worst_class[index]),
            state.settings.get_excluded_classes(index),
        )
        return Operation(
            name=name,
            in_use=in_use,
            strength=float(state.settings.strength[index]),
            rate=float(rates[index]),
            harm=harm if is_measured else None,
            harm_interval=(harm - radius, harm + radius) if has_interval else None,
            tested_strength=float(tested[index]),
            worst_class=get_class_name(worst_class) if worst_class >= 0 else None,
            spared=tuple(map(get_class_name, spared)) if in_use else (),
            reason="" if in_use else next(text for text, applies in reasons.items() if applies),
            is_builtin=isinstance(rule, TunedRule) and name in _EFFECTS,
        )

    return Report(
        overfitting=float(state.overfitting.value),
        overfitting_interval=compute_overfitting_interval(state, rule.config),
        allowed_harm=rule.get_allowed_harm(state),
        operations={name: build_operation(index, name) for index, name in enumerate(rule.names)},
        is_measured=state.has_estimates(),
        history=state.history.to_rows(),
        epoch_count=int(state.schedule.epoch_count),
        render_examples=render_examples,
    )
