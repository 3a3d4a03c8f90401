"""The bird's-eye-view example: train a lift-splat model on scenes that it makes."""

from jax_ext.examples.bev._train import main

__all__ = ["main"]
