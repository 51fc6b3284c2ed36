import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from keras_selectaugment.search import Settings
from keras_selectaugment.search.child import split_dataset

X = np.random.default_rng(0).integers(0, 256, (30, 6, 9, 1), "uint8")
Y = np.arange(30) % 3


@given(st.lists(st.integers(3, 60), min_size=1, max_size=5), st.integers(0, 99))
def test_split_is_disjoint_and_stratified(counts, seed):
    counts = [1, *counts]
    y = np.repeat(np.arange(len(counts)), counts)
    x = np.arange(len(y), dtype="float32").reshape(-1, 1, 1)
    dataset = split_dataset(x, y, Settings(seed=seed, value_range=(0, len(y) - 1)))
    train_indices, val_indices = (
        np.rint(images.ravel() * (len(y) - 1) / 255).astype(int) for images in dataset[:4:2]
    )
    assert sorted([*train_indices, *val_indices]) == list(range(len(y)))
    assert (y[train_indices] == dataset.y_train).all() and (y[val_indices] == dataset.y_val).all()
    assert set(dataset.y_train) == set(y)
    assert len(val_indices) == max(1, len(y) // 5)
    assert (
        np.abs(np.bincount(dataset.y_val, minlength=len(counts)) - np.divide(counts, 5)).max() < 2.5
    )


@pytest.mark.parametrize(
    ("sample_count", "sizes"), [(1000, (800, 200)), (5500, (4000, 1500)), (50000, (4000, 2000))]
)
def test_default_split_sizes(sample_count, sizes):
    dataset = split_dataset(
        np.dstack(divmod(np.arange(sample_count), 256)).reshape(-1, 1, 2),
        np.arange(sample_count) % 7,
        Settings(),
    )
    assert (len(dataset.y_train), len(dataset.y_val)) == sizes


@pytest.mark.parametrize(
    ("x", "y"),
    [
        (X[..., 0], Y),
        (X.astype("float64"), Y[:, None].astype("uint8")),
        (X, np.eye(3)[Y]),
        (X, Y * 10.0 + 1),
        (X, np.array(["crack", "fine", "short"])[Y]),
    ],
)
def test_fingerprint_is_independent_of_dtype_and_label_encoding(x, y):
    assert (
        split_dataset(x, y, Settings()).compute_fingerprint()
        == split_dataset(X, Y, Settings()).compute_fingerprint()
    )


def test_duplicate_images_are_used_once():
    dataset = split_dataset(np.concatenate([X, X]), np.concatenate([Y, Y]), Settings())
    assert (
        len({image.tobytes() for image in [*dataset.x_train, *dataset.x_val]})
        == len(dataset.sample_indices)
        == 30
    )


@pytest.mark.parametrize("value_range", [(0, 1), (-1, 1), (0, 65535)])
def test_pixels_are_rescaled_to_0_255(value_range):
    x = np.interp(X, (0, 255), value_range)
    dataset = split_dataset(x, Y, Settings(value_range=value_range))
    np.testing.assert_allclose(dataset.x_train, split_dataset(X, Y, Settings()).x_train, atol=1e-3)
    with pytest.raises(ValueError, match="value_range"):
        split_dataset(x, Y, Settings())


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (X, Y[1:], "30 images and 29 labels"),
        (X, 0 * Y, "two classes"),
        (X, np.arange(30), "two images per class"),
        (X, Y + 0.5, "one class"),
        (X, np.ones((30, 3)), "one class"),
        (X.reshape(30, -1), Y, "shape"),
        (X * np.nan, Y, "nan"),
    ],
)
def test_invalid_data_raises_value_error(x, y, message):
    with pytest.raises(ValueError, match=message):
        split_dataset(x, y, Settings())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sampler": "grid"}, "ppo, tpe, random"),
        ({"child": "vgg"}, "small_cnn, wrn-40-2"),
        ({"epochs": 0}, "epochs"),
        ({"seed": -1}, "seed"),
        ({"reward": "fast", "prune": True}, "prune"),
    ],
)
def test_invalid_settings_raise_value_error(options, message):
    with pytest.raises(ValueError, match=message):
        Settings(**options)
