"""The parts of a neural field: encodings, a fused network and scene contraction.

`hash_encode` turns positions into features, `spherical_harmonics` does so for viewing directions,
and `mlp` decodes the features. `contract` maps an unbounded scene into the cube that a grid covers.
These are pure functions; `jax_ext.nnx.HashGrid` and `jax_ext.nnx.MLP` are Flax layers that hold
their parameters.
"""

from jax_ext.fields._contract import contract
from jax_ext.fields._harmonics import spherical_harmonics
from jax_ext.fields._hash import hash_encode, hash_rows
from jax_ext.fields._mlp import mlp

__all__ = ["contract", "hash_encode", "hash_rows", "mlp", "spherical_harmonics"]
