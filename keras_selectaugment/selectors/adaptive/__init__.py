"""The default selector."""
