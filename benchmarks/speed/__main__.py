"""Time this package and its peers, in one run on the same cores, and print Markdown.

    python -m benchmarks.speed [SECTION ...] [--clock cpu]

A whole `fit` has a command of its own: python -m benchmarks.speed.whole_fit

docs/performance.md describes the method and gives recorded results of the sections. KERAS_BACKEND
selects the backend. The peers are in benchmarks/requirements.txt. A missing one is omitted.
"""

import argparse
import os
import subprocess
import sys

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("SELECTAUGMENT_CACHE", "0")  # time the compilation
# Share a GPU with torchvision and with the processes of the section "start".
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")

from keras_selectaugment.backend.kernels import JAX

from . import fit, layers
from .tools import CLOCKS, describe_environment, is_installed

DEFAULT_SECTIONS = {
    "policies": layers.benchmark_policies,
    "recipe": layers.benchmark_recipe,
    "others": layers.benchmark_keras_layers,
    "threads": layers.benchmark_threads,
    "shapes": layers.benchmark_shapes,
    "interfaces": layers.benchmark_interfaces,
    "start": fit.benchmark_start,
}
SECTIONS = DEFAULT_SECTIONS | {
    "selected": layers.benchmark_selection,
    "steps": fit.benchmark_steps,
    "resnet": fit.benchmark_resnet,
    "tasks": fit.benchmark_tasks,
}
JAX_SECTIONS = "policies", "recipe", "interfaces"  # repeated on JAX by default


def main() -> None:
    listing = "\n".join(f"  {name:12} {section.__doc__}" for name, section in SECTIONS.items())
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=f"sections:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "sections", nargs="*", help="default: all but the last four, and some on JAX too"
    )
    parser.add_argument("--clock", choices=CLOCKS, default="wall", help="cpu suits a busy machine")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"unknown sections {sorted(unknown)}; choose from {', '.join(SECTIONS)}")
    print(describe_environment(f"Clock: {options.clock}"), flush=True)
    for name in options.sections or DEFAULT_SECTIONS:
        SECTIONS[name](CLOCKS[options.clock])
    if not options.sections and not JAX and is_installed("jax"):
        command = [sys.executable, "-m", __package__, *JAX_SECTIONS, "--clock", options.clock]
        subprocess.run(command, env=os.environ | {"KERAS_BACKEND": "jax"}, check=True)


if __name__ == "__main__":
    main()
