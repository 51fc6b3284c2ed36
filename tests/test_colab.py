"""The notebooks' first cell installs the wheel among Colab's packages, and replaces none."""

import shutil
import sys

import nbformat
import pytest
from test_install import ROOT, UV, run_command, source_directory  # noqa: F401

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.version_info[:2] != (3, 13), reason="needs Colab's Python"),
]

COLAB_STARTUP = """
import sys, types
import PIL.Image, matplotlib.pyplot

files = types.SimpleNamespace(upload=lambda: {{{wheel!r}: b""}})
sys.modules["google.colab"] = types.SimpleNamespace(files=files)
"""
FIT_PLOT_AND_TRAIN = """
import keras, numpy as np
import keras_selectaugment as ksa
from keras_selectaugment import runs

generator = np.random.default_rng(0)
x, y = generator.integers(0, 256, (40, 8, 8, 3), "uint8"), np.arange(40) % 2
model = ksa.SelectAugment(ksa.networks.small_cnn(input_shape=(8, 8, 3), num_classes=2))
model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
model.fit(x, y, batch_size=8, validation_data=(x, y), verbose=0)
model.report().plot()
matplotlib.pyplot.savefig("report.png")

for index, (image, label) in enumerate(zip(x, y)):
    Path(f"photos/{label}").mkdir(parents=True, exist_ok=True)
    PIL.Image.fromarray(image).save(f"photos/{label}/{index}.{'png' if index else 'heic'}")
runs.train("photos", "run", network="small-cnn", selector="none", epochs=1)
"""


@pytest.fixture
def python(tmp_path):
    """The interpreter of a new environment that has pip and Colab's packages."""
    python = tmp_path / "venv/bin/python"
    run_command(UV, "venv", "--seed", "--python", sys.executable, "venv", cwd=tmp_path)
    run_command(UV, "pip", "install", "--python", python, "-r", "requirements/colab.in", cwd=ROOT)
    yield python
    shutil.rmtree(tmp_path / "venv")


@pytest.fixture
def wheel(source_directory):  # noqa: F811
    run_command(UV, "build", "--wheel", "--python", sys.executable, cwd=source_directory)
    (path,) = source_directory.glob("dist/*.whl")
    return path


def list_packages(python):
    output = run_command(UV, "pip", "list", "--python", python, "--format=freeze", cwd=ROOT)
    return set(output.split())


def run_first_cell(name, python, wheel, directory, next_cell):
    """Run the first cell of the notebook `name` and then `next_cell`, in one kernel."""
    notebook = nbformat.read(ROOT / f"notebooks/{name}.ipynb", as_version=4)
    first_cell = next(cell.source for cell in notebook.cells if cell.cell_type == "code")
    sources = COLAB_STARTUP.format(wheel=str(wheel)), first_cell, next_cell
    notebook.cells = [nbformat.v4.new_code_cell(source) for source in sources]
    nbformat.write(notebook, directory / "test.ipynb")
    run_command(python.with_name("jupyter-execute"), "test.ipynb", cwd=directory)


def test_first_cell_needs_no_restart_before_fit_plot_and_train(python, wheel, tmp_path):
    colab_packages = list_packages(python)
    run_first_cell("quickstart", python, wheel, tmp_path, FIT_PLOT_AND_TRAIN)
    assert colab_packages < list_packages(python)
    for name in ("report.png", "run/report.html", "run/saved_model/saved_model.pb"):
        assert (tmp_path / name).is_file()


@pytest.mark.parametrize(("name", "module"), [("kerascv", "keras_cv"), ("reproduce", "tf2onnx")])
def test_first_cell_with_an_extra_replaces_no_package(name, module, python, wheel, tmp_path):
    colab_packages = list_packages(python)
    run_first_cell(name, python, wheel, tmp_path, f"assert importlib.util.find_spec({module!r})")
    assert colab_packages < list_packages(python)


def test_pip_install_without_constraints_replaces_no_package(python, wheel, tmp_path):
    colab_packages = list_packages(python)
    run_command(python, "-m", "pip", "install", "--no-compile", f"{wheel}[kerashub]", cwd=tmp_path)
    assert colab_packages < list_packages(python)
