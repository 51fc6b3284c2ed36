import json
import math
import warnings

import keras
import numpy as np
import pytest
from keras import ops

from keras_selectaugment import SelectAugment, networks
from keras_selectaugment.backend.gradients import compute_gradient
from keras_selectaugment.backend.hooks import record_calls
from keras_selectaugment.backend.private import flatten_layers
from keras_selectaugment.networks.convnets import Shake

slow = pytest.mark.slow
PIXELS = np.random.default_rng(0).integers(0, 256, (4, 32, 32, 3)).astype("float32")


@pytest.mark.parametrize(
    ("name", "arguments", "count"),
    [
        ("small_cnn", (), 150_946),
        ("wide_resnet", (40, 2), 2_243_546),
        ("shake_shake", (32,), 2_923_162),
        ("resnet", (18,), 11_689_512),
        ("resnet", (50,), 25_557_032),
        pytest.param("wide_resnet", (28, 10), 36_479_194, marks=slow),
        pytest.param("shake_shake", (96,), 26_192_922, marks=slow),
        pytest.param("resnet", (152,), 60_192_808, marks=slow),
        pytest.param("resnet", (200,), 64_673_832, marks=slow),
    ],
)
def test_parameter_counts_are_the_published_ones(name, arguments, count):
    model = getattr(networks, name)(*arguments)
    assert sum(math.prod(weight.shape) for weight in model.trainable_weights) == count


@pytest.mark.parametrize(
    "build",
    [
        lambda: networks.resnet(20),
        lambda: networks.wide_resnet(27),
        lambda: networks.shake_shake(depth=25),
    ],
)
def test_an_impossible_depth_is_refused(build):
    with pytest.raises(ValueError, match="depth"):
        build()


@pytest.mark.core
def test_weight_decay_adds_itself_times_each_weight_to_the_gradient():
    plain, decayed = networks.small_cnn(), networks.small_cnn(weight_decay=0.5)
    assert not plain.losses
    start = [ops.convert_to_numpy(weight) + 0.5 for weight in plain.trainable_weights]
    for model in (plain, decayed):
        for weight, value in zip(model.trainable_weights, start, strict=True):
            weight.assign(value)
        model.compile(keras.optimizers.SGD(0.1), lambda y, logits: 0 * ops.sum(logits, axis=1))
        model.train_on_batch(PIXELS[:, :8, :8].repeat(4, 1).repeat(4, 2), np.zeros(4))
    for a, b, value in zip(plain.trainable_weights, decayed.trainable_weights, start, strict=True):
        np.testing.assert_allclose(a.numpy() - b.numpy(), 0.1 * 0.5 * value, atol=1e-6)


@pytest.mark.core
def test_shake_draws_its_backward_weight_apart_from_its_forward_one():
    ones = ops.ones((2000, 1, 1, 2))

    def blend(first, second=0 * ones):
        return Shake(seed=1)([first, second], training=True)

    forward = ops.convert_to_numpy(blend(ones))[:, 0, 0]
    backward = ops.convert_to_numpy(compute_gradient(lambda x: ops.sum(blend(x)), ones))[:, 0, 0]
    other = ops.convert_to_numpy(
        compute_gradient(lambda x: ops.sum(blend(ops.ones_like(x), x)), ones)
    )[:, 0, 0]
    for weights in (forward, backward):
        np.testing.assert_array_equal(weights[:, 0], weights[:, 1])
        assert weights.var() == pytest.approx(1 / 12, rel=0.1)
    assert abs(np.corrcoef(forward[:, 0], backward[:, 0])[0, 1]) < 0.1
    np.testing.assert_allclose(backward + other, 1, atol=1e-6)
    np.testing.assert_array_equal(Shake()([ones, 0 * ones]), ones / 2)


def test_shake_shake_takes_odd_sizes_shakes_only_in_training_and_reloads(tmp_path):
    model = networks.shake_shake(4, (15, 21, 3), 5, depth=8)
    x = PIXELS[:, :15, :21]
    assert not np.allclose(model(x, training=True), model(x, training=True))
    model.save(tmp_path / "model.keras")
    np.testing.assert_array_equal(keras.saving.load_model(tmp_path / "model.keras")(x), model(x))


