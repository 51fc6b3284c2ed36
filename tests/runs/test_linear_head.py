"""The default of `train` on a stand-in for DINOv2: the head, its decision, updates and tasks."""

import csv
import io
import json
import shutil
from dataclasses import replace

import keras
import numpy as np
import pytest
from fakes import Interrupt, make_data
from PIL import Image

from keras_selectaugment import runs
from keras_selectaugment.networks import dinov2
from keras_selectaugment.runs import Run, inference, linear_head, pipeline, plan
from keras_selectaugment.runs.evaluation import evaluate_run
from keras_selectaugment.runs.prediction import write_predictions
from keras_selectaugment.runs.settings import Settings
from keras_selectaugment.runs.tasks import build_task

COLORS = "red", "green", "blue"
QUICK = {"selector": "none", "padding": 0}


@pytest.fixture(autouse=True)
def mean_color_backbone(monkeypatch):
    def build_backbone(shape, *_):
        stack = (
            keras.Input(shape),
            keras.layers.GlobalAveragePooling2D(),
            keras.layers.Rescaling(1 / 255),
        )
        return keras.Sequential([*stack])

    monkeypatch.setattr(dinov2, "build_backbone", build_backbone)
    monkeypatch.setattr(dinov2, "download_weights", lambda: None)
    monkeypatch.setattr(dinov2, "freeze_blocks", lambda *_: None)
    monkeypatch.setattr(plan, "_estimate_time", lambda flops: "")
    monkeypatch.setattr(pipeline, "save_run_saved_model", lambda *_: None)


def write_photo(path, color, seed):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(seed).integers(0, 60, (8, 8, 3)) + color
    Image.fromarray(pixels.astype("uint8")).save(path)


def write_photos(root, indices):
    for index in indices:
        write_photo(root / COLORS[index % 3] / f"{index}.png", 150 * np.eye(3)[index % 3], index)
    return root


def train(data, path, **options):
    lines = []
    return runs.train(data, path, log=lines.append, **QUICK | options), "\n".join(lines)


def get_assignment(run, data):
    data = plan.load_run_data(replace(run.settings, data=str(data)), run)
    return {n.split("/")[-1]: key for key, split in data.splits.items() for n in split.names}


def test_small_data_is_cross_validated_and_all_of_it_is_trained_on(tmp_path):
    photos = write_photos(tmp_path / "photos", range(60))
    write_photo(photos / "red/wrong.png", [0, 150, 0], 99)
    run, log = train(photos, tmp_path / "run")
    assert "No fine-tuning" in log and run.is_finished and run.settings.epochs == 0
    # 61 independent images would give an interval from 91.3%.
    assert "Cross-validated accuracy 98.36% (95% interval 84.9% to 99.8%) on 61 images" in log
    assert len(run.training_digests) == 61 and "red/wrong.png" in run.report_path.read_text()
    assert "1 of 61 labels may be wrong" in log  # from the cached features
    model = run.model_path.read_bytes()
    assert "Cross-validated accuracy 98.36%" in train(photos, run.path)[1]
    assert run.model_path.read_bytes() == model

    write_photo(white := tmp_path / "white.png", 190, 0)
    flags = [
        p.unknown
        for p in runs.Predictor(run)(white, write_photos(tmp_path / "new", range(100, 160)))
    ]
    assert flags[0] is True and np.mean(flags[1:]) <= 0.05


def test_own_test_images_are_never_trained_on(tmp_path):
    write_photos(tmp_path / "photos/train", range(45))
    write_photos(tmp_path / "photos/test", range(45, 60))
    run, log = train(tmp_path / "photos", tmp_path / "run", epochs=0)
    data = plan.load_run_data(run.settings, run)
    assert "Test accuracy 100.00%" in log and len(run.training_digests) == 45
    assert not np.isin(data.test.digests, run.training_digests).any()


def test_cross_validation_of_grouped_noise_is_at_chance():
    """Each group's samples are equal, so a fold that divided a group would score about 1."""
    groups = np.arange(300) // 3
    features = np.random.default_rng(0).normal(size=(100, 200)).astype("float32")[groups]
    samples = replace(
        make_data(np.zeros((300, 1, 1, 1), "uint8"), groups % 2, 2).train, groups=groups
    )
    task = build_task(Settings("-"), ["a", "b"])
    assert 0.3 < linear_head.cross_validate_head(features, samples, task).accuracy < 0.65


def test_head_survives_an_interrupt_and_fine_tuning_starts_without_validation_images(
    tmp_path, monkeypatch
):
    photos, sizes, fit_head = write_photos(tmp_path / "photos", range(60)), [], linear_head.fit_head
    monkeypatch.setattr(plan, "MIN_VALIDATION_ERRORS", 0)
    monkeypatch.setattr(linear_head, "fit_head", lambda *a: sizes.append(len(a[0])) or fit_head(*a))
    with pytest.raises(KeyboardInterrupt):
        train(photos, tmp_path / "run", batch_size=10, callbacks=[Interrupt()])
    run = Run(tmp_path / "run")
    assert not run.is_finished and (sizes[0], sizes[-1]) == (60, 49)
    assert all(p.class_name == p.file.parent.name for p in runs.Predictor(run)(photos))
    assert "Cross-validated accuracy" in train(photos, run.path, batch_size=10, epochs=0)[1]
    assert run.is_finished


