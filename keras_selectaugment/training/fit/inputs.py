"""The arguments of one call of `fit`, as a dictionary by name."""

import copy
import inspect
import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_selectaugment.backend import feeding
from keras_selectaugment.backend.kernels import map_tensors
from keras_selectaugment.training.layout import find_image_path, get_entry
from keras_selectaugment.training.shuffling import Shuffler

type FitArguments = dict[str, Any]

_PEEKED_BATCH_COUNT = 4  # of a stream, that are checked before training


def convert_to_array(value: Any, keep_tensors: bool = False) -> Any:
    """Return tensors, lists of numbers and pandas objects as NumPy arrays, also inside a nest."""
    if ops.is_tensor(value):
        return value if keep_tensors else ops.convert_to_numpy(value)
    if isinstance(value, dict):
        return {key: convert_to_array(entry, keep_tensors) for key, entry in value.items()}
    if isinstance(value, list | tuple) and any(getattr(v, "shape", ()) != () for v in value[:1]):
        return tuple(convert_to_array(entry, keep_tensors) for entry in value)
    return np.asarray(value) if isinstance(value, list) or hasattr(value, "__array__") else value


def bind_arguments(fit: Callable, args: tuple, kwargs: dict) -> FitArguments:
    """Return every argument of `fit(*args, **kwargs)` by name, including the defaults."""
    bound = inspect.signature(fit).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound.arguments


def get_callbacks(fit_kwargs: FitArguments) -> list[keras.callbacks.Callback]:
    callbacks = fit_kwargs["callbacks"]
    if isinstance(callbacks, keras.callbacks.CallbackList):
        return callbacks.callbacks
    return keras.tree.flatten(callbacks or [])


def replace_callbacks(fit_kwargs: FitArguments, callbacks: list) -> FitArguments:
    """Return `fit_kwargs` with other `callbacks`, in a copy of the user's `CallbackList` if any."""
    if not isinstance(fit_kwargs["callbacks"], keras.callbacks.CallbackList):
        return fit_kwargs | {"callbacks": callbacks}
    callback_list = copy.copy(fit_kwargs["callbacks"])
    callback_list.callbacks = callbacks
    return fit_kwargs | {"callbacks": callback_list}


def is_stream(x: Any, y: Any) -> bool:
    return y is None and not keras.tree.is_nested(x) and not hasattr(x, "shape")


def check_structure(images: Any, y: Any) -> None:
    """Raise `ValueError` unless `images` can be a batch of images, and `y` their targets."""
    if y is None:
        raise ValueError(
            "SelectAugment needs labels: pass x and y, or batches of (x, y). Without labels, apply "
            "a layer from `ksa.augment` to the data instead."
        )
    if not hasattr(images, "shape"):
        raise ValueError(f"x must hold an array of images. Received: {type(images).__name__}")
    for targets in keras.tree.flatten(y):
        dtype = str(getattr(targets, "dtype", ""))
        if any(kind in dtype for kind in ("str", "object", "<U", "|S", "bytes")):
            raise ValueError(
                "The labels are text. Convert them to class indices from 0, for example with "
                "np.unique(y, return_inverse=True) or keras.layers.StringLookup, or to one-hot."
            )
    if getattr(images.shape, "rank", 0) is None:
        return
    if len(images.shape) not in (3, 4):
        raise ValueError(
            f"x has shape {tuple(images.shape)}, which is not a batch of images. Expected (batch, "
            "height, width), (batch, height, width, channels) or (batch, channels, height, width)."
        )
    if images.shape[0] == 0:
        raise ValueError("x holds no images.")


def check_declared_structure(classifier: keras.Model, x: Any, y: Any) -> None:
    """Check the shapes and dtypes of arrays, or those that a stream declares."""
    if hasattr(x, "element_spec"):
        x, y, _ = keras.utils.unpack_x_y_sample_weight(x.element_spec)
    elif is_stream(x, y):
        return
    shapes = [getattr(entry, "shape", None) for entry in keras.tree.flatten(x)]
    if len(shapes) > 1 and any(getattr(shape, "rank", 0) is None for shape in shapes):
        return  # only the first batch can tell which input holds the images
    images = x if y is None else get_entry(x, find_image_path(classifier, x))
    check_structure(images, convert_to_array(y))


