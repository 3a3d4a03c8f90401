"""Sparse 3D convolution: kernel maps, convolution, pooling, and ways in and out of sparse form."""

from jax_ext.sparse._conv import conv, weight_from_spconv
from jax_ext.sparse._dense import from_dense, to_dense
from jax_ext.sparse._maps import KernelMap, conv_map, submanifold_map, transposed_map
from jax_ext.sparse._pool import avg_pool, max_pool
from jax_ext.sparse._voxelize import Voxels, voxelize

__all__ = [
    "KernelMap",
    "Voxels",
    "avg_pool",
    "conv",
    "conv_map",
    "from_dense",
    "max_pool",
    "submanifold_map",
    "to_dense",
    "transposed_map",
    "voxelize",
    "weight_from_spconv",
]
