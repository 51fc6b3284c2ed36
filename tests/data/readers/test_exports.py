"""The exports of labelling tools. An image's class is its brightest channel."""

import json
from urllib.parse import quote

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from data.inputs import COLORS, check_colors, write_colored_image, write_lines

from keras_selectaugment.data import load_data, load_evaluation_data

SIZES = {"train": 24, "valid": 9, "test": 6}
LABEL_STUDIO_HEADER = "annotation_id,annotator,choice,id,image,lead_time"


def format_one_hot(index, no="0", yes="1"):
    return ",".join(yes if other == index % 3 else no for other in range(3))


def build_task(address, *choices, is_cancelled=False):
    result = {"type": "choices", "from_name": "kind", "value": {"choices": list(choices)}}
    annotation = {"result": [result], "was_cancelled": is_cancelled}
    return {"id": 1, "data": {"image": address}, "annotations": [annotation] * bool(choices)}


@pytest.mark.parametrize("export", ["csv", "json", "json-min"])
def test_label_studio_task_ids_are_not_file_names(export, tmp_path):
    lines, tasks, records = [], [], []
    for task_id, index in enumerate(np.random.default_rng(0).permutation(30).tolist(), 1):
        label = write_colored_image(tmp_path / f"{index + 1:03}.png", index)
        address = f"/data/upload/1/0123abcd-{index + 1:03}.png"
        lines.append(f"{task_id},1,{label},{task_id},{address},2.5")
        tasks.append(build_task(address, label))
        records.append(
            {
                "image": address,
                "id": task_id,
                "kind": label,
                "annotator": 1,
                "annotation_id": task_id,
            }
        )
    if export == "csv":
        write_lines(tmp_path / "export.csv", LABEL_STUDIO_HEADER, *lines)
    else:
        write_lines(tmp_path / "export.json", json.dumps(tasks if export == "json" else records))
    data = load_data(tmp_path)
    assert sum(check_colors(data)) == 30
    assert "Label Studio: files in 'image'" in data.describe()[0]


def test_label_studio_skipped_tasks_are_excluded_and_several_choices_raise(tmp_path):
    tasks = [
        build_task(f"{i}.png", write_colored_image(tmp_path / f"{i}.png", i)) for i in range(30)
    ]
    tasks[:2] = build_task("0.png"), build_task("1.png", "blue", is_cancelled=True)
    write_lines(tmp_path / "export.json", json.dumps(tasks))
    data = load_data(tmp_path)
    assert sum(check_colors(data)) == 28
    assert "0.png, 1.png" in data.notes[-1]
    write_lines(
        tmp_path / "export.json", json.dumps([*tasks[1:], build_task("0.png", "red", "blue")])
    )
    samples = (data := load_data(tmp_path)).join_splits()
    assert data.class_names == ["blue", "green", "red"]
    assert samples.targets[samples.names == "0.png"].tolist() == [[1, 0, 1]]


@pytest.mark.parametrize(
    "format_address",
    [
        lambda name: f"/data/local-files/?d={quote(name)}",
        lambda name: f"s3://bucket/project/{name}",
        lambda name: f"https://example.com/{quote(name)}?signature=a/b.c",
        lambda name: "/data/upload/7/89abcdef-" + name.split("/")[1].replace(" ", "_"),
    ],
)
def test_addresses_match_their_files(format_address, tmp_path):
    names = [f"shots/blätter {index}.png" for index in range(30)]
    labels = [write_colored_image(tmp_path / name, index) for index, name in enumerate(names)]
    lines = (f"{format_address(name)},{label}" for name, label in zip(names, labels, strict=True))
    write_lines(tmp_path / "labels.csv", "image,label", *lines)
    assert sum(check_colors(load_data(tmp_path))) == 30


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_each_hugging_face_table_labels_the_images_in_its_directory(suffix, tmp_path):
    for offset, (split, count) in enumerate(SIZES.items()):
        labels = [
            write_colored_image(tmp_path / split / f"{i}.png", 100 * offset + i)
            for i in range(count)
        ]
        records = [{"file_name": f"{i}.png", "label": label} for i, label in enumerate(labels)]
        path = tmp_path / split / f"metadata.{suffix}"
        if suffix == "parquet":
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
        elif suffix == "jsonl":
            write_lines(path, *map(json.dumps, records))
        else:  # 20.png exists only in train/.
            write_lines(
                path,
                "file_name,label",
                *(f"{i}.png,{y}" for i, y in enumerate(labels)),
                "20.png,blue",
            )
    for labels in (None, tmp_path / f"train/metadata.{suffix}", f"metadata.{suffix}"):
        data = load_data(tmp_path, labels=labels)
        assert check_colors(data) == (24, 9, 6)
    for labels in (None, path):
        split, _ = load_evaluation_data(
            tmp_path, data.decode_config, data.class_names, labels=labels
        )
        np.testing.assert_equal(split.arrays(), data.test.arrays())


def test_hugging_face_parquet_files_give_their_images_splits_and_class_names(tmp_path):
    metadata = {"huggingface": json.dumps({"info": {"features": {"label": {"names": COLORS}}}})}
    (tmp_path / "set/data").mkdir(parents=True)
    for offset, (split, count) in enumerate(SIZES.items()):
        records = []
        for index in range(99 * offset, 99 * offset + count):
            write_colored_image(tmp_path / "image.png", index)
            image = {"bytes": (tmp_path / "image.png").read_bytes(), "path": None}
            records.append({"image": image, "label": index % 3})
        path = tmp_path / f"set/data/{split}-00000-of-00001.parquet"
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records, metadata=metadata), path)
    data = load_data(tmp_path / "set")
    assert (check_colors(data), data.class_names) == ((24, 9, 6), COLORS)
    assert sum(check_colors(load_data(path.with_name("train-00000-of-00001.parquet")))) == 24


