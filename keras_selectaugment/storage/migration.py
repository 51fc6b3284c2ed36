"""The current format, and how a selector's stored state is brought to it."""

import re
from typing import Any

import numpy as np

from keras_selectaugment.selectors.adaptive.config import MAX_EXCLUDED_CLASSES
from keras_selectaugment.selectors.adaptive.rules import Rule
from keras_selectaugment.selectors.adaptive.selector import Adaptive
from keras_selectaugment.selectors.adaptive.state import UNMEASURED, AdaptiveState, History
from keras_selectaugment.selectors.monitoring import Arrays
from keras_selectaugment.training.arguments import Arguments

FORMAT = 5  # it added the training weights beside the evaluation weights, and declared tasks
_EMA_WINDOW = 50.0  # the weight that a migrated estimate of harm gets, in measurements


def check_format(version: Any, what: str) -> None:
    """Raise `ValueError` for a file that a later release wrote."""
    if int(version) > FORMAT:
        raise ValueError(
            f"{what} has format {int(version)}, and this keras-selectaugment reads up to "
            f"{FORMAT}. Upgrade the package."
        )


def migrate_path(path: str, is_shared: bool) -> str:
    """Return where a model file of formats 1 to 3 stores the wrapper's attribute at `path`.

    `is_shared` is True if the classifier's optimizer is also the wrapper's.
    """
    if is_shared and path.startswith("classifier/optimizer"):
        return path.removeprefix("classifier/")
    return "layers/run_state" if path == "selection" else re.sub("^normalizations", "layers", path)


def migrate_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return a model's serialized `config` without the `Adaptive` arguments of formats 1 and 2."""
    selector = config["selector"]
    if not isinstance(selector, dict) or selector["class_name"] != "Adaptive":
        return config
    return config | {"selector": selector | {"config": {}}}


def migrate_state(
    stored: Arrays, version: int, arguments: Arguments, is_policy: bool = False
) -> Arrays:
    """Return the state or the policy `stored`, which has format `version`, in the current format.

    Only the default selector's has changed. One that does not fit `arguments` is returned as it is.
    """
    selector, old = arguments.selector, {k.replace("/", "_"): v for k, v in stored.items()}
    if version >= 4 or not isinstance(selector, Adaptive):
        return dict(stored)
    rule = selector.build_rule(arguments.build_action_space())
    try:
        old = _migrate_to_format_3(old, version, len(rule.names), is_policy) if version < 3 else old
        if old["policy_harm"].shape != (len(rule.names), 2):
            return dict(stored)
    except KeyError:  # the state of another selector
        return dict(stored)
    state = _migrate_to_format_4(old, rule).to_dict()
    return {key: v for key, v in state.items() if not is_policy or key.startswith("policy/")}


def _migrate_to_format_4(old: Arrays, rule: Rule) -> AdaptiveState:
    """Format 3 stored decayed sums. They become estimates with no known standard error."""

    def compute_harm(sums: np.ndarray, assumed: Any = 1.0) -> np.ndarray:
        return (sums[..., 0] + 2 * assumed) / (np.maximum(sums[..., 1], 0) + 2)

    state, sums = AdaptiveState.build_empty(len(rule.names)), old["policy_harm"]
    class_sums = old.get("harm_classes", sums[None])
    mean = compute_harm(class_sums.sum(axis=0))
    class_harm = compute_harm(class_sums, mean)
    is_corrupted = (class_harm > 0.6) & rule.is_flip
    is_harmed = class_harm > mean + 0.3 * np.maximum(mean, 1)
    is_excluded = (is_harmed | is_corrupted) & (len(class_sums) > 1)
    others = np.where(is_corrupted[..., None], 0, class_sums).sum(axis=0)
    is_minority_corrupted = rule.is_flip & (2 * others[:, 1] > class_sums[..., 1].sum(axis=0))
    harm = np.where(is_minority_corrupted, compute_harm(others), compute_harm(sums))
    for index, mask in enumerate(is_excluded.T):
        classes = np.flatnonzero(mask)[:MAX_EXCLUDED_CLASSES]
        state.settings.excluded_classes[index, : len(classes)] = classes
    count, confidence = old.get("fit_unseen", np.zeros((1, 2))).sum(axis=0)
    rows = old.get("history", state.history.to_rows())
    epoch_count = rows[: int(0.86 * len(rows)), 0].max(initial=0)  # before the cool-down
    rows, is_measured = rows[rows[:, 0] > 0], sums[:, 1] > 0
    state = state._replace(
        overfitting=state.overfitting._replace(
            value=float(old["policy_overfitting"]),
            held_out_error=1 - confidence / count if count else 0.0,
        ),
        harm=state.harm._replace(value=harm, standard_error=np.where(is_measured, 0, UNMEASURED)),
        history=History.from_rows(rows[np.argsort(rows[:, 0])]),
    )
    # Format 3 used no unmeasured operation.
    measured = state._replace(harm=state.harm._replace(is_applicable=is_measured | rule.is_mixing))
    measured = measured.replace_schedule(epoch_count=epoch_count)
    settings = (rule.apply_estimates if is_measured.any() else rule.apply_prior)(measured).settings
    last_epoch = np.ceil(rows[:, 0].max(initial=0))
    return state._replace(settings=settings).replace_schedule(epoch_count=last_epoch)


