"""The loss that was passed to `compile`: what it computes, and its value for mixed targets."""

import functools
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_selectaugment.backend import private
from keras_selectaugment.backend.kernels import map_tensors
from keras_selectaugment.rng import Tensor
from keras_selectaugment.tasks import base
from keras_selectaugment.tasks.base import LossKind, MixedTargets, Task, gather_samples


def get_loss_setting(loss: object, name: str, default: object = None) -> object:
    loss = keras.tree.flatten(loss)[0]
    if isinstance(loss, keras.losses.Loss):
        return getattr(loss, name, loss.get_config().get(name, default))
    return getattr(loss, "keywords", {}).get(name, default)  # of a functools.partial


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


def compute_mixed_loss(
    model: keras.Model, task: Task, targets: MixedTargets, outputs: Any, sample_weight: Any
) -> Tensor:
    """Return the compiled loss of `model` for mixed `targets`, with its regularization."""
    sources, shares, scale = targets.sources, targets.shares, 1
    if task.loss_kind == "batch" and sources.shape[1] > 1:
        # A batch statistic, such as a soft F1 score, has no per-sample terms to weight.
        y, sample_weight = blend_batch(task, targets, sample_weight)
        targets = targets._replace(y=y, sources=sources[:, :1], shares=ops.ones_like(shares[:, :1]))
    elif keras.tree.is_nested(outputs):
        # Keras logs the mean of each head's loss over the terms, so each term is scaled up.
        scale = sources.shape[1]
        targets = targets._replace(shares=shares * scale)
    loss = _compute_weighted_loss(model, task.loss_kind, targets, outputs, sample_weight)
    return loss / scale + private.compute_regularization_loss(model)


def blend_batch(task: Task, targets: MixedTargets, sample_weight: Any) -> tuple[Any, Any]:
    """Return `y` and `sample_weight` for a loss or a step that cannot take `MixedTargets`."""
    if targets.sources.shape[1] == 1:
        return targets.y, sample_weight
    blend = functools.partial(base.blend_samples, sources=targets.sources, shares=targets.shares)
    return task.blend_targets(targets), map_tensors(blend, sample_weight)


def _compute_weighted_loss(
    model: keras.Model, loss_kind: LossKind, targets: MixedTargets, outputs: Any, sample_weight: Any
) -> Tensor:
    """Return `sum_j loss(y[sources_j], outputs, shares_j * sample_weight[sources_j])`.

    The loss receives targets in their original encoding, so any loss works, label smoothing is
    applied once, and each source keeps its sample weight.
    """
    reduction, shares = get_loss_setting(model.loss, "reduction", "mean"), targets.shares
    if loss_kind == "sum":
        reduction = "sum"
    elif loss_kind != "per_sample" and reduction != "mean_with_sample_weight":
        reduction = "mean"
    if (replica_weight := targets.replica_weight) is not None:
        is_averaged = reduction not in ("sum", "none", None)
        shares = shares * (replica_weight if is_averaged else ops.sign(replica_weight))
    has_masks = any(len(output.shape) > 2 for output in keras.tree.flatten(outputs))

    def scale_weights(source: int, weights: Tensor) -> Tensor:
        if weights is None:  # masks have one source and equal shares, so a scalar can broadcast
            return shares[0, 0] if has_masks else shares[:, source]
        shape = (-1,) + (1,) * (len(weights.shape) - 1)
        return ops.reshape(shares[:, source], shape) * ops.cast(weights, "float32")

    terms, weights = [], []
    for source in range(shares.shape[1]):
        y, gathered = gather_samples((targets.y, sample_weight), targets.sources[:, source])
        weights.append(keras.tree.map_structure(functools.partial(scale_weights, source), gathered))
        if loss_kind in ("per_sample", "batch"):
            terms.append(private.compute_compiled_loss(model, y, outputs, weights[source]))
        else:
            losses = _compute_sample_losses(model, y, outputs) / (2 if loss_kind == "sum" else 1)
            terms.append(_Reduction("reduction", reduction)(losses, losses, weights[source]))
    if reduction == "mean_with_sample_weight" and len(terms) > 1:
        # Each term was divided by the sum of its weights.
        totals = ops.stack([ops.sum(weight) for weight in weights])
        return ops.sum(ops.stack(terms) * ops.divide_no_nan(totals, ops.sum(totals)))
    return sum(terms)


class _Reduction(keras.losses.Loss):
    """Applies Keras's weighting and reduction to precomputed losses."""

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        return y_pred


def _compute_sample_losses(model: keras.Model, y: Tensor, outputs: Tensor) -> Tensor:
    """Evaluate the loss on two copies of each sample, so that a `squeeze` keeps the batch axis."""

    def compute_pair_loss(pair: list[Tensor]) -> Tensor:
        y_pred = private.attach_logits(pair[1], pair[2] if len(pair) > 2 else None)
        return ops.sum(private.compute_compiled_loss(model, pair[0], y_pred, None))

    tensors = [t for t in (y, outputs, private.get_cached_logits(outputs)) if t is not None]
    pairs = [ops.stack([ops.cast(tensor, "float32")] * 2, axis=1) for tensor in tensors]
    return ops.vectorized_map(compute_pair_loss, pairs)
