"""Pure functions of a batch of images."""
