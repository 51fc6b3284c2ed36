"""Introspection of the loss that was passed to `compile`."""

from typing import Any, Literal

import keras
import numpy as np
from keras import ops

from keras_selectaugment.backend import private

# What a loss returns: one value per sample, their mean, their sum, or another batch statistic.
type LossKind = Literal["per_sample", "mean", "sum", "batch"]


def get_loss_setting(loss: object, name: str, default: object = None) -> object:
    """Return a setting of `loss`, such as `from_logits`."""
    loss = keras.tree.flatten(loss)[0]
    if isinstance(loss, keras.losses.Loss):
        return getattr(loss, name, loss.get_config().get(name, default))
    return getattr(loss, "keywords", {}).get(name, default)  # of a functools.partial


def get_loss_name(loss: object) -> str:
    """Return the lower-case name of the function or class of `loss`."""
    loss = keras.tree.flatten(loss)[0]
    loss = getattr(loss, "func", loss)
    name = loss if isinstance(loss, str) else getattr(loss, "__name__", type(loss).__name__)
    return name.lower()


def is_builtin_loss(loss: Any) -> bool:
    """Return whether `loss` is one of Keras's, which all return one value per sample."""
    loss = keras.tree.flatten(loss)[0]
    function = getattr(loss, "fn", None) or getattr(loss, "func", loss)
    return function is None or isinstance(function, str) or function.__module__.startswith("keras.")


def compares_samples(loss: Any, y: np.ndarray, output_size: int) -> bool:
    """Return whether `loss` depends only on which labels are equal, as in metric learning."""
    outputs = np.random.default_rng(0).dirichlet(np.ones(output_size), 6).astype("float32")

    def compute_loss(*labels: int) -> float:
        y_true = np.array(labels, y.dtype).reshape(-1, *y.shape[1:])
        tensors = map(ops.convert_to_tensor, (y_true, outputs))
        return float(ops.sum(private.build_compiled_loss(loss)(*tensors)))

    original = compute_loss(0, 0, 0, 1, 1, 1)
    renamed, regrouped = compute_loss(1, 1, 1, 0, 0, 0), compute_loss(0, 1, 0, 1, 0, 1)
    return abs(renamed - original) < 1e-3 * abs(regrouped - original)


def infer_loss_kind(loss: Any, y_true: np.ndarray, y_pred: np.ndarray) -> LossKind:
    """Evaluate `loss` on a few dummy samples to find what it returns."""
    compiled_loss = private.build_compiled_loss(loss)

    def compute_loss(indices: list[int], weights: Any = None) -> float:
        y, outputs = (ops.convert_to_tensor(array[indices]) for array in (y_true, y_pred))
        return float(ops.sum(compiled_loss(y, outputs, weights)))

    indices = list(range(len(y_true)))
    one_hot_weights = map(ops.convert_to_tensor, np.eye(len(indices), dtype="float32"))
    if len({compute_loss(indices, weights) for weights in one_hot_weights}) > 1:
        return "per_sample"
    batch_loss = compute_loss(indices)
    mean_loss = np.mean([compute_loss([index, index]) for index in indices])
    if np.isclose(batch_loss, mean_loss, rtol=1e-4):
        return "mean"
    return "sum" if np.isclose(batch_loss, len(indices) / 2 * mean_loss, rtol=1e-4) else "batch"
