"""Runs the code that the README and each task page open with, on small local data."""

import os
import re
import shlex
import shutil
from pathlib import Path

import fakes
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import keras_selectaugment as ksa
from keras_selectaugment.cli import main

ROOT = Path(__file__).parents[1]
PAGES = sorted([ROOT / "README.md", *ROOT.glob("docs/*.md")])
# What is added to a command so that it is short and downloads nothing. A later option wins.
SMALL = {
    "train": "--epochs 1 --image-size 32",
    "--baseline": "--network small-cnn",
    "--autoaugment-policy": "--network small-cnn",
    "audit": "--no-check-labels",
    "--pretrained": "--pretrained MobileNet --weights random",
    "--recipe": "--data photos --network small-cnn --validation-size 6 --batch-size 16",
    "--pretrain-beside": "--pretrain-beside small-cnn",
    "compare": "--epochs 1 --seeds 0 --tables selectors --selectors none --augmentations mixup",
    "search": "--trials 2 --epochs 1",
}


def find_blocks(page, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"))


def run_python(code, **names):
    exec(code, names)
    return names


def run_commands(block):
    for line in block.replace("\\\n", "").splitlines():
        program, *arguments = shlex.split(line, comments=True)
        assert program == "selectaugment"
        arguments += shlex.split(
            " ".join(more for word, more in SMALL.items() if word in arguments)
        )
        try:
            main(arguments)
        except SystemExit as stop:
            assert not stop.code, line


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """A directory with photos in it, where `keras.datasets` needs no download."""
    monkeypatch.chdir(tmp_path)
    fakes.cifar10(monkeypatch.setattr)
    x, y = fakes.photos(240)
    for index in np.flatnonzero(y < 3):
        path = Path("new-photos" if index >= 200 else "photos", f"digit {y[index, 0]}")
        path.mkdir(parents=True, exist_ok=True)
        Image.fromarray(x[index]).save(path / f"{index}.png")
    Image.fromarray(x[0]).save("photo.jpg")
    Image.fromarray(x[0, ..., 0].astype("uint16") * 257).save("scan.png")
    shutil.copy("scan.png", "photos/digit 0")


@pytest.mark.slow
@pytest.mark.parametrize("page", ["README.md", "docs/training.md"])
def test_a_script_trains_and_exports(page):
    names = run_python(find_blocks(page, "python")[0])
    assert names["model"].report().is_measured
    assert tf.saved_model.load("served").serve(np.zeros((2, 32, 32, 3), "float32")).shape == (2, 10)
    if page == "README.md":
        for code in find_blocks("docs/selection.md", "python"):
            names = run_python(code, **names)
        assert names["report"].is_measured and names["tuned"].always == ("mirror",)


@pytest.mark.slow
def test_report_and_serving_commands_run():
    run_commands(find_blocks("docs/report.md", "sh")[0])
    assert len(list(Path("run").glob("report*.html"))) == 2
    run_commands(find_blocks("docs/audit.md", "sh")[0])
    assert Path("audit/audit.csv").exists()
    run_commands(find_blocks("docs/serving.md", "sh")[0])
    assert "photo.jpg,digit" in Path("classes.csv").read_text(encoding="utf-8-sig")
    names = run_python("\n".join(find_blocks("docs/serving.md", "python")))
    assert names["outputs"]["class_name"].shape == (1,)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("page", "output"),
    [("fine-tuning", "run/saved_model"), ("paper", "tables/runs"), ("search", "run/saved_model")],
)
def test_page_commands_run(page, output):
    run_commands(find_blocks(f"docs/{page}.md", "sh")[0])
    assert os.listdir(output)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_resolves(page):
    def list_anchors(path):
        titles = re.findall(r"(?m)^#+ (.*)", path.read_text(encoding="utf-8"))
        return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}

    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in list_anchors(target)), (
            f"{name}#{anchor}"
        )


def test_every_public_name_is_in_the_docs():
    from keras_selectaugment import analysis, runs, search

    text = " ".join(page.read_text(encoding="utf-8") for page in PAGES)
    modules = ksa, ksa.augment, ksa.networks, ksa.selectors, analysis, runs, search
    names = {name for module in modules for name in module.__all__}
    assert {name for name in names if not re.search(rf"[`.]{name}\b", text)} == set()


def test_troubleshooting_quotes_real_messages():
    source = " ".join(path.read_text("utf-8") for path in ROOT.glob("keras_selectaugment/**/*.py"))
    source = re.sub(r'"\s+f?"', "", source)  # joins a message's lines
    messages = re.findall(
        r"(?m)^\| `([^`]+)`", (ROOT / "docs/troubleshooting.md").read_text("utf-8")
    )
    parts = [
        part.strip() for message in messages[1:] for part in message.split("...")
    ]  # 0 is pip's
    assert len(parts) > 10 and [part for part in parts if part not in source] == []
