"""Flax NNX layers for neural fields and sparse convolutional networks.

`HashGrid` and `MLP` hold the parameters of the ops in `jax_ext.fields`. The other layers work on a
`sparse.SparseTensor`. `plan_capacities` chooses their static numbers of rows from example inputs,
and `overflow` reports the layers for which that number was too small.

This is the only part of the library that needs Flax, so it must be imported by name.
"""

try:
    from jax_ext.nnx._capacities import overflow, plan_capacities
    from jax_ext.nnx._fields import MLP, HashGrid
    from jax_ext.nnx._sparse import SparseBatchNorm, SparseConv
    from jax_ext.nnx._sparse_tensors import (
        InverseConv,
        Pointwise,
        Prune,
        SparseAvgPool,
        SparseMaxPool,
        StridedConv,
        SubmanifoldConv,
        TransposedConv,
        Union,
    )
except ImportError as error:
    from jax_ext._core.installation import extra_command

    error.add_note(f"jax_ext.nnx needs Flax, and a jax that it supports: {extra_command('flax')}")
    raise

__all__ = [
    "MLP",
    "HashGrid",
    "InverseConv",
    "Pointwise",
    "Prune",
    "SparseAvgPool",
    "SparseBatchNorm",
    "SparseConv",
    "SparseMaxPool",
    "StridedConv",
    "SubmanifoldConv",
    "TransposedConv",
    "Union",
    "overflow",
    "plan_capacities",
]
