"""From estimates to settings: for the operations of a `Tuned` layer, or for a user's pool."""

import abc
from collections.abc import Iterable

import numpy as np
from keras import ops

from keras_selectaugment import rng
from keras_selectaugment.augment.tuned import sampling
from keras_selectaugment.augment.tuned.operations import MAX_OPERATIONS_PER_SAMPLE
from keras_selectaugment.rng import Tensor
from keras_selectaugment.selectors.adaptive import estimates
from keras_selectaugment.selectors.adaptive.config import Config
from keras_selectaugment.selectors.adaptive.state import AdaptiveState, Settings
from keras_selectaugment.selectors.protocol import ActionSpace, Choice

WARPS = "shear_x", "shear_y", "translate_x", "translate_y", "rotate", "zoom"
_MIN_HARM = 1e-6


class Rule(abc.ABC):
    """Every mask has one entry for each operation in `names`."""

    def __init__(self, actions: ActionSpace, config: Config) -> None:
        self.names, self.config = actions.names, config
        self.is_never = self.build_mask(actions.never)
        self.is_always = self.build_mask(actions.always) & ~self.is_never
        self.is_flip = self.is_continuous = self.is_mixing = self.build_mask(())
        self.stops_in_cooldown = ~self.is_flip
        # These start only once they have been shown to be safe.
        self.needs_evidence = actions.needs_evidence & ~self.is_always

    def build_mask(self, names: Iterable[str]) -> np.ndarray:
        return np.isin(self.names, list(names))

    def find_applicable(self, image_shape: tuple[int, ...]) -> np.ndarray:
        """Return a mask of the operations that can change images of this shape."""
        return np.ones(len(self.names), bool)

    def get_allowed_harm(self, state: AdaptiveState) -> float:
        growth = np.clip(state.schedule.epoch_count / self.config.long_run_epochs, 1, 2)
        return self.config.max_harm * float(growth * state.overfitting.value)

    def get_tested_strength(self, state: AdaptiveState) -> np.ndarray:
        strength = np.maximum(state.settings.strength, self.config.min_probe_strength)
        return np.where(self.is_continuous & ~self.is_always, strength, 1.0)

    def compute_applied_rates(self, state: AdaptiveState) -> np.ndarray:
        """Return the fraction of the samples that each operation is really applied to."""
        return state.settings.rate

    def find_undecided_flips(self, state: AdaptiveState) -> np.ndarray:
        """Return a mask of the flips that are neither in use nor shown to be harmful."""
        lower_bound = state.harm.value - estimates.Z_90 * state.harm.standard_error
        is_open = (state.settings.strength == 0) & (lower_bound < self.config.max_flip_harm)
        return self.is_flip & is_open & (state.harm.is_applicable > 0) & ~self.is_never

    def _find_usable(self, state: AdaptiveState) -> np.ndarray:
        has_room = state.settings.excluded_classes[:, -1] < 0
        return ~self.is_never & (self.is_always | (has_room & (state.harm.is_applicable > 0)))

    @abc.abstractmethod
    def apply_prior(self, state: AdaptiveState) -> AdaptiveState:
        """Return `state` with the mild settings that hold until the first probe."""

    @abc.abstractmethod
    def apply_estimates(self, state: AdaptiveState, sample_count: float = np.inf) -> AdaptiveState:
        """Return `state` with the settings that follow from `sample_count` held-out samples."""

    @abc.abstractmethod
    def choose(self, strength: Tensor, rate: Tensor, is_excluded: Tensor, seed: Tensor) -> Choice:
        """Sample a batch's operations, in the step. `is_excluded` is `(batch, operations)`."""

    @abc.abstractmethod
    def encode_operations(self, indices: np.ndarray, strengths: np.ndarray) -> np.ndarray:
        """Return the `Choice.operation` that applies one operation to each sample."""


