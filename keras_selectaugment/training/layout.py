"""Which input of a classifier holds the images, and the order of their axes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_selectaugment.augment.base import Augmented
from keras_selectaugment.augment.layouts import from_batch, infer_axes, to_batch
from keras_selectaugment.backend.private import flatten_layers
from keras_selectaugment.rng import Tensor
from keras_selectaugment.tasks.base import blend_samples

_DUMMY_SIZE = 256  # replaces a height or a width that is not known yet


class InputSpec(NamedTuple):
    """An input of the classifier other than the images."""

    path: tuple
    shape: tuple[int | None, ...]  # without the batch axis
    is_aligned: bool  # whether it is `(batch, H, W)` at the images' size, and so moves with them


class Layout(NamedTuple):
    """One image as `fit` receives it. Augmentations take the canonical `(batch, H, W, C)`."""

    shape: tuple[int, ...]
    channels_first: bool
    path: tuple = ()  # the key or the index of the images, if the inputs are a dict or a list
    other_inputs: tuple[InputSpec, ...] = ()

    @property
    def axes(self) -> str:
        return "BHW" if len(self.shape) == 2 else "BCHW" if self.channels_first else "BHWC"

    @property
    def canonical_shape(self) -> tuple[int, ...]:
        sizes = dict(zip(self.axes[1:], self.shape, strict=True))
        return tuple(sizes.get(axis, 1) for axis in "HWC")

    def to_canonical(self, images: Tensor) -> Tensor:
        return to_batch(ops.cast(images, "float32"), self.axes)

    def from_canonical(self, images: Tensor) -> Tensor:
        has_new_channels = self.axes == "BHW" and images.shape[-1] != 1  # a layer added them
        return from_batch(images, "BHWC" if has_new_channels else self.axes)

    def get_images(self, x: Any) -> Any:
        return get_entry(x, self.path)

    def build_inputs(self, images: Any, build_other: Callable[[InputSpec], Any]) -> Any:
        """Return the classifier's inputs: `images`, and `build_other(spec)` for each other one."""
        entries = {spec.path: build_other(spec) for spec in self.other_inputs}
        return _build_structure(entries | {self.path: images})

    def pack_inputs(self, images: Any, x: Any) -> Any:
        """Return the result of `select_inputs` with the images replaced."""
        return self.build_inputs(images, lambda spec: get_entry(x, spec.path))

    def select_inputs(self, x: Any) -> Any:
        """Return the entries of `x` that the classifier reads."""
        return self.pack_inputs(self.get_images(x), x)

    def pack_augmented(self, augmented: Augmented, x: Any) -> Any:
        """Return the inputs for `augmented`. The others are moved or mixed as its images were.

        The aligned inputs are the last channels of `augmented.masks`.
        """
        aligned = [spec for spec in self.other_inputs if spec.is_aligned]

        def mix_input(spec: InputSpec) -> Tensor:
            tensor = get_entry(x, spec.path)
            if spec.is_aligned:
                channel = aligned.index(spec) - len(aligned)
                return ops.cast(augmented.masks[..., channel], tensor.dtype)
            if augmented.sources.shape[1] == 1:
                return tensor
            if not keras.backend.is_float_dtype(tensor.dtype):
                raise ValueError(
                    f"The input {list(spec.path)} has dtype {tensor.dtype}, so it cannot be mixed. "
                    "Use an `augmentation` that does not mix, such as 'auto'."
                )
            return blend_samples(tensor, augmented.sources, augmented.shares)

        return self.build_inputs(self.from_canonical(augmented.images), mix_input)

    @property
    def input_shape(self) -> Any:
        """The argument of `build`."""
        return self.build_inputs((None, *self.shape), lambda spec: (None, *spec.shape))


def _build_structure(entries: dict[tuple, Any]) -> Any:
    """Return the nested dicts and lists that have these values at these paths."""
    if () in entries:
        return entries[()]
    children = {
        key: _build_structure({path[1:]: v for path, v in entries.items() if path[0] == key})
        for key in sorted({path[0] for path in entries})
    }
    return children if isinstance(next(iter(children)), str) else list(children.values())


def get_entry(x: Any, path: tuple) -> Any:
    """Return the entry of `x` at `path`, or `x` itself if it is not nested."""
    for key in path:
        x = x[key] if keras.tree.is_nested(x) else x
    return x


def _find_input_paths(classifier: keras.Model, x: Any) -> list[tuple]:
    """Return the paths in `x`, without the keys of a dict that a Functional model ignores."""
    paths = [tuple(path) for path, entry in keras.tree.flatten_with_path(x) if entry is not None]
    declared = getattr(classifier, "input", None)
    if not isinstance(declared, dict):
        declared = {tensor.name for tensor in getattr(classifier, "inputs", None) or []}
    if isinstance(x, dict) and declared and set(declared) <= set(x):
        return [path for path in paths if path[0] in declared]
    return paths


def find_image_path(classifier: keras.Model, x: Any) -> tuple:
    """Return the path to the only input in `x` of rank 4 or, if there is none, of rank 3."""
    paths = _find_input_paths(classifier, x)
    if len(paths) == 1:
        return paths[0]
    shapes = {path: tuple(np.shape(get_entry(x, path))) for path in paths}
    for rank in (4, 3):
        if candidates := [path for path in paths if len(shapes[path]) == rank]:
            break
    if len(candidates) != 1:
        raise ValueError(
            f"Exactly one input must be a batch of images, but {len(candidates)} of {len(paths)} "
            f"are. Received shapes: {list(shapes.values())[:8]}. Stack a list of images into one "
            "array, and concatenate aligned images as channels."
        )
    return candidates[0]


def infer_layout(classifier: keras.Model, x: Any) -> Layout:
    """Return the layout of `x`. If its shape is ambiguous, the classifier's layers decide."""
    path = find_image_path(classifier, x)
    batch_shape = tuple(get_entry(x, path).shape)
    shape = tuple(size if isinstance(size, int) else _DUMMY_SIZE for size in batch_shape[1:])
    formats = [getattr(layer, "data_format", None) for layer in flatten_layers(classifier)]
    axes = infer_axes((None, *shape), None, default=next(filter(None, formats), None))
    size = tuple(batch_shape[axes.index(axis)] for axis in "HW")
    shapes = {p: tuple(get_entry(x, p).shape)[1:] for p in _find_input_paths(classifier, x)}
    other_inputs = tuple(InputSpec(p, s, s == size) for p, s in shapes.items() if p != path)
    return Layout(shape, axes == "BCHW", path, other_inputs)


def infer_layout_from_shapes(classifier: keras.Model, input_shape: Any) -> Layout:
    return infer_layout(classifier, keras.tree.map_shape_structure(keras.KerasTensor, input_shape))
