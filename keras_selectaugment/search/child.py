"""The child: a small network on a reduced data set, whose accuracy is the reward of a policy."""

import hashlib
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
from keras_selectaugment.augment.range_check import check_pixels
from keras_selectaugment.backend import kernels
from keras_selectaugment.data.arrays import to_channels_last, to_single_labels
from keras_selectaugment.data.splits import compute_digest, split_stratified
from keras_selectaugment.rng import Tensor, fold, seed_python_generators
from keras_selectaugment.search.settings import CHILD_CONFIGS, Settings
from keras_selectaugment.search.space import SUB_POLICY_COUNT
from keras_selectaugment.training.shuffling import compute_permutation

# Maps `(images, class_indices, seed)` to sample indices, in the order in which they are used.
type SampleOrder = Callable[[np.ndarray, np.ndarray, int], np.ndarray]

IDENTITY_POLICY: Policy = [2 * (("invert", 0.0, 0),) for _ in range(SUB_POLICY_COUNT)]
WARMUP_FRACTION = 0.1
# Relative to the step count and the peak learning rate of a training from scratch.
FINE_TUNING_STEP_FRACTION = 1 / 20
FINE_TUNING_RATE_FRACTION = 0.3


class ChildDataset(NamedTuple):
    """Images of shape `(N, H, W, C)` in `[0, 255]`, and class indices of shape `(N,)`."""

    x_train: np.ndarray
    y_train: np.ndarray
    x_val: np.ndarray
    y_val: np.ndarray
    sample_indices: np.ndarray  # Into the source arrays: training samples, then validation samples.

    def compute_fingerprint(self) -> str:
        """Return the SHA-256 of the images and labels, independent of their dtypes."""
        arrays = self.x_train, self.y_train, self.x_val, self.y_val
        hasher = hashlib.sha256(str([array.shape for array in arrays]).encode())
        for array in arrays:
            for sample in array:
                hasher.update(np.asarray(sample, "<f4").tobytes())
        return hasher.hexdigest()


def order_distinct_samples(x: np.ndarray, y: np.ndarray, seed: int) -> np.ndarray:
    """Return one index for each distinct image, so that none is in both splits, stratified."""
    digests = np.array([compute_digest(image) for image in x], "uint64")
    indices = np.sort(np.unique(digests, return_index=True)[1])
    return indices[split_stratified(y[indices], seed)]


