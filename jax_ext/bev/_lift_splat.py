"""Lifting image features along depth and pooling them, in one step."""

from collections.abc import Sequence
from typing import Annotated, Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_ext import scatter
from jax_ext._core import checks, segments, sharding
from jax_ext._core.checks import Implementation
from jax_ext._core.gradients import Differentiable
from jax_ext._core.kernel import Arrays, Kernel
from jax_ext._core.operation import operation
from jax_ext.bev._cells import Plan, locate

_VECTOR = {2: 8, 4: 4, 8: 1}  # how many values the kernels move at once, by the bytes of one
_NARROW = 4  # up to this many channels, an atomic for each point costs less than a sort


def _reference(depth: Array, context: Array, ids: Array, size: int, **_: Any) -> Arrays:
    """Pools one depth at a time, so that temporaries are only as large as `context`."""
    rows = segments.for_sums(context)
    weights = segments.for_sums(jnp.where(ids >= 0, depth, 0))

    def add_plane(pooled: Array, plane: tuple[Array, Array]) -> tuple[Array, None]:
        weight, cell = plane
        return pooled.at[cell].add(weight[..., None] * rows, **segments.DROP), None

    empty = sharding.vary_like(jnp.zeros((size, rows.shape[-1]), rows.dtype), rows)
    planes = jnp.moveaxis(weights, 1, 0), jnp.moveaxis(ids, 1, 0)
    return dict(pooled=jax.lax.scan(add_plane, empty, planes)[0])


def _choose(by_columns: bool, **call: Any) -> str:
    return "plan" if "order" in call else "columns" if by_columns else "sort"


def _padding(context: Array, implementation: Implementation) -> int:
    """How many zero channels to append, so that the sorting strategies move whole vectors."""
    channels = context.shape[-1]
    if implementation == "jnp" or not isinstance(channels, int):
        return 0
    return -channels % _VECTOR[context.dtype.itemsize]


_splat = Differentiable(
    Kernel(
        "lift_splat",
        lambda context, size, **_: {"pooled": ((size, context.shape[-1]), context.dtype)},
        _reference,
        strategy=_choose,
        indexed=segments.longest_axis,
    ),
    wrt=["depth", "context"],
    strategy=lambda by_columns, **_: "columns" if by_columns else "rays",
)


@operation("depth", "context", "cells")
def lift_splat(
    depth: Annotated[ArrayLike, "batch cameras depths h w"],
    context: Annotated[ArrayLike, "batch cameras h w channels"],
    cells: Annotated[ArrayLike, "batch cameras depths h w 3"] | Plan,
    grid: Sequence[int],
    *,
    collapse_z: bool = True,
    deterministic: bool = False,
    implementation: Implementation = None,
) -> Annotated[Array, "batch *grid channels"]:
    """Lifts image features along depth and sums them into the cells of a grid.

    This is the view transform of Lift-Splat-Shoot (Philion and Fidler, 2020). It equals
    `voxel_pool` of `depth[..., None] * context[:, :, None]`, but never stores that product.
    Products and sums are in at least float32. Gradients reach `depth` and `context`.

    Args:
      depth: The weight of each pixel at each depth, usually a softmax.
      context: The features of each pixel.
      cells: The integer `(x, y, z)` cell of each point, or a `Plan` made from those. Points outside
        the grid are dropped.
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
      >>> depth = jnp.array([0.25, 0.75]).reshape(1, 1, 2, 1, 1)
      >>> cells = jnp.array([[0, 0, 0], [1, 0, 0]]).reshape(1, 1, 2, 1, 1, 3)
      >>> lift_splat(depth, jnp.full((1, 1, 1, 1, 1), 8.0), cells, (2, 1, 1))[..., 0]
      Array([[[2., 6.]]], dtype=float32)
    """
    op = "lift_splat"
    weights, rows = checks.floats(op, depth=depth, context=context)
    checks.shape(op, "depth", weights, "BNDhw")
    why = f"to match depth, of shape {weights.shape}"
    checks.shape(op, "context", rows, [*weights.shape[:2], *weights.shape[3:], "C"], why)
    located = locate(op, cells, grid, collapse_z)
    given = jax.ShapeDtypeStruct((*located.shape, 3), jnp.int32)
    checks.shape(op, "cells", given, [*weights.shape, 3], why)

    channels, points = rows.shape[-1], located.points
    # Summing down image columns beats sorting where they share their cells, or rows are narrow.
    flat = located.collapse_z or located.grid[2] == 1
    narrow = isinstance(channels, int) and channels <= _NARROW
    by_columns = not checks.deterministic(op, deterministic) and (flat or narrow)
    where = segments.plan_operands(points) if isinstance(points, scatter.Plan) else dict(ids=points)
    padding = 0 if _choose(by_columns, **where) == "columns" else _padding(rows, implementation)
    if padding:
        rows = jnp.pad(rows, [(0, 0)] * 4 + [(0, padding)])
    operands = dict(depth=weights, context=rows) | where
    options: dict[str, Any] = dict(size=located.size, by_columns=by_columns)
    found = _splat(operands, batch_ndim=1, implementation=implementation, **options)
    return located.unflatten(found["pooled"][..., :channels] if padding else found["pooled"])
