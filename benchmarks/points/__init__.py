"""Neighbour searches, sampling and Chamfer distance beside plain JAX and the PyTorch libraries."""
