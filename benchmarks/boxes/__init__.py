"""Benchmarks of jax_ext.boxes."""
