"""The meaning of a table's lines and columns. An image's class is its brightest channel."""

import re

import numpy as np
import pytest
from data.inputs import COLORS, check_colors, write_colored_image, write_lines

from keras_selectaugment.data import load_data, outputs
from keras_selectaugment.data.readers import table_files

PERMUTATION = np.random.default_rng(0).permutation(30).tolist()
LINES = [f"{index}.png,{COLORS[index % 3]}" for index in range(30)]


@pytest.fixture
def root(tmp_path):
    for index in range(30):
        write_colored_image(tmp_path / f"{index}.png", index)
    return tmp_path


def load_lines(root, *lines, **options):
    write_lines(root / "labels.csv", *lines)
    return load_data(root, **options)


def list_names(split):
    return sorted(split.names.tolist())


@pytest.mark.parametrize("suffix", [".png", ""])
@pytest.mark.parametrize("counter_name", ["", "id"])
def test_line_numbers_are_not_file_names(counter_name, suffix, root):
    lines = (f"{line},{i}{suffix},{COLORS[i % 3]}" for line, i in enumerate(PERMUTATION))
    assert sum(check_colors(load_lines(root, f"{counter_name},image,label", *lines))) == 30


def test_ambiguous_file_columns_require_file_column(root):
    lines = [f"{line},{i},{COLORS[i % 3]}" for line, i in enumerate(PERMUTATION)]
    with pytest.raises(ValueError, match="--file-column, one of: a, b"):
        load_lines(root, "a,b,label", *lines)
    assert sum(check_colors(load_data(root, file_column="b"))) == 30


@pytest.mark.parametrize("line", ["{0},renamed{0}.png,{1}", "{0},renamed{0},{1}"])
def test_line_numbers_never_replace_unmatched_file_names(line, root):
    with pytest.raises(ValueError, match=r"No column|--file-column"):
        load_lines(root, "id,image,label", *(line.format(i, COLORS[i % 2]) for i in range(30)))


def test_line_numbers_offset_from_the_files_raise(root):
    with pytest.raises(ValueError, match="--file-column"):
        load_lines(root, ",label", *(f"{index + 1},{COLORS[index % 3]}" for index in range(30)))


@pytest.mark.parametrize(
    "lines",
    [
        ["Leaf survey 2024", "", "Labelled by:,Ann", "file,label", *LINES],
        ["file,label", "(name of the photo),(its colour)", *LINES],
        ["Photo,Result", "file,label", *LINES],
        ["sep=;", "file;label", *(line.replace(",", ";") for line in LINES)],
        [",file,,label,", *(f",{line.replace(',', ',,')}," for line in LINES)],
        ["file,label", *LINES[:9], ",", "file,label", *LINES[9:], "Total,30"],
        ["Leaf survey", *LINES],
        ["file,label", *(f"missing{i}.png,red" for i in range(2100)), *LINES],
        ["Survey 7", "id,label", "name,colour", *(line.replace(".png", "") for line in LINES)],
        [
            "file,red,green,blue",
            *(f"{i}.png,{i % 3 == 0},{i % 3 == 1},{i % 3 == 2}" for i in range(30)),
        ],
        [
            "Survey",
            "file,red,green,blue",
            "name,yes,yes,yes",
            *(f"{i}.png" + "," * (i % 3) + ",1" for i in range(30)),
        ],
    ],
)
def test_titles_second_headers_and_empty_columns_change_no_label(lines, root):
    assert sum(check_colors(load_lines(root, *lines))) == 30


@pytest.mark.parametrize("spelling", ["Red", "RED", "red.", " red\N{NO-BREAK SPACE}"])
def test_label_in_another_spelling_joins_its_class(spelling, root):
    data = load_lines(root, "file,label", f"0.png,{spelling}", *LINES[1:])
    assert sum(check_colors(data)) == 30
    assert data.notes == [f"The label {spelling!r} (1 images) is read as 'red'."] * (
        " " not in spelling
    )


@pytest.mark.parametrize("labels", [["A", "a", "b"], ["AS", "EU", "NA"], ["a b", "a c", "d b"]])
def test_similar_labels_that_are_all_frequent_stay_distinct(labels, root):
    data = load_lines(root, "file,label", *(f"{i}.png,{labels[i % 3]}" for i in range(30)))
    assert data.class_names == labels


