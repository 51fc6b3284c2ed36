"""The child: the small network whose validation accuracy under a policy is its reward."""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from keras_selectaugment.augment import FlipCrop
from keras_selectaugment.augment.layouts import from_batch, infer_axes
from keras_selectaugment.augment.pixel_range import UINT8_RANGE
from keras_selectaugment.augment.policies.layers import apply_policy
from keras_selectaugment.augment.policies.tables import Policy, build_policy_table
from keras_selectaugment.backend import kernels
from keras_selectaugment.rng import Tensor, fold, seed_python_generators
from keras_selectaugment.search.dataset import ChildDataset
from keras_selectaugment.search.settings import CHILD_CONFIGS, Settings
from keras_selectaugment.search.space import SUB_POLICY_COUNT
from keras_selectaugment.training.shuffling import compute_permutation

IDENTITY_POLICY: Policy = [2 * (("invert", 0.0, 0),) for _ in range(SUB_POLICY_COUNT)]
WARMUP_FRACTION = 0.1
# Relative to the step count and the peak learning rate of a training from scratch.
FINE_TUNING_STEP_FRACTION = 1 / 20
FINE_TUNING_RATE_FRACTION = 0.3


class Score(NamedTuple):
    """The metrics of a child on the validation samples."""

    accuracy: float
    loss: float


class ChildNetwork:
    """A network that is compiled once. The policy and the learning rate are inputs of its step.

    The initial weights, the batches and the random numbers depend only on `settings.seed`, so the
    policy is the only difference between two trials.
    """

    def __init__(self, dataset: ChildDataset, settings: Settings) -> None:
        self.dataset, self.settings = dataset, settings
        self.batch_size = min(settings.batch_size, len(dataset.y_train))
        self.step_count = settings.epochs * len(dataset.y_train) // self.batch_size
        self._config = CHILD_CONFIGS[settings.child]
        self._compiled_augment_batch = kernels.jit(self._augment_batch)
        self._axes = infer_axes(dataset.x_train.shape, keras.config.image_data_format())

        # Keras seeds initializers and layers from the `random` module.
        with seed_python_generators(settings.seed):
            self.model = self._config.build_network(
                input_shape=from_batch(dataset.x_train[:1], self._axes).shape[1:],
                num_classes=int(dataset.y_train.max()) + 1,
                weight_decay=self._config.weight_decay,
            )
            self._flip_crop = FlipCrop(padding=settings.padding, flip=settings.flip)
        self.model.compile(
            keras.optimizers.SGD(self._config.peak_learning_rate, momentum=0.9, nesterov=True),
            keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        )

    def _augment_batch(self, images: Tensor, policy_table: Tensor, seed: Tensor) -> Tensor:
        sample_mask = ops.ones(self.batch_size, "bool")
        images = self._flip_crop.transform(images, fold(seed, 0), sample_mask, UINT8_RANGE).images
        images = apply_policy(images, policy_table, fold(seed, 1), sample_mask)
        return from_batch(images, self._axes)

    def _generate_batch_indices(self) -> Iterator[np.ndarray]:
        """Generate full batches of sample indices indefinitely. A batch may span two epochs."""
        seed, sample_count = self.settings.seed, len(self.dataset.y_train)
        epochs = (compute_permutation(seed, epoch, sample_count) for epoch in itertools.count())
        batches = itertools.batched(itertools.chain.from_iterable(epochs), self.batch_size)
        return map(np.array, batches)

    def train(self, policy: Policy, schedule: np.ndarray, initial_step: int = 0) -> None:
        """Run one training step under `policy` for each element of `schedule`.

        Args:
            schedule: The learning rate of each step, as a fraction of the peak learning rate.
            initial_step: The index of the first step, which determines its batch and its seed.
        """
        policy_table = build_policy_table(policy)
        batches = itertools.islice(self._generate_batch_indices(), initial_step, None)
        for step, fraction, indices in zip(itertools.count(initial_step), schedule, batches):
            seed = np.array([self.settings.seed, step], "int32")
            images = self.dataset.x_train[indices].astype("float32")
            images = self._compiled_augment_batch(images, policy_table, seed)
            self.model.optimizer.learning_rate = float(self._config.peak_learning_rate * fraction)
            self.model.train_on_batch(images, self.dataset.y_train[indices])

    def evaluate(self) -> Score:
        """Return the validation metrics: accuracy 0 and infinite loss if training diverged."""
        x, y, batch_size = self.dataset.x_val, self.dataset.y_val, 4 * self.batch_size
        batches = (
            from_batch(x[start : start + batch_size].astype("float32"), self._axes)
            for start in range(0, len(x), batch_size)
        )
        logits = np.concatenate([self.model.predict_on_batch(batch) for batch in batches])
        if not np.isfinite(logits).all():
            return Score(0.0, np.inf)
        loss = ops.mean(ops.sparse_categorical_crossentropy(y, logits, from_logits=True))
        return Score(float(np.mean(logits.argmax(axis=1) == y)), float(loss))


class ModelSnapshot:
    """An in-memory copy of a model's weights, seed generator states and optimizer variables."""

    def __init__(self, model: keras.Model) -> None:
        if not model.optimizer.built:
            model.optimizer.build(model.trainable_variables)
        variables = model.variables + model.optimizer.variables
        self._values = [(variable, variable.numpy().copy()) for variable in variables]

    def restore(self) -> None:
        for variable, value in self._values:
            variable.assign(value)


# Receives the accuracy after half of the steps, and raises an exception to prune the trial.
type PruningCallback = Callable[[float], None]
type RewardFunction = Callable[[Policy, PruningCallback | None], Score]


def compute_schedule(step_count: int) -> np.ndarray:
    """Return each step's fraction of the peak learning rate: linear warmup, then cosine decay."""
    progress = (np.arange(step_count) + 0.5) / step_count
    return np.minimum(progress / WARMUP_FRACTION, (1 + np.cos(np.pi * progress)) / 2)


def build_scratch_reward(child: ChildNetwork) -> RewardFunction:
    """Return the published reward, which trains `child` from its initial weights every time."""
    initial_state = ModelSnapshot(child.model)
    schedule, midpoint = compute_schedule(child.step_count), child.step_count // 2

    def compute_reward(policy: Policy, on_midpoint: PruningCallback | None) -> Score:
        initial_state.restore()
        child.train(policy, schedule[:midpoint])
        if on_midpoint:
            on_midpoint(child.evaluate().accuracy)
        child.train(policy, schedule[midpoint:], initial_step=midpoint)
        return child.evaluate()

    return compute_reward


def build_fast_reward(child: ChildNetwork) -> RewardFunction:
    """Train `child` without a policy, and return a reward that fine-tunes from that state."""
    child.train(IDENTITY_POLICY, compute_schedule(child.step_count))
    trained_state = ModelSnapshot(child.model)
    step_count = max(1, round(FINE_TUNING_STEP_FRACTION * child.step_count))
    schedule = FINE_TUNING_RATE_FRACTION * compute_schedule(step_count)

    def compute_reward(policy: Policy, on_midpoint: PruningCallback | None) -> Score:
        trained_state.restore()
        child.train(policy, schedule, initial_step=child.step_count)
        return child.evaluate()

    return compute_reward
