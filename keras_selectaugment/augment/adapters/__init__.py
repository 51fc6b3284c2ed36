"""Adapters for other libraries' layers and for user functions."""
