"""Write the cell that installs the package into every notebook: `make notebooks`.

A notebook in Colab stands alone, so each holds a copy of `source` from pyproject.toml.
"""

import tomllib
from pathlib import Path

import nbformat

FOLDER = Path(__file__).parent
EXTRAS = {"kerascv": "[kerascv]", "reproduce": "[all]"}
TEMPLATE = """\
import importlib.util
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
    %pip install --quiet "keras-selectaugment{extras} @ {{SOURCE}}"
"""


def first_cell(path):
    settings = tomllib.loads((FOLDER.parent / "pyproject.toml").read_text(encoding="utf-8"))
    source = settings["tool"]["selectaugment"]["source"]
    return TEMPLATE.format(source=source, extras=EXTRAS.get(path.stem, "")).rstrip()


if __name__ == "__main__":
    for path in FOLDER.glob("*.ipynb"):
        notebook = nbformat.read(path, as_version=4)
        next(c for c in notebook.cells if c.cell_type == "code").source = first_cell(path)
        nbformat.write(notebook, path)
