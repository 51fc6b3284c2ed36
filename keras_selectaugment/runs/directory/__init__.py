"""The files of a run: their layout, their formats and their migration."""