@pytest.mark.parametrize(
    "build",
    [
        networks.small_cnn,
        lambda **options: networks.wide_resnet(10, 1, **options),
        lambda **options: networks.shake_shake(4, depth=8, **options),
    ],
)
def test_channels_first_has_the_same_weights(build):
    last = build(input_shape=(16, 24, 3))
    keras.config.set_image_data_format("channels_first")
    first = build(input_shape=(3, 16, 24))
    assert [w.shape for w in first.weights] == [w.shape for w in last.weights]
    assert first.output_shape == (None, 10)


@pytest.mark.parametrize(
    ("name", "family", "channels"),
    [("MobileNet", "mobilenet", 1), pytest.param("ResNet50", "resnet", 3, marks=slow)],
)
def test_an_application_keeps_its_weights_and_preprocessing(name, family, channels, tmp_path):
    options = {"include_top": False, "input_shape": (32, 32, 3), "pooling": "avg"}
    backbone = getattr(keras.applications, name)(weights=None, **options)
    backbone.save_weights(file := str(tmp_path / "backbone.weights.h5"))
    model = networks.pretrained(name, (32, 32, channels), 4, weight_decay=0.1, weights=file)
    assert len(model.losses) == len(model.trainable_weights)
    model.save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")

    x = PIXELS[..., :channels]
    prepared = getattr(keras.applications, family).preprocess_input(x.repeat(3 // channels, -1))
    # With batch statistics, random weights pass a signal that inference would let die away.
    expected = model.get_layer("logits")(backbone(prepared, training=True))
    np.testing.assert_allclose(model(x, training=True), expected, atol=1e-2)
    inner = next(layer for layer in model.layers if isinstance(layer, keras.Model))
    with record_calls(inner) as calls:
        model(x)
    np.testing.assert_allclose(calls[0].inputs, prepared, atol=1e-4)


@slow
@pytest.mark.kerashub
def test_a_kerashub_preset_keeps_its_weights_and_preprocessing(tmp_path):
    keras_hub = pytest.importorskip("keras_hub", exc_type=ImportError)
    backbone = keras_hub.models.ResNetBackbone([64], [3], [64], [1], [1], "basic_block")
    converter = keras_hub.layers.ResNetImageConverter(scale=[0.01, 0.02, 0.03], offset=[-1, -2, -3])
    preprocessor = keras_hub.models.ResNetImageClassifierPreprocessor(converter)
    task = keras_hub.models.ResNetImageClassifier(backbone, 7, preprocessor, activation="softmax")
    task.save_to_preset(str(tmp_path))

    model = networks.pretrained(str(tmp_path), (32, 32, 3), 3)
    kernel, bias = model.get_weights()[-2:]
    expected = np.mean(backbone(converter(PIXELS)), axis=(1, 2)) @ kernel + bias
    assert expected.shape == (4, 3)
    np.testing.assert_allclose(model(PIXELS), expected, atol=1e-4)


@slow
@pytest.mark.kerashub
@pytest.mark.parametrize("kind", ["vit", "dinov2"])
def test_a_transformer_takes_any_size_trains_and_reloads(kind, tmp_path):
    pytest.importorskip("keras_hub", exc_type=ImportError)
    sizes = {"image_size": 28, "patch_size": 7, "hidden_size": 8, "intermediate_size": 16}
    config = {"model_type": kind, "architectures": ["Model"], "mlp_ratio": 2, **sizes}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 2, "layerscale_value": 1.0}
    config |= {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config |= {"qkv_bias": True, "use_swiglu_ffn": False, "drop_path_rate": 0.0}
    (tmp_path / "config.json").write_text(json.dumps(config))
    scaling = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.25, 0.5]}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(scaling))

    model, x = networks.pretrained(str(tmp_path), (20, 24, 3), 2, weights=None), PIXELS[:, :20, :24]
    (rescale,) = (layer for layer in model.layers if isinstance(layer, keras.layers.Rescaling))
    np.testing.assert_allclose(
        rescale(x), (x / 255 - [0.4, 0.5, 0.6]) / [0.2, 0.25, 0.5], atol=1e-5
    )
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    losses = model.fit(x, np.arange(4) % 2, epochs=5, verbose=0).history["loss"]
    assert losses[-1] < losses[0]
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras", compile=False)
    np.testing.assert_allclose(loaded(x), model(x), atol=1e-5)


