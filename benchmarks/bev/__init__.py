"""Voxel pooling and lift-splat beside plain JAX."""
