"""A table of only file names and groups gives groups, and never classes."""

import pytest
from data.inputs import COLORS, check_colors, write_colored_image, write_lines

from keras_selectaugment.data import DecodeConfig, load_data


def write_patients(root, directory, column="patient_id"):
    """Write three images of each of 18 patients, and return the lines of their labels."""
    labels = []
    for i in range(54):
        name = directory.format(color=COLORS[i % 3], index=i % 3) + f"/{i}.png"
        labels.append(f"{i}.png,{write_colored_image(root / name, i)}")
    write_lines(root / "groups.csv", f"file,{column}", *(f"{i}.png,P{i % 18}" for i in range(54)))
    return labels


def assert_patients_are_undivided(data):
    patients = [
        {int(name.split("/")[-1].removesuffix(".png")) % 18 for name in split.names}
        for split in data.splits.values()
    ]
    assert sum(map(len, patients)) == 18 and data.num_classes == 3


@pytest.mark.parametrize("directory", ["{color}", "class_{index}"])
@pytest.mark.parametrize("is_given", [False, True])
@pytest.mark.parametrize(("column", "option"), [("patient_id", None), ("site", "site")])
def test_groups_beside_class_directories(directory, is_given, column, option, tmp_path):
    write_patients(tmp_path, directory, column)
    labels = tmp_path / "groups.csv" if is_given else None
    assert_patients_are_undivided(load_data(tmp_path, labels=labels, group_column=option))


@pytest.mark.parametrize("is_given", [False, True])
@pytest.mark.parametrize(("column", "option"), [("patient_id", None), ("site", "site")])
def test_groups_beside_a_table_of_labels(is_given, column, option, tmp_path):
    write_lines(tmp_path / "labels.csv", "file,label", *write_patients(tmp_path, "all", column))
    labels = tmp_path / "labels.csv" if is_given else None
    data = load_data(tmp_path, labels=labels, group_column=option)
    assert sum(check_colors(data)) == 54
    assert_patients_are_undivided(data)


def test_groups_alone_are_classes_only_if_declared_or_in_a_stored_run(tmp_path):
    write_patients(tmp_path, "all")
    for option in (None, "patient_id"):
        with pytest.raises(ValueError, match=r"no column of labels.*--label-column patient_id"):
            load_data(tmp_path, group_column=option)
    assert load_data(tmp_path, label_column="patient_id").num_classes == 18
    config = DecodeConfig((8, 8, 3), legacy_reading=True)
    assert load_data(tmp_path, decode_config=config).num_classes == 18
