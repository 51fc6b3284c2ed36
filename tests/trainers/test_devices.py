"""Several devices and several processes."""

import re
import socket
import subprocess
from pathlib import Path

import keras
import pytest
import toy

TEST_DIRECTORY = Path(__file__).parent


def check_on_two_devices(*checks, **environment):
    printed = toy.run_python_checked(TEST_DIRECTORY / "two_devices.py", *checks, **environment)
    assert re.findall(r"^(\w+) passed", printed, re.MULTILINE) == list(checks)


@pytest.mark.core
def test_two_devices():
    if keras.backend.backend() == "torch":
        pytest.skip("the PyTorch backend trains on one device")
    if toy.JIT is True and keras.backend.backend() == "tensorflow":
        pytest.skip("Keras turns XLA off under MirroredStrategy")
    check_on_two_devices("scaled", "draws", "masks")


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["tensorflow", "jax"])
def test_replicas_policies_stay_identical(backend):
    pytest.importorskip(backend)
    check_on_two_devices("paper", "validated", "held", KERAS_BACKEND=backend)


@pytest.mark.slow
def test_two_jax_processes_end_with_the_same_classifier_and_policy():
    pytest.importorskip("jax")
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command = (
        TEST_DIRECTORY.parents[1] / "examples/distributed.py",
        "--coordinator",
        address,
        "--processes",
        2,
        "--epochs",
        3,
    )
    workers = [
        toy.run_python(*command, "--index", index, start=subprocess.Popen) for index in (0, 1)
    ]
    try:
        outputs = [worker.communicate(timeout=400)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    digests = [re.findall(r"of 2: weights (\w+)", output) for output in outputs]
    assert digests[0] == digests[1] != [], outputs
    assert float(re.findall(r"val_accuracy: ([\d.]+)", outputs[0])[-1]) > 0.7
