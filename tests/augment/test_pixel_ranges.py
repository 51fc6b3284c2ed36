"""Value ranges: per-channel ranges, dark batches and mismatched scales."""

import json

import keras
import numpy as np
import pytest
from augment.helpers import HAS_XLA, build_noise, to_numpy

from keras_selectaugment.augment import (
    Cutout,
    FlipCrop,
    MixUp,
    RandAugment,
    RandomErasing,
    TrivialAugment,
    standardized_range,
)
from keras_selectaugment.augment.pixel_range import (
    normalize_value_range,
)
from keras_selectaugment.augment.range_check import check_pixels, fits_value_range

SCALES = {
    (0, 255): lambda x: x,
    (0, 1): lambda x: x / 255,
    (-1, 1): lambda x: x / 127.5 - 1,
    (-2.2, 2.7): lambda x: (x - 125) / 60,
}
MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
IMAGES = np.random.default_rng(0).integers(0, 256, (40, 8, 8, 3)).astype("float32")
BRIGHT, DARK, BLACK = IMAGES[:2], IMAGES[:2] / 255, IMAGES[:2] * 0


@pytest.mark.parametrize(
    ("layer_class", "value_range"),
    [(Cutout, (0, 1)), (FlipCrop, (-1, 1)), (TrivialAugment, (-1, 1))],
)
def test_result_is_equivariant_to_value_range(layer_class, value_range):
    (low, high), images = value_range, build_noise(40, 8, 8, 3)
    result = to_numpy(
        layer_class(seed=0, value_range=value_range)(low + images / 255 * (high - low))
    )
    assert low <= result.min() and result.max() <= high
    expected = layer_class(seed=0)(images.astype("uint8"))
    np.testing.assert_allclose((result - low) / (high - low) * 255, expected, atol=1e-3)


@pytest.mark.parametrize("actual", SCALES)
@pytest.mark.parametrize("declared", [(0, 255), (0, 1)])
def test_fits_value_range_accepts_only_matching_scale(actual, declared):
    images = SCALES[actual](build_noise(2, 8, 8, 3))
    assert bool(fits_value_range(images, declared)) == (actual == declared)


def test_dark_constant_and_overshooting_images_fit_value_range():
    noise = build_noise(2, 8, 8, 3)
    for images in (
        noise / 40,
        noise * 0,
        noise * 0 + 1,
        noise * 1.2 - 25,
        noise.astype("uint8") % 2,
    ):
        assert fits_value_range(images, (0, 255))


@pytest.mark.core
def test_wrong_value_range_raises_only_if_layer_needs_it():
    images = build_noise(2, 8, 8, 3) / 255
    with pytest.raises(ValueError, match="value_range"):
        Cutout()(images)
    assert to_numpy(MixUp()(images)).max() <= 1


@pytest.mark.core
def test_wrong_value_range_in_model_raises_or_gives_nan_loss():
    def fit(jit_compile):
        layers = [keras.layers.Rescaling(1 / 255), Cutout(), keras.layers.Flatten()]
        model = keras.Sequential([keras.Input((4, 4, 3)), *layers, keras.layers.Dense(1)])
        model.compile(loss="mse", jit_compile=jit_compile)
        return model.fit(build_noise(4, 4, 4, 3), np.zeros(4), verbose=0).history["loss"]

    tensorflow = keras.backend.backend() == "tensorflow"
    with pytest.raises(Exception, match="do not fit value_range"):
        fit(jit_compile=HAS_XLA and not tensorflow)
    if tensorflow:
        assert np.isnan(fit(jit_compile=True))


@pytest.mark.core
def test_wrong_value_range_raises_in_tf_data():
    tf = pytest.importorskip("tensorflow")
    stream = tf.data.Dataset.from_tensors(build_noise(2, 8, 8, 3) / 255).map(Cutout())
    with pytest.raises(tf.errors.OpError, match="do not fit value_range"):
        next(iter(stream))


@pytest.mark.parametrize(
    "build_layer",
    [
        Cutout,
        FlipCrop,
        lambda **options: RandomErasing(fill="random", **options),
        pytest.param(RandAugment, marks=pytest.mark.core),
    ],
)
def test_per_channel_standardization_commutes_with_augmentation(build_layer):
    layer = build_layer(seed=0, value_range=standardized_range(MEAN, STD))
    result = to_numpy(layer(np.float32((IMAGES / 255 - MEAN) / STD)))
    np.testing.assert_allclose((result * STD + MEAN) * 255, build_layer(seed=0)(IMAGES), atol=1e-3)


