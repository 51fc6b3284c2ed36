"""The stages of `SelectAugment.train_step`, as pure functions.

Whatever lies between two passes of the classifier is compiled with XLA by itself. On a CPU that
leaves the classifier to TensorFlow's faster convolutions; under `jit_compile=True` it is all one
program.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from keras_selectaugment import rng
from keras_selectaugment.augment.adapters.pool import Pool
from keras_selectaugment.augment.base import Augmented, labels_kept
from keras_selectaugment.augment.functional.coordinates import count_absent
from keras_selectaugment.augment.policies.tables import WARPS
from keras_selectaugment.augment.targets import compose_mixing, merge_batches
from keras_selectaugment.augment.tuned.operations import TunedPool
from keras_selectaugment.augment.tuned.sampling import FLIPS, TUNABLE, build_name_mask
from keras_selectaugment.backend.batch_sizes import jit_static
from keras_selectaugment.backend.host import run_outside_trace
from keras_selectaugment.backend.kernels import TENSORFLOW, jit, take
from keras_selectaugment.rng import Tensor
from keras_selectaugment.selectors import protocol
from keras_selectaugment.selectors.adaptive.selector import find_held_out
from keras_selectaugment.selectors.monitoring import RawBatch
from keras_selectaugment.selectors.protocol import Choice, Classify, Observation, State
from keras_selectaugment.tasks import base
from keras_selectaugment.tasks.base import ClassScores, MixedTargets, SampleScores, Task
from keras_selectaugment.tasks.movers import Mover, Reader
from keras_selectaugment.training.arguments import Arguments
from keras_selectaugment.training.features import FeatureSource
from keras_selectaugment.training.layout import Layout, get_entry
from keras_selectaugment.training.preprocessing import Chains, Prepared, build_chains

type AnyPool = Pool | TunedPool

_ROUNDING_TOLERANCE = 1e-4  # relative; a smaller change of a pixel is float32 rounding


class BatchSpec(NamedTuple):
    """Everything that is fixed when a step is traced."""

    layout: Layout
    chains: Chains
    task: Task
    feature_source: FeatureSource | None  # for selectors that probe each batch


class Seeds(NamedTuple):
    """The independent seeds of one step on one replica."""

    base: Tensor
    selector: Tensor
    pool: Tensor


class Batch(NamedTuple):
    """One batch after the base augmentation and before selection."""

    progress: Tensor
    seeds: Seeds
    y: Any
    sample_weight: Any
    clean: Augmented
    # The classifier's outputs and features for `clean`, if the selector probes each batch.
    outputs: Any = None
    features: Tensor = None
    x: Any = None  # the inputs, which the selector's compiled functions do not get


class Step:
    def __init__(self, arguments: Arguments, spec: BatchSpec, holds_out: bool = False) -> None:
        self.spec, self.layout, self.chains, self.task = spec, spec.layout, spec.chains, spec.task
        self.holds_out = holds_out
        self.selector, self.actions = arguments.selector, arguments.build_action_space(self.task)
        self.components = self.selector.build_components(self.actions)
        self.pool = arguments.build_pool(self.chains.members, self.task)
        self.base = None if arguments.base is None else Pool([self.chains.base])
        pools = [self.pool, self.base] if self.base else [self.pool]
        self.adapters = [adapter for pool in pools for adapter in pool.adapters]
        self.mixes_labels = any(pool.mixes_labels for pool in pools)
        self._derive_seeds, self._merge_batches = jit(_derive_seeds), jit_static(merge_batches)
        self.find_held_out = jit(self._find_held_out, xla=False)  # the monitor passes any size
        self._hold_out = jit_static(self._replace_held_out)
        self._compiled_choice = jit_static(self._make_choice)
        self._compiled_updates = jit_static(self._compute_updates)

    def build_classify(self, forward: Callable[[Any], Any]) -> Classify:
        """Return `forward` as a function that can also extract the deep features."""
        source = self.spec.feature_source
        return lambda x, with_features: (
            source.extract_features(forward, x) if with_features and source else (forward(x), None)
        )

    # The stages, in order.

    def prepare_batch(
        self, state: State, data: RawBatch, progress: Tensor, classify: Classify, replica: Tensor
    ) -> tuple[Batch, State]:
        """Apply the base augmentation, and classify the result if the selector needs that."""
        seeds = self._derive_seeds(progress, ops.convert_to_tensor(replica, "int32"))
        data, updates = self._hold_out(state, data) if self.holds_out else (data, {})
        x, y, sample_weight = data
        clean = self.attach_targets(self.get_images(x), data)
        if self.base:
            first_member = ops.zeros_like(clean.sources[:, 0])
            choice = Choice(selected=first_member == 0, operation=first_member)
            clean = self._apply(self.base, clean, seeds.base, choice)
        outputs = features = None
        if self.selector.probes_each_batch:
            outputs, features = classify(self._pack(self._preprocess_unselected(clean), x), True)
        progress = ops.cast(progress, "int32")
        batch = Batch(progress, seeds, y, sample_weight, clean, outputs, features, x)
        return batch, state | updates

    def select(self, state: State, batch: Batch) -> tuple[Choice, State]:
        choice, updates = self._compiled_choice(state, batch._replace(x=None))
        return choice, state | updates

    def augment(self, batch: Batch, choice: Choice) -> tuple[Augmented, Augmented]:
        """Return the batch to train on, and the one to probe, with every sample augmented."""
        if not self.selector.probes_each_batch:
            augmented = self._apply(self.pool, batch.clean, batch.seeds.pool, choice)
            return augmented, augmented
        all_selected = choice._replace(selected=ops.ones_like(choice.selected))
        probed = self._apply(self.pool, batch.clean, batch.seeds.pool, all_selected)
        unselected = self._preprocess_unselected(batch.clean)
        return self._merge_batches(choice.selected, probed, unselected), probed

    def learn(
        self, state: State, batch: Batch, choice: Choice, probed: Augmented, classify: Classify
    ) -> State:
        if not self.selector.probes_each_batch:
            return state
        outputs, _ = classify(self._pack(probed, batch.x), False)
        updates = self._compiled_updates(state, batch._replace(x=None), choice, probed, outputs)
        return state | updates

    def build_keras_data(self, batch: Batch, augmented: Augmented) -> tuple:
        """Return the argument of Keras's `train_step`: `Prepared`, `MixedTargets` and weights."""
        targets = self._build_targets(batch.y, batch.sample_weight, augmented)
        return self._pack(augmented, batch.x), targets, targets.sample_weight

    # Between steps, for the selector's monitor.

    def score(
        self, classify: Classify, data: RawBatch, choice: Choice, seed: Tensor
    ) -> tuple[ClassScores, Tensor]:
        """Score `data` without the base augmentation. Also return a mask of the changed images."""
        x, y, sample_weight = data
        clean = self.attach_targets(self.chains.base.at_inference(self.get_images(x)), data)
        augmented = self._apply(self.pool, clean, seed, choice)
        outputs, _ = classify(self._pack(augmented, x), False)
        targets = self._build_targets(y, sample_weight, augmented)
        unselected = self._preprocess_unselected(clean)
        if self.task.needs_clean_outputs:
            targets = targets._replace(clean_outputs=classify(self._pack(unselected, x), False)[0])
        change = ops.max(ops.abs(augmented.images - unselected.images), (1, 2, 3))
        is_changed = change > _ROUNDING_TOLERANCE * ops.max(ops.abs(unselected.images), (1, 2, 3))
        return self.task.compute_class_scores(targets, outputs), is_changed

    def get_images(self, x: Any) -> Tensor:
        return self.layout.to_canonical(self.layout.get_images(x))

    def attach_targets(self, images: Tensor, data: RawBatch) -> Augmented:
        """Return canonical `images` with everything in `data` that moves with their pixels."""
        (x, y, sample_weight), collector = data, Mover(images)
        self.task.move_targets(y, sample_weight, collector)
        for spec in self.layout.other_inputs:
            if spec.is_aligned and x is not None:
                collector.move_pixels(get_entry(x, spec.path))
        return labels_kept(images, *collector.build_targets())

    def _build_targets(self, y: Any, sample_weight: Any, augmented: Augmented) -> MixedTargets:
        y, sample_weight = self.task.move_targets(y, sample_weight, Reader(augmented))
        return self.task.build_targets(y, augmented)._replace(sample_weight=sample_weight)

    def _apply(self, pool: AnyPool, batch: Augmented, seed: Tensor, choice: Choice) -> Augmented:
        if batch.coordinates is not None:
            choice = self._keep_coordinates_inside(pool, batch, seed, choice)
        result = pool.apply(batch.images, seed, choice.selected, choice.operation, batch.targets)
        if not (pool.mixes_labels or self.task.can_mix):  # a layer adapter lists unused sources
            result = labels_kept(result.images, *result.targets)
        return compose_mixing(batch, result)

    def _keep_coordinates_inside(
        self, pool: AnyPool, batch: Augmented, seed: Tensor, choice: Choice
    ) -> Choice:
        """Return `choice` without the warps that would lose a target."""

        def find_losses(batch: Augmented, seed: Tensor, mask: Tensor, operation: Tensor) -> Tensor:
            moved = pool.apply(batch.images, seed, mask, operation, batch.targets).coordinates
            assert moved and batch.coordinates
            return count_absent(moved) > count_absent(batch.coordinates)

        # XLA omits the images, which this trial does not need.
        trial = find_losses if pool.adapters else jit(find_losses)
        loses_target = trial(batch, seed, choice.selected, choice.operation)
        if not isinstance(pool, TunedPool):
            return choice._replace(selected=ops.logical_and(choice.selected, ~loses_target))
        is_warp = ~build_name_mask(self.actions.names, {*TUNABLE, *FLIPS} - {*WARPS})
        is_dropped = ops.logical_and(loses_target[:, None], is_warp)
        return choice._replace(operation=ops.where(is_dropped, 0.0, choice.operation))

    def _find_held_out(self, state: State, data: RawBatch) -> tuple[Tensor, State]:
        classes = self.task.get_class_indices(data[1])
        return find_held_out(state, self.get_images(data[0]), classes)

    def _replace_held_out(self, state: State, data: RawBatch) -> tuple[RawBatch, State]:
        """Fill the positions of the held-out samples with copies of the others."""
        ids, updates = self._find_held_out(state, data)
        return base.gather_samples(data, _compute_replacement_indices(ids < 0)), updates

    def _compute_sample_scores(self, batch: Batch, scored: Augmented, outputs: Any) -> SampleScores:
        targets = self._build_targets(batch.y, batch.sample_weight, scored)
        return self.task.compute_sample_scores(targets._replace(sample_weight=None), outputs)

    def _preprocess_unselected(self, clean: Augmented) -> Augmented:
        """Return `clean` as the augmentation returns the samples that it does not augment."""
        return clean._replace(images=self.chains.members[0].at_inference(clean.images))

    def _pack(self, augmented: Augmented, x: Any) -> Prepared:
        return Prepared(self.layout.pack_augmented(augmented, x))

    def _build_observation(self, state: State, batch: Batch) -> Observation:
        progress = protocol.TrainingProgress.from_vector(batch.progress)
        classes = self.task.get_class_indices(batch.y)
        valid_mask = self.task.compute_valid_mask(batch.y, batch.sample_weight)
        observation = Observation(state, batch.seeds.selector, progress, classes, valid_mask)
        if batch.features is None:
            return observation
        pooling = _build_pooling_matrix(batch.features.shape[1], protocol.FEATURE_WIDTH)
        clean = self._compute_sample_scores(batch, batch.clean, batch.outputs)
        return observation._replace(features=ops.matmul(batch.features, pooling), clean=clean)

    def _make_choice(self, state: State, batch: Batch) -> tuple[Choice, State]:
        return protocol.make_choice(self.components, self._build_observation(state, batch))

    def _compute_updates(
        self, state: State, batch: Batch, choice: Choice, probed: Augmented, outputs: Any
    ) -> State:
        augmented = self._compute_sample_scores(batch, probed, outputs)
        observation = self._build_observation(state, batch)._replace(augmented=augmented)
        return protocol.compute_updates(self.components, observation, choice)