@pytest.mark.parametrize("cell", ["NA", "#N/A", "NaN", "unlabeled", ""])
def test_missing_value_is_no_class(cell, root):
    data = load_lines(root, "file,label", f"0.png,{cell}", *LINES[1:])
    assert sum(check_colors(data)) == 29
    assert data.notes == ["Left out, since they have no class: 0.png."]


def test_exact_match_takes_precedence_over_loose_match(root):
    lines = [f"{name},{write_colored_image(root / name, 32)}" for name in ("01.png", "image.png")]
    data = load_lines(root, "image,label", *lines, "003.png,blue", *LINES)
    assert sum(check_colors(data)) == 32
    assert "not in the directory: 003.png" in data.notes[0]


@pytest.mark.parametrize(
    "cells",
    [
        [*COLORS, "red green"],
        [*COLORS, '"red, blue"'],
        ["red|green", "green|red", "blue"],
        ["clear a", "clear a b", "clear a c", "haze a", "haze a b", "haze a c"],
        ["red", "\"['red', 'blue']\""],
    ],
)
def test_several_labels_in_one_cell_are_tags(cells, root):
    data = load_lines(root, "file,label", *(f"{i}.png,{cells[i % len(cells)]}" for i in range(30)))
    assert data.task == "multi-label"
    for name, row in zip(data.train.names, data.train.targets, strict=True):
        cell = cells[int(name.removesuffix(".png")) % len(cells)]
        assert set(np.compress(row, data.class_names)) == set(re.findall(r"\w+", cell))


