"""A finished run for other runtimes. Modules other than `artifact` import TensorFlow."""
