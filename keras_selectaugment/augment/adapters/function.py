"""An augmentation argument as a layer: a name, a layer, or a function of a batch or one image."""

import inspect
import itertools
import random
from collections.abc import Callable, Iterable
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_selectaugment.augment.adapters import introspection
from keras_selectaugment.augment.adapters.introspection import call_or_error, is_random
from keras_selectaugment.augment.base import register
from keras_selectaugment.augment.mixing import CutMix, MixUp
from keras_selectaugment.augment.policies.layers import AutoAugment, RandAugment, TrivialAugment
from keras_selectaugment.augment.spatial import Cutout, FlipCrop
from keras_selectaugment.backend import host, kernels, private
from keras_selectaugment.backend.private import flatten_layers
from keras_selectaugment.rng import Tensor, seed_python_generators

NAMED: dict[str, Callable[[], keras.Layer]] = {
    "mixup": MixUp,
    "cutmix": CutMix,
    "cutout": Cutout,
    "autoaugment": lambda: AutoAugment(policy="auto"),
    "randaugment": RandAugment,
    "trivialaugment": TrivialAugment,
    "flipcrop": FlipCrop,
}


@register
class Function(keras.layers.Layer):
    """Traces a function into the step if that keeps it random, or else calls it on the host.

    A file holds the function's `key` and never its code. Loading looks the key up among the
    objects that the program has registered or passed as `custom_objects`.
    """

    def __init__(
        self, function: Callable | None, key: str = "", role: Any = None, **kwargs: Any
    ) -> None:
        is_named = inspect.isfunction(function) and function.__name__.isidentifier()
        super().__init__(**{"name": function.__name__ if is_named else None, **kwargs})  # type: ignore[union-attr]
        self.function, self.autocast = function, False
        self.key = key or (keras.saving.get_registered_name(function) if is_named else "function")
        self.behavior = role  # an InferenceBehavior, stored for a model loaded without the function
        self.generator = keras.random.SeedGenerator(0)
        # By image shape: one output's shape and whether a call takes one image, or None if traced.
        self._host_calls: dict[str, tuple[tuple[int, ...], bool] | None] = {}
        self.built = True

    def call(self, images: Tensor) -> Tensor:
        host_call = self._host_calls.get(str(tuple(images.shape[1:])))
        if host_call is None:
            # The only use of this override. Functions of `keras.random` that get no seed would
            # otherwise return constants in a trace, or raise on JAX.
            with private.override_global_seed_generator(self.generator):
                return self._get_function()(images)
        output_shape, is_per_image = host_call

        def call_on_host(images: np.ndarray, state: np.ndarray) -> np.ndarray:
            seed = hash(tuple(map(int, np.asarray(state)))) % 2**32
            return self._call_with_arrays(images, seed, is_per_image)

        shape = (images.shape[0], *output_shape)
        return host.call_in_python(call_on_host, shape, images, self.generator.next())

    def inspect_function(self, images: np.ndarray) -> None:
        """Decide how to call the function on batches like `images`, which holds 3 or more."""
        function, shape_key = self._get_function(), str(images.shape[1:])
        if shape_key in self._host_calls:
            return
        with np.errstate(all="ignore"):
            is_per_image = self._is_per_image(function, images)
            if not is_per_image and self._is_traceable(images[:2]):
                self._host_calls[shape_key] = None
            else:
                output_shape = self._call_with_arrays(images, 0, is_per_image).shape[1:]
                self._host_calls[shape_key] = output_shape, is_per_image

    def _get_function(self) -> Callable:
        if self.function is None:
            raise ValueError(
                f"The function {self.key!r} is not in the model's file, which holds no code. Load "
                f"the model with custom_objects={{{self.key!r}: your_function}}."
            )
        return self.function

    def _call_with_arrays(
        self, images: np.ndarray, seed: int, is_per_image: bool = False
    ) -> np.ndarray:
        function, images = self._get_function(), np.array(images)  # it may write into its input
        with seed_python_generators(seed):
            if not is_per_image:
                return _to_array(function(images))
            results = [_to_array(function(image)) for image in images]
        if len(shapes := {result.shape for result in results}) > 1:
            raise ValueError(
                f"The function {self.key!r} must return one shape for all images. Received: "
                f"shapes={sorted(shapes)}"
            )
        return np.stack(results)

    def _is_per_image(self, function: Callable, images: np.ndarray) -> bool:
        """Return whether `function` was written for one image. Raise if it cannot be used."""

        def call(images: np.ndarray, seed: int, is_per_image: bool = False) -> np.ndarray:
            self.generator.state.assign(ops.convert_to_tensor([seed, 0], state.dtype))
            with private.override_global_seed_generator(self.generator):
                result = call_or_error(self._call_with_arrays, images, seed, is_per_image)
                if isinstance(result, Exception) and not is_per_image:  # it may need tensors
                    with seed_python_generators(seed):
                        return _to_array(function(ops.convert_to_tensor(images)))
            if isinstance(result, Exception):
                raise result
            return result

        signature = call_or_error(inspect.signature, function)  # built-in functions may have none
        parameter = next(iter(getattr(signature, "parameters", ())), None)
        state = ops.copy(self.generator.state.value)
        try:
            mixes = call_or_error(introspection.mixes_samples, call, images)
            if mixes is False:
                suggests_image = parameter in ("image", "img") or function is np.fliplr
                if suggests_image and introspection.depends_on_rank(call, images[0]):
                    raise ValueError(
                        f"The function {self.key!r} transforms one image and a batch differently, "
                        f"and its parameter {parameter!r} suggests one image. If it takes a batch, "
                        "name the parameter `images`. Otherwise pass "
                        "`lambda images: np.stack([function(image) for image in images])`."
                    )
                return False
            result = call_or_error(call, images, 0, True)
        finally:
            self.generator.state.assign(state)
        is_image_function = not isinstance(result, Exception) and result.ndim == images.ndim
        if is_image_function and parameter not in ("images", "batch"):
            return True
        if isinstance(mixes, Exception):
            raise ValueError(
                f"The function {self.key!r} failed on its only argument, a batch of float32 "
                f"images of shape {images.shape}: {mixes}"
            ) from mixes
        raise ValueError(
            f"The function {self.key!r} moves pixels between the samples of a batch, or changes "
            "their number, so images would get the wrong labels. Axis 0 is the batch axis."
        )

    def _is_traceable(self, images: np.ndarray) -> bool:
        """Return whether the function can be traced without making a random value constant."""
        images, dtype = ops.convert_to_tensor(images), self.generator.state.dtype
        trace = kernels.convert_control_flow if kernels.TENSORFLOW else kernels.jit
        traced = trace(lambda seed, images: self.stateless_call([], [seed], images)[0])
        with seed_python_generators(0):
            first_values = random.random(), np.random.random()
        with seed_python_generators(0):
            is_random_when_traced = call_or_error(
                is_random, lambda n: traced(ops.convert_to_tensor([n, 0], dtype), images)
            )
            uses_python_generators = (random.random(), np.random.random()) != first_values
        if isinstance(is_random_when_traced, Exception) or uses_python_generators:
            return False
        function = self._get_function()
        return is_random_when_traced or not is_random(lambda _: function(images))

    def get_config(self) -> dict[str, Any]:
        return {"name": self.name, "key": self.key, "role": self.behavior}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Function":
        registered = keras.saving.get_registered_object(config["key"])
        return cls(None if inspect.isclass(registered) else registered, **config)


