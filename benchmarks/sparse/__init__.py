"""Sparse convolution beside plain JAX, spconv and spconv-triton."""
