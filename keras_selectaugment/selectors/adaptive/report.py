"""What the default selector chose and why, in the user's units."""

import dataclasses
import html
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_selectaugment.augment.tuned import sampling
from keras_selectaugment.selectors.adaptive.estimates import Z_90, compute_overfitting_interval
from keras_selectaugment.selectors.adaptive.rules import Rule, TunedRule
from keras_selectaugment.selectors.adaptive.state import UNMEASURED, AdaptiveState
from keras_selectaugment.selectors.adaptive.wording import EFFECTS
from keras_selectaugment.text import format_count, join_words, render_table

_HEADINGS = "Name", "Operation", "Images", "Harm (90% interval)", "Classes"
_LEGEND = (
    "Harm is the fraction of the network's confidence above chance that an operation removes from "
    "held-out images, at the strength shown: 0 is harmless, and 1 leaves a guess. It is evidence "
    "about the label, not proof. `Tuned(never=[...])` takes the names."
)
_MAX_RADIUS = 0.5  # a wider interval that includes 0 runs from harmless to ruinous: not reported
_MIN_NAMED_RATE, _MAX_NAMED_COUNT = 0.05, 3  # of the operations that the summary names
_NO_EVIDENCE = "not enough evidence"

type Interval = tuple[float, float]


def summarize_estimate(harm: float, error: float) -> tuple[float | None, Interval | None]:
    """Return `harm` and its 90% interval, or two None if its standard `error` is too large."""
    harm, radius = float(harm), float(Z_90 * error)
    is_informative = radius < max(_MAX_RADIUS, harm)
    return (harm, (harm - radius, harm + radius)) if is_informative else (None, None)


def _format_harm(harm: float | None, interval: Interval | None) -> str:
    suffix = " ({:z.2f} to {:z.2f})".format(*interval) if interval else ""
    return _NO_EVIDENCE if harm is None else f"{harm:z.2f}{suffix}"


class NetworkLayer(NamedTuple):
    """A random layer inside the user's network."""

    name: str
    harm: float | None = None
    harm_interval: Interval | None = None
    swapped_classes: tuple[str, ...] = ()  # two that it turns into each other, if there are any

    def format_cells(self) -> Sequence[str]:
        classes = f"swaps {join_words(self.swapped_classes)}" * bool(self.swapped_classes)
        return self.name, "A layer of your network", "", _format_harm(*self[1:3]), classes


class AveragingGain(NamedTuple):
    """Scores from 0 to 1 in the latest test of the evaluation weights, such as accuracies."""

    evaluation_score: float
    last_score: float  # of the weights and statistics that plain Keras would have
    sample_count: int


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
    harm_interval: Interval | None  # the 90% interval of `harm`
    tested_strength: float  # `strength`, or the one that probes test if that is 0
    worst_class: str | None  # None unless a class's own test shows that it is harmed more
    spared: tuple[str, ...]  # the classes that never get it
    reason: str  # why it is not in use
    is_builtin: bool  # whether it is an operation of `Tuned`, and not the user's layer

    def describe_effect(self) -> str:
        """Return text such as "Rotation: up to 51 degrees"."""
        title, describe = EFFECTS[self.name] if self.is_builtin else (self.name, None)
        return f"{title}: {describe(self.strength)}" if describe and self.in_use else title

    def format_cells(self) -> Sequence[str]:
        is_probed = self.in_use and self.name not in sampling.MIXING_OPERATIONS
        harm = _format_harm(self.harm, self.harm_interval) * (is_probed or self.harm is not None)
        classes = f"harms {self.worst_class} most" if self.worst_class is not None else ""
        if self.spared:
            more = f" and {len(self.spared) - 3} more" if len(self.spared) > 3 else ""
            classes = f"not applied to {', '.join(self.spared[:3])}{more}"
        rate = f"{self.rate:.0%}" if self.rate >= 0.005 else "under 1%"
        rate = rate if self.in_use else f"none: {self.reason}"
        return self.name, self.describe_effect(), rate, harm, classes


