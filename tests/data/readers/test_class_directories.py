import unicodedata

import pytest
from data.inputs import CLASSES, SPLITS, make_image, write_file, write_tree
from PIL import Image

from keras_selectaugment.data import load_data, outputs


def test_directory_with_metadata_links_and_mixed_formats_equals_clean_one(tmp_path):
    clean = load_data(write_tree(tmp_path / "clean"))
    decomposed = [unicodedata.normalize("NFD", name) for name in CLASSES]
    root = write_tree(tmp_path / "loaded", "My photos/{name}/2021 trip/{i}.PNG", classes=decomposed)
    bus = root / "My photos/bus/2021 trip"
    (bus / "1.PNG").rename(bus / "1 (copie é)")
    write_file(bus / "2.PNG", make_image(2).convert("RGBA"))
    exif = Image.Exif()
    exif[274] = 6
    write_file(bus / "3.PNG", make_image(3).transpose(Image.Transpose.ROTATE_90), exif=exif)
    (bus / "4.PNG").unlink()
    write_file(bus / "4.TIF", make_image(4).convert("CMYK"))
    (bus / "5.PNG").rename(tmp_path / "elsewhere.png")
    (bus / "5.png").symlink_to(tmp_path / "elsewhere.png")
    (bus / "loop").symlink_to(bus.parent)
    for name in (".DS_Store", "Thumbs.db", "desktop.ini", "._0.PNG", "notes.txt", "clip.mov"):
        write_file(bus / name, b"\xd0\xcf\x11\xe0 not a picture")
        write_file(root / name, b"")
    write_file(bus / "drawing.eps", b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 5 5\n")
    for name in (".ipynb_checkpoints", "__MACOSX", "bus/@eaDir", "bus/.ipynb_checkpoints"):
        write_file(root / "My photos" / name / "0.png", make_image(7))
    outputs.save_output(root / "My photos/figures/ratio.png", make_image(8).save)
    (root / "My photos/New folder").mkdir()
    write_file(root / "My photos/annotations/0.xml", b"<annotation/>")

    loaded = load_data(root)
    assert loaded.class_names == CLASSES
    assert loaded.shape == (16, 24, 3)
    assert (len(loaded.train), len(loaded.validation), len(loaded.test)) == (25, 2, 3)
    assert loaded.fingerprint == clean.fingerprint


@pytest.mark.parametrize(
    "layout",
    [
        "archive/{Split}/{name}/{i}.png",
        "{name}/{split}/{i}.png",
        "{split}_set/{name}/{i}.png",
        "{split}set/{name}/{i}.png",
        "My{Split}Images/{name}/{i}.png",
        "seg_{split}/seg_{split}/{name}/{i}.png",
    ],
)
def test_split_directories_are_found_in_any_layout(layout, tmp_path):
    clean = load_data(write_tree(tmp_path / "clean", "{split}/{name}/{i}.png", SPLITS))
    assert (len(clean.train), len(clean.validation), len(clean.test)) == (18, 6, 9)
    assert (
        load_data(write_tree(tmp_path / "other", layout, SPLITS)).fingerprint == clean.fingerprint
    )


def test_classes_named_like_splits_stay_classes(tmp_path):
    names = ["bus", "test tube", "train"]
    data = load_data(write_tree(tmp_path, "{name}/day {i}/0.png", classes=names))
    assert data.class_names == names
    assert len(data.train) + len(data.validation) + len(data.test) == 30


def test_unlabelled_images_are_named_and_left_out(tmp_path):
    write_tree(tmp_path, "train/{name}/{i}.png")
    write_file(tmp_path / "test/0001.png", make_image(1))
    data = load_data(tmp_path)
    assert data.notes == ["Left out, since they have no class: test/0001.png."]
    assert data.fingerprint == load_data(tmp_path / "train").fingerprint


def test_unusable_directories_raise_with_the_cause(tmp_path):
    with pytest.raises(ValueError, match="two or more classes"):
        load_data(tmp_path)
    with pytest.raises(ValueError, match=r"found: \['bus'\]"):
        load_data(write_tree(tmp_path / "one", classes=["bus"]))
    with pytest.raises(ValueError, match="Too few images"):
        load_data(write_tree(tmp_path / "few", splits={"train": 1}))
    write_file(
        write_tree(tmp_path / "odd", "{split}/{name}/{i}.png", SPLITS) / "test/Bus/0.png",
        make_image(0),
    )
    with pytest.raises(ValueError, match=r"\['Bus'\] have no training images"):
        load_data(tmp_path / "odd")
    with pytest.raises(FileNotFoundError, match="no file or directory"):
        load_data(tmp_path / "missing")


@pytest.mark.parametrize(
    "names",
    [
        *("trainset+testset", "TrainingSet+TestSet", "trainval+test", "train+holdout"),
        *("train+validate", "TRAIN+held-out", "train+prüfung", "lernen+test"),
    ],
)
def test_two_directories_of_the_same_classes_are_splits(names, tmp_path):
    splits = dict(zip(names.split("+"), (10, 4), strict=True))
    data = load_data(write_tree(tmp_path, "{split}/{name}/{i}.png", splits))
    assert (data.class_names, len(data.test)) == (CLASSES, 12)
    assert {name.split("/")[0] for name in data.test.names} == {names.split("+")[1]}


def test_ambiguous_directories_require_class_level(tmp_path):
    write_tree(tmp_path / "a", "{split}/{name}/{i}.png", {"north": 10, "south": 4})
    with pytest.raises(ValueError, match="roles of north, south are unclear"):
        load_data(tmp_path / "a")
    assert load_data(tmp_path / "a", class_level=1).class_names == ["north", "south"]
    assert load_data(tmp_path / "a", class_level=2).class_names == CLASSES
    with pytest.raises(ValueError, match="no labelled training split"):
        load_data(write_tree(tmp_path / "b", "{split}/{name}/{i}.png", {"val": 10, "test": 4}))
    with pytest.raises(ValueError, match="--labels"):
        load_data(write_tree(tmp_path / "c", "{split}/{name}{i}.png", {"train": 10, "test": 4}))


@pytest.mark.parametrize("directory", ["test/unknown", "test/test", "unlabeled", "predict"])
def test_images_without_labels_are_not_scored(directory, tmp_path):
    write_tree(tmp_path, "train/{name}/{i}.png")
    write_file(tmp_path / directory / "0.png", make_image(1))
    assert load_data(tmp_path).fingerprint == load_data(tmp_path / "train").fingerprint


@pytest.mark.parametrize("name", ["0.svg", "IMG_1.CR2", "deeper/scan.pdf", None])
@pytest.mark.parametrize("layout", ["{name}/{i}.png", "train/{name}/{i}.png"])
def test_a_class_that_gives_no_image_is_named(name, layout, tmp_path):
    spots = (write_tree(tmp_path, layout) / layout.format(name="spots", i=0)).parent
    write_file(spots / name, b"<svg/>") if name else spots.symlink_to("../unplugged")
    with pytest.raises(ValueError, match="spots"):
        load_data(tmp_path)
