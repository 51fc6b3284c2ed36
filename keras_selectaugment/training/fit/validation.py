"""The subset of the validation data that a selector's monitor measures on."""

import math
import warnings
import zlib
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_selectaugment.backend import feeding
from keras_selectaugment.backend.kernels import map_tensors
from keras_selectaugment.selectors.adaptive.config import SLOT_COUNT
from keras_selectaugment.selectors.monitoring import RawBatch, Samples
from keras_selectaugment.tasks.base import Task
from keras_selectaugment.tasks.classification import Classification
from keras_selectaugment.training.fit.inputs import FitArguments, convert_to_array, is_stream

_MAX_BYTES = 2**27  # 220 float32 images of 224 pixels
_MIN_SAMPLE_COUNT = 32  # whatever their size


def sample_validation_data(
    fit_kwargs: FitArguments, copy_to_host: Callable[[Any], RawBatch]
) -> tuple[FitArguments, Samples | None]:
    """Return `fit_kwargs`, whose validation data still yields every batch, and a subset of it."""
    if fit_kwargs["validation_data"] is None:
        return fit_kwargs, None
    x, y, weights = keras.utils.unpack_x_y_sample_weight(fit_kwargs["validation_data"])
    if is_stream(x, y):
        first, stream = feeding.peek_batches(x, 1)
        if not first:
            return fit_kwargs, None
        batch = Samples.from_data(copy_to_host(first[0]))
        count = math.ceil(_compute_capacity(batch) / max(len(batch), 1))
        batches, stream = _sample_batches(stream, count, fit_kwargs["validation_steps"])
        samples = Samples.concatenate([Samples.from_data(copy_to_host(b)) for b in batches])
        fit_kwargs = fit_kwargs | {"validation_data": stream}
    else:
        data = tuple(map(convert_to_array, (x, y, weights)))
        samples = Samples.from_data(keras.tree.map_structure(convert_to_array, data))
    if not len(samples):
        return fit_kwargs, None
    indices = np.random.default_rng(0).permutation(len(samples))[: _compute_capacity(samples)]
    samples = samples.take(np.sort(indices))
    # In the order of a checksum, so that a sample of a shuffled stream has one id in every `fit`.
    pixels = max(keras.tree.flatten(samples.data[0]), key=np.size)
    order = np.argsort([zlib.crc32(image.tobytes()) for image in pixels], kind="stable")
    data = map_tensors(lambda a: a.astype("float32") if a.dtype == "float64" else a, samples.data)
    return fit_kwargs, Samples.from_data(map_tensors(lambda array: array[order], data))


def _compute_capacity(samples: Samples) -> int:
    sample_bytes = sum(a[:1].nbytes for a in keras.tree.flatten(samples.data) if a is not None)
    return int(np.clip(_MAX_BYTES // max(sample_bytes, 1), _MIN_SAMPLE_COUNT, SLOT_COUNT))


def _sample_batches(stream: Any, count: int, step_limit: int | None) -> tuple[list, Any]:
    """Return about `count` batches. They are spread over `stream`, which may be sorted by class."""
    if isinstance(stream, keras.utils.PyDataset) and (length := stream.num_batches):
        indices = np.linspace(0, min(length, step_limit or length) - 1, count)
        return [stream[index] for index in np.unique(indices.round()).astype(int).tolist()], stream
    if hasattr(stream, "shard") and (length := int(stream.cardinality())) > 0:
        length = min(length, step_limit or length)
        return list(stream.take(length).shard(math.ceil(length / count), 0)), stream
    return feeding.peek_batches(stream, min(count, step_limit or count))


def is_split_representative(task: Task, y: Any, validation_y: Any) -> bool:
    """Warn, and return False, if `validation_split` cut arrays that are sorted by class."""
    if not isinstance(task, Classification) or task.is_multi_label:
        return True
    labels = (task.get_class_indices(convert_to_array(each)) for each in (y, validation_y))
    classes = [ops.convert_to_numpy(each).ravel() for each in labels]
    training, validation = (np.bincount(c[c >= 0], minlength=task.class_count) for c in classes)
    # In a shuffled split, each class's validation count is binomial.
    fraction, totals = validation.sum() / (training.sum() + validation.sum()), training + validation
    expected = totals * fraction
    is_uneven = np.abs(validation - expected) > 5 * np.sqrt(expected * (1 - fraction)) + 2
    if is_uneven.any():
        names = ", ".join(map(str, np.flatnonzero(validation > 1.1 * expected)[:10]))
        warnings.warn(
            "`validation_split` takes the last samples, and these arrays are sorted by class: the "
            f"validation data consists mostly of the classes {names}, which training lacks or has "
            "too few of. Shuffle `x` and `y` first. Overfitting and harm are measured on held-out "
            "training samples instead.",
            stacklevel=5,
        )
    return not is_uneven.any()
