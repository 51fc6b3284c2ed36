"""A small perceptron and its Adam moments, as three flat tensors of the selector's state.

A Keras optimizer would hold its state outside the model's weights, where checkpoints, JAX and
`BackupAndRestore` lose it.
"""

import itertools
from collections.abc import Callable

import numpy as np
from keras import ops

from keras_selectaugment import rng
from keras_selectaugment.backend.gradients import compute_gradient
from keras_selectaugment.rng import Tensor
from keras_selectaugment.selectors.protocol import Observation, State


class Perceptron:
    """Dense layers of the given widths with ReLU between them."""

    def __init__(self, name: str, widths: tuple[int, ...], weight_decay: float) -> None:
        self.weight_decay = weight_decay
        self.keys = [f"{name}/{key}" for key in ("weights", "moments", "updates")]
        self.shapes = list(itertools.pairwise(widths))

    def build_state(self, generator: np.random.Generator) -> dict[str, np.ndarray]:
        """Return He-normal weights, with a last layer small enough for a near-uniform policy."""
        layers = []
        for index, (inputs, outputs) in enumerate(self.shapes, 1):
            scale = (2 / inputs) ** 0.5 * (0.01 if index == len(self.shapes) else 1)
            layers += [generator.normal(0, scale, inputs * outputs), np.zeros(outputs)]
        weights = np.concatenate(layers)
        moments, count = np.zeros((2, weights.size)), np.zeros(())
        return dict(zip(self.keys, (weights, moments, count), strict=True))

    def __call__(self, state: State, x: Tensor) -> Tensor:
        """Map `(samples, widths[0])` to `(samples, widths[-1])`."""
        return self._apply(state[self.keys[0]], x)

    def _apply(self, weights: Tensor, x: Tensor) -> Tensor:
        start = 0
        for index, (inputs, outputs) in enumerate(self.shapes):
            bias = start + inputs * outputs
            kernel = ops.reshape(weights[start:bias], (inputs, outputs))
            x = ops.matmul(ops.relu(x) if index else x, kernel) + weights[bias : bias + outputs]
            start = bias + outputs
        return x

    def apply_adam(
        self, observation: Observation, x: Tensor, loss: Callable, learning_rate: Tensor
    ) -> State:
        """Return the state after one Adam step on `loss(self(x))`, with decay as L2."""
        weights, moments, count = (observation.state[key] for key in self.keys)
        gradient = compute_gradient(lambda w: loss(self._apply(w, x)), weights)
        gradient = gradient + self.weight_decay * weights
        first = 0.9 * moments[0] + 0.1 * gradient
        second = 0.999 * moments[1] + 0.001 * gradient * gradient
        count = count + 1
        mean, square = first / (1 - 0.9**count), second / (1 - 0.999**count)
        step = (1 - observation.progress.frozen) * learning_rate * mean / (ops.sqrt(square) + 1e-8)
        updated = weights - step, ops.stack([first, second]), count
        return dict(zip(self.keys, updated, strict=True))


def sample_actions(logits: Tensor, seed: Tensor) -> Tensor:
    """Sample one int32 index from the softmax of each row of `logits` (the Gumbel-max trick)."""
    noise = -ops.log(-ops.log(rng.uniform(seed, ops.shape(logits))))
    return ops.cast(ops.argmax(logits + noise, axis=-1), "int32")


def standardize(x: Tensor) -> Tensor:
    """Give each row of `x` mean 0 and variance 1."""
    centered = x - ops.mean(x, axis=1, keepdims=True)
    return centered * ops.rsqrt(ops.mean(centered * centered, axis=1, keepdims=True) + 1e-6)


def compute_entropy(logits: Tensor) -> Tensor:
    """Mean entropy, in nats, of the softmax over the last axis."""
    log_p = ops.log_softmax(logits)
    return -ops.mean(ops.sum(ops.exp(log_p) * log_p, axis=-1))
