"""Sparse convolution on grids of two to four axes, with static shapes.

A `SparseTensor` holds features for the occupied cells of a large grid, one row for each cell, and
`voxelize` makes such rows from points. A `KernelMap` lists which input row feeds which output row
through each tap (kernel offset), and `conv`, `max_pool` and `avg_pool` run over one. The layers in
`jax_ext.nnx` build and share the maps for you.

An op that creates rows returns a fixed number of them, its `capacity`. The unused rows are padding:
their coords are -1, their features are 0, and they get gradient 0.
"""

from jax_ext.sparse._conv import conv
from jax_ext.sparse._dense import from_dense, to_dense
from jax_ext.sparse._maps import KernelMap, conv_map, submanifold_map, transposed_map
from jax_ext.sparse._pool import avg_pool, max_pool
from jax_ext.sparse._rows import prune, union
from jax_ext.sparse._sample import interpolate, lookup
from jax_ext.sparse._tensor import SparseTensor, concatenate
from jax_ext.sparse._voxelize import Voxels, voxelize
from jax_ext.sparse._weights import weight_from_minkowski, weight_from_spconv

__all__ = [
    "KernelMap",
    "SparseTensor",
    "Voxels",
    "avg_pool",
    "concatenate",
    "conv",
    "conv_map",
    "from_dense",
    "interpolate",
    "lookup",
    "max_pool",
    "prune",
    "submanifold_map",
    "to_dense",
    "transposed_map",
    "union",
    "voxelize",
    "weight_from_minkowski",
    "weight_from_spconv",
]
