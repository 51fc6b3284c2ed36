"""The backend kernels."""

import subprocess
import sys

import pytest
from keras import ops

from keras_selectaugment.backend import kernels


@pytest.mark.core
def test_prevent_fusion_accepts_empty_batch():
    (result,) = kernels.jit(kernels.prevent_fusion)(ops.zeros((0, 4), "int32"))
    assert tuple(result.shape) == (0, 4)


def test_kernels_do_not_import_jax_on_torch_backend():
    code = (
        "import runpy, sys, types; from unittest import mock\n"
        "keras = mock.Mock(); keras.backend.backend.return_value = 'torch'\n"
        "names = 'keras_selectaugment', 'keras_selectaugment.backend', 'keras_selectaugment.rng'\n"
        "sys.modules |= dict.fromkeys(names, mock.MagicMock()) | {'keras': keras, 'jax': None}\n"
        "runpy.run_path(sys.argv[1])"
    )
    path = sys.modules["keras_selectaugment.backend.kernels"].__file__
    subprocess.run([sys.executable, "-c", code, path], check=True)
