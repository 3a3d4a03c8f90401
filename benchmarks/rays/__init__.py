"""Compositing and the distortion loss."""
