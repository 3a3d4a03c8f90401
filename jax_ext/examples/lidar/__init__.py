"""The lidar example: train a sparse U-Net to segment one sweep."""

from jax_ext.examples.lidar._train import main

__all__ = ["main"]