def test_roboflow_unlabeled_column_and_all_zero_lines_are_no_class(tmp_path):
    for offset, (split, count) in enumerate(SIZES.items()):
        lines = []
        for index in range(count + 2):
            name = f"{split}{index}_jpg.rf.{index:032x}.png"
            write_colored_image(tmp_path / split / name, 99 * offset + index)
            flags = f"0,{format_one_hot(index)}" if index < count else f"{index - count},0,0,0"
            lines.append(f"{name},{flags}")
        write_lines(
            tmp_path / split / "_classes.csv", "filename, Unlabeled, red, green, blue", *lines
        )
    data = load_data(tmp_path)
    assert check_colors(data) == (24, 9, 6)
    assert "test/test6_jpg" in data.notes[-1]


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_vertex_ai_import_files_keep_their_splits(suffix, tmp_path):
    lines = []
    for index, split in enumerate(np.repeat(["TRAINING", "", "VALIDATION", "TEST"], [21, 3, 9, 6])):
        label = write_colored_image(tmp_path / f"img/{index}.png", index)
        uri = f"gs://bucket/img/{index}.png"
        record = {"imageGcsUri": uri, "classificationAnnotation": {"displayName": label}}
        if split:
            record["dataItemResourceLabels"] = {"aiplatform.googleapis.com/ml_use": split.lower()}
        lines.append(
            f"{split},{uri},{label}".lstrip(",") if suffix == "csv" else json.dumps(record)
        )
    write_lines(tmp_path / f"import.{suffix}", *lines)
    assert check_colors(load_data(tmp_path)) == (24, 9, 6)


@pytest.mark.parametrize("name", ["no_label", "Unlabeled"])
def test_directory_of_unlabelled_images_is_no_class(name, tmp_path):
    for index in range(32):
        write_colored_image(
            tmp_path / (COLORS[index % 3] if index < 30 else name) / f"{index}.png", index
        )
    data = load_data(tmp_path)
    assert sum(check_colors(data)) == 30
    assert data.notes == [f"Left out, since they have no class: {name}/30.png, {name}/31.png."]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("_annotations.coco.json", '{"images": [], "annotations": []}', "object-detection"),
        (
            "_annotations.csv",
            "filename,class,xmin,ymin\n0.png,a,1,1\n1.png,b,1,1",
            "object-detection",
        ),
        ("annotations.xml", "<annotations/>", "Export as ImageNet"),
        ("labels.xlsx", "PK", "Save it as CSV UTF-8"),
        ("export.json", json.dumps([build_task("0.png")]), "without `Choices`"),
        ("export.json", '[{"data": {}, "annotations": [{}]}]', "not a valid Label Studio"),
        ("export.json", "[" * 100_000, "not valid JSON"),
        (
            "labels.jsonl",
            '{"file": "0.png", "label": [{"x": 1}, {"x": 2}]}\n{"file": "1.png"}',
            "no detectors",
        ),
        ("metadata.parquet", "text", "not a Parquet file"),
    ],
    ids=lambda value: value[:20],
)
def test_unsupported_export_raises_with_its_format(name, content, message, tmp_path):
    for index in range(2):
        write_colored_image(tmp_path / f"{index}.png", index)
    write_lines(tmp_path / name, content)
    with pytest.raises(ValueError, match=message):
        load_data(tmp_path)


def test_label_studio_upload_names_lack_punctuation(tmp_path):
    lines = []
    for index in range(30):
        label = write_colored_image(tmp_path / f"œuf & egg ({index}).jpg", index)
        lines.append(f"{index},1,{label},{index},/data/upload/1/0a1b2c3d-œuf__egg_{index}.jpg,2.5")
    write_lines(tmp_path / "export.csv", LABEL_STUDIO_HEADER, *lines)
    assert sum(check_colors(load_data(tmp_path))) == 30


@pytest.mark.parametrize("prefix", ["{root}/photos/", "photos/", "C:\\moved\\photos\\"])
def test_parquet_file_without_bytes_is_read_from_its_paths(prefix, tmp_path):
    records = []
    for index in range(30):
        name = f"{index % 3}/{index // 3}.png"
        label = write_colored_image(tmp_path / "photos" / name, index)
        image = {"bytes": None, "path": prefix.format(root=tmp_path) + name}
        records.append({"image": image, "label": label})
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "data.parquet")
    assert sum(check_colors(load_data(tmp_path / "data.parquet"))) == 30
    (tmp_path / "photos/0/0.png").unlink()
    with pytest.raises(ValueError, match=r"0/0\.png: No such file"):
        load_data(tmp_path)


@pytest.mark.parametrize(("name", "count"), [("data-{:05}-of-00012", 12), ("part{}", 3)])
def test_every_file_of_a_vertex_export_is_read(name, count, tmp_path):
    lines = []
    for index in range(36):
        annotation = {"displayName": write_colored_image(tmp_path / f"images/{index}.png", index)}
        uri = f"gs://bucket/images/{index}.png"
        lines.append(json.dumps({"imageGcsUri": uri, "classificationAnnotation": annotation}))
    for index in range(count):
        write_lines(tmp_path / f"export/{name.format(index)}.jsonl", *lines[index::count])
    assert sum(check_colors(load_data(tmp_path))) == 36
