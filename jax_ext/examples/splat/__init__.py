"""Turns photographs into 3D Gaussians, and those into a PLY file, pictures, a film and a mesh."""

from jax_ext.examples.splat._program import main

__all__ = ["main"]