def split_dataset(
    x: np.ndarray, y: np.ndarray, settings: Settings, order: SampleOrder = order_distinct_samples
) -> ChildDataset:
    """Split samples into a stratified training set and validation set.

    The validation set is a fifth of the samples, or all beyond `settings.train_size` if that is
    more, up to `settings.validation_size`.
    """
    x, y = np.asarray(x), np.unique(to_single_labels(y), return_inverse=True)[1].astype("int32")
    if len(x) != len(y):
        raise ValueError(
            f"`x` and `y` must have the same length. Received: {len(x)} images and {len(y)} labels"
        )
    if x.size and not np.isfinite([x.min(), x.max()]).all():
        raise ValueError(f"Pixel values must be finite. Received: min={x.min()}, max={x.max()}")
    indices = order(x, y, settings.seed)
    sample_count, class_count = len(indices), len(np.unique(y))
    if class_count < 2 or sample_count < 2 * class_count:
        raise ValueError(
            "A search requires at least two classes, and on average two images per class. "
            f"Received: {sample_count} distinct images of {class_count} classes"
        )
    available_count = max(sample_count // 5, sample_count - settings.train_size, 1)
    validation_count = min(settings.validation_size, available_count)
    train_count = min(settings.train_size, sample_count - validation_count)
    if train_count < class_count:
        raise ValueError(
            f"`train_size` must be at least the number of classes, {class_count}. "
            f"Received: train_size={train_count}"
        )

    indices = indices[: train_count + validation_count]
    x, y = to_channels_last(x[indices]), y[indices]
    low, high = settings.value_range
    check_pixels(np.array([[x.min(), x.max()]], "float32"), (low, high), "the search")
    if (low, high) != UINT8_RANGE:
        x = (x.astype("float32") - low) * (255 / (high - low))
    return ChildDataset(x[:train_count], y[:train_count], x[train_count:], y[train_count:], indices)


class Score(NamedTuple):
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
        build_network, self._peak_learning_rate, weight_decay = CHILD_CONFIGS[settings.child]
        self._compiled_augment_batch = kernels.jit(self._augment_batch)
        self._axes = infer_axes(dataset.x_train.shape, keras.config.image_data_format())

        # Keras seeds initializers and layers from the `random` module.
        with seed_python_generators(settings.seed):
            self.model = build_network(
                input_shape=from_batch(dataset.x_train[:1], self._axes).shape[1:],
                num_classes=int(dataset.y_train.max()) + 1,
                weight_decay=weight_decay,
            )
            self._flip_crop = FlipCrop(padding=settings.padding, flip=settings.flip)
        self.model.compile(
            keras.optimizers.SGD(self._peak_learning_rate, momentum=0.9, nesterov=True),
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

        An element is a fraction of the peak learning rate. `initial_step` is the index of the first
        step, which determines its batch and its seed.
        """
        policy_table = build_policy_table(policy)
        batches = itertools.islice(self._generate_batch_indices(), initial_step, None)
        for step, fraction, indices in zip(itertools.count(initial_step), schedule, batches):
            seed = np.array([self.settings.seed, step], "int32")
            images = self.dataset.x_train[indices].astype("float32")
            images = self._compiled_augment_batch(images, policy_table, seed)
            self.model.optimizer.learning_rate = float(self._peak_learning_rate * fraction)
            self.model.train_on_batch(images, self.dataset.y_train[indices])

    def evaluate(self) -> Score:
        """Return the validation metrics: accuracy 0 and infinite loss if training diverged."""
        x, y, batch_size = self.dataset.x_val, self.dataset.y_val, 4 * self.batch_size
        slices = (x[start : start + batch_size] for start in range(0, len(x), batch_size))
        batches = (from_batch(images.astype("float32"), self._axes) for images in slices)
        logits = np.concatenate([self.model.predict_on_batch(batch) for batch in batches])
        if not np.isfinite(logits).all():
            return Score(0.0, np.inf)
        loss = ops.mean(ops.sparse_categorical_crossentropy(y, logits, from_logits=True))
        return Score(float(np.mean(logits.argmax(axis=1) == y)), float(loss))


def take_snapshot(model: keras.Model) -> Callable[[], object]:
    """Return a function that restores the current weights, seeds and optimizer variables."""
    if not model.optimizer.built:
        model.optimizer.build(model.trainable_variables)
    copies = [(v, v.numpy().copy()) for v in model.variables + model.optimizer.variables]
    return lambda: [variable.assign(value) for variable, value in copies]


# Receives the accuracy after half of the steps, and raises an exception to prune the trial.
type PruningCallback = Callable[[float], None]
type RewardFunction = Callable[[Policy, PruningCallback | None], Score]


def compute_schedule(step_count: int) -> np.ndarray:
    """Return each step's fraction of the peak learning rate: linear warmup, then cosine decay."""
    progress = (np.arange(step_count) + 0.5) / step_count
    return np.minimum(progress / WARMUP_FRACTION, (1 + np.cos(np.pi * progress)) / 2)


def build_scratch_reward(child: ChildNetwork) -> RewardFunction:
    """Return the published reward, which trains `child` from its initial weights every time."""
    restore_initial_state = take_snapshot(child.model)
    schedule, midpoint = compute_schedule(child.step_count), child.step_count // 2

    def compute_reward(policy: Policy, on_midpoint: PruningCallback | None) -> Score:
        restore_initial_state()
        child.train(policy, schedule[:midpoint])
        if on_midpoint:
            on_midpoint(child.evaluate().accuracy)
        child.train(policy, schedule[midpoint:], initial_step=midpoint)
        return child.evaluate()

    return compute_reward


def build_fast_reward(child: ChildNetwork) -> RewardFunction:
    """Train `child` without a policy, and return a reward that fine-tunes from that state."""
    child.train(IDENTITY_POLICY, compute_schedule(child.step_count))
    restore_trained_state = take_snapshot(child.model)
    step_count = max(1, round(FINE_TUNING_STEP_FRACTION * child.step_count))
    schedule = FINE_TUNING_RATE_FRACTION * compute_schedule(step_count)

    def compute_reward(policy: Policy, on_midpoint: PruningCallback | None) -> Score:
        restore_trained_state()
        child.train(policy, schedule, initial_step=child.step_count)
        return child.evaluate()

    return compute_reward
