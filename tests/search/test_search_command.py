import dataclasses
import inspect
import json
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import keras_selectaugment as ksa
from keras_selectaugment.augment.policies.tables import load_policy
from keras_selectaugment.cli import main
from keras_selectaugment.cli.search import search
from keras_selectaugment.search import Settings, search_policy
from keras_selectaugment.search.migration import FORMAT_VERSION, METADATA_KEY
from keras_selectaugment.search.study import find_study

FIXTURES = Path(__file__).parents[1] / "fixtures/studies"
Y = np.arange(20) % 2
X = (np.arange(20 * 8 * 12).reshape(20, 8, 12) * 37 % 100 + 155 * Y[:, None, None]).astype("uint8")
FORMAT_1_SETTINGS = Settings(epochs=1, batch_size=8)


def run_command(capsys, *args):
    with pytest.raises(SystemExit) as exit_info:
        main(["search", "--epochs", "1", *map(str, args)])
    captured = capsys.readouterr()
    return exit_info.value.code, captured.out + captured.err


def write_images(directory, images, suffix):
    for index, (image, label) in enumerate(zip(images, Y, strict=True)):
        class_directory = directory / ("sound", "broken")[label]
        class_directory.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(class_directory / f"{index}{suffix}")
    return directory


def restore_study(output_directory, format_version):
    """Create `study.db` from the dump of a study that an earlier release wrote.

    Format 1 is `search_policy(X, Y, trials=5, settings=FORMAT_1_SETTINGS)` at commit 6fd6e55.
    Format 2 is `search --epochs 1 --image-size 8 --trials 3` on JPEG files at commit 80eef67.
    Formats 3 and 4 are the same command at commits 50217ff and 4faf522.
    """
    with closing(sqlite3.connect(output_directory / "study.db")) as database:
        database.executescript((FIXTURES / f"study-{format_version}.sql").read_text())
    return find_study(output_directory, None, "autoaugment")


@pytest.fixture
def data_directory(tmp_path):
    return write_images(tmp_path / "scans", X, ".png")


def test_command_searches_resumes_and_writes_a_loadable_policy(capsys, data_directory, tmp_path):
    output_directory = tmp_path / "found [100%]? {x}"
    arguments = "--data", data_directory, "--out", output_directory
    exit_code, output = run_command(capsys, *arguments, "--trials", 2)
    assert exit_code == 0, output
    assert len(load_policy(output_directory / "policy.json")) == 10
    exit_code, output = run_command(capsys, *arguments, "--trials", 6)
    assert exit_code == 0, output
    assert [line[0] for line in output.splitlines() if "of 6 trials" in line] == list("23456")
    expected_names = ["operations.png", "policy.json", "rewards.png", "study.db"]
    assert sorted(path.name for path in output_directory.glob("[!.]*")) == expected_names
    assert len(ksa.augment.AutoAugment(policy=output_directory / "policy.json").policy) == 25

    exit_code, output = run_command(capsys, *arguments, "--flip")
    assert exit_code == 1
    assert "started with flip=False" in output


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--sampler", "grid"], "ppo, tpe, random"),
        (["--trials", 0], "`trials` must be at least 1"),
        (["--resize", "stretch"], "resize='stretch'"),
        (["--data", "missing.npz"], "missing.npz"),
        (["--out", "scans/found"], "inside the data"),
    ],
)
def test_invalid_arguments_write_no_files(capsys, data_directory, monkeypatch, args, message):
    monkeypatch.chdir(data_directory.parent)
    exit_code, output = run_command(capsys, "--data", "scans", "--out", "found", *args)
    assert exit_code == 1
    assert message in output
    assert not list(data_directory.parent.rglob("found"))


def test_command_defaults_equal_settings_defaults():
    options = inspect.signature(search).parameters
    for field in dataclasses.fields(Settings):
        if field.name not in ("padding", "value_range"):
            assert options[field.name].default.default == field.default


def test_format_1_study_resumes(tmp_path):
    original_trials = restore_study(tmp_path, 1).trials
    assert find_study(tmp_path, None, "other") is None
    policy, _ = search_policy(X, Y, tmp_path, 5, FORMAT_1_SETTINGS)
    assert policy == load_policy(FIXTURES / "study-1-policy.json")
    assert search_policy(X, Y, tmp_path, 6, FORMAT_1_SETTINGS).study.trials[:-1] == original_trials
    assert not list(tmp_path.glob("policy-kept-*"))


@pytest.mark.parametrize("version", [2, 3, 4])
def test_study_of_the_command_resumes(capsys, tmp_path, version):
    study = restore_study(tmp_path, version)
    original_trials = study.trials
    data_directory = write_images(tmp_path / "photos", X.repeat(7, 1).repeat(7, 2), ".jpg")
    arguments = "--data", data_directory, "--out", tmp_path, "--image-size", 8
    exit_code, output = run_command(capsys, *arguments, "--trials", 3)
    assert exit_code == 0, output
    expected = load_policy(FIXTURES / f"study-{version}-policy.json")
    assert load_policy(tmp_path / "policy.json") == expected
    exit_code, output = run_command(capsys, *arguments, "--trials", 4)
    assert exit_code == 0, output
    assert study.trials[:-1] == original_trials
    assert not list(tmp_path.glob("policy-kept-*"))


def test_format_1_study_rejects_other_data_and_is_not_modified(tmp_path):
    study = restore_study(tmp_path, 1)
    original_state = study.user_attrs, study.trials
    with pytest.raises(ValueError, match=r"\(format 1\): it was started with other images"):
        search_policy(255 - X, Y, tmp_path, 6, FORMAT_1_SETTINGS)
    assert (study.user_attrs, study.trials) == original_state


def test_study_of_a_later_format_is_rejected(tmp_path):
    study = restore_study(tmp_path, 1)
    study.set_user_attr(METADATA_KEY, {"format": FORMAT_VERSION + 1})
    with pytest.raises(ValueError, match="later release"):
        search_policy(X, Y, tmp_path, 6, FORMAT_1_SETTINGS)


@pytest.mark.parametrize("contents", [json.dumps([2 * [["rotate", 0.5, 3]]]), "invalid JSON {"])
def test_files_edited_by_the_user_are_preserved(tmp_path, contents):
    restore_study(tmp_path, 1)
    (tmp_path / "rewards.png").write_text("User data.")
    (tmp_path / "policy.json").write_text(contents)
    policy, _ = search_policy(X, Y, tmp_path, 5, FORMAT_1_SETTINGS)
    assert load_policy(tmp_path / "policy.json") == policy
    assert [path.read_text() for path in tmp_path.glob("policy-kept-*.json")] == [contents]
    assert (tmp_path / "rewards.png").read_text() == "User data."
    with Image.open(tmp_path / "rewards-2.png") as image:
        assert image.format == "PNG"


def test_regression_data_is_refused(tmp_path, capsys):
    names = [path.name for path in write_images(tmp_path / "data", X, ".png").rglob("*.png")]
    for path in list((tmp_path / "data").rglob("*.png")):
        path.rename(tmp_path / "data" / path.name)
    lines = (f"{name},{index * 0.37:.2f}" for index, name in enumerate(names))
    (tmp_path / "data/labels.csv").write_text("\n".join(["file,mass", *lines]))
    code, output = run_command(capsys, "--data", tmp_path / "data", "--out", tmp_path / "out")
    assert code == 1 and "needs one class for each image" in output
