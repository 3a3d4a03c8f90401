"""Compositing, the distortion loss, sampling and a whole training step."""