class PoolRule(Rule):
    """Gives a sample at most one member of the pool. The more one harms, the fewer get it."""

    def apply_prior(self, state: AdaptiveState) -> AdaptiveState:
        strength = np.ones(len(self.names))
        rate = strength * self.config.prior_rate / len(strength)
        return state._replace(settings=state.settings._replace(strength=strength, rate=rate))

    def apply_estimates(self, state: AdaptiveState, sample_count: float = np.inf) -> AdaptiveState:
        harm = estimates.compute_pooled_harm(state.harm, np.arange(len(self.names)), self.config)
        limit = np.minimum(self.get_allowed_harm(state) / np.maximum(harm, _MIN_HARM), 1)
        limit = limit * self._find_usable(state)
        target = min(self.config.operations_per_sample * state.overfitting.value, 1)
        rate = target * limit**2 / max(limit.sum(), _MIN_HARM)
        return state._replace(settings=state.settings._replace(rate=rate))

    def choose(self, strength: Tensor, rate: Tensor, is_excluded: Tensor, seed: Tensor) -> Choice:
        weights = ops.append(rate, ops.relu(1 - ops.sum(rate, keepdims=True)))  # the last is none
        member = rng.sample_categorical(seed, weights, ops.shape(is_excluded)[0])
        is_sampled = member[:, None] == ops.arange(len(self.names), dtype="int32")
        selected = ops.any(is_sampled & ~is_excluded, axis=1)
        return Choice(selected=selected, operation=ops.minimum(member, len(self.names) - 1))

    def encode_operations(self, indices: np.ndarray, strengths: np.ndarray) -> np.ndarray:
        return indices.astype("int32")