def _migrate_to_format_3(old: Arrays, version: int, member_count: int, is_policy: bool) -> Arrays:
    """Formats 1 and 2 measured losses, and a probability is `exp(-loss)`.

    Their critics of images and operations have no counterpart, so only their mean is kept.
    """
    new = {"policy_harm": np.zeros((member_count, 2)), "policy_overfitting": np.zeros(())}
    if not is_policy:
        new |= _migrate_overfitting(old) | _migrate_harm(old, version, member_count)
    if "operation_critic_weights" in old:  # only a pool of several members had this critic
        harm = 1 - _compute_retained_confidence(old["operation_critic_weights"])
        new["policy_harm"] = np.stack([harm, np.ones_like(harm)], axis=1) * _EMA_WINDOW
    return new


def _migrate_overfitting(old: Arrays) -> Arrays:
    counts, loss = old["gap_probed"][:2]
    if old["gap_validated_at"] > 0:
        gap = np.maximum(old["gap_estimate"] + old["gap_correction"], 0)
    else:
        gap = np.maximum(old["gap_estimate"], old["gap_least"])
    training = counts * np.exp(-loss / np.maximum(counts, 1e-9))
    held_out = training * np.exp(-gap)
    overfitting = (training - held_out).sum() / max((counts - held_out).sum(), 1e-9)
    held_out_sums = np.stack([counts, held_out], axis=1)
    return {"fit_unseen": held_out_sums, "policy_overfitting": np.array(overfitting)}


def _migrate_harm(old: Arrays, version: int, members: int) -> Arrays:
    """Turn the rise in each class's loss under the augmentation into its harm."""
    if version == 2:
        (count, total), (expected, class_rise) = old["rise_overall"], old["rise_classes"]
        counts = expected * count / total if total > 0 else old["gap_probed"][0]
    else:
        counts, _, class_rise = old["gap_probed"]
        count, total = counts.sum(), class_rise.sum()

    def build_sums(counts: np.ndarray, rise: np.ndarray) -> np.ndarray:
        lost = counts * -np.expm1(-np.maximum(rise, 0) / np.maximum(counts, 1e-9))
        return np.stack([np.stack([lost, counts], axis=-1)] * members, axis=-2)

    return {"policy_harm": build_sums(count, total), "harm_classes": build_sums(counts, class_rise)}


def _compute_retained_confidence(weights: np.ndarray) -> np.ndarray:
    """Return the share of its confidence that each member of the pool left an average image.

    The critic had 33 inputs and 16 hidden units. Such an image was all zeros but for a last 2.
    """
    first, bias, rest = np.split(weights, [33 * 16, 34 * 16])
    last = rest.reshape(17, -1)
    return np.clip(0.5 + np.maximum(2 * first[-16:] + bias, 0) @ last[:16] + last[16], 0, 1)
