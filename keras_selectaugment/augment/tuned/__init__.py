"""The layer that the default selector controls."""
