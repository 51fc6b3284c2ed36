"""`Tuned`, whose operations the default selector controls, and their overlap with other layers."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import keras
from keras import layers, ops

from keras_selectaugment.augment import validation
from keras_selectaugment.augment.adapters.chains import PixelSpec
from keras_selectaugment.augment.adapters.function import resolve_layer
from keras_selectaugment.augment.base import Augmentation, accepts_uint8, register
from keras_selectaugment.augment.mixing import CutMix, MixUp
from keras_selectaugment.augment.pixel_range import ValueRange
from keras_selectaugment.augment.policies.layers import AutoAugment, RandAugment, TrivialAugment
from keras_selectaugment.augment.spatial import Cutout, FlipCrop, RandomErasing, RandomResizedCrop
from keras_selectaugment.augment.targets import NO_TARGETS, Augmented, Targets
from keras_selectaugment.augment.tuned import sampling
from keras_selectaugment.augment.tuned.operations import TunedPool
from keras_selectaugment.augment.tuned.sampling import MIXING_OPERATIONS, NAMES, TUNABLE
from keras_selectaugment.backend.host import run_outside_trace
from keras_selectaugment.backend.kernels import take
from keras_selectaugment.backend.private import flatten_layers
from keras_selectaugment.files import write_atomically
from keras_selectaugment.rng import Tensor, fold

FORMAT_VERSION = 1
_OPTIONAL_FILE_KEYS = "never", "always", "extra", "num_classes", "value_range", "data_format"
_TARGET_DEFAULTS = {"bounding_box_format": "xyxy", "flip_pairs": ()}  # a file omits these values
# Without settings, each sample gets a small shift and on average one weak operation.
_DEFAULT_SETTINGS = {name: {"strength": 0.1, "rate": 1 / len(TUNABLE)} for name in TUNABLE}
_DEFAULT_SETTINGS |= {"shift": {"strength": 0.5, "rate": 1.0}}
_POLICIES = AutoAugment, RandAugment, TrivialAugment, layers.RandAugment, layers.AugMix
_OPERATIONS_BY_LAYER: dict[tuple[type, ...], tuple[str, ...]] = {
    _POLICIES: tuple(name for name in TUNABLE if name != "erase"),
    (Cutout, RandomErasing, layers.RandomErasing): ("erase",),
    (MixUp, CutMix, layers.MixUp, layers.CutMix): ("mixup", "cutmix"),
    (layers.RandomTranslation, layers.RandomCrop): ("shift",),
    (RandomResizedCrop,): ("zoom", "shift"),
    (layers.RandomZoom,): ("zoom",),
    (layers.RandomRotation,): ("rotate",),
    (layers.RandomShear,): ("shear_x", "shear_y"),
    (layers.RandomBrightness,): ("brightness",),
    (layers.RandomContrast,): ("contrast",),
    (layers.RandomSaturation, layers.RandomColorDegeneration): ("color",),
    (layers.RandomColorJitter,): ("brightness", "contrast", "color"),
    (layers.RandomSharpness,): ("sharpness",),
    (layers.RandomPosterization,): ("posterize",),
    (layers.Solarization,): ("solarize",),
}


@register
class Tuned(Augmentation):
    """Named operations, each with a strength and a rate, which the default selector controls.

    A standalone layer applies its `settings`. With labels, it excludes the "spared" classes of
    each operation. Without labels, it applies only the operations that spare no class, and does
    not mix, except that CutMix applies to segmentation masks.

    Args:
        never: The names of operations to disable, such as "mirror".
        always: The names of operations that are safe for every class. They have full strength.
        extra: Additional layers or functions, each enabled or disabled as a whole, as a flip is.
            Their `name` is the name of the operation.
        settings: A dict from the name of each enabled operation to its "strength" and "rate",
            both from 0 to 1, and optionally the list of class indices "spared". Class indices are
            compared modulo 1,024.
        num_classes: As for `MixUp`, if `settings` enables mixing.
        **kwargs: See `Augmentation`.
    """

    def __init__(
        self,
        never: Iterable[str] = (),
        always: Iterable[str] = (),
        extra: Sequence[keras.Layer] = (),
        settings: Mapping[str, Mapping[str, Any]] | None = None,
        num_classes: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        extra = extra if isinstance(extra, list | tuple) else [extra]
        self.extra = [resolve_layer(layer, "extra") for layer in extra]
        self.uses_xla = not self.extra  # XLA may not support their operations
        self.names = (*NAMES, *(layer.name for layer in self.extra))
        if len(set(self.names)) < len(self.names):
            raise ValueError(
                "The names of the `extra` layers must differ from each other and from the "
                f"built-in operations. Received: {self.names[len(NAMES) :]}"
            )
        self.never = self._check_names("never", never)
        self.always = self._check_names("always", always)
        if conflicts := sorted(set(self.never) & set(self.always)):
            raise ValueError(f"{', '.join(conflicts)} cannot be in both `never` and `always`.")
        self.settings = self._resolve_settings(_DEFAULT_SETTINGS if settings is None else settings)
        self.mixers = MixUp(seed=0).augment_batch, CutMix(seed=0).augment_batch
        self.mixes_labels = any(name in self.settings for name in MIXING_OPERATIONS)
        self.reads_classes = self.mixes_labels or any(s["spared"] for s in self.settings.values())
        if self.mixes_labels and num_classes is not None:
            self.num_classes = validation.check_integer("num_classes", num_classes, 2)

    def _check_names(self, argument: str, names: Any) -> tuple[str, ...]:
        names = [names] if isinstance(names, str) else names
        if not isinstance(names, Iterable):
            raise validation.build_argument_error(argument, "a list of operation names", names)
        return tuple(validation.check_choice(argument, name, self.names) for name in names)

    def _resolve_settings(self, settings: Any) -> dict[str, dict[str, Any]]:
        """Check `settings`, and apply `never` and `always` to them."""
        validation.check_keys("settings", settings, (), self.names)
        result = {name: _check_setting(name, setting) for name, setting in settings.items()}
        for name in self.always:
            rate = (result.get(name) or _DEFAULT_SETTINGS.get(name, {"rate": 0.5}))["rate"]
            result[name] = {"strength": 1.0, "rate": rate, "spared": []}
        return {name: setting for name, setting in result.items() if name not in self.never}

    def copy_with_arguments(self, **arguments: Any) -> "Tuned":
        """Return a copy with other `arguments`. It shares `extra`: a config holds no function."""
        config: dict[str, Any] = {**self.get_config(), "extra": list(self.extra), **arguments}
        return type(self)(**config)

    @accepts_uint8
    def transform(
        self,
        images: Tensor,
        seed: Tensor,
        selected: Tensor,
        value_range: ValueRange,
        *,
        targets: Targets = NO_TARGETS,
        classes: Tensor = None,
    ) -> Augmented:
        settings = sampling.build_settings(self.settings, self.names)
        can_mix = self.mixes_labels and (classes is not None or targets.masks is not None)
        disabled = () if can_mix else MIXING_OPERATIONS
        if classes is None:
            is_excluded = settings.spared.any(axis=0)
            is_excluded |= sampling.build_name_mask(self.names, disabled)
        else:
            is_excluded = ops.any(take(settings.spared, classes % sampling.CLASS_BUCKETS), axis=1)
        is_excluded = ops.logical_or(is_excluded, ops.logical_not(selected)[:, None])
        magnitudes = sampling.sample_magnitudes(settings, is_excluded, self.names, seed)
        enabled = {*self.settings} - {*disabled}
        spec = PixelSpec(value_range, tuple(images.shape[1:]), False)
        pool = run_outside_trace(lambda: TunedPool(self.extra, self.mixers, enabled, spec))
        return pool.apply(images, fold(seed, 0), selected, magnitudes, targets)

    def get_config(self) -> dict[str, Any]:
        extra = [keras.saving.serialize_keras_object(layer) for layer in self.extra]
        settings = self._resolve_settings(self.settings)  # a copy in plain Python types
        return super().get_config() | {"extra": extra, "settings": settings}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Tuned":
        stored_layers = config.get("extra", [])
        is_list = isinstance(stored_layers, list | tuple)
        extra: Any = is_list and list(map(keras.saving.deserialize_keras_object, stored_layers))
        # Keras also deserializes its own functions, which a file must not be able to call.
        if not is_list or not all(isinstance(layer, keras.Layer | str) for layer in extra):
            raise validation.build_argument_error("extra", "a list of layers", stored_layers)
        return cls(**config | {"extra": extra})

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the layer atomically to the JSON file `path`."""
        config = self.get_config()
        content = {key: config[key] for key in ("settings", *_OPTIONAL_FILE_KEYS)}
        content |= {key: config[key] for key, v in _TARGET_DEFAULTS.items() if config[key] != v}
        text = json.dumps({"version": FORMAT_VERSION, **content}, indent=2)
        with write_atomically(path) as temporary_path:
            temporary_path.write_text(text + "\n", encoding="utf-8")

    @classmethod
    def load(cls, path: str | os.PathLike[str], **kwargs: Any) -> "Tuned":
        """Read a file that `save` wrote, which may have been edited. `kwargs` override its keys."""
        try:
            content = validation.read_json(path)
            validation.check_version(content, FORMAT_VERSION)
            optional_keys = (*_OPTIONAL_FILE_KEYS, *_TARGET_DEFAULTS, "probability", "seed")
            validation.check_keys("Tuned", content, ("version", "settings"), optional_keys)
            if content["settings"] is None:  # which would select the default settings
                raise validation.build_argument_error("settings", "a mapping", None)
            del content["version"]
            return cls.from_config(content | kwargs)
        except (ValueError, TypeError, RecursionError) as error:
            raise ValueError(f"Cannot read {path} as a Tuned layer: {error}") from error


