"""The panorama example: stitch overlapping photographs with multi-band blending."""

from jax_ext.examples.panorama._stitch import main

__all__ = ["main"]
