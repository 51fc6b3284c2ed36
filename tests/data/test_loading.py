import numpy as np
import pytest
from data.inputs import (
    SPLITS,
    X,
    Y,
    make_image,
    make_scene,
    write_file,
    write_lines,
    write_npz,
    write_tree,
)
from PIL import Image

from keras_selectaugment.data import blobs, load_data, load_evaluation_data
from keras_selectaugment.data.duplicates import find_matches

NAMES = np.array(["rows", "columns", "checks"])


def test_mixed_sizes_are_center_cropped(tmp_path):
    for i, (width, height) in enumerate([(600, 200), (200, 600), (900, 300)] * 3):
        image = Image.new("RGB", (width, height), "red")
        side = min(width, height) + 60
        image.paste(
            Image.new("RGB", (side, side), (0, 20 * i, 255)),
            ((width - side) // 2, (height - side) // 2),
        )
        write_file(tmp_path / "ab"[i % 2] / f"{i}.jpg", image)
    x, _ = load_data(tmp_path).train.arrays()
    assert x.shape[1:] == (64, 64, 3)
    assert x[..., 0].max() < 10 < 245 < x[..., 2].min()


@pytest.mark.parametrize("held_out", ["val", "test"])
def test_validation_samples_never_come_from_the_only_held_out_split(held_out, tmp_path):
    data = load_data(write_tree(tmp_path, "{split}/{name}/{i}.png", {"train": 10, held_out: 4}))
    assert (len(data.train), len(data.validation), len(data.test)) == (27, 3, 12)
    training = {make_image(100 * c + i).tobytes() for c in range(3) for i in range(10)}
    assert {image.tobytes() for image in data.validation.arrays()[0]} <= training


@pytest.mark.parametrize("name", ["empty.JPG", "page.png", "IMG_1.HEIC", "cut.png"])
def test_a_corrupt_image_is_named(name, tmp_path):
    original = (write_tree(tmp_path) / "bus/0.png").read_bytes()
    content = {"empty.JPG": b"", "cut.png": original[:400]}.get(name, b"<html>404</html>")
    write_file(tmp_path / "bus" / name, content)
    with pytest.raises(ValueError, match=name):
        load_data(tmp_path)


@pytest.mark.parametrize("resize", ["crop", "pad", "squash"])
def test_files_beyond_the_memory_cache_are_decoded_once(resize, tmp_path, monkeypatch):
    expected = load_data(write_tree(tmp_path), (9, 14), resize=resize)
    monkeypatch.setattr(blobs, "MAX_MEMORY_BYTES", 4 * 9 * 14 * 3)
    data = load_data(tmp_path, (9, 14), resize=resize)
    for path in list(tmp_path.glob("*/*")):
        path.unlink()
    for name, split in data.splits.items():
        np.testing.assert_equal(split.arrays(), expected.splits[name].arrays())
    assert not data.notes


def test_files_beyond_the_disk_cache_are_decoded_per_batch_with_a_note(tmp_path, monkeypatch):
    expected = load_data(write_tree(tmp_path))
    monkeypatch.setattr(blobs, "MAX_MEMORY_BYTES", 0)
    monkeypatch.setattr(blobs, "MAX_DISK_FRACTION", 0)
    data = load_data(tmp_path)
    assert "30 images are decoded again in every epoch" in data.notes[0]
    data.train.items[0].unlink()
    np.testing.assert_equal(
        data.train.take([5, 11]).arrays(), expected.train.take([5, 11]).arrays()
    )
    with pytest.raises(ValueError, match=data.train.names[0]):
        data.train.arrays()


def test_fingerprint_covers_uncached_images(tmp_path, monkeypatch):
    monkeypatch.setattr(blobs, "MAX_MEMORY_BYTES", 0)
    before = load_data(write_tree(tmp_path, splits={"train": 100}))
    unsampled = set(before.train.names) - set(before.train.sample(256).names)
    write_file(tmp_path / min(unsampled, default=before.train.names[0]), make_image(10**6))
    assert load_data(tmp_path).fingerprint != before.fingerprint


@pytest.mark.parametrize("cache_bytes", [0, 2**30])
def test_a_corrupt_test_image_is_named_and_left_out(cache_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr(blobs, "MAX_MEMORY_BYTES", cache_bytes)
    cut = write_tree(tmp_path, "{split}/{name}/{i}.png", SPLITS) / "test/bus/1.png"
    cut.write_bytes(cut.read_bytes()[:400])
    data = load_data(tmp_path)
    assert len(data.test.arrays()[0]) == 8
    assert str(cut) in data.notes[0]


@pytest.mark.parametrize("cache_bytes", [0, 2**30])
def test_duplicates_in_any_format_never_cross_a_split(cache_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr(blobs, "MAX_MEMORY_BYTES", cache_bytes)
    for path in list(write_tree(tmp_path).glob("*/*")):
        write_file(path.parent / "more" / f"{path.stem}.bmp", Image.open(path))
    splits = load_data(tmp_path).splits.values()
    assert sum(map(len, splits)) == 60
    assert sum(len({image.tobytes() for image in split.arrays()[0]}) for split in splits) == 30


def test_other_data_is_matched_by_name_and_read_on_the_runs_scale(tmp_path):
    decode_config = load_data(write_npz(tmp_path, X.astype("uint16") * 16)).decode_config
    dim = X[40:].astype("uint16") * 4
    np.savez(tmp_path / "new.npz", x_test=dim, y_test=NAMES[Y[40:]])
    split, _ = load_evaluation_data(tmp_path / "new.npz", decode_config, NAMES.tolist())
    np.testing.assert_array_equal(split.labels, Y[40:])
    np.testing.assert_allclose(split.arrays()[0], X[40:] / 4, atol=1)
    with pytest.raises(ValueError, match="does not know the classes checks"):
        load_evaluation_data(tmp_path / "new.npz", decode_config, ["columns", "rows"])
    with pytest.raises(ValueError, match="another scale"):
        load_evaluation_data(
            write_npz(tmp_path, X.astype("uint16") * 257), decode_config, ["0", "1", "2"]
        )


def test_sizes_limit_the_splits_and_splits_are_disjoint(tmp_path):
    data = load_data(write_npz(tmp_path), train_size=21, validation_size=6, test_size=4)
    images = [
        {image.tobytes() for image in part.arrays()[0]} for part in (data.train, data.validation)
    ]
    assert np.bincount(data.train.labels).tolist() == [7, 7, 7]
    assert len(images[0] | images[1]) == 27
    assert images[0] | images[1] <= {image.tobytes() for image in X[:40]}
    assert len(data.test) == 4
    assert len(load_data(write_npz(tmp_path), image_size=5, validation_size=0).train) == 40


def count_groups(data, get_group):
    """Return the sum over the splits of their distinct groups."""
    return sum(len(set(map(get_group, split.names))) for split in data.splits.values())


@pytest.mark.parametrize(
    "layout", ["{name}/P{patient}/{i}.png", "{name}/all/P{patient}/s{i}/0.png"]
)
def test_subdirectories_of_a_class_stay_in_one_split(layout, tmp_path):
    for seed in range(60):
        path = layout.format(name="abc"[seed % 3], patient=seed % 12, i=seed)
        write_file(tmp_path / path, make_image(seed))

    def get_patient(name):
        return name.split("P")[1].split("/")[0]

    data = load_data(tmp_path)
    assert count_groups(data, get_patient) == 12
    assert [set(split.labels) for split in data.splits.values()] == [{0, 1, 2}] * 3
    for options in ({"group_by_directory": False}, {"keep_groups": False}):
        assert count_groups(load_data(tmp_path, **options), get_patient) > 12


def test_patient_directories_labelled_by_a_table_stay_in_one_split(tmp_path):
    names = [f"patient_{seed % 8}/{seed}.png" for seed in range(48)]
    for seed, name in enumerate(names):
        write_file(tmp_path / name, make_image(seed))
    table = write_lines(
        tmp_path / "t.csv", *(f"{name},{'abc'[i % 3]}" for i, name in enumerate(names))
    )
    assert count_groups(load_data(tmp_path, labels=table), lambda name: name[:9]) == 8


def test_too_few_groups_raise_with_the_option(tmp_path):
    for seed in range(40):
        write_file(tmp_path / "ab"[seed % 2] / f"day {seed // 20}/{seed}.png", make_image(seed))
    with pytest.raises(ValueError, match="--no-group-by-directory"):
        load_data(tmp_path)


def test_near_duplicates_and_roboflow_versions_stay_in_one_split(tmp_path):
    for seed in range(30):
        scene, directory = make_scene(seed, 64), tmp_path / "abc"[seed % 3]
        write_file(directory / f"{seed}_jpg.rf.{1:032x}.jpg", scene)
        write_file(directory / f"{seed}_jpg.rf.{2:032x}.jpg", scene.rotate(90))
        write_file(directory / f"{seed}_small.png", scene.resize((40, 40)).point(lambda v: 0.8 * v))
    data = load_data(tmp_path)
    assert count_groups(data, lambda name: name.split("_")[0]) == 30
    assert not data.get_leak_mask("test").any()
    other = load_data(tmp_path, image_size=(9, 20), resize="pad")
    assert other.test.names.tolist() == data.test.names.tolist()


def test_duplicates_across_the_users_splits_are_listed_and_masked(tmp_path):
    write_tree(tmp_path, "{split}/{name}/{i}.png", SPLITS)
    write_file(tmp_path / "train/bus/a.png", make_scene(1))
    write_file(tmp_path / "test/bus/a.jpg", make_scene(1), quality=90)
    for name in ("val/bus/b.png", "test/bus/b.png", "test/train/b.png"):
        write_file(tmp_path / name, make_scene(2))
    data = load_data(tmp_path)
    is_leaked = data.get_leak_mask("test")
    assert data.test.names[is_leaked].tolist() == [
        "test/bus/a.jpg",
        "test/bus/b.png",
        "test/train/b.png",
    ]
    assert not data.get_leak_mask("validation").any()
    assert data.notes == [
        "3 images have an exact duplicate in another class: "
        "val/bus/b.png, test/bus/b.png, test/train/b.png.",
        "1 test images are near-duplicates of training images: test/bus/a.jpg.",
        "2 test images are exact duplicates of validation images: "
        "test/bus/b.png, test/train/b.png.",
    ]
    split, notes = load_evaluation_data(tmp_path, data.decode_config, data.class_names)
    assert notes[-1].startswith("2 images have an exact duplicate in another class")
    stored = np.concatenate([data.train.signatures, data.validation.signatures])
    np.testing.assert_array_equal(find_matches(split.signatures, stored, split.labels), is_leaked)


def test_pooled_splits_dropped_pages_and_dark_files_are_noted(tmp_path):
    write_tree(tmp_path, "{split}/{name}/{i}.png", {"train": 6, "test": 2, "test_external": 2})
    write_file(
        tmp_path / "train/bus/pages.tif",
        make_image(7),
        save_all=True,
        append_images=[make_image(8)],
    )
    for seed, bits in enumerate((12, 16, 16)):
        values = np.random.default_rng(seed).integers(0, 2**bits, (16, 24), "uint16")
        write_file(tmp_path / f"train/bus/{bits}-{seed}.png", Image.fromarray(values))
    pooled, pages, dark = load_data(tmp_path).notes
    assert pooled == "test and test_external are pooled as the test split."
    assert pages == "Only the first page or frame is read of: train/bus/pages.tif."
    assert dark.endswith("dark: train/bus/12-0.png.")


def test_description_counts_images_by_class_and_split(tmp_path):
    data = load_data(write_tree(tmp_path, "{split}/{name}/{i}.png", SPLITS), max_image_size=8)
    assert data.describe()[:3] == [
        "Read from class directories.",
        "3 classes (training/validation/test images): "
        "bus (6/2/3), café au lait (6/2/3), train (6/2/3)",
        "18 training, 6 validation and 9 test images of 8 x 8 x 3.",
    ]


def test_image_size_beyond_the_limit_raises_before_reading(tmp_path):
    with pytest.raises(ValueError, match=r"at most 1,024.*image_size=20000"):
        load_data(tmp_path / "missing", image_size=20000)
