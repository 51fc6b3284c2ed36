import functools
import json

import keras
import numpy as np
import pytest
from fakes import make_data

from keras_selectaugment.data.splits import Batches
from keras_selectaugment.runs import builders
from keras_selectaugment.runs.settings import RECIPES, resolve_settings
from keras_selectaugment.runs.tasks import build_task

IMAGENET, FINE = (30, 60, 90, 120, 150), (30, 60, 90)
TABLE_6 = {
    "cifar10-wrn-28-10": (0.1, 5e-4, (), 200, 128),
    "cifar10-shake-shake-32": (0.2, 1e-4, (), 600, 128),
    "cifar100-wrn-28-10": (0.1, 5e-4, (), 200, 128),
    "cifar100-shake-shake-96": (0.1, 5e-4, (), 1200, 128),
    "imagenet-resnet-50": (0.1, 1e-4, IMAGENET, 270, 256),
    "imagenet-resnet-200": (0.1, 1e-4, IMAGENET, 270, 256),
    **{f"{d}-resnet-{n}": (1e-3, 1e-4, FINE, 200, 256) for d in ("cub", "dogs") for n in (50, 152)},
}


SHAPE = (32, 32, 3)


def build_compiled_model(settings, class_count=4, steps_per_epoch=2):
    model = builders.build_model(task := build_task(settings, range(class_count)), SHAPE)
    builders.compile_model(model, task, steps_per_epoch)
    return model


@pytest.mark.parametrize("name", TABLE_6)
def test_recipes_hold_table_6(name):
    s = resolve_settings(name)
    assert (s.learning_rate, s.weight_decay, s.milestones, s.epochs, s.batch_size) == TABLE_6[name]


@functools.cache
def train_two_steps(settings, class_count):
    """Return the logs, the step count, and whether the last weight has changed."""
    images = np.random.default_rng(0).integers(0, 256, (8, *SHAPE), "uint8")
    data = make_data(images, np.arange(8) % 4, class_count)
    model = build_compiled_model(settings, class_count)
    model.run_eagerly = True  # Two steps of a deep network take less time than its tracing.
    first = model.trainable_weights[-1].numpy()
    batches = Batches(
        data.train, 4, build_task(settings, data.class_names).build_encoder(data.train), 0
    )
    logs = model.fit(batches, verbose=0).history
    is_changed = not np.array_equal(first, model.trainable_weights[-1].numpy())
    return logs, int(model.optimizer.iterations), is_changed


@pytest.mark.parametrize(
    "name",
    [n if n == "cifar10-small" else pytest.param(n, marks=pytest.mark.slow) for n in RECIPES],
)
def test_each_recipe_takes_real_steps_with_its_own_network(name):
    options = {"augmentation": "mixup", "selector": "fixed", "epochs": 1}
    options["weights"] = "random" if "pretrained" in RECIPES[name] else None
    # Recipes that differ only in their data then have equal settings, and share one run.
    settings = resolve_settings(name, data="noise", validation_size=0, **options)
    logs, step_count, is_changed = train_two_steps(settings, 1000 if "imagenet" in name else 4)
    assert step_count == 2 and is_changed
    assert np.isfinite(logs["loss"]).all()
    assert ("top_5_accuracy" in logs) == ("imagenet" in name)


@pytest.mark.core
def test_the_rate_follows_the_recipe_at_any_length():
    def compute_rates(recipe, steps, **overrides):
        stored = builders.build_optimizer(resolve_settings(recipe, **overrides), 10).get_config()[
            "learning_rate"
        ]
        assert stored["registered_name"] == "keras_selectaugment>Schedule"
        schedule = keras.saving.deserialize_keras_object(stored)
        return [float(schedule(step)) for step in steps]

    assert compute_rates("imagenet-resnet-50", [0, 299, 300, 600]) == pytest.approx(
        [0.1, 0.1, 0.01, 1e-3]
    )
    assert compute_rates("imagenet-resnet-50", [29, 31], epochs=27) == pytest.approx([0.1, 0.01])
    assert compute_rates("cifar10-wrn-28-10", [0, 1000, 2000]) == pytest.approx(
        [0.1, 0.05, 0], abs=1e-7
    )
    assert compute_rates("cifar10-small", [0, 200, 500]) == pytest.approx([0.2 / 201, 0.2, 0.1])


def test_fine_tuning_trains_all_but_the_batch_normalisation():
    settings = resolve_settings(data="x", pretrained="MobileNet", weights="random")
    network = builders.build_network(settings, SHAPE, 4)
    assert {weight.name for weight in network.trainable_weights} == {"kernel", "bias"}
    assert len(network.trainable_weights) == 27 + 2


