"""Which task a loss, a batch of targets and the network's outputs describe."""

import dataclasses
import re
import warnings
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_selectaugment.backend import private
from keras_selectaugment.tasks import losses
from keras_selectaugment.tasks.base import Task
from keras_selectaugment.tasks.classification import Classification
from keras_selectaugment.tasks.multi_head import Head, MultiHead, get_head_entry
from keras_selectaugment.tasks.regression import Regression
from keras_selectaugment.tasks.segmentation import Segmentation

_DUMMY_SAMPLE_COUNT = 4
# Matched against the lower-case name of the loss.
_REGRESSION_LOSS = r"^(mse|mae|mape|msle)$|mean_?(squared|absolute)|huber|log_?cosh|poisson|cosine"
_CLASSIFICATION_LOSS = r"entropy|hinge|focal|kl_?d|dice|tversky"
_COORDINATE_KEYS = {"boxes", "bounding_boxes", "keypoints"}
_COORDINATE_MESSAGE = (
    "Bounding boxes and keypoints are not supported: they would not move with the image. Augment "
    "them with `keras.layers`, or flatten them to (batch, n) under a regression loss, for which "
    "the default selector omits the operations that change them."
)


def infer_task(model: keras.Model, y: Any, outputs: Any, image_size: tuple[int, ...]) -> Task:
    """Return the task, or raise `ValueError` if `y` does not fit `outputs` or the loss.

    Args:
        model: Provides the compiled loss and the names of the outputs.
        y: NumPy targets, for any number of samples.
        outputs: The outputs of `model` for a few samples.
        image_size: The height and width of the images in the data.
    """
    loss = getattr(model, "loss", None)
    if not (keras.tree.is_nested(outputs) or keras.tree.is_nested(y)):
        return _infer_head_task(keras.tree.flatten(loss)[0], y, outputs, image_size)
    heads = []
    for position, name in enumerate(_get_output_names(model, outputs)):
        head_loss, head_y, head_outputs = (
            get_head_entry(structure, name, position) for structure in (loss, y, outputs)
        )
        if head_y is not None and (head_loss is not None or loss is None):
            task = _infer_head_task(head_loss, head_y, head_outputs, image_size)
            heads.append(Head(name, position, task))
    keys = {key for path, _ in keras.tree.flatten_with_path(y) for key in path}
    if keys & _COORDINATE_KEYS - {head.name for head in heads}:
        raise ValueError(_COORDINATE_MESSAGE)
    if not heads:
        raise ValueError(
            f"No target matches an output of the classifier. The targets have the keys {keys}, "
            f"and the outputs are named {_get_output_names(model, outputs)}."
        )
    mask_heads = [head for head in heads if isinstance(head.task, Segmentation)]
    if len(mask_heads) > 1:
        raise ValueError("Only one output may have masks. Concatenate them as channels.")
    is_separable = all(
        head.task.loss_kind == "per_sample"
        and losses.get_loss_setting(get_head_entry(loss, head.name, head.position), "reduction")
        != "mean_with_sample_weight"
        for head in heads
    )
    can_mix = is_separable and all(head.task.can_mix for head in heads)
    loss_kind: losses.LossKind = "per_sample" if is_separable else "batch"
    return MultiHead(
        tuple(heads),
        *mask_heads,
        loss_kind=loss_kind,
        can_mix=can_mix,
        needs_evidence=any(head.task.needs_evidence for head in heads),
    )


def _get_output_names(model: keras.Model, outputs: Any) -> list[str]:
    paths = [path for path, _ in keras.tree.flatten_with_path(outputs)]
    if isinstance(outputs, dict):
        return [path[0] for path in paths]
    return list(getattr(model, "output_names", None) or map(str, range(len(paths))))


def _infer_head_task(loss: Any, y: np.ndarray, outputs: Any, image_size: tuple[int, ...]) -> Task:
    name, output_shape = losses.get_loss_name(loss), tuple(outputs.shape[1:])
    if y.ndim > 2 or len(output_shape) > 1:
        _check_mask_shapes(name, y.shape[1:], output_shape, image_size)
        task: Task = Segmentation(*_infer_encoding(loss, y, outputs, 3), can_mix=False)
    elif y[0].size == np.prod(output_shape) and _is_regression(name, y):
        task = Regression.from_targets(y)
    else:
        task = Classification(*_infer_encoding(loss, y, outputs, 1))
    task.check_targets(y)
    if losses.is_builtin_loss(loss):
        return task
    if isinstance(task, Segmentation):  # its samples are never weighted by a mixing share
        return dataclasses.replace(task, loss_kind="batch")
    loss_kind = losses.infer_loss_kind(loss, *_build_dummy_batch(task, y, output_shape))
    is_sparse = isinstance(task, Classification) and task.is_sparse
    can_mix = task.can_mix and not (is_sparse and loss_kind == "batch")
    return dataclasses.replace(task, loss_kind=loss_kind, can_mix=can_mix)


