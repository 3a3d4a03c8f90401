"""The parts of a neural field: encodings, a fused network, and scene contraction."""

from jax_ext.fields._contract import contract
from jax_ext.fields._harmonics import spherical_harmonics
from jax_ext.fields._hash import hash_encode, hash_rows
from jax_ext.fields._mlp import mlp

__all__ = ["contract", "hash_encode", "hash_rows", "mlp", "spherical_harmonics"]
