"""Turns photographs into a radiance field, and that into pictures, a film and a mesh."""

from jax_ext.examples.nerf._program import main

__all__ = ["main"]
