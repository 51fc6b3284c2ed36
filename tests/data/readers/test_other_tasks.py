"""Masks, measurements and detection annotations are not read as classes."""

import json

import numpy as np
import pytest
from data.inputs import make_image, write_colored_image, write_file, write_lines
from PIL import Image, ImageDraw
from sklearn.datasets import load_digits

from keras_selectaugment.data import DecodeConfig, load_data

LEGACY_CONFIG = DecodeConfig((8, 8, 3), legacy_reading=True)


def draw_disc(seed, mode="L", fill=255):
    x, y = np.random.default_rng(seed).integers(2, 30, 2).tolist()
    image = Image.new(mode, (64, 48))
    ImageDraw.Draw(image).ellipse((x, y // 2, x + 14 + seed % 9, y // 2 + 20), fill=fill)
    return image


@pytest.mark.parametrize(
    ("image_path", "mask_path", "mode", "fill"),
    [
        ("images/{i}.jpg", "masks/{i}.png", "L", 255),
        ("a/img_{i:03}.png", "b/gt_{i}_L.png", "RGB", (128, 64, 0)),
        ("photos/{word}.jpg", "truth/{word}_segmentation.jpg", "L", 255),
        ("{split}/x/{i}.png", "{split}/y/{i}.png", "L", 1),
        ("x/{split}/{i}.png", "y/{split}/{i}.tif", "I;16", 3),
        ("case{i}/scan/{i}.png", "case{i}/region/{i}.png", "1", 1),
    ],
)
def test_masks_are_refused_under_any_names(image_path, mask_path, mode, fill, tmp_path):
    for i in range(20):
        fields = {"i": i, "word": "abcde"[i % 5] + "wxyz"[i % 4], "split": ("train", "val")[i % 2]}
        write_file(tmp_path / image_path.format(**fields), make_image(i, (64, 48)))
        write_file(tmp_path / mask_path.format(**fields), draw_disc(i, mode, fill if i % 3 else 0))
    with pytest.raises(ValueError, match=r"segmentation masks.*ksa\.SelectAugment\(network\)"):
        load_data(tmp_path)


def test_flat_images_are_classes_if_declared_stored_or_labelled_by_a_table(tmp_path):
    for i in range(20):
        write_file(tmp_path / f"photo/{i}.png", make_image(i, (64, 48)))
        write_file(tmp_path / f"sketch/{i}.png", draw_disc(i))
    assert load_data(tmp_path, class_level=1).class_names == ["photo", "sketch"]
    assert load_data(tmp_path, decode_config=LEGACY_CONFIG).class_names == ["photo", "sketch"]
    lines = (f"photo/{i}.png,{'ab'[i % 2]}" for i in range(20))
    write_lines(tmp_path / "labels.csv", "file,label", *lines)
    assert load_data(tmp_path).class_names == ["a", "b"]


def test_equally_numbered_strokes_and_blank_frames_are_classes(tmp_path):
    digits = load_digits()
    for i in range(20):
        for label in (0, 1):
            pixels = np.pad(15 * digits.images[digits.target == label][i], 2).astype("uint8")
            image = Image.fromarray(pixels).resize((28, 28)).crop((-9, -9, 37, 37))
            write_file(tmp_path / f"digits/{label}/{i}.png", image)
        write_file(tmp_path / f"frames/blank/{i}.png", Image.new("L", (24, 16), i))
        write_file(tmp_path / f"frames/scene/{i}.png", make_image(i))
    assert load_data(tmp_path / "digits").class_names == ["0", "1"]
    assert load_data(tmp_path / "frames").class_names == ["blank", "scene"]


def write_measurements(root, format_cell, header="file;weight"):
    for i in range(90):
        write_colored_image(root / f"{i}.png", i)
    write_lines(root / "table.csv", header, *(f"{i}.png;{format_cell(i)}" for i in range(90)))
    return root


@pytest.mark.parametrize(
    "format_cell",
    [
        lambda i: 1 + i % 15 / 10,
        lambda i: i * 0.37 - 9,
        lambda i: f"{i % 15},5",
        lambda i: f"{i % 15 / 4} kg" if i % 10 else "NA",
        lambda i: f"{i % 15 + 1}e-3",
    ],
)
def test_measurements_are_a_regression(format_cell, tmp_path):
    data = load_data(write_measurements(tmp_path, format_cell))
    assert (data.task, data.class_names) == ("regression", ["weight"])
    for name, (target,) in zip(data.train.names, data.train.targets, strict=True):
        cell = str(format_cell(int(name.removesuffix(".png"))))
        assert target == pytest.approx(float(cell.replace(",", ".").removesuffix(" kg")))


@pytest.mark.parametrize(
    ("format_cell", "message"),
    [
        (lambda i: f"{i / 4} {'kg' if i else 'g'}", "units or signs g, kg"),
        (lambda i: i / 4 if i else "<1", "units or signs <"),
        (lambda i: i / 4 if i != 5 else "heavy", "'heavy' in line 7"),
        (lambda i: f"{i},125", "thousands separator"),
    ],
)
def test_ambiguous_measurements_raise(format_cell, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        load_data(write_measurements(tmp_path, format_cell))


def test_several_columns_of_measurements_are_several_targets(tmp_path):
    data = load_data(write_measurements(tmp_path, lambda i: f"{i / 4};{-i / 8}", "file;mass;tilt"))
    assert data.class_names == ["mass", "tilt"]
    np.testing.assert_array_equal(data.test.targets[:, 0], -2 * data.test.targets[:, 1])


def test_whole_numbers_are_classes_unless_the_task_is_given(tmp_path):
    write_measurements(tmp_path, lambda i: 7 * i % 15)
    assert "give --task regression" in load_data(tmp_path).description
    assert load_data(tmp_path, task="regression").train.targets.max() == 14
    write_measurements(tmp_path, lambda i: 7 * i % 15 + 0.5)
    assert load_data(tmp_path, task="classification").num_classes == 15


def test_integers_few_fractions_and_a_stored_runs_measurements_are_classes(tmp_path):
    data = load_data(write_measurements(tmp_path, lambda i: f"{7 * i % 15}.0"))
    assert data.class_names == list(map(str, range(15)))
    data = load_data(write_measurements(tmp_path, lambda i: i % 3 + 0.5))
    assert data.class_names == ["0.5", "1.5", "2.5"]
    write_measurements(tmp_path, lambda i: 7 * i % 15 + 0.5)
    assert load_data(tmp_path, decode_config=LEGACY_CONFIG).num_classes == 15


COCO = {"info": {}, "images": [{"file_name": "0.png"}], "annotations": [{"bbox": [0, 0, 1, 1]}]}
ANNOTATIONS = {
    "YOLO": ("labels/0.txt", "0 0.5 0.5 0.25 1"),
    "COCO": ("annotations/instances.json", json.dumps(COCO, indent=1)),
    "VOC": ("Annotations/0.xml", "<annotation>\n<object><bndbox></bndbox></object></annotation>"),
}


@pytest.mark.parametrize("directory", ["images", "images/{split}", "{split}/images"])
@pytest.mark.parametrize("format_name", ANNOTATIONS)
def test_detection_format_is_named(format_name, directory, tmp_path):
    for i in range(6):
        write_colored_image(
            tmp_path / directory.format(split=("train", "val")[i % 2]) / f"{i}.png", i
        )
    path, contents = ANNOTATIONS[format_name]
    write_lines(tmp_path / path, contents)
    with pytest.raises(ValueError, match=f"{format_name} annotations for object detection"):
        load_data(tmp_path)


def test_class_directories_beside_annotations_are_read_with_a_note(tmp_path):
    for i in range(30):
        write_colored_image(tmp_path / "abc"[i % 3] / f"{i}.png", i)
    write_lines(tmp_path / "a/0.txt", ANNOTATIONS["YOLO"][1])
    data = load_data(tmp_path)
    assert data.class_names == list("abc") and "YOLO" in data.notes[0]


def test_cvat_export_without_images_says_how_to_export(tmp_path):
    write_lines(tmp_path / "default.txt", "cat/a.jpg 0", "dog/b.jpg 1")
    write_lines(tmp_path / "synsets.txt", "cat", "dog")
    with pytest.raises(ValueError, match=r"CVAT.*Save images"):
        load_data(tmp_path)
