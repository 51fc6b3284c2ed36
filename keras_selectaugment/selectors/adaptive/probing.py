"""One probe: score training and held-out samples, then held-out samples under operations."""

import dataclasses
import math

import numpy as np

from keras_selectaugment.selectors.adaptive import estimates
from keras_selectaugment.selectors.adaptive.config import SLOT_COUNT
from keras_selectaugment.selectors.adaptive.rules import Rule
from keras_selectaugment.selectors.adaptive.state import AdaptiveState
from keras_selectaugment.selectors.monitoring import MAX_SCORED_BATCH_SIZE, Samples, Scorer
from keras_selectaugment.tasks.base import ClassScores

_FLIP_GROUP_SIZE = 100  # samples; with these, a safe flip is usually decided at once
_MAX_FLIP_GROUPS = 3  # a flip that is undecided after these is near the threshold


@dataclasses.dataclass
class Probe:
    """All of a probe's scores come from the same weights, before the step on `training`."""

    rule: Rule
    scorer: Scorer
    training: Samples
    held_out: Samples | None
    batch_size: int
    generator: np.random.Generator

    def __post_init__(self) -> None:
        self.config, self.batch_size = self.rule.config, min(self.batch_size, MAX_SCORED_BATCH_SIZE)
        self.is_applicable = self.rule.find_applicable(self.scorer.image_shape)
        self.is_testable = self.is_applicable & ~(self.rule.is_never | self.rule.is_mixing)

    def run(self, state: AdaptiveState, size: int, progress: float) -> AdaptiveState:
        """Score about `size` samples, and return `state` with new estimates."""
        batch_count = max(round(size / self.batch_size), 3)
        group_size = max(batch_count // 5, 1) * self.batch_size
        training = self._score_clean(self.training, np.arange(len(self.training))[:group_size])
        if self.held_out is None:
            updated = estimates.update_overfitting(state.overfitting, training, None, self.config)
            return state._replace(overfitting=updated)
        # The samples that have been measured least come first, so that all are used in turn.
        measured_count = (state.harm.measurements.serial > 0).sum(axis=0)
        order = self.generator.permutation(len(self.held_out))
        order = order[np.argsort(measured_count[self.held_out.ids[order]], kind="stable")]
        group, clean = order[:group_size], self._score_clean(self.held_out, order[:group_size])
        updated = estimates.update_overfitting(state.overfitting, training, clean, self.config)
        state = state._replace(overfitting=updated)

        is_untested = self.rule.is_flip & ~state.harm.measurements.serial.any(axis=1)
        confidence, max_confidence = estimates.compute_confidence_above_chance(state.overfitting)
        is_late = max(progress, state.overfitting.value) >= self.config.flip_test_start
        if is_late and confidence >= self.config.min_flip_confidence * max_confidence:
            state = self._test_flips(state, is_untested & self.is_testable, order)
        priority = np.where(self.rule.find_undecided_flips(state), 4.0, 1.0)
        count = max(batch_count * self.batch_size - len(training.value) - group_size, 1)
        count = math.ceil(count / self.batch_size) * self.batch_size
        quotas = self._allocate(priority * (self.is_testable & ~is_untested), count)
        return self._measure(state, quotas, group, clean, confidence)

    def _test_flips(
        self, state: AdaptiveState, flip_mask: np.ndarray, order: np.ndarray
    ) -> AdaptiveState:
        """Measure flips that were never trained on, on group after group until each is decided."""
        assert self.held_out is not None
        order = order[: _MAX_FLIP_GROUPS * _FLIP_GROUP_SIZE]
        for group in np.array_split(order, math.ceil(len(order) / _FLIP_GROUP_SIZE)):
            if not flip_mask.any():
                break
            clean = self._score_clean(self.held_out, group)
            # The recent probes' mean lags while the classifier learns fast, which inflates harm.
            confidence = max(
                estimates.compute_confidence_above_chance(state.overfitting, scores)[0]
                for scores in (None, clean)
            )
            state = self._measure(state, flip_mask * len(group), group, clean, confidence)
            flip_mask = flip_mask & self.rule.find_undecided_flips(self.rule.apply_estimates(state))
        return state

    def _allocate(self, priority: np.ndarray, count: int) -> np.ndarray:
        """Divide `count` among the operations by `priority`, with systematic sampling."""
        edges = np.cumsum(priority) * count / max(priority.sum(), 1e-9)
        return np.diff(np.floor(edges + self.generator.random()), prepend=0).astype(int)

    def _measure(
        self,
        state: AdaptiveState,
        quotas: np.ndarray,
        group: np.ndarray,
        clean: ClassScores,
        confidence_above_chance: float,
    ) -> AdaptiveState:
        """Measure operation `i` on the `quotas[i]` samples of `group` where it was longest ago."""
        assert self.held_out is not None
        slots = self.held_out.ids[group] % SLOT_COUNT
        serials = state.harm.measurements.serial[:, slots]
        ranks = (serials + self.generator.random(serials.shape)).argsort(axis=1).argsort(axis=1)
        operations, members = np.nonzero(ranks < quotas[:, None])
        if not len(operations):
            return state
        # As in training, a sample gets a uniform fraction of a continuous operation's strength.
        is_continuous = self.rule.is_continuous[operations]
        fractions = np.where(is_continuous, self.generator.random(len(members)), 1)
        strengths = self.rule.get_tested_strength(state)[operations] * fractions
        encoded = self.rule.encode_operations(operations, strengths)
        augmented, is_changed = self.scorer.score(
            self.held_out, group[members], self.batch_size, encoded, self.generator
        )
        clean = ClassScores(*(field[members] for field in clean))
        balance = estimates.compute_balancing_weights(state.overfitting, clean)
        per_sample = operations, slots[members], strengths, clean, augmented, is_changed, balance
        measurements = estimates.add_measurements(
            state.harm.measurements, *per_sample, confidence_above_chance, self.generator
        )
        is_applicable = self.is_applicable.astype(float)
        harm = state.harm._replace(is_applicable=is_applicable, measurements=measurements)
        state = state._replace(harm=harm)
        return estimates.update_harm(state, self.rule.is_flip, self.scorer.class_heads, self.config)

    def _score_clean(self, samples: Samples, indices: np.ndarray) -> ClassScores:
        scores, _ = self.scorer.score(samples, indices, self.batch_size, None, self.generator)
        is_finite = np.isfinite(scores.value)  # a NaN pixel or output must not reach the estimates
        value = np.where(is_finite, scores.value, 0)
        return scores._replace(weight=scores.weight * is_finite, value=value)
