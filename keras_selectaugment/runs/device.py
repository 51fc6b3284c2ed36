"""The device that a run trains on, as a line of text for the user."""

import subprocess

import keras

from keras_selectaugment.backend import kernels

_GPU_SETUP = {
    "tensorflow": 'On Linux or in WSL2, run: pip install "tensorflow[and-cuda]"',
    "jax": 'On Linux or in WSL2, run: pip install "jax[cuda12]"',
    "torch": "Install a CUDA build of torch",
}


def _list_nvidia_gpus() -> list[str]:
    """Return the names of the GPUs that NVIDIA's driver reports, whatever the backend can use."""
    command = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    try:
        output = subprocess.check_output(command, stderr=subprocess.DEVNULL, text=True, timeout=10)
    except (OSError, subprocess.SubprocessError):
        return []
    return output.splitlines()


def describe_device() -> str:
    """Return the backend and its device, and what to install if an NVIDIA GPU is unused."""
    backend = keras.backend.backend()
    if not kernels.is_on_cpu():
        # Keras 3.13 does not implement `list_devices` for PyTorch.
        is_torch = backend == "torch"
        device = keras.ops.zeros(()).device if is_torch else keras.distribution.list_devices()[0]
        return f"Device: {device} ({backend})."
    text = f"Device: cpu ({backend})."
    if gpu_names := _list_nvidia_gpus():
        text += f" {gpu_names[0]} is present, but {backend} cannot use it. {_GPU_SETUP[backend]}"
    return text
