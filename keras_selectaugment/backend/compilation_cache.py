"""Keeps the programs that XLA compiles for a CPU, for the next run of a script. Linux only.

The backends' own caches are unsafe in a shared directory: TensorFlow raises an error for a
truncated entry or a full disk, and its keys include neither its version nor the CPU. So a backend
gets a temporary directory, which is filled with verified entries and published at exit.
"""

import atexit
import contextlib
import functools
import hashlib
import json
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

from keras_selectaugment.backend import private
from keras_selectaugment.files import write_atomically

MAX_BYTES = 64 * 2**20
_MIN_FREE_TEMPORARY_BYTES = 2**30
_SETTING_PREFIXES = "XLA_", "TF_ENABLE_", "TF_NUM_"  # of the variables that change a program


def _compute_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def compute_key(version: str) -> str:
    """Return a digest of the compiler's `version`, its settings and the CPU."""
    pattern = r"(?m)^(?:model name|flags|Features|CPU part)\s*:.*"
    cpu = sorted(set(re.findall(pattern, Path("/proc/cpuinfo").read_text())))
    settings = sorted(item for item in os.environ.items() if item[0].startswith(_SETTING_PREFIXES))
    core_count = len(os.sched_getaffinity(0))
    return _compute_digest(repr((version, os.uname().machine, cpu, core_count, settings)).encode())


def restore_entries(store: Path, key: str, directory: Path) -> None:
    """Copy the intact entries with `key` from `store` to `directory`, and delete damaged ones."""
    for path in store.glob(f"{key}-*-*"):
        with contextlib.suppress(OSError):  # another process has deleted it
            (_, digest, name), content = path.name.split("-", 2), path.read_bytes()
            if _compute_digest(content) != digest:
                path.unlink()
                continue
            with write_atomically(directory / name) as temporary_path:
                temporary_path.write_bytes(content)


def publish_entries(store: Path, key: str, directory: Path) -> None:
    """Copy the new entries of `directory` to `store`, and delete the oldest beyond `MAX_BYTES`."""
    for path in [*directory.glob("*.pb"), *directory.glob("*-cache")]:
        if path.stat().st_size < MAX_BYTES and not any(store.glob(f"{key}-*-{path.name}")):
            content = path.read_bytes()  # a partial write fails the digest's check
            (store / f"{key}-{_compute_digest(content)}-{path.name}").write_bytes(content)
    total_bytes = 0
    for path in sorted(store.iterdir(), key=os.path.getmtime, reverse=True):
        if (total_bytes := total_bytes + path.stat().st_size) > MAX_BYTES:
            path.unlink()


def _open_directory(version: str) -> Path | None:
    """Return the backend's directory for this process, or None if there is to be no cache."""
    if sys.platform != "linux" or os.environ.get("SELECTAUGMENT_CACHE") == "0":
        return None
    try:
        root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        store, key, pid = root / "keras-selectaugment-xla", compute_key(version), os.getpid()
        if not root.is_absolute():
            return None
        store.mkdir(0o700, parents=True, exist_ok=True)
        # An entry is machine code, so nobody else may be able to write one.
        is_private = store.lstat().st_uid == os.getuid() and not store.lstat().st_mode & 0o077
        has_space = shutil.disk_usage(tempfile.gettempdir()).free > _MIN_FREE_TEMPORARY_BYTES
        if not (is_private and has_space):
            return None
        directory = Path(tempfile.mkdtemp(prefix="keras-selectaugment-xla-"))
    except (OSError, RuntimeError):  # a read-only file system, or a user without a home
        return None

    @atexit.register
    def close_directory() -> None:
        if os.getpid() == pid:  # and not in a forked child
            with contextlib.suppress(OSError):
                if compute_key(version) == key:  # the script has not changed a setting
                    publish_entries(store, key, directory)
            shutil.rmtree(directory, ignore_errors=True)

    restore_entries(store, key, directory)
    return directory


def enable_for_tensorflow() -> None:
    """TensorFlow parses its flags once. After its first operation, this has no effect."""
    import tensorflow as tf

    version = f"tensorflow {tf.version.VERSION} {tf.version.GIT_VERSION} {tf.__file__}"
    if "TF_XLA_FLAGS" not in os.environ and (directory := _open_directory(version)):
        flag, path = "--tf_xla_persistent_cache", json.dumps(str(directory), ensure_ascii=False)
        os.environ["TF_XLA_FLAGS"] = f"{flag}_directory={path} {flag}_device_types=CPU"
        private.parse_tensorflow_xla_flags()
        del os.environ["TF_XLA_FLAGS"]  # a subprocess must not inherit the directory


@functools.cache
def enable_for_jax() -> None:
    """Enable JAX's cache, unless the user has configured it."""
    import jax
    from jax.experimental.compilation_cache import compilation_cache

    settings = jax.config.values
    is_enabled = settings["jax_enable_compilation_cache"]
    is_unset = is_enabled and not settings["jax_compilation_cache_dir"]
    if is_unset and (directory := _open_directory(f"jax {jax.__version__}")):
        compilation_cache.set_cache_dir(str(directory))
        compilation_cache.reset_cache()  # earlier compilations have found it disabled
