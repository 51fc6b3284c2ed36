"""From settings to a compiled model."""

import re
from typing import Any

import keras

from keras_selectaugment import augment, networks, selectors
from keras_selectaugment.augment import NAMED
from keras_selectaugment.augment.policies.tables import read_policy
from keras_selectaugment.backend.private import flatten_layers
from keras_selectaugment.model import SelectAugment
from keras_selectaugment.networks import dinov2
from keras_selectaugment.networks.rates import WarmupThenDecay
from keras_selectaugment.runs.settings import NETWORKS, RATIO_POOL_SELECTORS, Settings
from keras_selectaugment.runs.tasks import RunTask

ImageShape = tuple[int, int, int]

_NETWORK_BUILDERS: dict[str, Any] = {
    r"small-cnn": networks.small_cnn,
    r"wrn-(\d+)-(\d+)": networks.wide_resnet,
    r"shake-shake-(\d+)": networks.shake_shake,
    r"resnet-(\d+)": networks.resnet,
}


def build_network(settings: Settings, shape: ImageShape, class_count: int) -> keras.Model:
    options: dict[str, Any] = {
        "input_shape": shape,
        "num_classes": class_count,
        "weight_decay": 0.0 if settings.optimizer == "adamw" else settings.weight_decay,
    }
    if settings.pretrained:
        options["weights"] = None if settings.weights == "random" else settings.weights
        options |= {"resolution": settings.resolution, "feature_blocks": settings.feature_blocks}
        network = networks.pretrained(settings.pretrained, **options)
        if settings.trained_blocks is not None:
            dinov2.freeze_blocks(network, settings.trained_blocks)
        for layer in flatten_layers(network):
            if settings.freeze_norm and isinstance(layer, keras.layers.BatchNormalization):
                layer.trainable = False
        return network
    for pattern, build in _NETWORK_BUILDERS.items():
        if match := re.fullmatch(pattern, settings.network.lower().replace("_", "-")):
            return build(*map(int, match.groups()), **options)
    raise ValueError(f"Unknown network {settings.network!r}. Choose from {NETWORKS}.")


def _build_autoaugment(settings: Settings, shape: ImageShape) -> keras.Layer:
    name = settings.autoaugment_policy
    if name == "auto":
        name = "cifar10" if max(shape[:2]) <= 64 else "imagenet"
    policy, ranges = read_policy(name)
    if settings.sub_policies or settings.randomize:
        from keras_selectaugment.search import ablations  # Its package imports Optuna.

        if settings.sub_policies:
            policy = ablations.subset(policy, settings.sub_policies, settings.seed)
        if settings.randomize == "levels":
            policy = ablations.randomize(policy, settings.seed)
        elif settings.randomize == "all":
            policy = ablations.random_policy(len(policy), settings.seed)
    layer = augment.AutoAugment(policy, ranges=settings.autoaugment_ranges or ranges)
    if settings.cutout_after_policy:
        return keras.Sequential([layer, augment.Cutout(settings.cutout_size)])
    return layer


def build_augmentation(settings: Settings, shape: ImageShape) -> keras.Layer | list[keras.Layer]:
    if settings.is_tuned:
        never = ["mirror"] * (settings.flip is False) + ["shift"] * (settings.padding is not None)
        return augment.Tuned(never=never, always=["mirror"] * bool(settings.flip))
    factories = NAMED | {
        "auto": lambda: _build_autoaugment(settings, shape),
        "mixup": lambda: augment.MixUp(settings.alpha),
        "cutmix": lambda: augment.CutMix(settings.alpha),
        "cutout": lambda: augment.Cutout(settings.cutout_size),
        "autoaugment": lambda: _build_autoaugment(settings, shape),
        "rotate": lambda: keras.layers.RandomRotation(0.5, fill_mode="constant"),
    }
    pool = [factories[name]() for name in settings.augmentation.split("+")]
    return pool if len(pool) > 1 else pool[0]


def _build_base_augmentation(settings: Settings, shape: ImageShape) -> keras.Layer | None:
    if settings.is_tuned:
        return augment.FlipCrop(settings.padding, flip=False) if settings.padding else None
    padding = min(shape[:2]) // 8 if settings.padding is None else settings.padding
    return augment.FlipCrop(padding, bool(settings.flip)) if padding or settings.flip else None


def build_selector(settings: Settings) -> selectors.Selector:
    name, colon, ratio = settings.selector.partition(":")
    if colon:
        if name != "fixed" or not re.fullmatch(r"\d*\.?\d+", ratio):
            raise ValueError(f"Selector {settings.selector!r}: write a ratio as in fixed:0.5.")
        return selectors.Fixed(float(ratio))
    selector = selectors.get(name, cutmix=settings.augmentation == "cutmix")
    if name in RATIO_POOL_SELECTORS:
        return type(selector)(intervals=settings.intervals)
    return selector


def build_optimizer(
    settings: Settings, steps_per_epoch: int, start_epoch: int = 0
) -> keras.Optimizer:
    """Return an optimizer whose schedule spans the epochs after `start_epoch`."""
    steps = (settings.epochs - start_epoch) * steps_per_epoch
    milestones = [epoch * steps / settings.epochs for epoch in settings.milestones]
    schedule = WarmupThenDecay(settings.learning_rate, steps, settings.warmup * steps, milestones)
    options: dict[str, Any] = {"global_clipnorm": settings.clip_norm or None}
    if settings.ema:  # The window is a tenth of the steps.
        options |= {"use_ema": True, "ema_momentum": max(0.0, 1 - 10 / steps)}
    if settings.optimizer == "adamw":
        adamw = keras.optimizers.AdamW(schedule, settings.weight_decay, **options)
        adamw.exclude_from_weight_decay(var_names=["bias", "gamma", "beta"])
        return adamw
    if settings.optimizer in ("adam", "lamb"):
        types = {"adam": keras.optimizers.Adam, "lamb": keras.optimizers.Lamb}
        return types[settings.optimizer](schedule, **options)
    return keras.optimizers.SGD(schedule, 0.9, settings.optimizer == "nesterov", **options)


def build_model(task: RunTask, shape: ImageShape) -> SelectAugment:
    """Return the model of the task's settings, seeded and not compiled."""
    settings = task.settings
    keras.utils.set_random_seed(settings.seed)
    previous_policy = keras.config.dtype_policy()
    keras.config.set_dtype_policy(settings.precision)
    try:
        base_augmentation = _build_base_augmentation(settings, shape)
        return SelectAugment(
            build_network(settings, shape, len(task.names)),
            build_augmentation(settings, shape),
            build_selector(settings),
            base_augmentation,
            seed=settings.seed,
            average_weights=False,  # the learning rate decays to 0, so an average gains nothing
            task=task.declaration,
        )
    finally:
        keras.config.set_dtype_policy(previous_policy)


def compile_model(
    model: SelectAugment, task: RunTask, steps_per_epoch: int, start_epoch: int = 0
) -> None:
    optimizer = build_optimizer(task.settings, steps_per_epoch, start_epoch)
    model.compile(optimizer, **task.build_compile_arguments())