def test_the_default_is_auto_and_respects_flip_and_padding():
    def describe_model(**overrides):
        settings = resolve_settings("scratch", data="x", **overrides)
        config = builders.build_model(build_task(settings, "abcd"), (16, 16, 3)).get_config()
        (layer,), base = config["augmentation"], config["base_augmentation"]
        options = keras.saving.deserialize_keras_object(layer).get_config()
        options = {key: options[key] for key in ("always", "never", "ranges") if options.get(key)}
        base = base and (base["config"]["padding"], base["config"]["flip"])
        return layer["class_name"], json.loads(json.dumps(options)), base

    assert describe_model() == ("Tuned", {}, None)
    assert describe_model(flip=True) == ("Tuned", {"always": ["mirror"]}, None)
    assert describe_model(flip=False, padding=3) == (
        "Tuned",
        {"never": ["mirror", "shift"]},
        (3, False),
    )
    for implied in ({"selector": "paper"}, {"autoaugment_policy": "svhn"}, {"sub_policies": 3}):
        assert describe_model(**implied) == ("AutoAugment", {"ranges": "cifar"}, (2, False))
    assert [name for name in RECIPES if resolve_settings(name, data="x").is_tuned] == list(RECIPES)[
        :3
    ]


def test_optimizer_receives_its_options():
    for name in RECIPES:
        optimizer = builders.build_optimizer(resolve_settings(name, data="x"), 10)
        published = ("cifar" in name or "svhn" in name) and name != "cifar10-small"
        assert (optimizer.global_clipnorm == 5 and optimizer.nesterov) == published
    settings = resolve_settings(
        "scratch", data="x", optimizer="adamw", ema=True, label_smoothing=0.2, epochs=10
    )
    model = build_compiled_model(settings, steps_per_epoch=10)
    assert (model.optimizer.weight_decay, model.optimizer.ema_momentum) == (0.05, 0.9)
    assert (settings.learning_rate, model.loss.label_smoothing, model.losses) == (1e-3, 0.2, [])


def test_options_override_a_recipe():
    assert resolve_settings(data="x") == resolve_settings(data="x", pretrained="dinov2-small")
    assert resolve_settings(data="x", network="small-cnn") == resolve_settings("scratch", data="x")
    assert resolve_settings(data="x", pretrained="MobileNet").image_size == 224
    assert resolve_settings("cub-resnet-50", network="resnet-18").pretrained is None
    assert resolve_settings("cifar10-wrn-28-10", flip=False, epochs=None).flip is False


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"recipe": "cifar"}, "Unknown recipe 'cifar'. Choose from default"),
        ({"data": None}, "Pass --data"),
        ({"augmentation": "mixup+blur"}, "Unknown augmentation 'blur'"),
        ({"augmentation": "auto+mixup"}, "part of a pool"),
        ({"augmentation": "auto", "sub_policies": 2}, "need --augmentation autoaugment"),
        ({"label_smoothing": 1}, "below 1"),
        ({"selector": "best"}, "Unknown selector 'best'"),
        ({"selector": "paper:3"}, "fixed:0.5"),
        ({"network": "vgg"}, "Unknown network 'vgg'"),
        ({"network": "resnet-18", "pretrained": "ResNet50"}, "not both"),
        ({"weights": "mine.weights.h5"}, "requires `pretrained`"),
        ({"trained_blocks": 2}, "requires pretrained="),
        ({"resize": "fit"}, "Unknown resize"),
        ({"epoch": 2}, "Unknown options"),
        ({"epochs": 0}, "`epochs` must be at least 1"),
        ({"learning_rate": float("nan")}, "learning_rate"),
        ({"freeze_policy": True}, "`freeze_policy` requires"),
        ({"policy": "policy.npz", "selector": "all"}, "has no policy"),
    ],
)
def test_invalid_settings_raise_with_the_cause(overrides, message):
    with pytest.raises(ValueError, match=message):
        build_compiled_model(resolve_settings(**{"recipe": "scratch", "data": "noise"} | overrides))


def test_the_ablations_change_the_policy_as_named():
    def build_policy(side=32, **overrides):
        return builders.build_augmentation(
            resolve_settings(data="noise", augmentation="autoaugment", **overrides), (side, side, 3)
        ).policy

    def list_operations(policy):
        return [step[0] for sub_policy in policy for step in sub_policy]

    published = build_policy()
    assert len(subset := build_policy(sub_policies=5)) == 5
    assert all(sub_policy in published for sub_policy in subset)
    assert build_policy(randomize="levels") != published
    assert list_operations(build_policy(randomize="levels")) == list_operations(published)
    assert list_operations(build_policy(randomize="all")) != list_operations(published)
    assert build_policy(randomize="all") != build_policy(randomize="all", seed=1)
    assert published != build_policy(autoaugment_policy="imagenet") == build_policy(side=65)
