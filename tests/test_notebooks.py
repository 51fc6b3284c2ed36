"""Runs every notebook from its first cell to its last, at the small size of KSA_SMALL=1."""

import re
import runpy
import shlex
import sys
from pathlib import Path
from types import SimpleNamespace

import nbformat
import pytest
from nbclient import NotebookClient

TESTS = Path(__file__).parent
NOTEBOOKS = sorted((TESTS.parent / "notebooks").glob("*.ipynb"))
build_first_cell = runpy.run_path(str(TESTS.parent / "notebooks/first_cell.py"))["build_first_cell"]
MARKS = {"kerascv": [pytest.mark.kerascv]}


@pytest.mark.slow
@pytest.mark.tensorflow
@pytest.mark.parametrize(
    "path", [pytest.param(path, id=path.stem, marks=MARKS.get(path.stem, ())) for path in NOTEBOOKS]
)
def test_the_notebook_runs_and_draws(path, tmp_path, monkeypatch):
    monkeypatch.setenv("KSA_SMALL", "1")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(path, as_version=4)
    local = f"import sys; sys.path.append({str(TESTS)!r}); import fakes; fakes.cifar10()"
    notebook.cells.insert(0, nbformat.v4.new_code_cell(local))
    NotebookClient(notebook, timeout=900).execute(cwd=str(tmp_path))
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_the_notebook_is_stored_clean_and_installs_from_the_one_setting(path):
    code = [cell for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "code"]
    assert not any(cell.outputs for cell in code)
    assert code[0].source == build_first_cell(path), "Run `make notebooks`."
    assert [cell for cell in code if "pip install" in cell.source] == code[:1]


@pytest.mark.parametrize("colab", [True, False])
def test_without_a_source_the_first_cell_asks_for_a_wheel(colab, monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    wheel, commands = "my wheels/keras_selectaugment-0.2.0-py3-none-any.whl", []
    uploads = SimpleNamespace(files=SimpleNamespace(upload=lambda: {wheel: b""}))
    monkeypatch.setitem(sys.modules, "google.colab", uploads if colab else None)
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    code = re.sub(r'(?m)^SOURCE = ".*"', 'SOURCE = ""', build_first_cell(NOTEBOOKS[0]))
    code = re.sub(r"%pip (.*)", r"commands.append(f'\1')", code)
    exec(code, {"commands": commands, "input": None if colab else lambda prompt: wheel})
    list_command, install_command = map(shlex.split, commands)
    assert install_command[-1].split(" @ ")[1] == Path(wheel).resolve().as_uri()
    assert install_command[-3:-1] == ["--constraint", list_command[-1]]
