"""Starts the `selectaugment` command without TensorFlow's log lines.

This module is outside the package because importing any part of the package starts TensorFlow.
"""

import gc
import os
import subprocess
import sys

# TensorFlow writes some lines to the file descriptor whatever TF_CPP_MIN_LOG_LEVEL says. A process
# of its own drops them, so that the output of a crash is still shown.
_FILTER = r"""
import os, re, sys
for line in sys.stdin.buffer:
    if not re.match(rb"[IWE]\d{4} \d\d:|WARNING: All log messages before absl", line):
        os.write(2, line)
"""


def _filter_log_lines() -> None:
    process = subprocess.Popen(
        [sys.executable, "-I", "-S", "-c", _FILTER],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        start_new_session=True,
    )
    assert process.stdin
    sys.stderr = os.fdopen(os.dup(2), "w", 1, sys.stderr.encoding, "backslashreplace")
    os.dup2(process.stdin.fileno(), 2)


def _trains_convolutional_network(arguments: list[str]) -> bool:
    names = {argument.partition("=")[0] for argument in arguments}
    has_network_option = bool(names & {"--network", "--pretrained", "--recipe"})
    return has_network_option or arguments[:1] in (["compare"], ["search"], ["demo"])


def main() -> None:
    # TensorFlow then reuses its buffers. With malloc, page faults can take a quarter of the time.
    os.environ.setdefault("TF_CPU_ALLOCATOR_USE_BFC", "true")
    # TensorFlow enables oneDNN only on recent CPUs. On others, its own convolution gradients are
    # several times slower, but oneDNN is slower for DINOv2 and for a batch of one image.
    if _trains_convolutional_network(sys.argv[1:]):
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    if os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3") not in ("0", "1"):
        _filter_log_lines()
    # The imports create many objects and almost no garbage, so collections are to skip them.
    gc.disable()
    from keras_selectaugment import cli

    gc.freeze()
    gc.enable()
    cli.main()


if __name__ == "__main__":
    main()
