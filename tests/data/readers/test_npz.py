import numpy as np
import pytest
from data.inputs import X, Y, write_npz

from keras_selectaugment.data import load_data


def get_label_names(data, split="test"):
    return [data.class_names[label] for label in getattr(data, split).labels]


@pytest.mark.parametrize(
    ("x", "y"),
    [
        (X / 255, Y[:, None].astype("uint8")),
        (X.astype("float32"), Y.astype("float64")),
        (X.transpose(0, 3, 1, 2), np.eye(3)[Y]),
        (X.astype("int64"), Y.astype("S1")),
        (X / 127.5 - 1, Y),
        (X / np.float32(255) * np.float32(1.0000001), Y),
        (np.rint(X * (4095 / 255)).astype("uint16"), Y),
        (np.rint(X * (1023 / 255)).astype("int32"), Y),
        (X.astype("int16") * 10 - 1024, Y),
        (X.astype("uint16") * 4 + 30000, Y),
        ((X - X.mean()) / X.std(), Y),
    ],
)
def test_every_usual_form_of_npz_gives_the_same_data(x, y, tmp_path):
    assert (
        load_data(write_npz(tmp_path, x, y)).fingerprint
        == load_data(write_npz(tmp_path)).fingerprint
    )


def test_labels_keep_their_meaning(tmp_path):
    data = load_data(write_npz(tmp_path, X[..., 0], Y + 1))
    assert (data.shape, data.class_names) == ((8, 10, 1), ["0", "1", "2", "3"])
    np.testing.assert_array_equal(data.test.labels, Y[40:] + 1)
    words = np.array(["pear", "apple", "fig"])[Y]
    data = load_data(write_npz(tmp_path, y=words))
    np.testing.assert_array_equal(np.array(data.class_names)[data.test.labels], words[40:])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"y_test": None}, "lacks y_test"),
        ({"x": np.zeros((50, 9, 9, 9))}, "data_format"),
        ({"y": np.array(["a", "b", "c"])[Y], "class_names": ["a", "b", "d"]}, "lacks c"),
        ({"x": X * np.nan}, "nan"),
        ({"x": X.reshape(50, -1)}, r"\(N, H, W"),
        ({"x_test": X[40:] / 255}, "scale both"),
        ({"x_test": X[40:, :4]}, "x_test's"),
        ({"y": Y / 2}, "not fractions"),
        ({"y": Y * 0}, "one class"),
        ({"y_train": Y[:39]}, "40 images need one class each"),
        ({"y": Y.astype(object)}, "plain arrays"),
        ({"class_names": ["a"]}, "1 names for 3 classes"),
    ],
)
def test_invalid_npz_raises_with_the_cause(overrides, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        load_data(write_npz(tmp_path, **overrides))


NAMES = np.array(["rows", "columns", "checks"])


@pytest.mark.parametrize("y", [NAMES[Y], NAMES[Y].astype("S"), Y, Y + 1, Y * 7 + 5, Y.astype(str)])
def test_output_i_means_name_i(y, tmp_path):
    data = load_data(write_npz(tmp_path, y=y, class_names=NAMES))
    assert data.class_names == NAMES.tolist()
    assert get_label_names(data) == NAMES[Y[40:]].tolist()


@pytest.mark.parametrize("missing_label", [-1, -100])
def test_unlabelled_samples_are_no_class(missing_label, tmp_path):
    y = np.where((np.arange(50) >= 40) | (np.arange(50) == 3), missing_label, Y)
    data = load_data(write_npz(tmp_path, y=y))
    assert data.class_names == ["0", "1", "2"]
    assert len(data.train) + len(data.validation) + len(data.test) == 39
    assert "x_train[3]" in data.notes[0] and "x_test[0]" in data.notes[1]
    assert load_data(write_npz(tmp_path, y=Y % 2 * 2 - 1)).class_names == ["-1", "1"]


@pytest.mark.parametrize(
    ("shape", "first"),
    [((9, 9, c), first) for c in (1, 2, 4, 5, 13) for first in (False, True)]
    + [((20, 24, 8), False), ((20, 24, 8), True)],
)
def test_any_number_of_channels_may_come_first(shape, first, tmp_path):
    x = np.random.default_rng(0).integers(0, 256, (50, *shape), "uint8")
    data = load_data(write_npz(tmp_path, np.moveaxis(x, 3, 1) if first else x))
    np.testing.assert_array_equal(data.test.arrays()[0], x[40:])


def test_a_stated_data_format_and_a_validation_split_are_used(tmp_path):
    x = np.random.default_rng(0).integers(0, 256, (50, 6, 7, 8), "uint8")
    data = load_data(write_npz(tmp_path, x, data_format="channels_first", x_val=x[:7], y_val=Y[:7]))
    assert (data.shape, len(data.train), len(data.validation)) == ((7, 8, 6), 40, 7)
    assert data.notes[0].startswith("7 validation images are exact duplicates of training images")


@pytest.mark.parametrize("keys", ["{}_x {}_y", "X_{} Y_{}", "{}_images {}_labels", "{}X {}Y"])
def test_keys_in_any_usual_spelling_keep_their_splits(keys, tmp_path):
    names = keys.format("train", "train").split() + keys.format("test", "test").split()
    arrays = dict(zip(names, (X[:40], Y[:40], X[40:], Y[40:]), strict=True))
    np.savez(tmp_path / "other.npz", **arrays, test_ids=np.arange(10))
    data = load_data(tmp_path / "other.npz")
    assert data.fingerprint == load_data(write_npz(tmp_path)).fingerprint
    assert data.notes == ["These keys are not read: test_ids."]


def test_unrecognized_keys_of_a_split_raise(tmp_path):
    path = write_npz(tmp_path, x_test=None, y_test=None, test_photos=X[40:], test_kinds=Y[40:])
    with pytest.raises(ValueError, match=r"lacks x_test.*test_photos"):
        load_data(path)


def test_groups_array_keeps_groups_in_one_split(tmp_path):
    data = load_data(write_npz(tmp_path, groups_train=np.arange(40) // 4))
    train, validation = (
        {int(n[8:-1]) // 4 for n in s.names} for s in (data.train, data.validation)
    )
    assert validation and not train & validation
