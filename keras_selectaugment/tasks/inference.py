"""Which task a loss, a batch of targets and the network's outputs describe."""

import dataclasses
import re
from typing import Any

import keras
import numpy as np

from keras_selectaugment.augment.adapters.introspection import call_or_error
from keras_selectaugment.augment.tuned.sampling import GEOMETRIC_OPERATIONS
from keras_selectaugment.augment.validation import build_argument_error
from keras_selectaugment.tasks import losses
from keras_selectaugment.tasks.base import OutputSample, Task
from keras_selectaugment.tasks.boxes import DETECTOR_MESSAGE
from keras_selectaugment.tasks.classification import Classification, LabelTask
from keras_selectaugment.tasks.dense_regression import DenseRegression
from keras_selectaugment.tasks.embedding import Embedding
from keras_selectaugment.tasks.multi_head import Head, MultiHead, get_head_entry
from keras_selectaugment.tasks.regression import Regression
from keras_selectaugment.tasks.segmentation import Segmentation
from keras_selectaugment.tasks.unknown import Unknown

_DUMMY_SAMPLE_COUNT = 4
_MIN_MAP_SIZE = 64  # so many soft or multi-hot labels may be a flattened map of 8 x 8 cells
_MAX_COORDINATE_COUNT = 6  # of the last axis of targets that are read as a list of numbers
_VOID_LABELS = 255, -1  # those with which binary masks conventionally mark unlabeled pixels
# Matched against the lower-case name of the loss.
_REGRESSION_LOSS = r"^(mse|mae|mape|msle)$|mean_?(squared|absolute)|huber|log_?cosh|poisson|cosine"
_CLASSIFICATION_LOSS = r"entropy|hinge|focal|kl_?d|dice|tversky"
_COORDINATE_KEYS = {"boxes", "bounding_boxes", "keypoints"}

type Declaration = Task | dict[str, Task] | None


def check_declaration(task: Any) -> Declaration:
    """Return the `task` argument of `SelectAugment`, or raise a ValueError."""
    tasks = task.values() if isinstance(task, dict) else [task]
    if task is not None and not all(isinstance(each, Task) for each in tasks):
        expected = "an object such as ksa.tasks.Keypoints(), or a dict of them by output name"
        raise build_argument_error("task", expected, task)
    return dict(task) if isinstance(task, dict) else task


def infer_task(
    model: keras.Model, y: Any, outputs: Any, image_size: tuple, declared: Declaration = None
) -> Task:
    """Return the task, or raise `ValueError` if `y` does not fit `outputs` or the loss.

    `outputs` are those of `model` for the first few samples of the NumPy targets `y`. Only the
    tasks of the outputs that `declared` omits are inferred.
    """
    loss, names = getattr(model, "loss", None), _get_output_names(model, outputs)
    if isinstance(declared, dict) and not declared.keys() <= set(names):
        raise build_argument_error("task", f"a dict with keys among the outputs {names}", declared)
    if not (keras.tree.is_nested(outputs) or keras.tree.is_nested(y)):
        sample = OutputSample(keras.tree.flatten(loss)[0], y, outputs, image_size)
        return _resolve_task(sample, get_head_entry(declared, names[0], 0))
    heads, keys = [], {key for path, _ in keras.tree.flatten_with_path(y) for key in path}
    for position, name in enumerate(names):
        entries = (get_head_entry(each, name, position) for each in (loss, y, outputs, declared))
        head_loss, head_y, head_outputs, head_task = entries
        if isinstance(head_y, np.ndarray) and (head_loss is not None or loss is None):
            first_loss = keras.tree.flatten(head_loss)[0]
            sample = OutputSample(first_loss, head_y, head_outputs, image_size)
            heads.append(Head(name, position, _resolve_task(sample, head_task)))
    if unmatched := keys & _COORDINATE_KEYS - {head.name for head in heads}:
        raise ValueError(f"The targets {sorted(unmatched)} match no output. {DETECTOR_MESSAGE}")
    if not heads:
        raise ValueError(
            f"No target matches an output of the classifier. The targets have the keys {keys}, "
            f"and the outputs are named {names}."
        )
    tasks = [head.task for head in heads]
    head_losses = (get_head_entry(loss, head.name, head.position) for head in heads)
    reductions = (losses.get_loss_setting(each, "reduction") for each in head_losses)
    is_per_sample = all(task.loss_kind == "per_sample" for task in tasks)
    is_separable = is_per_sample and "mean_with_sample_weight" not in reductions
    return MultiHead(
        tuple(heads),
        loss_kind="per_sample" if is_separable else "batch",
        can_mix=is_separable and all(task.can_mix for task in tasks),
        needs_evidence=any(task.needs_evidence for task in tasks),
        unsafe_operations=sum((task.unsafe_operations for task in tasks), ()),
        has_pixel_targets=any(task.has_pixel_targets for task in tasks),
        needs_clean_outputs=any(task.needs_clean_outputs for task in tasks),
    )


def describe_inference(task: Task, declared: Declaration) -> str:
    """Return the phrase that describes what `declared` omits of `task`, which may be empty."""
    if isinstance(task, MultiHead) and isinstance(declared, dict):
        heads = tuple(head for head in task.heads if head.name not in declared)
        return dataclasses.replace(task, heads=heads).describe()
    return "" if declared else task.describe()


def _get_output_names(model: keras.Model, outputs: Any) -> list[str]:
    paths = [path for path, _ in keras.tree.flatten_with_path(outputs)]
    if isinstance(outputs, dict):
        return [path[0] for path in paths]
    return list(getattr(model, "output_names", None) or map(str, range(len(paths))))


