"""Flax NNX layers, in one file for each family. Only this part of the library needs Flax."""

try:
    from jax_ext.nnx._fields import MLP, HashGrid
    from jax_ext.nnx._sparse import SparseBatchNorm, SparseConv
except ModuleNotFoundError as error:
    error.add_note("jax_ext.nnx needs Flax: pip install flax")
    raise

__all__ = ["MLP", "HashGrid", "SparseBatchNorm", "SparseConv"]
