"""Pixels that are not finite, outside their range, or on two scales."""

import itertools

import keras
import numpy as np
import pytest
import toy
from sklearn.datasets import load_digits

import keras_selectaugment as ksa
from keras_selectaugment.augment.pixel_scales import have_different_scales

X, Y = toy.generate_data(16)
X = X.astype("float32")
SCALES = {
    "bytes": lambda x: x,
    "16 bits": lambda x: x * 257,
    "units": lambda x: x / 255,
    "symmetric": lambda x: x / 127.5 - 1,
    "centred bytes": lambda x: x - x.mean(),
}
PHOTOS = np.random.default_rng(0).normal(120, 60, (64, 8, 8, 3)).clip(0, 255).round()
STROKES = load_digits().images[:64, ..., None] * 255 / 16


@pytest.mark.parametrize("images", [PHOTOS, STROKES], ids=["photos", "strokes"])
def test_every_two_scales_are_distinguished_and_no_scale_from_itself(images):
    for (name, first), (other, second) in itertools.product(SCALES.items(), repeat=2):
        actual = have_different_scales(first(images[:48]), second(images[48:]))
        assert actual == (name != other), (name, other)
    standardised = (images - images.mean()) / images.std()
    assert all(
        have_different_scales(standardised, SCALES[name](images)) for name in ("bytes", "units")
    )


def test_standardised_photos_are_distinguished_from_symmetric_ones():
    assert have_different_scales((PHOTOS - 120) / 60, SCALES["symmetric"](PHOTOS))


@pytest.mark.parametrize("scale", list(SCALES)[:4])
@pytest.mark.parametrize("images", [PHOTOS, STROKES], ids=["photos", "strokes"])
def test_other_light_noise_and_hot_pixels_are_no_other_scale(images, scale):
    hot = images.copy()
    hot[0, 0, 0] = 1e5
    noise = np.random.default_rng(0).normal(0, 25, images.shape)
    changes = images * 0.2, images * 0.4 + 150, 255 - images, images + noise, images * 0, hot
    for number, changed in enumerate(changes):
        assert not have_different_scales(*map(SCALES[scale], (images, changed))), number
    assert not have_different_scales(images, np.round(images / 50))


def generate_frames(x):
    return ((x[row : row + 1], Y[row : row + 1]) for row in range(len(x)))


def build_dataset(x):
    tf = pytest.importorskip("tensorflow")
    return tf.data.Dataset.from_tensor_slices((x, Y)).batch(1)


class Frames(keras.utils.PyDataset):
    def __init__(self, x):
        super().__init__()
        self.batches = list(generate_frames(x))

    def __len__(self):
        return len(self.batches)

    def __getitem__(self, index):
        return self.batches[index]


@pytest.fixture(scope="module")
def model():
    return toy.build_wrapper(
        toy.build_linear(), "cutout", optimizer=keras.optimizers.SGD(0.0), value_range=(0, 255)
    )


def assert_refused(model, message, *data, **settings):
    before = model.selection.get_progress()["step"]
    with pytest.raises(ValueError, match=message):
        toy.fit_model(model, *data, **settings)
    assert model.selection.get_progress()["step"] == before


@pytest.mark.parametrize("form", [lambda x: (x, Y), generate_frames, build_dataset, Frames])
def test_validation_on_another_scale_is_refused(form, model):
    message = "training pixels run from 0 to 255, and the validation pixels from 0.* to 1"
    assert_refused(model, message, X, Y, validation_data=form(X / 255))


def test_two_scales_are_found_in_a_split_and_beside_a_stream(model):
    both = np.concatenate([X, X / 255]), np.tile(Y, 2)
    assert_refused(model, "validation pixels", *both, validation_split=0.5)
    assert_refused(model, "validation pixels", build_dataset(X), validation_data=(X / 255, Y))


def build_single_use_dataset(x):
    tf = pytest.importorskip("tensorflow")
    source = generate_frames(x)
    return tf.data.Dataset.from_generator(
        lambda: source, output_signature=build_dataset(x).element_spec
    )


@pytest.mark.core
@pytest.mark.parametrize("form", [generate_frames, build_single_use_dataset])
def test_dark_and_flat_first_batches_pass_and_no_batch_is_lost(form):
    model = toy.build_wrapper(augmentation="cutout", optimizer=keras.optimizers.SGD(0.0))
    toy.fit_model(model, X, Y)  # on JAX, Keras itself consumes a batch to build a new model
    x = X * np.array([0, 1 / 255, *[1] * 14], "float32")[:, None, None, None]
    before = model.selection.get_progress()["step"]
    logs = toy.fit_model(model, form(x), validation_data=form(x))
    assert model.selection.get_progress()["step"] - before == 16
    assert model.get_config()["value_range"] == [0, 255]
    assert logs["val_loss"][0] == pytest.approx(toy.compute_cross_entropy(Y, model(x)), rel=1e-5)


def test_stream_that_is_dark_throughout_is_refused_also_after_a_black_batch(model):
    assert_refused(
        model, "value_range", generate_frames(X / 255 * (np.arange(16) > 0)[:, None, None, None])
    )


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_one_pixel_that_is_not_finite_is_named_and_hides_no_other_error(value, model):
    x, y = toy.generate_data(1000)
    x = x.astype("float32")
    x[601, 2, 3, 1] = value
    named = "training pixels are NaN or infinite, the first in sample 601 of 1000"
    assert_refused(toy.build_wrapper(), named, x, y)
    assert_refused(model, named + ".*value_range", x / 255, y)
    assert_refused(model, "validation pixels are NaN.*sample 601", X, Y, validation_data=(x, y))
    assert_refused(model, "NaN or infinite", generate_frames(x[601:602]))


@pytest.mark.parametrize(
    ("scale", "value_range"),
    [
        (lambda x: x / 255, (0, 255)),
        (lambda x: x / 127.5 - 1, (0, 255)),
        (lambda x: (x - x.mean()) / x.std(), (0, 255)),
        (lambda x: (x - x.mean()) / x.std(), (-1, 1)),
        (lambda x: x, (0, 1)),
        (lambda x: x / 127.5 - 1, (0, 1)),
        (lambda x: x / 255, (-1, 1)),
    ],
)
def test_wrong_value_range_is_an_error_before_training(scale, value_range):
    model = toy.build_wrapper(toy.build_linear(), "autoaugment", value_range=value_range)
    assert_refused(model, "value_range", scale(X), Y)


def test_pixels_that_are_standardised_by_channel_get_the_same_augmentation(tmp_path):
    mean, deviation = np.array([124.0, 116.0, 104.0]), np.array([58.0, 57.0, 40.0])
    value_range = ksa.augment.standardized_range(mean, deviation)
    first = np.moveaxis((X - mean) / deviation, 3, 1)
    toy.build_wrapper(toy.build_linear((3, 8, 8)), "cutout", value_range=value_range).save(
        tmp_path / "a.keras"
    )
    images = keras.saving.load_model(tmp_path / "a.keras").select(first, Y).images
    expected = toy.build_wrapper(toy.build_linear(), "cutout").select(X, Y).images
    np.testing.assert_allclose(np.moveaxis(images, 1, 3) * deviation + mean, expected, atol=1e-2)