def test_flag_columns_are_tags_if_a_line_has_several_and_a_line_of_zeros_has_none(root):
    data = load_lines(root, "file,a,b", *(f"{i}.png,{i % 2},{i // 2 % 2}" for i in range(30)))
    samples = data.join_splits()
    indices = np.array([int(name.removesuffix(".png")) for name in samples.names])
    assert len(samples) == 30
    np.testing.assert_array_equal(samples.targets, np.transpose([indices % 2, indices // 2 % 2]))


def test_repeated_lines_are_tags_if_declared(root):
    lines = [f"{i}.png,{tag}" for i in range(30) for tag in "ab"[: 1 + i % 2]]
    write_lines(root / "labels.csv", "file,label", *lines)
    with pytest.raises(ValueError, match="give --task multi-label"):
        load_data(root)
    assert load_data(root, task="multi-label").join_splits().targets.sum(axis=0).tolist() == [
        30,
        15,
    ]


@pytest.mark.parametrize(
    ("name", "train", "test"),
    [
        *((name, "train", "test") for name in ("fold", "phase", "data_split", "Teil")),
        ("Usage", "Training", "PublicTest"),
        ("is_valid", "False", "True"),
        ("is_training_image", "1", "0"),
    ],
)
def test_split_column_of_any_name_is_used(name, train, test, root):
    lines = (f"{line},{train if index < 21 else test}" for index, line in enumerate(LINES))
    data = load_lines(root, f"file,kind,{name}", *lines)
    assert check_colors(data) == (19, 2, 9)
    assert list_names(data.test) == [f"{index}.png" for index in range(21, 30)]


@pytest.mark.parametrize("name", ["split", "phase"])
@pytest.mark.parametrize("cell", ["", "tset"])
def test_invalid_split_cell_raises_with_its_line(cell, name, root):
    splits = ["train"] * 7 + [cell] + ["train"] * 13 + ["test"] * 9
    with pytest.raises(ValueError, match=f"{cell!r} in line 9"):
        load_lines(root, f"file,label,{name}", *map(",".join, zip(LINES, splits, strict=True)))


def test_file_listed_in_two_splits_is_reported_as_a_leak(root):
    lines = (f"{line},{'train' if index < 21 else 'test'}" for index, line in enumerate(LINES))
    data = load_lines(root, "file,label,split", *lines, f"{LINES[0]},test")
    assert data.test.names[data.get_leak_mask("test")].tolist() == ["0.png"]
    assert "1 files are listed in several splits: 0.png." in data.notes


@pytest.mark.parametrize(
    ("name", "option"), [("patient_id", None), ("Lesion", None), ("hen", "hen")]
)
def test_group_column_keeps_groups_in_one_split(name, option, root):
    lines = [f"{line},P{index % 15}" for index, line in enumerate(LINES)]
    for group_column, expected in ((option, True), ("none", False)):
        data = load_lines(root, f"file,label,{name}", *lines, group_column=group_column)
        groups = [{int(name[:-4]) % 15 for name in split.names} for split in data.splits.values()]
        assert (sum(map(len, groups)) == 15) == expected
        assert sum(check_colors(data)) == 30


def test_table_adds_splits_and_groups_to_class_directories(tmp_path):
    lines = []
    for index in range(45):
        write_colored_image(tmp_path / COLORS[index % 3] / f"{index}.png", index)
        lines.append(
            f"{index}.png,{index % 12 if index < 36 else index},{'train' if index < 36 else 'test'}"
        )
    data = load_lines(tmp_path, "file,patient,split", *lines)
    assert check_colors(data) == (27, 9, 9)
    assert len({int(name.split("/")[1][:-4]) % 12 for name in data.validation.names}) == 3


def test_table_labels_the_flat_test_directory_beside_class_directories(tmp_path):
    for index in range(39):
        directory = f"Train/{COLORS[index % 3]}" if index < 30 else "Test"
        write_colored_image(tmp_path / directory / f"{index}.png", index)
    write_lines(tmp_path / "Train.csv", "ClassId,Path", *(f"{i % 3},{i}.png" for i in range(30)))
    write_lines(tmp_path / "Test.csv", "ClassId,Path", *(f"{i % 3},{i}.png" for i in range(30, 39)))
    assert check_colors(load_data(tmp_path)) == (27, 3, 9)


def test_pooled_split_directories_with_tables_are_noted(tmp_path):
    for offset, name in enumerate(("train", "test", "test_external")):
        for index in range(30):
            write_colored_image(tmp_path / name / f"{index}.png", 30 * offset + index)
        write_lines(tmp_path / name / "labels.csv", *LINES)
    data = load_data(tmp_path)
    assert check_colors(data) == (27, 3, 60)
    assert data.notes == ["test and test_external are pooled as the test split."]


def test_file_names_that_repeat_across_class_directories_match_by_label(tmp_path):
    for index in range(30):
        write_colored_image(tmp_path / COLORS[index % 3] / f"{index // 3}.png", index)
    lines = [f"{index // 3}.png,{COLORS[index % 3]}" for index in range(30)]
    data = load_lines(tmp_path, "file,label", *lines, labels=tmp_path / "labels.csv")
    assert sum(check_colors(data)) == 30
    with pytest.raises(ValueError, match=r"0\.png in line 2 .* may be any of"):
        load_lines(tmp_path, "file,label", *(line + "dish" for line in lines), labels="labels.csv")


def test_table_that_fits_two_splits_equally_raises(tmp_path):
    for index in range(60):
        write_colored_image(tmp_path / ("train", "test")[index // 30] / f"{index % 30}.png", index)
    with pytest.raises(ValueError, match="may be any of"):
        load_lines(tmp_path, "file,label", *LINES)


def test_predictions_are_read_only_after_the_user_has_edited_them(root):
    lines = ["file,class,probability", *(f"{root}/{line},0.9" for line in LINES)]
    outputs.save_output(root / "predictions.csv", lambda path: write_lines(path, *lines[:-1]))
    with pytest.raises(ValueError, match="--labels"):
        load_data(root)
    write_lines(root / "predictions.csv", *lines)
    assert sum(check_colors(load_data(root))) == 30


def test_input_beyond_a_limit_raises(root, monkeypatch):
    with pytest.raises(ValueError, match=r"at most 256 characters.*100,000"):
        load_lines(root, "file,label", "0.png," + "x" * 100_000, *LINES[1:])
    with pytest.raises(ValueError, match="at most 50,000,000"):
        load_lines(root, "," * 20_000, *LINES * 100)
    monkeypatch.setattr(table_files, "MAX_TABLE_BYTES", 100)
    with pytest.raises(ValueError, match="A table has at most 100"):
        load_lines(root, *LINES)


@pytest.mark.parametrize(
    ("header", "line", "message"),
    [
        ("file,label", "{}.png,", "Every label is empty"),
        ("file", "{}.png", "no column of labels"),
        ("file,taken", "{0}.png,day {0}", "--label-column, one of: taken"),
    ],
)
def test_table_without_labels_raises_with_the_cause(header, line, message, root):
    with pytest.raises(ValueError, match=message):
        load_lines(root, header, *map(line.format, range(30)))


def test_table_in_another_encoding_raises_with_the_cause(root):
    (root / "labels.csv").write_text("\n".join(LINES), "utf-16")
    with pytest.raises(ValueError, match="Save the table as CSV UTF-8"):
        load_data(root)
