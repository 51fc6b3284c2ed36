"""The state of the default selector: a small record for each mechanism.

The model stores it as float32 non-trainable weights. `_KEYS` has the key of each field.
An array has shape `(operations,)` unless a comment gives another.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self, get_type_hints

import numpy as np

from keras_selectaugment.augment.tuned.sampling import CLASS_BUCKETS
from keras_selectaugment.selectors.adaptive import config
from keras_selectaugment.selectors.adaptive.config import HISTORY_LENGTH, MAX_EXCLUDED_CLASSES

UNMEASURED = 1e3  # the standard error of a harm that has not been measured


class Settings(NamedTuple):
    """What the training step applies."""

    strength: np.ndarray  # the fraction of the operation's range
    rate: np.ndarray  # the fraction of the samples that get it
    excluded_classes: np.ndarray  # (operations, MAX_EXCLUDED_CLASSES): indices, padded with -1

    def get_excluded_classes(self, operation: int) -> list[int]:
        return sorted(int(index) for index in self.excluded_classes[operation] if index >= 0)


class ScoreSums(NamedTuple):
    """Weighted sums over scored samples."""

    weight: float = 0.0
    confidence: float = 0.0
    correctness: float = 0.0
    chance: float = 0.0

    def accumulate(self, decay: float, other: Self) -> "ScoreSums":
        return ScoreSums(*(decay * np.array(self) + other))


class ClassCounts(NamedTuple):
    """The samples that probes have scored: `(CLASS_BUCKETS,)`."""

    training: np.ndarray
    held_out: np.ndarray


class Overfitting(NamedTuple):
    value: float
    held_out_error: float  # 1 minus the mean held-out confidence
    training_scores: ScoreSums
    held_out_scores: ScoreSums  # weighted to the training data's mix of classes
    balanced_scores: ScoreSums  # the held-out scores, with the same weight for every class
    class_counts: ClassCounts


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

    def count_samples(self) -> int:
        """Return the number of distinct held-out samples that have been measured."""
        return int(self.serial.any(axis=0).sum())


class Harm(NamedTuple):
    value: np.ndarray  # per unit of strength; for a flip, on the classes that it does not corrupt
    standard_error: np.ndarray  # `UNMEASURED` at first, and 0 if it is unknown
    worst_class: np.ndarray  # the class that is harmed most, or -1 if no class's test shows one
    is_applicable: np.ndarray  # 0 if it cannot change these images, or cannot mix these targets
    measurements: Measurements


class Schedule(NamedTuple):
    epoch_count: float = 0  # epochs begun in the life of the model
    first_epoch: float = 0  # of the current `fit`, or of the interrupted one that it resumes
    last_epoch: float = 0  # its `epochs`
    probe_step: float = 0  # the step of the latest probe
    next_probe_step: float = 0
    is_cooling: float = 0  # 1 during the cool-down


class HoldOut(NamedTuple):
    fraction: float  # in this epoch
    trained_classes: np.ndarray  # (CLASS_BUCKETS,): above 0 once a class has a trained sample


class History(NamedTuple):
    """An entry for each change of the settings, of which there are at most `HISTORY_LENGTH`."""

    epoch: np.ndarray  # (changes,)
    overfitting: np.ndarray  # (changes,)
    strength: np.ndarray  # (changes, operations): what was applied from that epoch on
    rate: np.ndarray  # (changes, operations)

    @classmethod
    def from_rows(cls, rows: np.ndarray) -> Self:
        """Return the history whose fields are the columns of `rows`. Padding rows are negative."""
        rows = rows[rows[:, 0] >= 0]
        return cls(rows[:, 0], rows[:, 1], *np.split(rows[:, 2:], 2, axis=1))

    def to_rows(self) -> np.ndarray:
        return np.column_stack(self)

    def append(self, epoch: float, overfitting: float, settings: Settings) -> "History":
        """Return the history with `settings` from `epoch` on. A full one is thinned by half."""
        entry = np.hstack([epoch, overfitting, settings.strength, settings.rate], dtype="float32")
        rows = self.to_rows()
        if len(rows) and (rows[-1, 1:] == entry[1:]).all():
            return self
        rows = rows[self.epoch < entry[0]]
        rows = rows[::2] if len(rows) == HISTORY_LENGTH else rows
        return self.from_rows(np.vstack([rows, entry]))


# In the order of the fields. A field that is itself a record is stored stacked. `save_policy`
# stores the keys that start with "policy/".
_KEYS: dict[Any, list[str]] = {
    Settings: [f"policy/{field}" for field in Settings._fields],
    Overfitting: ["policy/overfitting", "policy/held_out_error"]
    + [f"run/{field}" for field in Overfitting._fields[2:]],
    Harm: ["policy/harm", *(f"policy/{field}" for field in Harm._fields[1:-1]), "run/measurements"],
    Schedule: [f"run/{field}" for field in Schedule._fields],
    HoldOut: ["run/hold_out_fraction", "run/trained_classes"],
}


class AdaptiveState(NamedTuple):
    settings: Settings
    overfitting: Overfitting
    harm: Harm
    schedule: Schedule
    hold_out: HoldOut
    history: History

    @classmethod
    def build_empty(cls, operation_count: int) -> Self:
        zeros, counts = np.zeros(operation_count), np.zeros(CLASS_BUCKETS)
        table = np.zeros((len(Measurements._fields), operation_count, config.SLOT_COUNT))
        return cls(
            Settings(zeros, zeros, np.full((operation_count, MAX_EXCLUDED_CLASSES), -1.0)),
            Overfitting(0, 0, ScoreSums(), ScoreSums(), ScoreSums(), ClassCounts(counts, counts)),
            Harm(zeros, zeros + UNMEASURED, zeros - 1, zeros + 1, Measurements(*table)),
            Schedule(),
            HoldOut(0, counts),
            History.from_rows(np.zeros((0, 2 + 2 * operation_count))),
        )

    def has_estimates(self) -> bool:
        """Return whether a probe has run, or a policy with estimates was loaded."""
        is_measured = self.harm.standard_error < UNMEASURED
        return bool(self.overfitting.held_out_scores.weight > 0 or is_measured.any())

    def replace_schedule(self, **fields: float) -> Self:
        return self._replace(schedule=self.schedule._replace(**fields))

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        records = []
        for record, keys in _KEYS.items():
            pairs = zip(get_type_hints(record).values(), map(values.__getitem__, keys), strict=True)
            fields = (kind(*value) if issubclass(kind, tuple) else value for kind, value in pairs)
            records.append(record(*fields))
        return cls._make([*records, History.from_rows(values["run/history"])])

    def to_dict(self) -> dict[str, np.ndarray]:
        rows = self.history.to_rows()
        rows = np.pad(rows, ((0, HISTORY_LENGTH - len(rows)), (0, 0)), constant_values=-1)
        values = {"run/history": rows, "log/overfit_gap": self.overfitting.value}  # `fit` logs it
        for record in self[:-1]:
            values.update(zip(_KEYS[type(record)], record, strict=True))
        return {key: np.asarray(value) for key, value in values.items()}
