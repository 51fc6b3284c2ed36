import numpy as np
import pytest
from PIL import Image

from keras_selectaugment.data import load_data

LABELS = [("None", "café, noir", "Nil")[index % 3] for index in range(30)]
SAMPLES = list(enumerate(LABELS))


def write_images(root, name="{n:03}.png", indices=range(30), seed=0):
    for n in indices:
        (path := root / name.format(n=n, label=LABELS[n])).parent.mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng([seed, n]).integers(0, 256, (6, 6), "uint8")
        Image.fromarray(pixels).save(path)
    return root


def write_table(path, header="id,label\n", line='{n:03}.png,"{label}"\n', samples=SAMPLES):
    one_hot = {label: ",".join("01"[label == other] for other in LABELS[:3]) for label in LABELS}
    lines = (
        line.format(n=n, label=label, k=n % 3, one_hot=one_hot.get(label)) for n, label in samples
    )
    path.write_text(header + "".join(lines), "utf-8", newline="")
    return path


def list_labels(data):
    """Each file's index and class."""
    return sorted(
        (int(name[-7:-4]), data.class_names[label])
        for part in (data.train, data.validation, data.test)
        for name, label in zip(part.names, part.labels, strict=True)
    )


@pytest.mark.parametrize(
    ("header", "line"),
    [
        ("id,label\n", '{n:03}.png,"{label}"\n'),
        ("\ufeffBild;Art\r\n", "{n:03};{label}\r\n"),
        ("", "{n:03}.PNG\t{label}\n\n"),
        (",Class Name,class_id,age,File\n", '{n},"{label}",{k},4{k},C:\\me\\train\\{n:03}.jpg\n'),
        ("id,breed,\n", '{n},"{label}",\n'),
        ('image_id,None,"café, noir",Nil\n', "{n:03},{one_hot}\n"),
    ],
)
def test_a_table_as_people_save_it_gives_its_classes(header, line, tmp_path):
    write_images(tmp_path / "train")
    write_images(tmp_path / "test", indices=range(9), seed=1)  # The same names, and no labels.
    write_table(tmp_path / "train.csv", header, line)
    write_table(tmp_path / "sample_submission.csv", samples=[(n, "Nil") for n in range(9)])
    write_table(tmp_path / "test.csv", "id\n", "{n:03}.png\n", SAMPLES[:9])
    data = load_data(tmp_path)
    assert list_labels(data) == SAMPLES
    assert all(name.startswith("train/") for name in data.test.names)
    assert "have no class: test/000.png" in data.notes[-1]


def test_numbers_sort_as_numbers_and_blanks_are_unlabelled(tmp_path):
    samples = [(n, ("10", "9.0", "", "-1")[n % 4]) for n in range(30)]
    write_table(write_images(tmp_path) / "labels.csv", samples=samples)
    data = load_data(tmp_path)
    assert data.class_names == ["9", "10"]
    assert list_labels(data) == [(n, label.removesuffix(".0")) for n, label in samples if n % 4 < 2]


@pytest.mark.parametrize("declared_by", ["directories", "tables", "column"])
def test_the_users_splits_are_kept(declared_by, tmp_path):
    for split, indices in (("train", range(21)), ("test", range(21, 30))):
        write_images(tmp_path / (split if declared_by == "directories" else "all"), indices=indices)
        if declared_by == "tables":
            write_table(tmp_path / f"{split}_labels.csv", samples=[SAMPLES[n] for n in indices])
    if declared_by == "directories":
        write_table(tmp_path / "labels.csv")
    if declared_by == "column":
        samples = [(n, f'{label}","{"train" if n < 21 else "test"}') for n, label in SAMPLES]
        write_table(tmp_path / "labels.csv", "file,kind,split\n", samples=samples)
    data = load_data(tmp_path)
    assert list_labels(data) == SAMPLES
    assert sorted(int(name[-7:-4]) for name in data.test.names) == list(range(21, 30))


def test_conflict_of_directories_and_table_requires_an_option(tmp_path):
    write_images(tmp_path / "images_1", indices=range(15))
    write_images(tmp_path / "images_2", indices=range(15, 30))
    file = write_table(tmp_path / "metadata.csv", "id,kind\n")
    with pytest.raises(ValueError, match="different classes"):
        load_data(tmp_path)
    assert list_labels(load_data(tmp_path, labels=file)) == SAMPLES
    assert load_data(tmp_path, class_level=1).class_names == ["images_1", "images_2"]


def test_a_table_that_agrees_or_is_about_something_else_changes_nothing(tmp_path):
    clean = load_data(write_images(tmp_path, "{label}/{n:03}.png"))
    for header, line in (("id,label\n", "{n},{k}\n"), ("file,camera\n", "{n},c{n}\n")):
        write_table(tmp_path / "about.csv", header, line)
        assert load_data(tmp_path).fingerprint == clean.fingerprint


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"header": "id,a,b\n", "line": "{n},{k},x{n}\n"}, "--label-column, one of: a, b"),
        ({"samples": [*SAMPLES, (0, "Nil")]}, "000.png is labelled None and Nil"),
        ({"samples": [*SAMPLES, (77, "spots")]}, "No image of spots"),
        ({"line": "other{n}.png,{k}\n"}, "No column"),
        ({"line": "{n},{label}\n"}, "2 columns, but more"),
    ],
)
def test_unusable_table_raises_with_the_cause(options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        load_data(write_images(tmp_path / "all"), labels=write_table(tmp_path / "t.csv", **options))


def test_a_named_column_is_used_and_missing_files_are_named(tmp_path):
    write_table(
        write_images(tmp_path, indices=range(29)) / "t.csv", "id,a,b\n", '{n:03},x{n},"{label}"\n'
    )
    data = load_data(tmp_path, label_column="b")
    assert list_labels(data) == SAMPLES[:29]
    assert "not in the directory: 029" in data.notes[0]