def test_update_keeps_splits_and_the_earlier_model_and_reads_only_new_images(tmp_path, monkeypatch):
    photos = write_photos(tmp_path / "photos", range(60))
    run, _ = train(photos, tmp_path / "run")
    before, model = get_assignment(run, photos), run.model_path.read_bytes()
    assert "Update" not in train(photos, run.path, update=True)[1]
    write_photos(photos, range(60, 90))
    for index in range(90, 100):
        write_photo(photos / f"yellow/{index}.png", [150, 150, 0], index)
    (photos / "red/0.png").unlink()
    shutil.move(photos / "red/3.png", photos / "blue")
    with pytest.raises(FileExistsError, match="add --update"):
        train(photos, run.path)
    with pytest.raises(FileExistsError, match="seed is 0"):
        train(photos, run.path, update=True, seed=1)

    counts, predict = [], inference.predict_split
    monkeypatch.setattr(
        inference, "predict_split", lambda *a: counts.append(len(a[1])) or predict(*a)
    )
    assert "40 new images, and 1 removed" in train(photos, run.path, update=True)[1]
    after = get_assignment(run, photos)
    assert counts == [40] and run.class_names == ["blue", "green", "red", "yellow"]
    assert {name: after[name] for name in before.keys() - {"0.png"}}.items() <= before.items()
    assert list(after.values()).count("test") > list(before.values()).count("test")
    assert (run.path / "earlier-1/model.keras").read_bytes() == model
    assert runs.Predictor(run.path / "earlier-1").class_names == ["blue", "green", "red"]
    assert "on 99 images" in train(photos, run.path)[1] and counts == [40]


def write_table(root, header, format_cells):
    amounts = np.random.default_rng(0).uniform(0, 190, (80, 3))
    for index, color in enumerate(amounts):
        write_photo(root / f"{index}.png", color, index)
    lines = (f"{index}.png,{format_cells(color)}" for index, color in enumerate(amounts))
    (root / "labels.csv").write_text("\n".join([header, *lines]))
    return amounts


def predict_rows(run, path):
    write_predictions(runs.Predictor(run)(path), text := io.StringIO())
    return list(csv.reader(io.StringIO(text.getvalue())))


@pytest.mark.tensorflow
@pytest.mark.parametrize("epochs", [0, 2])
def test_regression_trains_predicts_evaluates_and_exports(epochs, tmp_path):
    onnxruntime, photos = pytest.importorskip("onnxruntime"), tmp_path / "photos"
    amounts = write_table(
        photos, "file,price,mass", lambda c: f"{5e4 + 1e3 * c[0]:.1f},{c[1] / 1e3:.5f}"
    )
    run, log = train(photos, tmp_path / "run", epochs=epochs)
    assert "ean absolute error" in log and run.result["test_r2"] > 0.99
    header, (_, price, mass, _) = predict_rows(run, photos / "7.png")
    assert header == ["file", "price", "mass", "unknown"]
    assert (float(price), float(mass)) == pytest.approx(
        (5e4 + 1e3 * amounts[7, 0], amounts[7, 1] / 1e3), rel=0.1
    )
    if epochs:  # Training started from the head, in standardized units.
        assert run.history[0]["loss"] < 0.05
        return
    assert evaluate_run(run, str(photos))[0].scores.metrics["r2"] > 0.99
    session = onnxruntime.InferenceSession(runs.export(run, tmp_path / "model.onnx", "onnx").path)
    images = np.stack([np.asarray(Image.open(photos / "7.png")), np.zeros((8, 8, 3), "uint8")])
    values, unknown = session.run(None, {"images": images})
    assert values[0, 0] == pytest.approx(float(price), rel=1e-3) and unknown.tolist() == [
        False,
        True,
    ]
    assert json.loads(session.get_modelmeta().custom_metadata_map["class_names"]) == header[1:3]


@pytest.mark.tensorflow
def test_multi_label_run_gives_a_line_for_each_tag(tmp_path):
    import tensorflow as tf

    photos = tmp_path / "photos"
    write_table(
        photos, "file,blue,green,red", lambda c: ",".join(str(int(v > 95)) for v in c[::-1])
    )
    run, log = train(photos, tmp_path / "run", epochs=1)
    assert "F1" in log and run.result["test_f1"] > 0.9
    write_photo(yellow := tmp_path / "yellow.png", [180, 160, 10], 0)
    write_photo(dark := tmp_path / "dark.png", 5, 0)
    assert {row[1] for row in predict_rows(run, yellow)[1:]} == {"red", "green"}
    assert predict_rows(run, dark)[1][1:3] == ["", ""]
    module = tf.saved_model.load(runs.export(run, tmp_path / "served", "saved_model").path)
    outputs = module.classify(tf.io.read_file(str(yellow))[None])
    assert (outputs["probabilities"][0] > 0.5).numpy().tolist() == [False, True, True]
    assert outputs["unknown"].dtype == tf.bool


def test_regression_from_scratch_predicts_in_the_targets_units(tmp_path):
    write_table(tmp_path / "photos", "file,price", lambda c: f"{5e4 + 1e3 * c[0]:.1f}")
    run, _ = train(
        tmp_path / "photos", tmp_path / "run", network="small-cnn", epochs=25, learning_rate=0.01
    )
    assert run.result["test_r2"] > 0.7