def _to_array(result: Any) -> np.ndarray:
    return np.asarray(ops.convert_to_numpy(result) if ops.is_tensor(result) else result, "float32")


def assign_unique_names(layers: Iterable[keras.Layer]) -> None:
    """Append a number to the key of each function whose key is taken, as those of lambdas are."""
    functions_by_key: dict[str, Any] = {}
    for layer in flatten_layers(*layers, types=Function):
        keys = itertools.chain([layer.key], (f"{layer.key}_{n}" for n in itertools.count(2)))
        function = layer.function
        layer.key = next(k for k in keys if functions_by_key.setdefault(k, function) is function)


def get_custom_objects(layers: Iterable[keras.Layer]) -> dict[str, Callable]:
    """Return the `custom_objects` with which the functions inside `layers` are deserialized."""
    functions = flatten_layers(*layers, types=Function)
    return {layer.key: layer.function for layer in functions if layer.function is not None}


def resolve_layer(augmentation: Any, argument: str) -> keras.Layer:
    if isinstance(augmentation, keras.Layer):
        check_weights(augmentation, argument)
        return augmentation
    if callable(augmentation) and not inspect.isclass(augmentation):
        return Function(augmentation)
    if not isinstance(augmentation, str) or augmentation not in NAMED:
        raise ValueError(
            f"Unknown {argument} {augmentation!r}. Choose one of {', '.join(NAMED)}, a layer from "
            "keras_selectaugment.augment, keras.layers or keras_cv.layers, a function of a batch, "
            "or a list of these."
        )
    return NAMED[augmentation]()


def check_weights(layer: keras.Layer, argument: str) -> None:
    """Raise a ValueError if `layer` has weights, other than those of a `Normalization`."""
    normalizations = flatten_layers(layer, types=keras.layers.Normalization)  # hold data statistics
    allowed_ids = {id(weight) for inner in normalizations for weight in inner.weights}
    for inner in reversed(flatten_layers(layer)):
        if any(id(weight) not in allowed_ids for weight in inner.weights):
            raise ValueError(
                f"{argument}: the layer {inner.name!r} has weights. An augmentation is not "
                "trained, so make that layer part of the classifier."
            )
