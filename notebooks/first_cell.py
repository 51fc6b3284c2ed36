"""Write the cell that installs the package into every notebook: `make notebooks`.

A notebook in Colab stands alone, so each holds a copy of `source` from pyproject.toml.
"""

import tomllib
from pathlib import Path

import nbformat

DIRECTORY = Path(__file__).parent
EXTRAS = {"kerascv": "[kerascv]", "reproduce": "[all]"}
TEMPLATE = """\
import importlib.util
import tempfile
from pathlib import Path

SOURCE = "{source}"

if not importlib.util.find_spec("keras_selectaugment"):
    if not SOURCE:
        print("Give this notebook the wheel that `make wheel` builds in dist/ of a clone.")
        try:
            from google.colab import files
        except ImportError:
            wheel = input("The path of the wheel: ")
        else:
            (wheel,) = files.upload()
        SOURCE = Path(wheel).expanduser().resolve().as_uri()
    # With the installed versions as constraints, pip replaces nothing that the kernel has imported.
    constraints = Path(tempfile.mkdtemp(), "constraints.txt")
    %pip list --format=freeze > "{{constraints}}"
    %pip install --quiet --constraint "{{constraints}}" "keras-selectaugment{extras} @ {{SOURCE}}"
"""


def build_first_cell(path):
    """Return the source of the first code cell of the notebook at `path`."""
    settings = tomllib.loads((DIRECTORY.parent / "pyproject.toml").read_text(encoding="utf-8"))
    source = settings["tool"]["selectaugment"]["source"]
    return TEMPLATE.format(source=source, extras=EXTRAS.get(path.stem, "")).rstrip()


if __name__ == "__main__":
    for path in DIRECTORY.glob("*.ipynb"):
        notebook = nbformat.read(path, as_version=4)
        cell = next(cell for cell in notebook.cells if cell.cell_type == "code")
        cell.source = build_first_cell(path)
        nbformat.write(notebook, path)