def _resolve_task(sample: OutputSample, declared: Task | None) -> Task:
    task = (declared or _guess_task(sample)).resolve(sample)
    if declared is None and not _is_unambiguous(task, sample):
        task = dataclasses.replace(task, needs_evidence=True, can_mix=False)
        if not task.has_pixel_targets and sample.y[0].size % np.prod(sample.image_size) == 0:
            task = dataclasses.replace(task, unsafe_operations=GEOMETRIC_OPERATIONS)  # a flat map
    task.check_targets(sample.y)
    if len(sample.output_shape) > 1 and not task.has_pixel_targets:
        return dataclasses.replace(task, loss_kind="batch")  # sample weights would not broadcast
    if not task.has_custom_loss or task.loss_kind == "batch":
        return task
    dummy_batch = _build_dummy_batch(task, sample.y, sample.output_shape)
    loss_kind = call_or_error(losses.infer_loss_kind, sample.loss, *dummy_batch)
    loss_kind = "batch" if isinstance(loss_kind, Exception) else loss_kind
    is_sparse = isinstance(task, Classification) and task.is_sparse
    can_mix = task.can_mix and not (is_sparse and loss_kind == "batch")
    return dataclasses.replace(task, loss_kind=loss_kind, can_mix=can_mix)


def _guess_task(sample: OutputSample) -> Task:
    """Under one of Keras's losses, labels that do not fit are an error, which `resolve` raises."""
    y, shape, is_builtin = sample.y, sample.output_shape, sample.has_builtin_loss
    if sample.has_image_size:
        return _guess_pixel_task(sample)
    is_regression = sample.has_equal_sizes and _is_regression(sample.loss_name, y)
    if y.ndim > 2 or len(shape) > 1:
        is_list = len(shape) <= 2 and y.shape[-1] <= _MAX_COORDINATE_COUNT
        return Regression() if is_regression and is_list else Unknown()
    if is_regression:
        return Regression()
    is_known_loss = is_builtin and re.search(_CLASSIFICATION_LOSS, sample.loss_name)
    may_compare = y[0].size == 1 and not (sample.has_equal_sizes or is_known_loss)
    if may_compare and call_or_error(losses.compares_samples, sample.loss, y, *shape) is True:
        return Embedding()
    return Classification() if is_builtin or _are_labels(sample, class_axis=1) else Unknown()


def _guess_pixel_task(sample: OutputSample) -> Task:
    y, name = sample.y, sample.loss_name
    if not re.search(_REGRESSION_LOSS, name):
        if sample.loss is not None and sample.has_builtin_loss:
            return Segmentation()
        if not sample.has_equal_sizes:
            return Segmentation() if _are_labels(sample, class_axis=3) else Unknown()
        other_values = y[(y != 0) & (y != 1)]
        is_classification = re.search(_CLASSIFICATION_LOSS, name) and _are_labels(sample, 3)
        if is_classification or not other_values.size:
            return Segmentation()
        if other_values[0] in _VOID_LABELS and np.ptp(other_values) == 0 and (y == 1).any():
            return Segmentation(ignore_class=int(other_values[0]))
    return DenseRegression() if sample.has_equal_sizes else Unknown()


def _are_labels(sample: OutputSample, class_axis: int) -> bool:
    """Return whether the targets are weights, or indices with at most one value out of range."""
    y, (output_count, column_count) = sample.y, sample.count_columns(class_axis)
    if column_count == output_count:
        return bool(y.min() >= 0 and y.max() <= 1 + 1e-3)
    is_out_of_range = (y < 0) | (y >= output_count)
    return column_count == 1 and not (y % 1).any() and len(np.unique(y[is_out_of_range])) <= 1


def _is_unambiguous(task: Task, sample: OutputSample) -> bool:
    """Return whether the targets are plainly classes or masks."""
    if not isinstance(task, LabelTask):
        return False
    y, void = sample.y, task.ignore_class or 0
    is_hard = task.is_sparse or bool(((y == 0) | (y == 1) | (y == void)).all())
    if isinstance(task, Segmentation):
        return is_hard
    is_small = task.output_count < _MIN_MAP_SIZE
    if task.is_independent:
        return is_hard and is_small
    return (is_hard or is_small) and task.output_count != np.prod(sample.image_size)


def _is_regression(loss_name: str, y: np.ndarray) -> bool:
    """For a loss of unknown name: whether `y` is neither 0 or 1, nor a distribution."""
    if re.search(_REGRESSION_LOSS, loss_name):
        return True
    if re.search(_CLASSIFICATION_LOSS, loss_name):
        return False
    columns = y.reshape(len(y), -1)
    is_distribution = columns.min() >= 0 and np.allclose(columns.sum(axis=1), 1, atol=0.01)
    return not (is_distribution or np.isin(y, (0, 1)).all())


def _build_dummy_batch(task: Task, y: np.ndarray, output_shape: tuple) -> tuple[Any, Any]:
    """Return distinct targets that are encoded like `y`, and probabilities of `output_shape`."""
    classes = np.arange(_DUMMY_SAMPLE_COUNT) % task.class_count
    y_true = classes if y[0].size == 1 else np.eye(task.class_count)[classes]
    y_true = y_true.reshape(-1, *y.shape[1:]).astype("float32" if y.dtype.kind == "f" else "int32")
    y_pred = np.random.default_rng(0).dirichlet(np.ones(max(task.class_count, 2)), len(classes))
    y_pred = y_pred[:, : int(np.prod(output_shape))].reshape(-1, *output_shape)
    return y_true, y_pred.astype("float32")
