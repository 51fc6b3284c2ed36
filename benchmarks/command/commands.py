"""Time `train`, `predict`, `audit` and `export` as a user runs them, each in a new process.

    python benchmarks/command/commands.py DIRECTORY OUT --network small-cnn --epochs 5

Further options go to `train`. KERAS_BACKEND selects the backend. It needs Linux or macOS.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

KILOBYTES_PER_MAXRSS = 1 / 1024 if sys.platform == "darwin" else 1


def measure_command(arguments):
    """Return the wall-clock seconds, the CPU seconds and the peak megabytes."""
    command, start = [sys.executable, "-m", "selectaugment", *arguments], time.time()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(status), command)
    megabytes = usage.ru_maxrss * KILOBYTES_PER_MAXRSS / 1024
    return time.time() - start, usage.ru_utime + usage.ru_stime, megabytes


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("directory", type=Path)
    parser.add_argument("out", type=Path, help="a new directory")
    options, train_options = parser.parse_known_args()
    options.out.mkdir(parents=True)
    data, run = options.directory, options.out / "run"
    commands = {
        "--help": ["--help"],
        "train": ["train", "--data", data, "--out", run, *train_options],
        "predict": ["predict", run, data],
        "audit": ["audit", "--data", data, "--out", options.out / "audit"],
    }
    for format, suffix in ("saved_model", ""), ("onnx", ".onnx"), ("litert", ".tflite"):
        path = options.out / f"model{suffix}"
        commands[f"export --format {format}"] = ["export", run, "--format", format, "--out", path]
    print("| Command | Seconds | CPU seconds | Peak MB |\n| --- | --- | --- | --- |")
    for name, arguments in commands.items():
        wall, cpu, megabytes = measure_command(arguments)
        print(f"| `{name}` | {wall:.1f} | {cpu:.1f} | {megabytes:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
