"""Pooling points into their cells, and its transpose. Both run on the kernels of `scatter`."""

from collections.abc import Sequence
from typing import Annotated, Any

import jax
from jax import Array
from jax.typing import ArrayLike

from jax_ext import scatter
from jax_ext._core import checks
from jax_ext._core.checks import Implementation
from jax_ext._core.operation import operation
from jax_ext.bev._cells import Plan, locate


@operation("features", "cells")
def voxel_pool(
    features: Annotated[ArrayLike, "batch *points channels"],
    cells: Annotated[ArrayLike, "batch *points 3"] | Plan,
    grid: Sequence[int],
    *,
    collapse_z: bool = True,
    deterministic: bool = False,
    implementation: Implementation = None,
) -> Annotated[Array, "batch *grid channels"]:
    """Sums the features of the points in each cell of a grid.

    Sums accumulate in at least float32. A point outside the grid is dropped, and its gradient is 0.

    Args:
      features: The features of each point.
      cells: The integer `(x, y, z)` cell of each point, or a `Plan` made from those.
      grid: The static size of the grid, `(X, Y, Z)`.
      collapse_z: Whether to sum over z, which leaves the z axis out of the pooled grid.
      deterministic: Whether the kernels must give the same bits on every run, for gradients too.
      implementation: `None` runs the CUDA kernels on an NVIDIA GPU and jnp elsewhere. `"cuda"` or
        `"jnp"` forces one of the two.

    Returns:
      The pooled grid, whose spatial axes are `(Y, X)`, or `(Z, Y, X)` without `collapse_z`.

    Raises:
      TypeError: If `cells` is not integers.
      ValueError: If the shapes do not agree, or a plan was made for another grid.

    Examples:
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
    pooled: Annotated[ArrayLike, "batch *grid channels"],
    cells: Annotated[ArrayLike, "batch *points 3"] | Plan,
    grid: Sequence[int],
    *,
    collapse_z: bool = True,
    deterministic: bool = False,
    implementation: Implementation = None,
) -> Annotated[Array, "batch *points channels"]:
    """Reads each point's cell from a pooled grid. This is the transpose of `voxel_pool`.

    Args:
      pooled: A grid whose spatial axes are `(Y, X)`, or `(Z, Y, X)` without `collapse_z`.
      cells: The integer `(x, y, z)` cell of each point, or a `Plan` made from those.
      grid: The static size of the grid, `(X, Y, Z)`.
      collapse_z: Whether `pooled` has no z axis.
      deterministic: Whether the gradient must have the same bits on every run.
      implementation: `None` runs the CUDA kernels on an NVIDIA GPU and jnp elsewhere. `"cuda"` or
        `"jnp"` forces one of the two.

    Returns:
      The features of each point's cell, or 0 for a point outside the grid.

    Raises:
      TypeError: If `cells` is not integers.
      ValueError: If the shapes do not agree, or a plan was made for another grid.

    Examples:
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
