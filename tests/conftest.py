import ctypes
import importlib.util
import os
import platform
import sys

import speedups

speedups.set_environment()
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ["SELECTAUGMENT_CACHE"] = "0"  # tests do not write to the user's cache directory
os.environ.setdefault("MPLBACKEND", "Agg")
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")  # as in the command, on every CPU

import keras  # noqa: E402
import pytest  # noqa: E402
from hypothesis import settings  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=15, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("tensorflow") and keras.backend.backend() != "tensorflow":
        pytest.skip("needs the TensorFlow backend")
    if item.get_closest_marker("kerascv") and not importlib.util.find_spec("keras_cv"):
        pytest.skip("needs the kerascv extra")


def pytest_collection_finish():
    speedups.configure_process()


@pytest.fixture(autouse=True, scope="module")
def nothing_left_of_other_modules():
    yield
    keras.backend.clear_session()
    if "jax" in sys.modules:
        sys.modules["jax"].clear_caches()
    if platform.libc_ver()[0] == "glibc":  # which keeps what XLA's compiler has freed
        ctypes.CDLL(None).malloc_trim(0)


@pytest.fixture(autouse=True)
def fresh_keras():
    keras.utils.set_random_seed(0)
    yield
    keras.config.set_dtype_policy("float32")
    keras.config.set_image_data_format("channels_last")
