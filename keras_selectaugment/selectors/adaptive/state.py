"""The state of the default selector. The model stores it as float32 non-trainable weights."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from keras_selectaugment.selectors.adaptive.config import (
    HISTORY_LENGTH,
    MAX_EXCLUDED_CLASSES,
    SLOT_COUNT,
)

CLASS_BUCKETS = 1024  # statistics that name no class are kept by class index modulo this
UNMEASURED = 1e3  # the standard error of a harm that has not been measured


class Measurements(NamedTuple):
    """The latest measurement of each operation on each held-out sample: `(operations, slots)`.

    A new measurement replaces that of the same sample, so all entries are independent.
    """

    serial: np.ndarray  # 1 for an operation's first measurement, and so on; 0 if empty
    # These two are weighted so that every class counts equally.
    drop: np.ndarray  # clean confidence minus augmented confidence
    exposure: np.ndarray  # the mean clean confidence above chance, times the operation's strength
    is_changed: np.ndarray  # 1 if the operation changed a pixel
    # Unweighted, for one of the sample's classes, which is random if it has several.
    class_index: np.ndarray
    class_drop: np.ndarray
    class_exposure: np.ndarray  # from this sample's own clean confidence


class AdaptiveState(NamedTuple):
    """A field has shape `(operations,)` unless its comment says otherwise."""

    # The settings, which the training step reads.
    strength: Any  # the fraction of the operation's range
    rate: Any  # the fraction of the samples that get it
    excluded_classes: Any  # (operations, MAX_EXCLUDED_CLASSES): class indices, padded with -1

    # The estimates that the settings follow from.
    overfitting: Any  # ()
    held_out_error: Any  # (): 1 minus the mean held-out confidence
    harm: Any  # per unit of strength; for a flip, on the classes that it does not ruin
    standard_error: Any  # of `harm`; `UNMEASURED` at first, and 0 if it is unknown
    worst_class: Any  # the class that is harmed most, or -1 if no class's test shows one
    is_applicable: Any  # 0 if it cannot change these images, or cannot mix these targets

    # The evidence.
    measurements: Any  # (len(Measurements._fields), operations, SLOT_COUNT)
    training_scores: Any  # (4,): decayed sums of weight, confidence, correctness and chance
    held_out_scores: Any  # (4,): likewise, weighted to the training data's mix of classes
    balanced_scores: Any  # (4,): the held-out scores, with the same weight for every class
    class_counts: Any  # (2, CLASS_BUCKETS): training and held-out samples that probes have scored

    # The schedule. Each is a scalar.
    epoch_count: Any  # epochs begun in the life of the model
    first_epoch: Any  # of the current `fit`, or of the interrupted one that it resumes
    last_epoch: Any  # its `epochs`
    probe_step: Any  # the step of the latest probe
    next_probe_step: Any
    is_cooling: Any  # 1 during the cool-down
    hold_out_fraction: Any  # of the training samples, in this epoch

    trained_classes: Any  # (CLASS_BUCKETS,): above 0 once a class has a sample that is not held out
    # (HISTORY_LENGTH, 2 + 2 * operations): for each change, the epoch (-1 in unused rows),
    # overfitting, and the strengths and rates that were applied from then on.
    history: Any
    logged_overfitting: Any  # (): `overfitting`, under the key that `fit` logs

    @classmethod
    def build_empty(cls, operation_count: int) -> Self:
        zeros = np.zeros(operation_count)
        return cls(
            **dict.fromkeys(cls._fields, np.zeros(()))
            | dict.fromkeys(("strength", "rate", "harm"), zeros)
            | dict.fromkeys(("training_scores", "held_out_scores", "balanced_scores"), np.zeros(4))
            | {
                "class_counts": np.zeros((2, CLASS_BUCKETS)),
                "trained_classes": np.zeros(CLASS_BUCKETS),
                "excluded_classes": np.full((operation_count, MAX_EXCLUDED_CLASSES), -1.0),
                "standard_error": zeros + UNMEASURED,
                "worst_class": zeros - 1,
                "is_applicable": zeros + 1,
                "measurements": np.zeros((len(Measurements._fields), operation_count, SLOT_COUNT)),
                "history": np.full((HISTORY_LENGTH, 2 + 2 * operation_count), -1.0),
            }
        )

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        return cls(*(values[key] for key in STORED_KEYS.values()))

    def has_estimates(self) -> bool:
        """Return whether a probe has run, or a policy with estimates was loaded."""
        return bool(self.held_out_scores[0] > 0 or (self.standard_error < UNMEASURED).any())

    def get_excluded_classes(self, operation: int) -> list[int]:
        return sorted(int(index) for index in self.excluded_classes[operation] if index >= 0)

    def to_dict(self) -> dict[str, Any]:
        return dict(zip(STORED_KEYS.values(), self, strict=True))


# `save_policy` stores the keys that start with "policy/": the settings and the estimates.
_POLICY_FIELDS = AdaptiveState._fields[: AdaptiveState._fields.index("measurements")]
STORED_KEYS = {
    field: f"{'policy' if field in _POLICY_FIELDS else 'run'}/{field}"
    for field in AdaptiveState._fields
} | {"logged_overfitting": "log/overfit_gap"}
