"""Hierarchical A2C as published. Start with `algorithm.py`."""