def test_efficientnet_weights_file_gets_the_published_pixel_scale(tmp_path):
    """The published files hold ImageNet's standard deviation as the variance."""
    mean, std = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
    backbone = keras.applications.EfficientNetB0(False, None, input_shape=(32, 32, 3))
    backbone.layers[2].set_weights([mean, std, np.array(0)])
    backbone.save_weights(path := str(tmp_path / "backbone.weights.h5"))
    model = networks.pretrained("EfficientNetB0", (32, 32, 3), weights=path)
    with record_calls(model.get_layer("efficientnetb0").get_layer("stem_conv_pad")) as calls:
        model(PIXELS)
    np.testing.assert_allclose(calls[0].inputs, (PIXELS / 255 - mean) / std, atol=1e-4)


@pytest.mark.parametrize(
    "name", ["MobileNet", pytest.param("preset", marks=[slow, pytest.mark.kerashub])]
)
def test_model_file_keeps_frozen_layers_and_weight_decay_without_warnings(name, tmp_path):
    if name == "preset":
        keras_hub = pytest.importorskip("keras_hub", exc_type=ImportError)
        backbone = keras_hub.models.ResNetBackbone([64], [3], [64], [1], [1], "basic_block")
        backbone.save_to_preset(name := str(tmp_path))
        keras_hub.layers.ResNetImageConverter(scale=0.01).save_to_preset(name)

    def list_norms(model):
        return [x for x in flatten_layers(model) if isinstance(x, keras.layers.BatchNormalization)]

    classifier = networks.pretrained(name, (32, 32, 3), 2, weight_decay=0.1, weights=None)
    for layer in list_norms(classifier):
        layer.trainable = False
    model = SelectAugment(classifier, "cutout", "none")
    model.compile("sgd", "mse")
    model.optimizer.build(model.trainable_variables)
    model.save(tmp_path / "model.keras")
    with warnings.catch_warnings(action="error", category=UserWarning):
        loaded = keras.saving.load_model(tmp_path / "model.keras").classifier
    assert {(layer.trainable, layer.momentum) for layer in list_norms(loaded)} == {(False, 0.9)}
    assert len(loaded.trainable_weights) == len(classifier.trainable_weights)
    assert float(sum(loaded.losses)) == pytest.approx(float(sum(classifier.losses)))


@slow
@pytest.mark.kerashub
@pytest.mark.parametrize("family", ["mobilenet", "vgg"])
def test_preset_keeps_the_hidden_layers_of_its_head(family, tmp_path):
    keras_hub = pytest.importorskip("keras_hub", exc_type=ImportError)
    models, converter = keras_hub.models, keras_hub.layers.VGGImageConverter(scale=0.01)
    if family == "vgg":
        backbone = models.VGGBackbone([1] * 5, [2] * 5, image_shape=(None, None, 3))
        task = models.VGGImageClassifier(backbone, 7, pooling_hidden_dim=6)
    else:
        backbone = models.MobileNetBackbone(
            *([[8]], [1], [[8]], [[3]], [[1]], [[None]], [["relu"]], [[1]], 8, 8, 1, False),
            squeeze_and_excite=0.5,
            last_layer_filter=8,
        )
        task = models.MobileNetImageClassifier(backbone, 7, num_features=6)
    task.preprocessor = task.preprocessor_cls(image_converter=converter)
    task.save_to_preset(str(tmp_path))
    model = networks.pretrained(str(tmp_path), (32, 32, 3), 3)
    np.testing.assert_equal(model.get_weights()[:-2], task.get_weights()[:-2])
    assert model(PIXELS).shape == (4, 3)