def _compute_replacement_indices(mask: Tensor) -> Tensor:
    """Return int32 `(batch,)`: `i` where `mask[i]` is True, otherwise an index where it is."""
    is_kept = ops.cast(mask, "int32")
    kept_first = ops.cast(ops.argsort(1 - is_kept), "int32")
    rank = (ops.cumsum(1 - is_kept) - 1) % ops.maximum(ops.sum(is_kept), 1)
    return ops.where(mask, ops.cumsum(ops.ones_like(is_kept)) - 1, take(kept_first, rank))


def _derive_seeds(progress: Tensor, replica: Tensor) -> Seeds:
    seed = rng.fold(ops.cast(progress[:2], "int32"), replica)  # the run's seed and the step
    count = len(Seeds._fields)
    return Seeds(*ops.unstack(rng.fold(seed, ops.arange(count, dtype="int32")[:, None]), count))


def _build_pooling_matrix(size: int, width: int) -> np.ndarray:
    """Return the `(size, width)` matrix that averages `size` values into `width` bins."""
    bins, index = np.arange(width), np.arange(size)[:, None]
    is_in_bin = (index >= bins * size // width) & (index < -(-(bins + 1) * size // width))
    return (is_in_bin / is_in_bin.sum(axis=0)).astype("float32")


# TensorFlow never frees a program that XLA has compiled. Models with equal arguments therefore
# share their compiled stages, which saves most of that over k folds. These hold no network.
_shared_steps: dict[tuple, Step] = {}


def _build_step(arguments: Arguments, spec: BatchSpec, holds_out: bool) -> Step:
    if not TENSORFLOW or (fingerprint := arguments.compute_fingerprint()) is None:
        return Step(arguments, spec, holds_out)
    # Unlike its hash, a task's `repr` has its statistics, which a probe compiles into its stages.
    task = repr(spec.task) if arguments.selector.probes_each_batch else spec.task
    key = fingerprint, spec.layout, task, holds_out
    if key not in _shared_steps:
        _shared_steps[key] = Step(arguments, spec._replace(feature_source=None), holds_out)
    step = copy.copy(_shared_steps[key])
    step.spec, step.task = spec, spec.task
    return step


class StepCache:
    """A model's steps, so that each is traced once. Keras does not track it."""

    def __init__(self, arguments: Arguments) -> None:
        self.arguments = arguments
        self.get_step = functools.cache(functools.partial(_build_step, arguments))
        self.get_resized_step = functools.cache(self._resize_step)

    def _resize_step(self, step: Step, shape: tuple[int, ...]) -> Step:
        """Return the equivalent of `step` for images of another `shape` in the same stream."""
        if (layout := step.layout._replace(shape=shape)) == step.layout:
            return step
        chains = run_outside_trace(build_chains, self.arguments, layout)
        spec = step.spec._replace(layout=layout, chains=chains)
        return run_outside_trace(self.get_step, spec, step.holds_out)
