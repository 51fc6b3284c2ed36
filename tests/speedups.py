"""Settings that shorten tracing and compilation, on which toy networks spend most of their time.

KSA_OPTIMIZE=1 turns them off, so that the tests run the optimized programs that users get.
"""

import functools
import gc
import os
import sys
from pathlib import Path

IS_ENABLED = not os.environ.get("KSA_OPTIMIZE")
XLA_FLAGS = (
    # At level 0 these emitters copy the entire batch in each iteration of a loop over its samples.
    "--xla_backend_optimization_level=1",
    "--xla_llvm_disable_expensive_passes",
    "--xla_cpu_parallel_codegen_split_count=1",
    "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters",
)
# A large cache of freed chunks for each thread, and huge pages. Read when a process starts.
GLIBC_TUNABLES = "glibc.malloc.tcache_count=2000:glibc.malloc.mxfast=0:glibc.malloc.hugetlb=1"
# Compiled programs, by the hash of their source. Each environment has its own version of XLA.
CACHE_DIRECTORY = Path(__file__).parents[1] / ".xla_cache" / Path(sys.prefix).name


def set_environment():
    """Set the variables that this process and its subprocesses read when they import Keras."""
    if not IS_ENABLED:
        return
    CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    os.environ["XLA_FLAGS"] = " ".join(XLA_FLAGS)
    defaults = {
        "GLIBC_TUNABLES": GLIBC_TUNABLES,
        "TF_XLA_FLAGS": f'--tf_xla_persistent_cache_directory="{CACHE_DIRECTORY}"',
        "JAX_COMPILATION_CACHE_DIR": str(CACHE_DIRECTORY),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    os.environ.update({**defaults, **os.environ})


def configure_process():
    """Apply the settings that have no environment variable. Call it after importing Keras."""
    # Tracing makes millions of objects, and each collection would traverse all of TensorFlow's.
    gc.freeze()
    gc.set_threshold(50_000)
    if IS_ENABLED and sys.modules.get("tensorflow"):
        import tensorflow as tf
        from tensorflow.python.framework import ops

        tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})  # Grappler
        # Otherwise each graph node records the Python stack, and XLA copies it into its program.
        ops._create_c_op = functools.partial(ops._create_c_op, extract_traceback=False)
