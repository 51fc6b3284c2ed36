"""Starts the `selectaugment` command without TensorFlow's log lines.

This module is outside the package because importing any part of the package starts TensorFlow.
"""

import argparse
import gc
import os
import subprocess
import sys

# TensorFlow writes some lines to file descriptor 2 regardless of TF_CPP_MIN_LOG_LEVEL. A subprocess
# filters them, so that the output of a crash is still shown.
_FILTER_SCRIPT = r"""
import os, re, sys
for line in sys.stdin.buffer:
    if not re.match(rb"[IWE]\d{4} \d\d:|WARNING: All log messages before absl", line):
        os.write(2, line)
"""


def _filter_log_lines() -> None:
    process = subprocess.Popen(
        [sys.executable, "-I", "-S", "-c", _FILTER_SCRIPT],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        start_new_session=True,
    )
    assert process.stdin
    sys.stderr = os.fdopen(os.dup(2), "w", 1, sys.stderr.encoding, "backslashreplace")
    os.dup2(process.stdin.fileno(), 2)


def _trains_convolutional_network(arguments: list[str]) -> bool:
    """Return whether the command trains another network than DINOv2.

    This repeats the precedence in `runs.settings`, which cannot be imported without TensorFlow.
    """
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for name in ("--network", "--pretrained", "--recipe"):
        parser.add_argument(name, nargs="?")
    options, _ = parser.parse_known_args(arguments)
    if arguments[:1] not in (["train"], ["compare"]):
        return arguments[:1] in (["search"], ["demo"])
    if network := options.network or options.pretrained:
        return network != "dinov2-small"
    return options.recipe != "default" if options.recipe else arguments[0] == "compare"


def main() -> None:
    # TensorFlow then reuses its buffers. With malloc, page faults can take a quarter of the time.
    os.environ.setdefault("TF_CPU_ALLOCATOR_USE_BFC", "true")
    # TensorFlow enables oneDNN only on recent CPUs. On others, its own convolution gradients are
    # several times slower, but oneDNN is slower for DINOv2 and for a batch of one image.
    if _trains_convolutional_network(sys.argv[1:]):
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    # By default a process reserves most of a GPU's memory, which leaves none for a second worker.
    if sys.argv[1:2] == ["search"]:
        os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3") not in ("0", "1"):
        _filter_log_lines()
    # The imports create many objects and almost no garbage, so the collector is disabled for them.
    gc.disable()
    from keras_selectaugment import cli

    gc.freeze()
    gc.enable()
    cli.main()


if __name__ == "__main__":
    main()
