"""Gather and segment reductions beside jax.ops and PyTorch."""
