"""Runs that earlier commits wrote: format 1 by 6fd6e55, 2 by 80eef67, 3 by 50217ff, 4 by 4faf522,
and 5 by 3b9dfac.

Each archive has the run `finished`, and the first two have the interrupted run `cut`. The expected
predictions are those of 80eef67, and from format 3 on those of the run's own commit.
"""

import json
import shutil
import zipfile
from pathlib import Path

import h5py
import keras
import numpy as np
import pytest
from fakes import read_files, train_run
from PIL import Image

from keras_selectaugment import runs
from keras_selectaugment.runs import Run
from keras_selectaugment.runs.builders import build_augmentation
from keras_selectaugment.runs.callbacks import StoredSelectionLog
from keras_selectaugment.runs.evaluation import evaluate_run
from keras_selectaugment.runs.plan import load_run_data
from keras_selectaugment.runs.settings import RECIPES, resolve_settings

FIXTURES = Path(__file__).parents[2] / "fixtures/runs"
OPTIONS = {
    1: {"data": "scans", "network": "wrn-10-1", "epochs": 4, "batch_size": 16, "intervals": 20},
    2: {"data": "photos", "network": "wrn-10-1", "epochs": 4, "batch_size": 8, "image_size": 8},
}
OPTIONS[3] = OPTIONS[4] = OPTIONS[5] = OPTIONS[2]


def save_scans(root):
    """Write 12-bit files, each with a duplicate, and a transparent drawing."""
    for index in range(20):
        (directory := root / ("dim", "lit")[index % 2]).mkdir(parents=True, exist_ok=True)
        pixels = (np.arange(64).reshape(8, 8) * 37 + index * 53) % 2000 + 2000 * (index % 2)
        for name in (f"{index}.png", f"{index} copy.png"):
            Image.fromarray(pixels.astype("uint16")).save(directory / name)
    Image.new("RGBA", (8, 8), (255, 255, 255, 100)).save(root / "lit/drawing.png")


@pytest.fixture
def extract_runs(tmp_path, monkeypatch):
    def extract(version):
        with zipfile.ZipFile(FIXTURES / f"runs-v{version}.zip") as archive:
            archive.extractall()
        if version == 1:
            save_scans(Path("scans"))
            shutil.copy(FIXTURES / "runs-v1-expected.json", "expected.json")
        return OPTIONS[version]

    monkeypatch.chdir(tmp_path)
    return extract


@pytest.mark.parametrize("version", [1, 2, 3, 4, 5])
def test_finished_run_predicts_and_evaluates_as_it_did(version, extract_runs):
    data = extract_runs(version)["data"]
    expected, files = json.loads(Path("expected.json").read_text()), read_files(Path("finished"))
    predictions = list(runs.Predictor("finished")(data))
    assert {str(p.file): [p.class_name, p.probability] for p in predictions} == {
        file: [name, pytest.approx(probability, abs=1e-5)]
        for file, (name, probability) in expected.items()
    }
    report, _ = evaluate_run(Run("finished"), data, Path("page.html"))
    is_correct = [name == Path(file).parent.name for file, (name, _) in expected.items()]
    assert report.scores.accuracy == np.mean(is_correct)
    assert read_files(Path("finished")) == files
    optimizer = keras.saving.load_model("finished/model.keras").optimizer
    assert optimizer.iterations == (8 if version == 1 else 16)


@pytest.mark.slow
def test_format_2_run_resumes_under_its_original_command(extract_runs):
    options, run = extract_runs(2), Run("cut")
    stored, first_epochs = run.settings, run.history
    train_run(resolve_settings(None, stored, **options), run.path)
    assert (run.is_finished, run.history[:1]) == (True, first_epochs)
    assert (run.settings.resize, run.decode_config.jpeg_draft) == ("crop", True)
    assert train_run(resolve_settings(None, run.settings, **options), run.path).is_finished


def test_format_2_run_has_its_splits_and_its_default_network(extract_runs):
    options, run = extract_runs(2), Run("finished")
    settings = resolve_settings(None, run.settings, **options)
    assert run.check_settings(settings, load_run_data(settings, run)) is False
    implicit = resolve_settings(None, run.settings, data="photos")
    assert (implicit.pretrained, implicit.optimizer, implicit.epochs) == (None, "nesterov", 4)


def test_run_whose_splits_cannot_be_reproduced_is_refused_and_its_checkpoint_loads(extract_runs):
    """Format 1 put the duplicates of an image in different splits."""
    options, run = extract_runs(1), Run("cut")
    files = read_files(run.path)
    with pytest.raises(FileExistsError, match=r"cannot be resumed.*load_checkpoint"):
        runs.train(output_directory=run.path, **options)
    assert read_files(run.path) == files
    model = runs.load_checkpoint(run.path)
    with h5py.File(run.checkpoint_directory / "epoch-2.weights.h5") as checkpoint:
        expected = checkpoint["classifier/layers/dense/vars/0"][()]
    np.testing.assert_array_equal(model.classifier.get_weights()[-2], expected)
    assert build_augmentation(run.settings, (8, 8, 3)).ranges == "standard"


def test_format_1_run_without_duplicates_is_recognized(settings, tmp_path):
    run = Run(shutil.copytree(FIXTURES / "run-v1", tmp_path / "run"))
    options = {"augmentation": "mixup", "selector": "linear", "epochs": 4, "batch_size": 15}
    settings = resolve_settings(None, run.settings, data=settings.data, **options)
    train_run(settings, run.path)
    assert run.result == json.loads((FIXTURES / "run-v1/result.json").read_text())
    assert [logs["epoch"] for logs in run.history] == [1, 2, 3, 4]
    log = StoredSelectionLog(run, load_run_data(settings, run))
    assert log.selected.shape == (1, 45)
    assert [len(part) for part in log.example()] == [24] * 4
    path = run.path / "settings.json"
    path.write_text(path.read_text().replace('"version": 1', '"version": 6'))
    with pytest.raises(ValueError, match="format version 1 to 5"):
        train_run(settings, run.path)


@pytest.mark.parametrize("recipe", sorted(RECIPES.keys() - {"scratch"}))
def test_recipe_resolves_to_the_settings_of_a_format_1_run(recipe, tmp_path):
    stored = json.loads((FIXTURES / "recipes-v1.json").read_text())[recipe]
    content = {"version": 1, "settings": stored, "contents": {"data": ""}}
    (tmp_path / "settings.json").write_text(json.dumps(content))
    expected = Run(tmp_path).settings
    assert resolve_settings(recipe, expected, data="x") == expected
