"""The detection example: train a CenterPoint-style detector of cars in lidar sweeps."""

from jax_ext.examples.detect._program import main

__all__ = ["main"]