@pytest.mark.parametrize(
    ("network", "value_range"),
    [
        ("mobilenet_v2", (-1, 1)),
        ("densenet", standardized_range(MEAN, STD)),
        ("resnet", standardized_range([103.939, 116.779, 123.68], 1)),
    ],
)
def test_documented_ranges_match_preprocess_input(network, value_range):
    preprocess = getattr(keras.applications, network).preprocess_input
    ends = preprocess(np.float32([0, 255]).reshape(2, 1, 1, 1) * np.ones(3, "float32"))
    np.testing.assert_allclose(ends[:, 0, 0] - np.reshape(value_range, (2, -1)), 0, atol=1e-4)
    check_pixels(preprocess(IMAGES.copy()), normalize_value_range(value_range), "Cutout")
    with pytest.raises(ValueError, match=r"value_range=ksa.augment.standardized_range\(mean, std"):
        check_pixels(preprocess(IMAGES.copy()), (0.0, 255.0), "Cutout")


def test_per_channel_range_is_serializable_and_must_match_channel_count():
    value_range = normalize_value_range((np.array([-1, -2, -3]), 4))
    assert value_range == ((-1, -2, -3), (4, 4, 4)) and hash(value_range)
    config = json.loads(json.dumps(Cutout(value_range=value_range).get_config()))
    assert Cutout.from_config(config).value_range == value_range
    check_pixels(DARK * 5 - 1, value_range, "Cutout")
    with pytest.raises(ValueError, match="3 channels, but the images have 1"):
        Cutout(value_range=value_range)(DARK[..., :1])
    for invalid in (([0, 0], [1, 1, 1]), ([0, 2], [1, 1]), (0, np.inf), ([], [])):
        with pytest.raises(ValueError, match="`value_range` must be"):
            normalize_value_range(invalid)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_non_finite_pixels_and_range_errors_are_reported(value):
    images = IMAGES.copy()
    images[3, 4, 4, 0] = value
    layer = Cutout()
    with pytest.raises(ValueError, match="NaN or infinite"):
        layer(images)
    with pytest.raises(ValueError, match="value_range"):
        layer(IMAGES / 255)


@pytest.mark.core
def test_dark_batch_is_accepted_after_valid_batch():
    layer, reference_layer = Cutout(seed=0), Cutout(seed=0)
    layer(BLACK)
    for _ in range(2):
        with pytest.raises(ValueError, match="value_range"):
            layer(DARK)
    for batch in (BRIGHT, DARK, DARK):
        layer(batch)
    for _ in range(6):
        reference_layer(BRIGHT)
    np.testing.assert_array_equal(layer(BRIGHT), reference_layer(BRIGHT))
    with pytest.raises(ValueError, match="value_range"):
        layer(BRIGHT * 2)


@pytest.mark.core
def test_explicit_value_range_allows_only_first_dark_batch():
    tf = pytest.importorskip("tensorflow")

    def run(*batches):
        stream = tf.data.Dataset.from_tensor_slices(np.stack(batches))
        return list(stream.map(Cutout(value_range=(0, 255))))

    assert len(run(DARK, BLACK, BRIGHT, DARK, DARK)) == 5
    with pytest.raises(tf.errors.OpError, match="do not fit value_range"):
        run(DARK, BLACK, DARK)


@pytest.mark.core
def test_dark_and_constant_batches_keep_compiled_model_finite():
    layers = [Cutout(value_range=(0, 255)), keras.layers.Flatten(), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((8, 8, 3)), *layers])
    model.compile("adam", "mse", jit_compile=HAS_XLA)
    frames = np.concatenate([DARK, BRIGHT, BLACK, DARK, DARK])
    model.fit(frames, np.zeros(10), batch_size=2, epochs=2, shuffle=False, verbose=0)
    assert all(np.isfinite(weights).all() for weights in model.get_weights())


def test_unknown_rank_error_suggests_ensure_shape():
    tf = pytest.importorskip("tensorflow")
    stream = tf.data.Dataset.from_tensors(BRIGHT)
    stream = stream.map(lambda x: (tf.numpy_function(np.copy, [x], tf.float32), [0, 1]))
    with pytest.raises(ValueError, match="ensure_shape"):
        stream.map(Cutout())
