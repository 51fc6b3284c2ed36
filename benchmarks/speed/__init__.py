"""Benchmarks of time and memory. `python -m benchmarks.speed --help` lists them."""
