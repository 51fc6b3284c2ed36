"""The user's augmentations as pure functions of a batch and a seed: one layer, and a pool."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_selectaugment import rng
from keras_selectaugment.augment.adapters import chains
from keras_selectaugment.augment.adapters.chains import Chain, Stage, describe_layer
from keras_selectaugment.augment.adapters.function import check_weights
from keras_selectaugment.augment.adapters.introspection import call_or_error
from keras_selectaugment.augment.base import Augmentation, Augmented, labels_kept
from keras_selectaugment.augment.choice import RandomChoice
from keras_selectaugment.augment.layouts import from_batch, to_batch
from keras_selectaugment.augment.targets import NO_TARGETS, Targets, compose_mixing, merge_batches
from keras_selectaugment.backend import kernels
from keras_selectaugment.backend.batch_sizes import jit_padded
from keras_selectaugment.rng import Tensor

_DRY_RUN_BATCH_SIZE = 8
_MAX_SOURCES = 4  # read from a third-party layer: enough for a mosaic, or for two mixings
_SEEDS_PER_MEMBER = 1000  # more than the number of stages of any chain


class LayerAdapter:
    """Runs a third-party layer on all samples, and reads from its labels which samples it mixed."""

    def __init__(self, stage: Stage) -> None:
        self.stage, layer, shape = stage, stage.layer, stage.input_spec.shape
        self._call_traced = kernels.convert_control_flow(self._call_layer)
        self.runs_user_code = chains.is_user_defined(layer)
        self._recorded_errors: list[str] = []
        self.output_shape = tuple(stage.at_inference(ops.zeros((1, *shape))).shape[1:])
        # With a bare tensor, the mixing layers of Keras and KerasCV would not mix the labels.
        self.takes_dict = any(hasattr(layer, m) for m in ("transform_labels", "augment_label"))
        result = first_result = call_or_error(self._build_layer)
        if isinstance(result, Exception) and not self.takes_dict:
            self.takes_dict = True  # a user's layer may accept only a dict
            result = call_or_error(self._build_layer)
        if isinstance(result, Exception):
            assert isinstance(first_result, Exception)
            raise ValueError(
                f"{describe_layer(layer)} failed on a batch of images of shape {shape} "
                f"on the {keras.backend.backend()} backend: {first_result}"
            ) from first_result
        check_weights(layer, "augmentation")
        if tuple(result.images.shape[1:]) != self.output_shape:
            raise ValueError(
                f"{describe_layer(layer)} returns images of shape {tuple(result.images.shape[1:])} "
                f"in training and {self.output_shape} at inference. Augmented and clean samples "
                "share a batch, so move that change into the input pipeline or the classifier."
            )
        self._check_finite(ops.zeros((1, *shape)), result.images)
        self.mixes_labels = float(ops.min(ops.max(result.shares, axis=1))) < 1

    def __call__(self, images: Tensor, *args: Any) -> Augmented:
        """Call `_augment`, and check that its pixels are finite."""
        result = self._augment(images, *args)
        return result._replace(images=self._check_finite(images, result.images))

    def dry_run(self, images: np.ndarray | None = None, seed_offset: int = 0) -> Augmented:
        """Run the layer on the first of `images`, or on dummy images."""
        return self._augment(*self._build_arguments(images, seed_offset))

    def raise_recorded_error(self) -> None:
        """Raise the error that a compiled JAX step has recorded since the last call, if any."""
        if self._recorded_errors:
            message = self._recorded_errors[0]
            self._recorded_errors.clear()
            raise ValueError(message)

    def supports_xla(self) -> bool:
        """Return whether the layer may be compiled by TensorFlow's XLA.

        A user's code never is: XLA computes wrong results for shapes that depend on random values,
        as those of a crop of random size do, and cannot raise the error for non-finite pixels.
        """
        return not self.runs_user_code and kernels.compiles_with_xla(
            lambda *args: self._augment(*args).images, *self._build_arguments(None, 0)
        )

    def _build_arguments(self, images: np.ndarray | None, seed_offset: int) -> tuple[Tensor, ...]:
        images = self.stage.input_spec.build_noise() if images is None else images
        batch = images[np.arange(_DRY_RUN_BATCH_SIZE) % len(images)]
        seed = ops.arange(2, dtype="int32") + seed_offset
        return ops.convert_to_tensor(batch, "float32"), seed, ops.ones(len(batch), "bool")

    def _build_layer(self) -> Augmented:
        if not self.stage.layer.built:
            zeros = ops.zeros((_DRY_RUN_BATCH_SIZE, *self.stage.input_spec.shape))
            self.stage.layer(self._build_inputs(zeros), training=True)
        return self.dry_run()

    def _check_finite(self, inputs: Tensor, outputs: Tensor) -> Tensor:
        """Return `outputs`, or raise an error if a user's code made finite `inputs` non-finite."""
        if not self.runs_user_code:
            return outputs
        message = (
            f"{describe_layer(self.stage.layer)} returned NaN or infinite pixels for finite "
            "inputs. A power or logarithm of a negative value is the usual cause: clip before it."
        )
        is_valid = ops.all(ops.isfinite(outputs)) | ops.logical_not(ops.all(ops.isfinite(inputs)))
        if not (kernels.JAX and kernels.is_traced(outputs)):
            return kernels.guard(outputs, is_valid, message)
        # An error inside a JAX step would destroy the weights, which are donated to it. So the
        # step gets the unaugmented batch, and `fit` calls `raise_recorded_error` after it.
        errors = self._recorded_errors
        kernels.call_unless(is_valid, lambda: errors.append(message))
        return ops.where(is_valid, outputs, self.stage.at_inference(inputs))

    def _build_inputs(self, images: Tensor) -> Any:
        batch_size = ops.shape(images)[0]
        images = from_batch(images, self.stage.axes)
        if not self.takes_dict:
            return images
        # Each sample is its own class, so the returned labels identify its sources.
        columns = ops.arange(batch_size + _MAX_SOURCES, dtype="int32")
        identity = ops.cast(columns[:batch_size, None] == columns, "float32")
        return {"images": images, "labels": identity}

    def _call_layer(self, seeds: list[Tensor], inputs: Any) -> Any:
        inputs = dict(inputs) if isinstance(inputs, dict) else inputs  # layers modify the dict
        return self.stage.call_layer(inputs, True, seeds)

    def _transform(self, images: Tensor, seed: Tensor) -> tuple[Tensor, Tensor]:
        """Return the layer's images and, if it takes a dict, its labels."""
        # The layer's seeds derive from `seed`, so that they resume and differ between replicas.
        seed_count = len(self.stage.layer.non_trainable_variables)
        seeds = [rng.fold(seed, index) & (2**30 - 1) for index in range(seed_count)]
        outputs = self._call_traced(seeds, self._build_inputs(images))
        outputs = outputs if self.takes_dict else {"images": outputs, "labels": None}
        return to_batch(ops.cast(outputs["images"], "float32"), self.stage.axes), outputs["labels"]

    def _augment(
        self, images: Tensor, seed: Tensor, selected: Tensor, targets: Targets = NO_TARGETS
    ) -> Augmented:
        masks = None if targets.masks is None else self.stage.masks_at_inference(targets.masks)
        clean = labels_kept(self.stage.at_inference(images), masks, targets.coordinates)
        if self.stage.behavior.is_deterministic:
            return clean
        if not targets.is_empty and self.stage.moves_pixels(targets):
            masks = chains.move_masks(
                lambda x: self._transform(x, seed)[0], targets.masks, images.shape[-1]
            )
            targets = Targets(masks)
        images, labels = self._transform(images, seed)
        if None not in images.shape[1:] and tuple(images.shape[1:]) != self.output_shape:
            return labels_kept(images)  # `__init__` rejects the layer
        result = labels_kept(ops.reshape(images, (-1, *self.output_shape)), *targets)
        if labels is not None:
            shares, sources = ops.top_k(ops.cast(labels, "float32"), _MAX_SOURCES)
            sources = ops.where(shares > 0, ops.cast(sources, "int32"), result.sources)
            shares = shares / ops.sum(shares, axis=1, keepdims=True)
            result = result._replace(sources=sources, shares=shares)
        return merge_batches(selected, result, clean)