class TunedRule(Rule):
    """Makes each operation as strong as the allowed harm permits."""

    def __init__(self, actions: ActionSpace, config: Config) -> None:
        super().__init__(actions, config)
        self.is_continuous = self.build_mask(sampling.CONTINUOUS_OPERATIONS)
        self.is_mixing = self.build_mask(sampling.MIXING_OPERATIONS)
        self.is_shift = self.build_mask(["shift"])
        self.stops_in_cooldown = self.is_continuous | self.is_mixing
        self.is_flip = ~(self.stops_in_cooldown | self.is_shift)  # and the user's extra layers
        # The warps are one family, and the other continuous operations a second.
        continuous_families = -1 - self.build_mask(WARPS)
        self.families = np.where(self.is_continuous, continuous_families, range(len(self.names)))

    def find_applicable(self, image_shape: tuple[int, ...]) -> np.ndarray:
        height, width, channels = image_shape
        no_effect = ["color"] * (channels != 3) + ["transpose"] * (height != width)
        return ~self.build_mask(no_effect)

    def compute_applied_rates(self, state: AdaptiveState) -> np.ndarray:
        """A sample keeps only its strongest few operations, so this simulates many samples."""
        trials, fractions = np.random.default_rng(0).random((2, 20_000, len(self.names)))
        is_capped = self.build_mask(sampling.TUNABLE)
        is_sampled = trials < state.settings.rate
        magnitudes = is_sampled * fractions * state.settings.strength * is_capped
        is_kept = magnitudes >= np.sort(magnitudes, axis=1)[:, -MAX_OPERATIONS_PER_SAMPLE, None]
        sampled_count = (magnitudes > 0).sum(axis=0)
        dropped_count = sampled_count - (is_kept & (magnitudes > 0)).sum(axis=0)
        return state.settings.rate * (1 - dropped_count / np.maximum(sampled_count, 1))

    def apply_prior(self, state: AdaptiveState) -> AdaptiveState:
        strength = self.is_continuous * self.config.prior_strength
        strength = np.where(self.is_shift, self.config.prior_rate, strength) * ~self.needs_evidence
        return self._apply_settings(state, strength, 1.0, 0.25 * self.is_always)

    def apply_estimates(self, state: AdaptiveState, sample_count: float = np.inf) -> AdaptiveState:
        config, overfitting = self.config, state.overfitting.value
        harm = estimates.compute_pooled_harm(state.harm, self.families, config)
        # A sample gets a uniform fraction of the strength, so half of it on average.
        continuous = 2 * self.get_allowed_harm(state) / np.maximum(harm, _MIN_HARM)
        # A few held-out images show neither overfitting nor harm, however often they are scored.
        continuous = np.minimum(continuous, sample_count / config.full_strength_samples)
        # Every sample gets the shift, so only a nearly harmless one may be strong.
        prior = config.prior_shift_harm, config.shift_deviation**2
        retained = np.clip(1 - estimates.compute_posterior_mean(state.harm, *prior), 0, 1)
        shift = min(config.shift_scale * overfitting, 1) * retained**2
        strength = np.select([self.is_continuous, self.is_shift], [continuous, shift], 1.0)
        strength = strength * (self._find_safe(state) | ~(self.is_flip | self.needs_evidence))
        error, epoch_count = state.overfitting.held_out_error, state.schedule.epoch_count
        growth = error * epoch_count / config.mixing_epochs
        mixed_fraction = overfitting * np.where(self.is_always, 1.0, growth)
        operation_count = config.operations_per_sample * overfitting
        return self._apply_settings(state, np.minimum(strength, 1), operation_count, mixed_fraction)

    def _find_safe(self, state: AdaptiveState) -> np.ndarray:
        """Starting an operation takes evidence that it is safe, and stopping it that it is not.

        A continuous one is judged at its mean magnitude under the lowest tested strength.
        """
        scale = np.where(self.is_continuous, self.config.min_probe_strength / 2, 1)
        harm, radius = scale * state.harm.value, scale * estimates.Z_90 * state.harm.standard_error
        is_low = harm < self.config.max_flip_harm
        starts = is_low & (harm + radius < self.config.harmful_flip_harm)
        return np.where(state.settings.strength > 0, is_low | (harm < radius), starts)

    def _apply_settings(
        self,
        state: AdaptiveState,
        strength: np.ndarray,
        operation_count: float,
        mixed_fraction: np.ndarray,
    ) -> AdaptiveState:
        is_usable = self._find_usable(state)
        strength = np.where(self.is_always | self.is_mixing, 1.0, strength) * is_usable
        # The few operations that have enough evidence do not make up for the others.
        continuous_count = max(np.sum(self.is_continuous & is_usable), 1)
        continuous = min(operation_count / continuous_count, 1)
        flip = np.where(self.is_always, 0.5, self.config.flip_rate)
        mixing = np.minimum(mixed_fraction, 1) / self.is_mixing.sum()
        kinds = [self.is_continuous, self.is_flip, self.is_mixing]
        rate = np.select(kinds, [continuous, flip, mixing], 1.0)
        # If one class alone were never shifted, every unshifted image would look like that class.
        is_unconditional = (self.is_always | self.is_shift)[:, None]
        excluded_classes = np.where(is_unconditional, -1, state.settings.excluded_classes)
        return state._replace(settings=Settings(strength, rate * (strength > 0), excluded_classes))

    def choose(self, strength: Tensor, rate: Tensor, is_excluded: Tensor, seed: Tensor) -> Choice:
        settings = sampling.Settings(strength, rate, None)
        magnitudes = sampling.sample_magnitudes(settings, is_excluded, self.names, seed)
        is_applied = magnitudes > 0
        logged = ops.any(ops.logical_and(is_applied, ~self.is_shift), axis=1)
        return Choice(selected=ops.any(is_applied, axis=1), operation=magnitudes, logged=logged)

    def encode_operations(self, indices: np.ndarray, strengths: np.ndarray) -> np.ndarray:
        return (np.eye(len(self.names))[indices] * strengths[:, None]).astype("float32")


def build_rule(actions: ActionSpace, config: Config) -> Rule:
    return (TunedRule if actions.is_tuned else PoolRule)(actions, config)
