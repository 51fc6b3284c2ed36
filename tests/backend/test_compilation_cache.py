"""The compilation cache serves only intact programs of the same compiler, settings and CPU."""

import os
import sys
from types import SimpleNamespace

import keras
import pytest
import toy

from keras_selectaugment.backend import compilation_cache

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the cache needs Linux")
STORE_NAME = "keras-selectaugment-xla"


@pytest.fixture
def exit_handlers(tmp_path, monkeypatch):
    """Enable the cache under `tmp_path`, and collect the functions that would run at exit."""
    handlers = []
    monkeypatch.delenv("SELECTAUGMENT_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(compilation_cache.tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(compilation_cache, "atexit", SimpleNamespace(register=handlers.append))
    return handlers


def run_process(exit_handlers, new_entries, version="1"):
    """Open the cache, add `new_entries`, and exit. Return the entries that were restored."""
    directory = compilation_cache._open_directory(version)
    restored = {path.name: path.read_bytes() for path in directory.iterdir()}
    for name, content in new_entries.items():
        (directory / name).write_bytes(content)
    exit_handlers.pop()()
    assert not directory.exists()
    return restored


def test_entries_are_restored_only_for_the_same_version_and_settings(exit_handlers, monkeypatch):
    run_process(exit_handlers, {"a.pb": b"first", "jit_b-0-cache": b"second", "c.pb.tmp": b"part"})
    assert run_process(exit_handlers, {}) == {"a.pb": b"first", "jit_b-0-cache": b"second"}
    assert run_process(exit_handlers, {}, version="2") == {}
    monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_enable_fast_math=true")
    assert run_process(exit_handlers, {}) == {}


def test_key_depends_on_the_cpu_features(monkeypatch):
    def compute_key(cpu_info):
        monkeypatch.setattr(compilation_cache.Path, "read_text", lambda _: cpu_info)
        return compilation_cache.compute_key("1")

    key = compute_key("cpu MHz\t: 2000\nflags\t: avx2\n")
    assert key == compute_key("cpu MHz\t: 3000\nflags\t: avx2\n")
    assert key != compute_key("cpu MHz\t: 2000\nflags\t: avx2 avx512f\n")


def test_truncated_entry_is_replaced(exit_handlers, tmp_path):
    run_process(exit_handlers, {"a.pb": b"program"})
    (entry,) = (tmp_path / STORE_NAME).iterdir()
    entry.write_bytes(b"prog")
    assert run_process(exit_handlers, {"a.pb": b"program"}) == {}
    assert run_process(exit_handlers, {}) == {"a.pb": b"program"}


def test_oldest_entry_is_evicted(exit_handlers, tmp_path, monkeypatch):
    monkeypatch.setattr(compilation_cache, "MAX_BYTES", 10)
    run_process(exit_handlers, {"old.pb": b"123456"})
    os.utime(next((tmp_path / STORE_NAME).iterdir()), (0, 0))
    run_process(exit_handlers, {"new.pb": b"123456", "oversized.pb": bytes(11)})
    assert run_process(exit_handlers, {}) == {"new.pb": b"123456"}


def test_cache_is_private_or_disabled(exit_handlers, tmp_path, monkeypatch):
    run_process(exit_handlers, {})
    store = tmp_path / STORE_NAME
    assert store.stat().st_mode & 0o777 == 0o700
    with monkeypatch.context() as patch:
        patch.setenv("SELECTAUGMENT_CACHE", "0")
        assert compilation_cache._open_directory("1") is None
    store.chmod(0o777)
    assert compilation_cache._open_directory("1") is None
    store.rmdir()
    store.touch()
    assert compilation_cache._open_directory("1") is None


@pytest.mark.tensorflow
def test_users_flags_are_kept(exit_handlers, monkeypatch):
    monkeypatch.setenv("TF_XLA_FLAGS", "--tf_xla_auto_jit=2")
    compilation_cache.enable_for_tensorflow()
    assert os.environ["TF_XLA_FLAGS"] == "--tf_xla_auto_jit=2" and not exit_handlers


@pytest.mark.slow
@pytest.mark.skipif(keras.backend.backend() == "torch", reason="PyTorch compiles nothing")
def test_second_run_of_a_script_reads_the_programs_of_the_first(tmp_path, monkeypatch):
    script = """
import sys, tempfile, pathlib, numpy as np, keras_selectaugment as ksa

def list_inodes():
    paths = pathlib.Path(tempfile.gettempdir()).glob("keras-selectaugment-xla-*/*")
    return {path: path.stat().st_ino for path in paths}

layer, images = ksa.augment.MixUp(seed=0), np.arange(48.0).reshape(4, 2, 2, 3)
ksa.backend.kernels.jit(abs)
restored = list_inodes()
np.save(sys.argv[1], layer(images))
assert list_inodes() and (list_inodes() == restored) == sys.argv[1].endswith("second")
"""
    for name in ("SELECTAUGMENT_CACHE", "TF_XLA_FLAGS", "JAX_COMPILATION_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    for name in ("first", "second"):
        toy.run_python_checked("-c", script, str(tmp_path / name))
    assert (tmp_path / "first.npy").read_bytes() == (tmp_path / "second.npy").read_bytes()
