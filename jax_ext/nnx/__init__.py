"""Flax NNX layers, for fields and for sparse networks. Only this part of the library needs Flax."""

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
except ModuleNotFoundError as error:
    error.add_note("jax_ext.nnx needs Flax: pip install flax")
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
