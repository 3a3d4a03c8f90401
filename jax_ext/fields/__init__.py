"""The parts of a neural field: encodings of positions and directions, and scene contraction."""

from jax_ext.fields._contract import contract
from jax_ext.fields._harmonics import spherical_harmonics
from jax_ext.fields._hash import hash_encode

__all__ = ["contract", "hash_encode", "spherical_harmonics"]
