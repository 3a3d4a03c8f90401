"""Pooling points into their cells, and its transpose. Both run on the kernels of `scatter`."""

from collections.abc import Sequence
from typing import Any

import jax
from jax import Array
from jax.typing import ArrayLike

from jax_ext import scatter
from jax_ext._core import checks
from jax_ext._core.checks import Implementation
from jax_ext._core.operation import operation
from jax_ext.bev._cells import Cells, locate


@operation("features", "cells")
def voxel_pool(
    features: ArrayLike,
    cells: Cells,
    grid: Sequence[int],
    *,
    collapse_z: bool = True,
    deterministic: bool = False,
    implementation: Implementation = None,
) -> Array:
    """The sum of the features in each cell, accumulated in at least float32.

    A point outside the grid is dropped, and its gradient is 0.

    Args:
      features: `[B, ..., C]`.
      cells: integer (x, y, z), `[B, ..., 3]`, or a `Plan`.
      grid: static (X, Y, Z).
      collapse_z: sum over z, which gives `[B, Y, X, C]` in place of `[B, Z, Y, X, C]`.
      deterministic: makes the kernels give the same bits on every run, for gradients too.
      implementation: "cuda", "jnp", or None for the best that the platform has.

    >>> cells = [[[1, 0, 0], [1, 0, 0], [2, 0, 0]]]
    >>> voxel_pool([[[1.0], [2.0], [4.0]]], cells, (2, 1, 1))[..., 0]
    Array([[[0., 3.]]], dtype=float32)
    """
    op = "voxel_pool"
    checks.implementation(op, implementation)
    checks.deterministic(op, deterministic)
    (x,) = checks.floats(op, features=features)
    located = locate(op, cells, grid, collapse_z)
    why = f"to match cells, of shape {(*located.shape, 3)}"
    checks.shape(op, "features", x, [*located.shape, "C"], why)
    options: dict[str, Any] = dict(deterministic=deterministic, implementation=implementation)
    pool = lambda rows, ids: scatter.segment_sum(rows, ids, located.size, **options)
    return located.unflatten(jax.vmap(pool)(x, located.points))


@operation("pooled", "cells")
def voxel_unpool(
    pooled: ArrayLike,
    cells: Cells,
    grid: Sequence[int],
    *,
    collapse_z: bool = True,
    deterministic: bool = False,
    implementation: Implementation = None,
) -> Array:
    """The transpose of `voxel_pool`: each point reads its cell, and one outside the grid gets 0.

    `pooled` is `[B, Y, X, C]`, or `[B, Z, Y, X, C]` without `collapse_z`. Returns `[B, ..., C]`.

    >>> cells = [[[1, 0, 0], [1, 0, 0], [2, 0, 0]]]
    >>> voxel_unpool([[[[5.0], [6.0]]]], cells, (2, 1, 1))[..., 0]
    Array([[6., 6., 0.]], dtype=float32)
    """
    op = "voxel_unpool"
    checks.implementation(op, implementation)
    checks.deterministic(op, deterministic)
    (x,) = checks.floats(op, pooled=pooled)
    located = locate(op, cells, grid, collapse_z)
    why = f"to match grid {located.grid} and cells, of shape {(*located.shape, 3)}"
    checks.shape(op, "pooled", x, [located.shape[0], *located.pooled_shape, "C"], why)
    options: dict[str, Any] = dict(deterministic=deterministic, implementation=implementation)
    read = lambda table, ids: scatter.gather(table, ids, **options)
    return jax.vmap(read)(x.reshape(x.shape[0], located.size, x.shape[-1]), located.points)
