"""From cells to the rows of a pooled grid, and plans that sort them once."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Annotated, Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_ext import scatter
from jax_ext._core import checks
from jax_ext._core.checks import Implementation
from jax_ext._core.containers import STATIC, container
from jax_ext._core.operation import operation


def static_sizes(op: str, name: str, value: Any, axes: str) -> tuple[int, ...]:
    """One static size for each letter of `axes`."""
    if isinstance(value, str) or not hasattr(value, "__len__") or len(value) != len(axes):
        raise ValueError(f"{op}: {name} is {value!r}, but must be ({', '.join(axes)})")
    return tuple(checks.static_int(op, f"{name}[{k}]", value[k]) for k in range(len(axes)))


@container
@dataclasses.dataclass(frozen=True)
class Plan:
    """The cells of a fixed camera rig, sorted once for reuse.

    Make one with `plan`, and pass it to any op in place of `cells`. It is a pytree.

    Attributes:
      points: A `scatter.Plan` of each point's flat cell index, with a leading batch axis.
      grid: The static size of the grid that it was made for, `(X, Y, Z)`.
      collapse_z: The static `collapse_z` that it was made for.
    """

    points: scatter.Plan
    grid: tuple[int, ...] = dataclasses.field(metadata=STATIC)
    collapse_z: bool = dataclasses.field(metadata=STATIC)


@dataclasses.dataclass(frozen=True)
class Located:
    """Points with the rows of the pooled grid that they fall in."""

    points: Array | scatter.Plan  # [B, ...]; -1 outside the grid
    grid: tuple[int, ...]
    collapse_z: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.points.ids if isinstance(self.points, scatter.Plan) else self.points).shape

    @property
    def pooled_shape(self) -> tuple[int, ...]:
        """(Y, X), or (Z, Y, X)."""
        return self.grid[1::-1] if self.collapse_z else self.grid[::-1]

    @property
    def size(self) -> int:
        return math.prod(self.pooled_shape)

    def unflatten(self, pooled: Array) -> Array:
        return pooled.reshape(pooled.shape[0], *self.pooled_shape, pooled.shape[-1])


def _flat_cells(cells: Array, grid: tuple[int, ...], collapse_z: bool) -> Array:
    (x, y, z), (nx, ny, nz) = jnp.unstack(cells, axis=-1), grid
    inside = (x >= 0) & (x < nx) & (y >= 0) & (y < ny) & (z >= 0) & (z < nz)
    return jnp.where(inside, (y if collapse_z else z * ny + y) * nx + x, -1)


def locate(op: str, cells: ArrayLike | Plan, grid: Sequence[int], collapse_z: bool) -> Located:
    grid, collapse_z = (
        static_sizes(op, "grid", grid, "XYZ"),
        checks.static_bool(op, "collapse_z", collapse_z),
    )
    if isinstance(cells, Plan):
        if (cells.grid, cells.collapse_z) != (grid, collapse_z):
            raise ValueError(
                f"{op}: cells is a Plan for grid={cells.grid} and collapse_z={cells.collapse_z}, "
                f"but must be one for grid={grid} and collapse_z={collapse_z}"
            )
        located = Located(cells.points, grid, collapse_z)
        if math.prod(located.shape[1:]) != cells.points.num_rows:
            raise ValueError(
                f"{op}: cells is a Plan for {cells.points.num_rows} points in each batch element, "
                f"but holds shape {located.shape}. It can be sliced only along its batch axis."
            )
        return located
    xyz = checks.indices(op, "cells", cells)
    if xyz.ndim < 2 or xyz.shape[-1] != 3:
        raise ValueError(f"{op}: cells has shape {xyz.shape}, but must be [B, ..., 3]")
    located = Located(_flat_cells(xyz, grid, collapse_z), grid, collapse_z)
    batch = xyz.shape[0]
    if not jax.export.is_symbolic_dim(batch) and batch * located.size > checks.INT32_MAX:
        raise ValueError(
            f"{op}: grid {grid} has {batch * located.size} cells in a batch of {batch}, "
            "but must have fewer than 2**31"
        )
    return located


@operation("cells")
def plan(
    cells: Annotated[ArrayLike, "batch *points 3"] | Plan,
    grid: Sequence[int],
    *,
    collapse_z: bool = True,
    implementation: Implementation = None,
) -> Plan:
    """Sorts the points of a fixed camera rig by cell, so that later calls need not.

    Args:
      cells: The integer `(x, y, z)` cell of each point.
      grid: The static size of the grid, `(X, Y, Z)`.
      collapse_z: Whether to sum over z, which leaves the z axis out of the pooled grid.
      implementation: `None` runs the CUDA kernels on an NVIDIA GPU and jnp elsewhere. `"cuda"` or
        `"jnp"` forces one of the two.

    Returns:
      A plan that replaces `cells` in ops that are given the same `grid` and `collapse_z`.

    Raises:
      TypeError: If `cells` is not integers.
      ValueError: If a shape is wrong, or the batch has `2**31` grid cells or more.

    Examples:
      >>> plan([[[1, 0, 0], [0, 0, 0], [5, 0, 0]]], (2, 1, 1)).points.order
      Array([[1, 0, 2]], dtype=int32)
    """
    checks.implementation("plan", implementation)
    located = locate("plan", cells, grid, collapse_z)
    sort = lambda ids: scatter.plan(ids, located.size, implementation=implementation)
    return Plan(jax.vmap(sort)(located.points), located.grid, located.collapse_z)
