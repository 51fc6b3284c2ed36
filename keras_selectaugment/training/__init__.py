"""The stages of a training step, and the state that they read and write. Start with `step.py`."""