def apply_validation_split(fit_kwargs: FitArguments) -> FitArguments:
    """Return `fit_kwargs` with `validation_split` replaced by `validation_data`."""
    fraction, keys = fit_kwargs["validation_split"], ("x", "y", "sample_weight")
    if not fraction or fit_kwargs["validation_data"] is not None:
        return fit_kwargs
    arrays = tuple(convert_to_array(fit_kwargs[key], keep_tensors=True) for key in keys)
    sample_count = keras.tree.flatten(arrays)[0].shape[0]
    training_count = math.floor(sample_count * (1.0 - fraction))
    if not 0 < training_count < sample_count:
        raise ValueError(
            f"`validation_split` must leave at least one of the {sample_count} samples for "
            f"training and one for validation. Received: validation_split={fraction}"
        )
    training = map_tensors(lambda array: array[:training_count], arrays)
    validation = map_tensors(lambda array: array[training_count:], arrays)
    split = {"validation_data": validation, "validation_split": 0.0}
    return fit_kwargs | split | dict(zip(keys, training, strict=True))


def peek_validation_batches(fit_kwargs: FitArguments) -> tuple[FitArguments, list[tuple]]:
    """Return `fit_kwargs`, and the first validation batches as `(x, y)`. Arrays are one batch."""
    data = fit_kwargs["validation_data"]
    if data is None:
        return fit_kwargs, []
    x, y, _ = keras.utils.unpack_x_y_sample_weight(data)
    if not is_stream(x, y):
        return fit_kwargs, [(x, y)]
    batches, stream = peek_stream(x)
    return fit_kwargs | {"validation_data": stream}, batches


def peek_stream(stream: Any) -> tuple[list[tuple], Any]:
    """Return the first batches as `(x, y)`, and a stream that still begins with them."""
    batches, stream = feeding.peek_batches(stream, _PEEKED_BATCH_COUNT)
    return [keras.utils.unpack_x_y_sample_weight(batch)[:2] for batch in batches], stream


def _compute_sample_weights(y: np.ndarray, class_weight: dict) -> np.ndarray:
    """Return the weight of each sample's class, as Keras does: 1 if `class_weight` lacks it."""
    try:
        weights = {int(label): weight for label, weight in class_weight.items()}
    except (AttributeError, TypeError, ValueError) as error:
        raise ValueError(
            f"`class_weight` must map class indices to weights. Received: {class_weight=}"
        ) from error
    y = y.reshape(len(y), -1)
    labels = y.argmax(axis=1) if y.shape[1] > 1 else np.round(y[:, 0])
    return np.array([weights.get(label, 1.0) for label in labels.tolist()], keras.config.floatx())


def shuffle_arrays(fit_kwargs: FitArguments, seed: int) -> tuple[FitArguments, Shuffler | None]:
    """Return `fit_kwargs` with shuffled arrays replaced by a stream, and its shuffler."""
    x, y, weights = fit_kwargs["x"], fit_kwargs["y"], fit_kwargs["sample_weight"]
    class_weight, shuffle = fit_kwargs["class_weight"], fit_kwargs["shuffle"]
    has_both_weights = weights is not None and class_weight is not None
    needs_static_shapes = feeding.needs_static_batch_size()
    is_shuffled = bool(shuffle) and shuffle != "batch"
    if y is None or not (is_shuffled or needs_static_shapes) or has_both_weights:
        return fit_kwargs, None
    y, weights = convert_to_array(y), convert_to_array(weights)
    if class_weight is not None:
        if keras.tree.is_nested(y) or y.ndim > 2:
            return fit_kwargs, None  # Keras raises the error
        weights = _compute_sample_weights(y, class_weight)
    x = convert_to_array(x, keep_tensors=True)
    arrays = (x, y) if weights is None else (x, y, weights)
    sample_count, *other_counts = {array.shape[0] for array in keras.tree.flatten(arrays)}
    if other_counts:
        return fit_kwargs, None  # Keras raises the error
    steps = fit_kwargs["steps_per_epoch"]
    batch_size = fit_kwargs["batch_size"] or (math.ceil(sample_count / steps) if steps else 32)
    options = {"fill_remainder": needs_static_shapes, "shuffle": is_shuffled}
    shuffler = Shuffler(sample_count, batch_size, seed, steps, **options)
    static_size = batch_size if needs_static_shapes or not sample_count % batch_size else None
    steps, get_indices = len(shuffler), shuffler.get_batch_indices
    stream = feeding.build_batch_stream(arrays, get_indices, steps, static_size)
    consumed = dict.fromkeys(["y", "sample_weight", "class_weight", "steps_per_epoch"])
    return fit_kwargs | consumed | {"x": stream, "shuffle": False}, shuffler