def _is_regression(loss_name: str, y: np.ndarray) -> bool:
    """For a loss of unknown name: whether `y` is neither 0 or 1, nor a distribution."""
    if re.search(_REGRESSION_LOSS, loss_name):
        return True
    if re.search(_CLASSIFICATION_LOSS, loss_name):
        return False
    columns = y.reshape(len(y), -1)
    is_distribution = columns.min() >= 0 and np.allclose(columns.sum(axis=1), 1, atol=0.01)
    return not (is_distribution or np.isin(y, (0, 1)).all())


def _check_mask_shapes(
    loss_name: str, mask_shape: tuple, output_shape: tuple, image_size: tuple[int, ...]
) -> None:
    if len(mask_shape) == 2 and mask_shape != image_size and mask_shape[-1] <= 6:
        raise ValueError(f"The targets of a sample have shape {mask_shape}. {_COORDINATE_MESSAGE}")
    if not (mask_shape[:2] == output_shape[:2] == image_size) or len(mask_shape) > 3:
        raise ValueError(
            "Expected outputs of shape (batch, classes), or masks and outputs of the images' size "
            f"{image_size} with channels last. Received: a target of shape {mask_shape} and an "
            f"output of shape {output_shape} per sample."
        )
    if re.search(_REGRESSION_LOSS, loss_name):
        raise ValueError(
            f"Image-shaped targets under the regression loss {loss_name!r} are not supported: an "
            "operation may change their values. For masks, use a cross-entropy or Dice loss."
        )


def _infer_encoding(
    loss: Any, y: np.ndarray, outputs: Any, class_axis: int
) -> tuple[int, bool, bool, bool, Any]:
    """Return `output_count`, `is_sparse`, `is_independent`, `from_logits` and `ignore_class`."""
    output_count, column_count = (
        int(tensor.shape[class_axis]) if len(tensor.shape) > class_axis else 1
        for tensor in (outputs, y)
    )
    is_sparse, name = column_count == 1 and output_count > 1, losses.get_loss_name(loss)
    if column_count != output_count and not is_sparse:
        raise ValueError(
            f"The labels have {column_count} columns and the classifier has {output_count} "
            "outputs. Pass class indices or one column per output."
        )
    if "categorical" in name and output_count > 1 and is_sparse != ("sparse" in name):
        encoding, prefix = ("class indices", "sparse_") if is_sparse else ("one-hot", "")
        raise ValueError(
            f"The labels are {encoding}, which the loss does not accept. Use "
            f"{prefix}categorical_crossentropy."
        )
    from_logits = bool(losses.get_loss_setting(loss, "from_logits", False))
    if "crossentropy" in name and not from_logits and ops.convert_to_numpy(outputs).min() < 0:
        warnings.warn(
            "The classifier returns logits, and the loss expects probabilities. Compile with a "
            "loss object that has `from_logits=True`.",
            stacklevel=4,
        )
    # Whatever the loss declares, on TensorFlow it reads the input of a last softmax or sigmoid.
    from_logits = from_logits and private.get_cached_logits(outputs) is None
    is_multi_hot = not is_sparse and "categorical" not in name and y.sum(axis=-1).max() > 1.5
    is_independent = output_count == 1 or "binary" in name or bool(is_multi_hot)
    is_signed = "hinge" in name and not is_sparse  # hinge losses take -1 for 0
    ignore_class = -1 if is_signed else losses.get_loss_setting(loss, "ignore_class")
    return output_count, is_sparse, is_independent, from_logits, ignore_class


def _build_dummy_batch(task: Task, y: np.ndarray, output_shape: tuple) -> tuple[Any, Any]:
    """Return distinct targets that are encoded like `y`, and probabilities of `output_shape`."""
    classes = np.arange(_DUMMY_SAMPLE_COUNT) % task.class_count
    y_true = classes if y[0].size == 1 else np.eye(task.class_count)[classes]
    y_true = y_true.reshape(-1, *y.shape[1:]).astype("float32" if y.dtype.kind == "f" else "int32")
    y_pred = np.random.default_rng(0).dirichlet(np.ones(max(task.class_count, 2)), len(classes))
    y_pred = y_pred[:, : int(np.prod(output_shape))].reshape(-1, *output_shape)
    return y_true, y_pred.astype("float32")
