"""When the default selector probes, holds samples out and cools down. It runs between steps."""

import dataclasses
import math

import numpy as np

from keras_selectaugment.selectors.adaptive.config import SLOT_COUNT
from keras_selectaugment.selectors.adaptive.probing import Probe
from keras_selectaugment.selectors.adaptive.rules import Rule, build_rule
from keras_selectaugment.selectors.adaptive.state import AdaptiveState
from keras_selectaugment.selectors.monitoring import Arrays, Samples, Scorer
from keras_selectaugment.selectors.protocol import TrainingProgress


@dataclasses.dataclass
class AdaptiveMonitor:
    """Exists for one `fit`, on the host, so that the compiled step only reads the state.

    A method that takes the state's `values` returns the new ones. Whatever outlasts an epoch is in
    them, so a resumed run decides the same.
    """

    rule: Rule
    validation: Samples | None  # a subset of the validation data
    may_stop_early: bool
    trainable_fraction: float  # of the classifier's parameters

    def __post_init__(self) -> None:
        self.config, self.has_started = self.rule.config, False

    def describe_plan(self) -> str:
        if self.validation is not None:
            return "overfitting and harm are measured on the validation data."
        return (
            "without validation data, overfitting and harm are measured on up to a tenth of the "
            "training samples, which are held out for a while."
        )

    def describe_outcome(self, values: Arrays) -> str | None:
        if AdaptiveState.from_dict(values).has_estimates():
            return None
        recipe = "no augmentation" if self.rule.needs_evidence.any() else "a mild fixed recipe"
        return f"the run was too short to measure anything, so it got {recipe}."

    def begin_epoch(self, values: Arrays, progress: TrainingProgress) -> Arrays:
        state, self.progress = AdaptiveState.from_dict(values), progress
        schedule = state.schedule
        resumes = schedule.last_epoch == progress.epochs and schedule.first_epoch < progress.epoch
        self.first_epoch = int(state.schedule.first_epoch if resumes else progress.epoch)
        self.epoch_count = progress.epochs - self.first_epoch
        self.collected: list[Samples] = []
        self.epoch_amount = 0.0  # the largest sum over operations of strength times rate
        hold_out = state.hold_out._replace(fraction=self._compute_hold_out_fraction(state))
        state = state._replace(hold_out=hold_out).replace_schedule(
            first_epoch=self.first_epoch,
            last_epoch=progress.epochs,
            epoch_count=state.schedule.epoch_count + 1,
            is_cooling=self._is_cooling(0),
        )
        return self._finish(state, 0)

    def end_epoch(self, values: Arrays) -> Arrays:
        """Leave no cool-down or hold-out in a checkpoint, or after an early stop."""
        state = AdaptiveState.from_dict(values).replace_schedule(is_cooling=0)
        return state._replace(hold_out=state.hold_out._replace(fraction=0)).to_dict()

    def needs_batch(self, epoch_step: int) -> bool:
        """Return whether to call `observe` before this step. It must not wait for the device."""
        if not self.has_started or self._is_cooling(epoch_step) != self.state.schedule.is_cooling:
            return True
        return self._may_probe() and (self.may_score(epoch_step) or self._is_collecting())

    def observe(
        self, values: Arrays, epoch_step: int, step_count: int, batch: Samples, scorer: Scorer
    ) -> Arrays:
        """Run before the `step_count` steps that will train on `batch`."""
        is_cooling = self._is_cooling(epoch_step)
        state = AdaptiveState.from_dict(values).replace_schedule(is_cooling=is_cooling)
        if not self.has_started:
            state = self._start(state, batch, step_count, scorer)
        self.state = state
        if not self._may_probe():
            return self._finish(state, epoch_step)
        held_out = self.validation
        if state.hold_out.fraction > 0:
            slots = scorer.find_held_out(batch.data)
            if self._is_collecting() and (slots >= 0).any():
                self.collected.append(Samples(batch.data, slots).take(np.flatnonzero(slots >= 0)))
            batch = batch.take(np.flatnonzero(slots < 0))
            is_last_step = 0 < self.progress.epoch_steps <= epoch_step + step_count
            if not self.collected or (self._is_collecting() and not is_last_step):
                return self._finish(state, epoch_step)
            held_out = Samples.concatenate(self.collected)
        if self.may_score(epoch_step):
            state = self._probe(epoch_step, batch, held_out, scorer)
        return self._finish(state, epoch_step)

    def _start(
        self, state: AdaptiveState, batch: Samples, step_count: int, scorer: Scorer
    ) -> AdaptiveState:
        """Adapt to the images and the loss of this `fit`, which are known from its first step."""
        self.has_started, self.batch_size = True, math.ceil(len(batch) / step_count)
        self.rule = build_rule(scorer.actions, self.config)
        if not state.has_estimates() and not self.progress.frozen:
            harm = state.harm._replace(is_applicable=self.rule.find_applicable(scorer.image_shape))
            state = self.rule.apply_prior(state._replace(harm=harm))
        # A new `fit` may train differently, so it does not wait for an earlier one's long interval.
        is_new, probe_step = self.progress.epoch == self.first_epoch, state.schedule.probe_step
        next_step = probe_step + self._compute_interval(int(probe_step))
        return state.replace_schedule(next_probe_step=next_step) if is_new else state

    def _probe(
        self, epoch_step: int, batch: Samples, held_out: Samples | None, scorer: Scorer
    ) -> AdaptiveState:
        state, step = self.state, self.progress.step + epoch_step
        size = self._get_probe_rate() * (step - float(state.schedule.probe_step))
        size = round(np.clip(size, self.config.min_probe_size, self.config.max_probe_size))
        generator = np.random.default_rng([self.progress.seed, step])
        probe = Probe(self.rule, scorer, batch, held_out, self.batch_size, generator)
        state = probe.run(state, size, self._compute_progress(epoch_step))
        next_step = step + self._compute_interval(step)
        state = state.replace_schedule(probe_step=step, next_probe_step=next_step)
        if not state.overfitting.held_out_scores.weight > 0:
            return state
        sample_count = len(self.validation or ()) or state.harm.measurements.count_samples()
        return self.rule.apply_estimates(state, sample_count)

    def _get_probe_rate(self) -> float:
        """Return the samples to score per step. A step costs less if most weights are frozen."""
        step_cost = (1 + 2 * self.trainable_fraction) / 3
        return self.config.probe_fraction * step_cost * self.batch_size

    def _compute_interval(self, step: int) -> int:
        """Return the number of steps until the next probe. A short `fit` still gets a few."""
        epoch_steps = self.progress.epoch_steps or math.inf
        fit_steps = epoch_steps * self.epoch_count
        affordable = self.config.min_probe_size / self._get_probe_rate()
        minimum = min(affordable, max(fit_steps / 4, epoch_steps))
        return math.ceil(max(minimum, self.config.probe_spacing * min(step, fit_steps)))

    def _compute_progress(self, epoch_step: int) -> float:
        """Return the completed fraction of this `fit`. An epoch of unknown length is half done."""
        epoch_steps = self.progress.epoch_steps
        fraction = epoch_step / epoch_steps if epoch_steps else 0.5
        return (self.progress.epoch - self.first_epoch + fraction) / self.epoch_count

    def _compute_hold_out_fraction(self, state: AdaptiveState) -> float:
        if self.validation is not None or self.progress.frozen:
            return 0.0
        # A model's first epoch trains on every sample, unless a few more are certain to follow:
        # in so short a run, one pass over a sample would already hide most of the overfitting.
        is_short = 1 < self.epoch_count < 10 and not self.may_stop_early
        if state.schedule.epoch_count == 0 and not is_short:
            return 0.0
        progress = (self.progress.epoch - self.first_epoch + 0.5) / self.epoch_count
        return self.config.hold_out_fraction * max(1 - progress / self.config.hold_out_end, 0)

    def _is_cooling(self, epoch_step: int) -> bool:
        """A `fit` of one epoch is usually one of many, so it has no cool-down."""
        remaining = 1 - self._compute_progress(epoch_step)
        limit = self.config.max_cooldown_epochs / self.epoch_count
        return self.epoch_count > 1 and remaining <= min(self.config.cooldown_fraction, limit)

    def _may_probe(self) -> bool:
        state = self.state
        has_held_out = self.validation is not None or state.hold_out.fraction > 0
        has_reference = has_held_out or state.overfitting.held_out_scores.weight > 0
        return bool(has_reference and not state.schedule.is_cooling and not self.progress.frozen)

    def may_score(self, epoch_step: int) -> bool:
        is_due = self.progress.step + epoch_step >= self.state.schedule.next_probe_step
        return bool(is_due or not self.has_started)

    def _is_collecting(self) -> bool:
        """Held-out samples are collected as they pass, in each epoch that has a probe."""
        epoch_steps = self.progress.epoch_steps
        has_probe = not epoch_steps or self.may_score(epoch_steps - 1)
        is_full = sum(map(len, self.collected)) >= SLOT_COUNT // 2
        return bool(self.state.hold_out.fraction > 0 and has_probe and not is_full)

    def _finish(self, state: AdaptiveState, epoch_step: int) -> Arrays:
        """Record what is applied from this step on, if it has changed, and keep the state."""
        is_stopped = self.rule.stops_in_cooldown & bool(state.schedule.is_cooling)
        rate, epoch_steps = state.settings.rate * ~is_stopped, self.progress.epoch_steps or math.inf
        epoch = state.schedule.epoch_count - 1 + epoch_step / epoch_steps
        applied = state.settings._replace(rate=rate)
        self.epoch_amount = max(self.epoch_amount, float(applied.strength @ rate))
        history = state.history.append(epoch, state.overfitting.value, applied)
        self.state = state._replace(history=history)
        return self.state.to_dict()