def _check_setting(name: str, setting: Any) -> dict[str, Any]:
    """Return the setting of the operation `name` in plain Python types."""
    location = f"settings.{name}"
    validation.check_keys(location, setting, ("strength", "rate"), ("spared",))
    spared = setting.get("spared", ())
    if not isinstance(spared, Iterable) or isinstance(spared, str | Mapping):
        raise validation.build_argument_error(f"{location}.spared", "a list of classes", spared)
    return {
        "strength": validation.check_number(f"{location}.strength", setting["strength"], 0, 1),
        "rate": validation.check_number(f"{location}.rate", setting["rate"], 0, 1),
        "spared": [validation.check_integer(f"{location}.spared", index, 0) for index in spared],
    }


def find_covered_operations(base: keras.Layer | None) -> set[str]:
    """Return the names of the operations that `base`, or a layer in it, is known to apply."""
    covered: set[str] = set()
    for layer in [] if base is None else flatten_layers(base):
        for types, names in _OPERATIONS_BY_LAYER.items():
            covered.update(names if isinstance(layer, types) else ())
        if isinstance(layer, FlipCrop) and layer.padding:
            covered.add("shift")
        if isinstance(layer, FlipCrop | RandomResizedCrop) and layer.flip:
            covered.add("mirror")
        elif isinstance(layer, layers.RandomFlip):
            covered.update(["mirror"] * ("horizontal" in layer.mode))
            covered.update(["upside_down"] * ("vertical" in layer.mode))
    return covered
