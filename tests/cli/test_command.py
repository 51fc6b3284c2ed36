import contextlib
import csv
import io
import json
import os
import re
import shutil
import subprocess
import sys
import time
from dataclasses import fields

import numpy as np
import pytest
import toy
import typer
from PIL import Image

from keras_selectaugment.cli import app, main
from keras_selectaugment.cli.options import HELP
from keras_selectaugment.runs import Predictor, Run
from keras_selectaugment.runs.settings import Settings

COLORS = {"<b>[bold] grün $": (0, 200, 0), "=rot": (200, 0, 0)}


def run_command(*arguments):
    with pytest.raises(SystemExit) as stop:
        main([str(word) for word in arguments])
    return stop.value.code


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    root, random = tmp_path_factory.mktemp("my photos"), np.random.default_rng(0)
    for name, color in COLORS.items():
        (root / name).mkdir()
        for i in range(30):
            pixels = random.integers(0, 50, (12, 12 + i, 3)) + color
            Image.fromarray(pixels.astype("uint8")).save(root / name / f"{i}.JPG")
    return root


@pytest.mark.parametrize(
    "name",
    ["demo", "train", "evaluate", "predict", "export", "preview", "compare", "figures", "recipes"],
)
def test_help_describes_each_command(name, capsys):
    assert run_command(name, "--help") == 0
    assert f"selectaugment {name}" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["", *typer.main.get_command(app).commands])
