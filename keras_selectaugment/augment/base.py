"""`Augmentation`, the base class that turns a pure function of a batch into a Keras layer."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
from keras import ops

from keras_selectaugment.augment import inputs, layouts, pixel_range, range_check
from keras_selectaugment.augment.functional.coordinates import BOX_FORMATS, Coordinates
from keras_selectaugment.augment.inputs import COORDINATE_KEYS, MASKS, Entries
from keras_selectaugment.augment.pixel_range import UINT8_RANGE, ValueRange, normalize_value_range
from keras_selectaugment.augment.targets import Augmented as Augmented
from keras_selectaugment.augment.targets import Geometry, Targets, move_targets
from keras_selectaugment.augment.targets import labels_kept as labels_kept
from keras_selectaugment.augment.validation import check_choice, check_flip_pairs, check_number
from keras_selectaugment.backend import host, kernels, private
from keras_selectaugment.rng import Tensor, fold, uniform

register = keras.saving.register_keras_serializable(package="keras_selectaugment")


def accepts_uint8[Transform: Callable[..., Any]](transform: Transform) -> Transform:
    """Mark a `transform` that is faster on uint8 images. An override is not marked."""
    transform.accepts_uint8 = True  # type: ignore[attr-defined]
    return transform


class Augmentation(keras.layers.Layer):
    """Base class of random augmentations that are sampled independently for each image.

    A subclass implements `transform`. The base class handles layouts, labels, input checks, seeds
    and compilation.

    Args:
        value_range: `(min, max)` pixel values, or two sequences with a value for each channel.
            Defaults to the range of the enclosing `SelectAugment`, or else to `(0, 255)`.
        seed: An integer. The same seed gives the same augmentations on every backend.
        data_format: "channels_last" or "channels_first". Defaults to Keras's setting.
        probability: The probability that an image is augmented.
        bounding_box_format: A format of `keras.utils.bounding_boxes`, such as "rel_xyxy".
        flip_pairs: Pairs of indices of keypoints that a flip swaps, such as the two eyes.

    Call arguments:
        data: An image, a batch, a tuple `(images, labels)`, or a dict with the key "images" and
            optionally "labels", "segmentation_masks", "keypoints" of shape `(B, K, 2)` in pixels,
            and "bounding_boxes": `{"boxes": (B, N, 4), "labels": (B, N)}`, padded with label -1.
        labels: The labels, if `data` is an image or a batch.
        training: Whether to augment. Defaults to True, except inside a model that has weights.

    Returns:
        The structure of the input, with images in the layer's compute dtype.
    """

    needs_value_range = True  # whether the result depends on `value_range`, which is then checked
    mixes_labels = False
    reads_classes = False  # whether `transform` takes the labels as int32 `(B, n)` `classes`
    num_classes: int | None = None
    output_size: tuple[int, int] | None = None  # (height, width), if the layer sets them
    compiles_unknown_sizes = True  # if True, XLA compiles once for each image size in a stream
    uses_xla = True
    target_requirement = (  # ends the error for targets that the layer cannot transform
        "its `transform` must return `Augmented.geometry` or, for masks alone, have the parameter "
        "`masks=None` and return them in `Augmented.masks`."
    )

    def __init__(
        self,
        value_range: ValueRange | None = None,
        seed: int | None = None,
        data_format: str | None = None,
        probability: float = 1.0,
        bounding_box_format: str = "xyxy",
        flip_pairs: Sequence[tuple[int, int]] = (),
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.value_range = None if value_range is None else normalize_value_range(value_range)
        self.seed = seed
        data_format = data_format or keras.config.image_data_format()
        self.data_format = check_choice("data_format", data_format, layouts.DATA_FORMATS)
        self.probability = check_number("probability", probability, 0, 1)
        check_choice("bounding_box_format", bounding_box_format, BOX_FORMATS)
        self.bounding_box_format = bounding_box_format
        self.flip_pairs = check_flip_pairs(flip_pairs)
        self.generator = keras.random.SeedGenerator(seed)
        self.range_check_state = range_check.RangeCheckState()
        # Inputs from tf.data may not be backend tensors, and labels must keep their precision.
        private.disable_input_conversion(self)
        self._get_compiled_function = functools.cache(self._compile)
        self.built = True

    def transform(
        self, images: Tensor, seed: Tensor, selected: Tensor, value_range: ValueRange
    ) -> Augmented:
        """Augment the selected samples of a batch. This must be a pure function.

        Masks, boxes and keypoints are moved by the result's `geometry`. Alternatively, a parameter
        `masks=None` receives `(B, H, W, K)` masks of any dtype, to return in `Augmented.masks`. A
        parameter `border=None` receives the `Border` that the targets need, and `targets` receives
        the `Targets`, for a layer that passes them to other layers.

        Args:
            images: float32 `(B, H, W, C)`.
            seed: int32 `(2,)`, the only source of randomness. See `rng.uniform`.
            selected: bool `(B,)`. The other samples must be returned unchanged.
            value_range: Two floats, or two tuples with a float for each channel.
        """
        raise NotImplementedError

    def at_inference(self, images: Tensor) -> Tensor:
        """Return float32 `(B, H, W, C)` images as they are at inference, at `output_size`."""
        return images

    def masks_at_inference(self, masks: Tensor) -> Tensor:
        """Return the `(B, H, W, K)` masks that match the result of `at_inference`."""
        return masks

    def geometry_at_inference(self, images: Tensor) -> Geometry | None:
        """Return how `at_inference` moves boxes and keypoints, or None if that is unknown."""
        return None if self.output_size else ()

    def augment_batch(
        self,
        images: Tensor,
        seed: Tensor,
        selected: Tensor,
        value_range: ValueRange,
        masks: Tensor = None,
        coordinates: Coordinates | None = None,
        **kwargs: Any,
    ) -> Augmented:
        """Transform a fraction `probability` of the `selected` samples, with their targets."""
        if self.probability < 1:
            is_sampled = uniform(fold(seed, -1), ops.shape(images)[:1]) < self.probability
            selected = ops.logical_and(selected, is_sampled)
        targets = Targets(masks, coordinates)
        if not targets.is_empty:
            optional = {"masks": masks, "targets": targets, "border": targets.border}
            parameters = inspect.signature(self.transform).parameters
            kwargs |= {name: value for name, value in optional.items() if name in parameters}
        result = self.transform(images, seed, selected, value_range, **kwargs)
        return self._move_targets(targets, result)

    def _move_targets(self, targets: Targets, result: Augmented) -> Augmented:
        """Return `result` with the `targets` of its input, unless it already has them."""
        moved = result.targets
        if moved.is_empty and result.geometry is not None:
            moved = move_targets(targets, result.geometry, result.images)
        if any(old is not None and new is None for old, new in zip(targets, moved, strict=True)):
            raise ValueError(
                f"The {type(self).__name__} layer {self.name!r} cannot transform "
                f"{targets.describe()}: {self.target_requirement}"
            )
        return result._replace(**moved._asdict(), geometry=None)

    def __call__(self, data: Any, *args: Any, **kwargs: Any) -> Any:
        inputs.check_ranks(data, *args[:1])
        # Keras rejects a mix of arrays and tensors, which a layer that keeps the labels returns.
        if keras.tree.is_nested(data) and any(map(ops.is_tensor, keras.tree.flatten(data))):
            data = keras.tree.map_structure(inputs.convert_numeric_array, data)
        return super().__call__(data, *args, **kwargs)

    def call(self, data: Any, labels: Any = None, training: bool | None = None) -> Any:
        if isinstance(labels, bool):
            raise TypeError("The second argument is `labels`. Pass training= as a keyword.")
        is_in_network = bool(private.get_entry_layer(self).weights)
        if training is None:
            # `model.export` also omits `training`, and an exported classifier must not augment.
            training = not is_in_network

        def process(entries: Entries) -> Entries:
            if entries.keys() & COORDINATE_KEYS:
                self._compute_specs(entries)  # checks their shapes
            is_stream = is_in_network or kernels.is_traced(entries["images"])
            train = functools.partial(self._run_training, is_stream)
            run = train if training else self._run_inference
            return host.call_with_tf_data_support(run, entries, self._compute_specs)

        return self._map_entries(process, data, labels)

    def compute_output_spec(self, data: Any, labels: Any = None, training: Any = None) -> Any:
        return self._map_entries(self._compute_specs, data, labels)

    def compute_output_shape(self, input_shape: Any) -> Any:
        data = keras.tree.map_shape_structure(keras.KerasTensor, input_shape)
        return keras.tree.map_structure(lambda x: x.shape, self.compute_output_spec(data))

    def get_config(self) -> dict[str, Any]:
        """Store each constructor argument of this package's classes, from its attribute."""
        package = __name__.rpartition(".")[0]
        classes = [cls for cls in type(self).__mro__[::-1] if cls.__module__.startswith(package)]
        names = [name for cls in classes for name in inspect.signature(cls).parameters]
        return super().get_config() | {n: getattr(self, n) for n in names if hasattr(self, n)}

    def _map_entries(self, fn: Callable[[Entries], Entries], data: Any, labels: Any) -> Any:
        """Apply `fn` to the entries that the layer reads, and restore the input structure."""
        if isinstance(data, Mapping):
            entries = inputs.select_entries(data, self.mixes_labels or self.reads_classes)
            return inputs.merge_entries(data, fn(entries))
        if isinstance(data, tuple):
            data, labels = data
        result = self._map_entries(fn, {"images": data, "labels": labels}, None)
        return result["images"] if labels is None else (result["images"], result["labels"])

    def _infer_axes(self, entries: Entries, key: str = "images") -> str:
        if key == MASKS:
            return inputs.infer_mask_axes(entries, self.data_format)
        return layouts.infer_axes(entries["images"].shape, self.data_format)

    def _get_label_batch(self, entries: Entries) -> Tensor:
        return entries["labels"] if "B" in self._infer_axes(entries) else entries["labels"][None]

    def _compute_specs(self, entries: Entries) -> Entries:
        batch_shape = tuple(entries["images"].shape[: int("B" in self._infer_axes(entries))])
        specs = inputs.compute_coordinate_specs(entries, batch_shape)
        for key in entries.keys() & {"images", MASKS}:
            sizes = dict(zip(self._infer_axes(entries, key), entries[key].shape, strict=True))
            sizes |= dict(zip("HW", self.output_size or (), strict=False))
            dtype = entries[key].dtype if key == MASKS else self.compute_dtype
            specs[key] = keras.KerasTensor(tuple(sizes.values()), dtype)
        if self.mixes_labels and "labels" in entries:
            shape = tuple(entries["labels"].shape)
            if self.num_classes is not None:
                shape = (*(shape[:1] if "B" in self._infer_axes(entries) else ()), self.num_classes)
            specs["labels"] = keras.KerasTensor(shape, "float32")
        return specs

    def _run_inference(self, entries: Entries) -> Entries:
        result = {key: entries[key] for key in entries.keys() & {"images", MASKS}}
        for key, values in result.items() if self.output_size else ():
            axes = self._infer_axes(entries, key)
            batch = layouts.to_batch(ops.convert_to_tensor(values), axes)
            if key == MASKS:
                batch = self.masks_at_inference(batch)
            else:
                batch = self.at_inference(ops.cast(batch, "float32"))
            result[key] = layouts.from_batch(batch, axes)
        if entries.keys() & COORDINATE_KEYS:
            tensors = (ops.convert_to_tensor(each["images"]) for each in (entries, result))
            before, after = (layouts.to_batch(x, self._infer_axes(entries)) for x in tensors)
            resized = labels_kept(after, geometry=self.geometry_at_inference(before))
            result |= inputs.transform_entries(
                lambda each: self._move_targets(Targets(None, each), resized), entries, before, self
            )[1]
        result["images"] = ops.cast(result["images"], self.compute_dtype)
        if self.mixes_labels and "labels" in entries:
            labels = ops.cast(self._get_label_batch(entries), "float32")
            if self.num_classes is not None:
                labels, _ = inputs.to_dense_labels(labels, self.num_classes)
            result["labels"] = labels if "B" in self._infer_axes(entries) else labels[0]
        return result

    def _run_training(self, is_stream: bool, entries: Entries) -> Entries:
        sizes = dict(zip(self._infer_axes(entries), entries["images"].shape, strict=True))
        if 0 in sizes.values():
            return self._run_inference(entries)
        # An explicit `value_range` is trusted for one dark batch, except in a direct call on
        # several images: that may be the only call, and an error there interrupts no training.
        is_single_image = sizes.get("B", 1) == 1
        allow_dark_batch = self.value_range is not None and (is_single_image or is_stream)
        has_known_size = None not in (sizes["H"], sizes["W"])
        xla = self.uses_xla and (self.compiles_unknown_sizes or has_known_size)
        run = self._get_compiled_function(kernels.is_on_single_cpu(), allow_dark_batch, xla)
        result, checks = run(entries, self.generator.next(), self.range_check_state.state.value)
        if "range_flags" in checks:
            self.range_check_state.record(checks["range_flags"])
            message = (
                f"The pixels do not fit value_range={self.value_range or (0, 255)} of "
                f"{type(self).__name__}. {range_check.VALUE_RANGE_HINT} If the first batch is only "
                "very dark, pass `value_range` explicitly or shuffle the data."
            )
            images = result["images"]
            images = kernels.guard(images, checks["finite"], range_check.NOT_FINITE_MESSAGE)
            result["images"] = kernels.guard(images, checks["range"], message)
        if "labels" in checks:
            message = (
                "Labels must be one-hot, binary, or class indices from 0 to `num_classes` - 1 to "
                f"be mixed. Received: num_classes={self.num_classes}"
            )
            result["labels"] = kernels.guard(result["labels"], checks["labels"], message)
        return result

    def _compile(self, is_on_cpu: bool, allow_dark_batch: bool, xla: bool) -> Callable:
        """Compile `_augment_entries`. `is_on_cpu` is a cache key: it changes the traced program."""
        return kernels.jit(functools.partial(self._augment_entries, allow_dark_batch), xla)

    def _augment_entries(
        self, allow_dark_batch: bool, entries: Entries, seed: Tensor, range_state: Tensor
    ) -> tuple[Entries, dict[str, Tensor]]:
        """Return the augmented entries, and the results of the checks of the inputs."""
        entries = {key: ops.convert_to_tensor(value) for key, value in entries.items()}
        axes = {key: self._infer_axes(entries, key) for key in entries.keys() & {"images", MASKS}}
        batches = {key: layouts.to_batch(entries[key], axes[key]) for key in axes}
        images, value_range = batches["images"], self.value_range or UINT8_RANGE
        is_uint8 = pixel_range.is_uint8(images, value_range)
        keeps_dtype = is_uint8 and hasattr(self.transform, "accepts_uint8")
        labels = self._get_label_batch(entries) if "labels" in entries else None
        counts = (None if labels is None else labels.shape[0], images.shape[0])
        if None not in counts and counts[0] != counts[1]:
            raise ValueError(f"Received {counts[0]} labels for {counts[1]} images.")

        pixels = images if keeps_dtype else pixel_range.to_float32(images)
        seed, selected = fold(ops.cast(seed, "int32"), 0), ops.ones(ops.shape(images)[:1], "bool")
        arguments = pixels, seed, selected, value_range, batches.get(MASKS)
        augment = functools.partial(self.augment_batch, *arguments)
        if labels is not None and self.reads_classes:
            augment = functools.partial(augment, classes=inputs.get_all_class_indices(labels))
        augmented, result = inputs.transform_entries(augment, entries, images, self)
        batches = {"images": ops.cast(augmented.images, self.compute_dtype), MASKS: augmented.masks}
        result |= {key: layouts.from_batch(batches[key], axes[key]) for key in axes}

        checks: dict[str, Tensor] = {}
        if self.needs_value_range and not is_uint8:
            checks = range_check.check_batch(images, value_range, range_state, allow_dark_batch)
        if self.mixes_labels and labels is not None:
            labels, checks["labels"] = inputs.to_dense_labels(labels, self.num_classes)
            weights = augmented.shares if len(labels.shape) == 1 else augmented.shares[..., None]
            labels = ops.sum(kernels.take(labels, augmented.sources) * weights, axis=1)
            result["labels"] = labels if "B" in axes["images"] else labels[0]
        return result, checks