def _supports_padding(layer: Any) -> bool:
    """Return whether only this package's code runs: another `transform` may read any sample."""
    inner = layer.members.layers if isinstance(layer, RandomChoice) else getattr(layer, "extra", ())
    package = __name__.partition(".")[0]
    is_built_in = type(layer).__module__.startswith(f"{package}.")
    return is_built_in and isinstance(layer, Augmentation) and all(map(_supports_padding, inner))


def _compile(fn: Callable[..., Augmented], *layers: Any) -> Callable[..., Augmented]:
    return jit_padded(fn) if all(map(_supports_padding, layers)) else kernels.jit(fn)


class Pool:
    """Applies to each selected sample the member with index `operation`.

    The other samples are returned as they are at inference. `apply(images, seed, selected,
    operation, targets)` is compiled as a whole unless a layer needs a `LayerAdapter`.
    """

    def __init__(self, members: Sequence[Chain]) -> None:
        layers = [stage.layer for member in members for stage in member.stages]
        compiles_as_whole = all(isinstance(layer, Augmentation) for layer in layers)

        def build_function(stage: Stage) -> Callable[..., Augmented]:
            if not isinstance(layer := stage.layer, Augmentation):
                return LayerAdapter(stage)
            value_range = layer.value_range or stage.input_spec.value_range

            def augment(
                images: Tensor, seed: Tensor, selected: Tensor, targets: Targets
            ) -> Augmented:
                return layer.augment_batch(images, seed, selected, value_range, *targets)

            return augment if compiles_as_whole else _compile(augment, layer)

        self.chains = [[build_function(stage) for stage in member.stages] for member in members]
        self.adapters = [f for chain in self.chains for f in chain if isinstance(f, LayerAdapter)]
        self.mixes_labels = any(getattr(x, "mixes_labels", False) for x in self.adapters + layers)
        self.apply = _compile(self._apply, *layers) if compiles_as_whole else self._apply

    def _apply(
        self, images: Tensor, seed: Tensor, selected: Tensor, operation: Tensor, targets: Targets
    ) -> Augmented:
        merged = None
        for member_index, chain in enumerate(self.chains):
            member_mask = ops.logical_and(selected, operation == member_index)
            result = labels_kept(images, *targets)
            for stage_index, augment in enumerate(chain):
                stage_seed = rng.fold(seed, _SEEDS_PER_MEMBER * member_index + stage_index)
                augmented = augment(result.images, stage_seed, member_mask, result.targets)
                result = compose_mixing(result, augmented)
            merged = result if merged is None else merge_batches(member_mask, result, merged)
        assert merged is not None
        return merged