@dataclasses.dataclass(repr=False)
class Report:
    """What `SelectAugment.report` returns. It is text in a terminal, and a table in a notebook.

    Attributes:
        overfitting: From 0 to 1: the fraction of the held-out error that training images lack.
        overfitting_interval: Its 90% interval, or None without the scores, as for a loaded policy.
        allowed_harm: The mean harm that one operation may do.
        operations: An `Operation` for each name.
        network_layers: A `NetworkLayer` for each random layer inside the network.
        averaging_gain: An `AveragingGain`, or None without validation data or evaluation weights.
    """

    overfitting: float
    overfitting_interval: Interval | None
    allowed_harm: float
    operations: dict[str, Operation]
    is_measured: bool  # False while the mild prior is applied
    history: np.ndarray  # a row for each change: the epoch, overfitting, strengths, then rates
    epoch_count: int
    render_examples: Callable[["Report", Any], dict[str, Strip]]
    held_out_error: float  # 1 minus the mean confidence
    network_layers: Sequence[NetworkLayer] = ()
    averaging_gain: AveragingGain | None = None
    lacks_validation: bool = False

    def _describe_applied(self) -> str:
        used = [each for each in self._sort_operations() if each.in_use]
        named = [each for each in used if each.rate >= _MIN_NAMED_RATE][:_MAX_NAMED_COUNT]
        phrases = [f"{each.name} to {each.rate:.0%}" for each in named]
        if others := used[len(named) :]:
            count = format_count(len(others), "other operation" if named else "operation")
            phrases.append(f"{count} to at most {max(others[0].rate, 0.01):.0%}")
        return f"Applied: {join_words(phrases)} of the images." if used else "Applied: nothing."

    def _describe_left_out(self) -> Iterator[str]:
        by_reason: dict[str, list[str]] = {}
        for operation in self.operations.values():
            if operation.reason not in ("", "not needed", "not applicable", "changes no pixel"):
                by_reason.setdefault(operation.reason, []).append(operation.name)
        for reason, names in by_reason.items():
            is_long = len(names) > _MAX_NAMED_COUNT
            yield f"{f'{len(names)} operations' if is_long else join_words(names)} ({reason})"

    def _describe_next_step(self) -> str:
        if layers := [layer.name for layer in self.network_layers if layer.swapped_classes]:
            return f"remove {join_words(layers)} from the network, and train it again."
        if not self.is_measured:
            return "train longer. There is not enough evidence yet, so this is a mild fixed recipe."
        if self.lacks_validation:
            return "give `fit` validation data. Without it, training images are held out."
        bounds = self.overfitting_interval
        interval = ", 90% interval {:.2f} to {:.2f}".format(*bounds) if bounds else ""
        measured = f"(overfitting {self.overfitting:.2f}{interval})"
        if self.held_out_error < 0.05:
            return f"test it on new images. It makes few validation errors {measured}."
        if self.overfitting < 0.2:
            return f"train longer. The network still underfits {measured}."
        if self.overfitting < 0.5:
            return f"train longer or add images. The network overfits moderately {measured}."
        return f"add images, or start from pretrained weights. It overfits strongly {measured}."

    def _summarize(self) -> Iterator[str]:
        """Yield at most five lines."""
        for layer in [each for each in self.network_layers if each.swapped_classes][:1]:
            yield (
                f"Your layer {layer.name} destroys labels: it turns "
                f"{join_words(layer.swapped_classes)} into each other, which the network confuses."
            )
        yield self._describe_applied()
        if left_out := "; ".join(self._describe_left_out()):
            yield f"Left out: {left_out}."
        if self.averaging_gain:
            score, last_score, count = self.averaging_gain
            yield (
                f"Averaged weights: {100 * (score - last_score):+.1f} points on {count} validation "
                f"images ({score:.0%}, against {last_score:.0%} for the last weights)."
            )
        yield f"Next: {self._describe_next_step()}"

    def _sort_operations(self) -> list[Operation]:
        return sorted(self.operations.values(), key=lambda operation: -operation.rate)

    def _build_table(self) -> list[Sequence[str]]:
        entries: list[Any] = [*self.network_layers, *self._sort_operations()]
        return [_HEADINGS, *(entry.format_cells() for entry in entries)]

    def __repr__(self) -> str:
        rows = self._build_table()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
        return "\n".join([*self._summarize(), "", *lines, "", textwrap.fill(_LEGEND, 100)])

    def _repr_html_(self) -> str:
        summary = "<br>".join(map(html.escape, self._summarize()))
        table = render_table(self._build_table())
        return f"<p>{summary}</p>{table}<p>{html.escape(_LEGEND)}</p>"

    def plot(self, images: Any = None) -> Any:
        """Plot each operation in use on some images, and how many images got it in each epoch.

        Args:
            images: As the model takes them. By default, some from the latest `fit`, under their
                segmentation masks if they have any.
        """
        from keras_selectaugment.selectors.adaptive.figure import plot_report  # needs Matplotlib

        operations = self.operations.values()
        titles = [each._replace(in_use=False).describe_effect() for each in operations]
        examples = self.render_examples(self, images)
        return plot_report(titles, self.history, self.epoch_count, examples)


def build_report(
    state: AdaptiveState,
    rule: Rule,
    disabled_reasons: Mapping[str, str],
    get_class_name: Callable[[int], str],
    render_examples: Callable[[Report, Any], dict[str, Strip]],
) -> Report:
    rates, settings = rule.compute_applied_rates(state), state.settings
    tested = np.where(settings.rate > 0, settings.strength, rule.get_tested_strength(state))
    # The stored harm is per unit of strength, and a continuous operation applies half on average.
    scales = tested / np.where(rule.is_continuous, 2, 1)
    is_undecided = rule.find_undecided_flips(state)

    def build_operation(index: int, name: str) -> Operation:
        in_use, error = bool(settings.rate[index] > 0), state.harm.standard_error[index]
        estimate = scales[index] * np.array([state.harm.value[index], error])
        harm, interval = summarize_estimate(*estimate)
        if error >= UNMEASURED:
            harm = interval = None
        elif not (error or state.harm.measurements.serial[index].any()):  # a migrated estimate
            interval = None
        reasons = {
            disabled_reasons.get(name, "cannot be used with this task"): rule.is_never[index],
            "not applicable": name == "transpose" and not state.harm.is_applicable[index],
            "changes no pixel": not state.harm.is_applicable[index],
            _NO_EVIDENCE: is_undecided[index] or not state.has_estimates(),
            "not needed": rule.is_mixing[index]
            or not (rule.is_flip[index] or (harm and state.overfitting.value)),
            "harmful": True,
        }
        worst_class = int(state.harm.worst_class[index])
        spared = settings.get_excluded_classes(index)
        return Operation(
            name=name,
            in_use=in_use,
            strength=float(settings.strength[index]),
            rate=float(rates[index]),
            harm=harm,
            harm_interval=interval,
            tested_strength=float(tested[index]),
            worst_class=get_class_name(worst_class) if worst_class >= 0 else None,
            spared=tuple(map(get_class_name, spared)) if in_use else (),
            reason="" if in_use else next(text for text, applies in reasons.items() if applies),
            is_builtin=isinstance(rule, TunedRule) and name in EFFECTS,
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
        held_out_error=float(state.overfitting.held_out_error),
    )
