"""The layers' programs for several devices and for a TPU, at 256 x 224 x 224 x 3."""

import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def programs():
    pytest.importorskip("jax")
    script = Path(__file__).with_name("compiled_programs.py")
    process = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=600)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout.splitlines()[-1])


def test_only_mixing_moves_images_between_devices(programs):
    counts = {name: program["collectives"] for name, program in programs.items()}
    assert counts.pop("Tuned with mixing") == 1
    assert counts == dict.fromkeys(counts, 0)


def test_tpu_programs_have_no_scatter_conditional_loop_or_sort(programs):
    for name, program in programs.items():
        assert "gather" in program["tpu_operations"], name
        assert not {"scatter", "case", "if", "while", "sort"} & {*program["tpu_operations"]}, name


@pytest.mark.parametrize(
    ("name", "gather_count", "reduction_count"),
    [
        # Gathers: the geometry, and the table of equalize. Reductions: the histogram, the minimum,
        # the maximum and the mean.
        ("Tuned", 2, 4),
        # One more reduction finds the 8-bit images.
        ("TrivialAugment", 2, 5),
        ("FlipCrop", 1, 0),
    ],
)
def test_number_of_passes_over_the_pixels(programs, name, gather_count, reduction_count):
    program = programs[name]
    assert (program["gathers"], program["reductions"]) == (gather_count, reduction_count)
