"""Kernels, compilation, hooks and private names: what `keras.ops` does not abstract."""