def test_help_fits_80_columns_without_truncating_option_names(name, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    assert run_command(*name.split(), "--help") == 0
    output, group = capsys.readouterr().out, typer.main.get_command(app)
    assert max(map(len, output.splitlines())) <= 80
    assert not re.search(r"…|\*\*|\w\.\.\.$|--[\w-]+-$", output, re.MULTILINE)
    for parameter in group.commands.get(name, group).params:
        option_names = {*parameter.opts, *parameter.secondary_opts} - {parameter.name}
        assert option_names <= set(output.split())


def test_every_setting_has_an_option_and_every_recipe_is_listed(capsys):
    internal = {"milestones", "keep_groups", "resolution", "autoaugment_ranges", "inferred"}
    internal |= {"feature_blocks"}
    assert set(HELP) == {field.name for field in fields(Settings)} - internal
    assert run_command("recipes") == 0
    assert "reduced-svhn" in capsys.readouterr().out
    assert run_command("recipes", "reduced-svhn") == 0
    assert "7325" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train --data ./nowhere", "nowhere"),
        ("train", "Pass --data"),
        ("train --data . --selector [best]", "Unknown selector '[best]'"),
        ("compare --data ./x --tables 1", "Choose from selectors, ablation"),
        ("compare --data ./x --seeds a", "list of integers"),
        ("figures nowhere", "not a run"),
        ("predict nowhere a.jpg", "not a run"),
        ("export nowhere --format onnx", "not a run"),
        ("evaluate nowhere --data x", "not a run"),
        ("preview --data .", "inside the data"),
        ("compare --data .", "inside the data"),
        ("preview --run x --seed 1", "its own settings"),
    ],
)
def test_invalid_arguments_print_an_error_and_write_nothing(
    arguments, message, tmp_path, capsys, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    assert run_command(*arguments.split(), "--out", "out") in (1, 2)
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.fixture(scope="module")
def trained(photos, tmp_path_factory):
    """A run from scratch, with a baseline, and what it printed."""
    run = tmp_path_factory.mktemp("trained") / "run"
    arguments = ["--epochs", 12, "--batch-size", 12, "--validation-size", 0, "--baseline"]
    arguments += ["--network", "small-cnn"]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert run_command("train", "--data", photos, "--out", run, *arguments) == 0
    return run, output.getvalue()


@pytest.mark.tensorflow
def test_train_prints_the_data_and_the_accuracy(trained):
    run, output = trained
    page = (run / "report.html").read_text("utf-8")
    for text in (output, page):
        assert "54 training, 0 validation and 6 test images of 12 x 12 x 3" in text
        assert "Test accuracy 100.00% (95% interval 61.0% to 100.0%) on 6 images" in text
        assert "Balanced accuracy 100.00%" in text and "frequent class scores 50.0%" in text
        assert "Without augmentation the accuracy is 100.00%" in text and "within the noise" in text
        assert "Solarization" in text
    assert "<b>[bold] grün $" in output and "<b>[bold]" not in page
    assert Run(run / "baseline").result["augment_ratio"] == 0
    assert (run / "audit.csv").exists()
    (events,) = (run / "tensorboard/train").iterdir()
    assert b"augment_ratio" in events.read_bytes()


@pytest.mark.tensorflow
def test_the_saved_model_serves_and_classifies_any_size_as_predict_does(trained, photos):
    import tensorflow as tf

    run, _ = trained
    names = json.loads((run / "class_names.json").read_text("utf-8"))
    pixels = np.ones((2, 12, 12, 3), "float32") * [[[COLORS[name]]] for name in names] + 25
    exported = tf.saved_model.load(run / "saved_model")
    logits = exported.serve(pixels.astype("float32"))
    assert np.argmax(logits, axis=1).tolist() == [0, 1]
    served = exported.signatures["serving_default"](images=tf.constant(pixels, "float32"))
    np.testing.assert_array_equal(served["output_0"], logits)

    # Stripes of both colours, so that another crop would give another probability.
    stripes = np.array([*COLORS.values()], "uint8")[np.arange(51) // 13 % 2]
    Image.fromarray(image := np.tile(stripes, (30, 1, 1))).save(file := run.parent / "wide.png")
    (prediction,) = Predictor(run)(file)
    served = exported.signatures["classify"](images=tf.constant(image[None], "float32"))
    assert served["class_name"].numpy()[0].decode() == prediction.class_name
    assert served["probability"].numpy()[0] == pytest.approx(prediction.probability, abs=0.01)
    assert [name.decode() for name in served["class_names"].numpy()[0]] == names
    for name, value in {
        "classify_uint8": image[None],
        "classify_encoded": [file.read_bytes()],
    }.items():
        for outputs in (
            exported.signatures[name](tf.constant(value)),
            exported.classify(tf.constant(value)),
        ):
            np.testing.assert_allclose(outputs["probabilities"], served["probabilities"], atol=1e-5)
    resized = Predictor(run).reading.pixels(file)[None].astype("float32")
    expected = np.log(tf.nn.softmax(exported.serve(resized)))
    np.testing.assert_allclose(np.log(served["probabilities"]), expected, atol=0.05)


@pytest.mark.tensorflow
def test_predict_names_unreadable_files_and_continues(
    trained, photos, tmp_path, capsys, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(photos / "=rot", "+new")
    (tmp_path / "+new/1.JPG").write_bytes(b"half a download")
    (tmp_path / "+new/notes.txt").write_text("no image")
    arguments = ["predict", trained[0], "+new", "gone.png", photos / "<b>[bold] grün $/0.JPG"]
    assert run_command(*arguments, "--out", "x.csv") == 0
    errors = capsys.readouterr().err
    assert all(text in errors for text in ("+new/1.JPG", "gone.png", "2 files could not"))
    with open("x.csv", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert [row["class"] for row in rows] == ["'=rot"] * 29 + ["<b>[bold] grün $"]
    assert rows[1]["file"] == "'+new/10.JPG" and 0.5 < float(rows[1]["probability"]) <= 1
    assert run_command(*arguments) == 0
    assert list(csv.DictReader(io.StringIO(capsys.readouterr().out))) == rows
    assert run_command(*arguments, "--top-k", "all") == 0
    all_rows = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))
    assert all_rows[::2] == rows
    assert sum(float(row["probability"]) for row in all_rows) == pytest.approx(30, abs=0.01)
    assert run_command(*arguments, "--top-k", "0") == 1
    (tmp_path / "x.csv").write_text("mine")
    assert run_command(*arguments, "--out", "x.csv") == 1
    assert (tmp_path / "x.csv").read_text() == "mine"


@pytest.mark.tensorflow
def test_evaluate_matches_classes_by_name_and_lists_misclassifications(
    trained, photos, tmp_path, capsys
):
    shutil.copytree(photos / "=rot", directory := tmp_path / "new/=ROT")
    Image.new("RGB", (9, 9), (25, 225, 25)).save(directory / "<i>green.png")
    assert run_command("evaluate", trained[0], "--data", tmp_path / "new") == 0
    output = capsys.readouterr().out
    assert f"Accuracy {30 / 31:.2%}" in output and "=ROT/<i>green.png" in output
    assert (
        "27 of the images duplicate" in output and "On the others the accuracy is 75.00%" in output
    )
    assert "Duplicates of training or validation images: =ROT/" in output
    page = (trained[0] / "report-new.html").read_text("utf-8")
    assert "=ROT/&lt;i&gt;green.png" in page and "<i>" not in page


@pytest.mark.tensorflow
def test_figures_keep_the_users_files(trained, photos, tmp_path):
    run, _ = trained
    assert run_command("preview", "--run", run, "--out", tmp_path / "chosen.png") == 0
    assert (tmp_path / "chosen.png").read_bytes() == (run / "figures/preview.png").read_bytes()
    (tmp_path / "ratio.png").write_text("My own work.")
    assert run_command("figures", run, "--out", tmp_path) == 0
    names = {path.stem for path in tmp_path.iterdir()}
    assert names >= {"ratio-2", "classes", "grad-cam", "tsne", "distances"}
    assert (tmp_path / "ratio.png").read_text() == "My own work."
    assert run_command("figures", run, "--out", photos / "figures") == 1


@pytest.mark.tensorflow
def test_a_new_process_opens_the_model_and_prints_no_log_lines(trained):
    environment = {k: v for k, v in os.environ.items() if k != "TF_CPP_MIN_LOG_LEVEL"}
    arguments = [
        sys.executable,
        "-m",
        "selectaugment",
        "predict",
        trained[0],
        trained[0] / "figures/ratio.png",
    ]
    process = subprocess.run(arguments, env=environment, capture_output=True, text=True)
    assert (process.returncode, process.stderr, process.stdout.count("\n")) == (0, "", 2)
    script = "import sys, keras, keras_selectaugment; keras.saving.load_model(sys.argv[1])"
    subprocess.run([sys.executable, "-c", script, trained[0] / "model.keras"], check=True)


def test_preview_needs_no_training(photos, tmp_path):
    for selector in ("none", "fixed:0.5"):
        out = tmp_path / "preview.png"
        arguments = ["--augmentation", "cutmix", "--selector", selector]
        assert run_command("preview", "--data", photos, "--out", out, *arguments) == 0
        orange = (np.asarray(Image.open(out).convert("RGB")) == (255, 127, 14)).all(axis=-1)
        assert orange.any() == (selector != "none")


def test_compare_trains_each_cell_once(photos, tmp_path, capsys):
    arguments = ["compare", "--data", photos, "--out", tmp_path, "--epochs", 1, "--seeds", "4"]
    (tmp_path / "selectors.csv").write_text("My own work.")
    arguments += ["--augmentations", "mixup", "--selectors", "fixed:0.25"]
    assert run_command(*arguments) == run_command(*arguments) == 0
    output = capsys.readouterr().out
    assert output.index("1 run to train") < output.index("0 runs to train")
    accuracy = Run(tmp_path / "runs/mixup-fixed=0.25-seed4").result["test_accuracy"]
    row = f"| mixup | fixed:0.25 | {100 * accuracy:.2f} | 25 |"
    assert row in (tmp_path / "selectors.md").read_text("utf-8")
    assert (tmp_path / "selectors.csv").read_text() == "My own work."
    assert "selectors-2.csv" in output


@pytest.mark.slow
def test_train_resumes_after_a_kill_to_the_same_weights(photos, tmp_path, capsys):
    arguments = [
        "train",
        "--data",
        photos,
        *("--network", "small-cnn"),
        "--selector",
        "linear",
        "--augmentation",
        "mixup",
        "--epochs",
        "60",
        "--out",
    ]
    killed, expected = Run(tmp_path / "killed"), Run(tmp_path / "expected")
    # `toy` applies the compiler settings of this process, on which the rounding depends.
    script = "import toy, selectaugment; selectaugment.main()"
    with toy.run_python("-c", script, *arguments, killed.path, start=subprocess.Popen) as p:
        while p.poll() is None and not list(killed.checkpoint_directory.glob("epoch-*")):
            time.sleep(0.02)
        p.kill()
    assert not killed.is_finished
    assert run_command(*arguments, killed.path) == run_command(*arguments, expected.path) == 0
    assert "Resuming after epoch" in capsys.readouterr().out
    np.testing.assert_equal(killed.load_model().get_weights(), expected.load_model().get_weights())
