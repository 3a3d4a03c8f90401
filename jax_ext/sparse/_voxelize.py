"""From points to the distinct cells that hold them."""

from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_ext import scatter
from jax_ext._core import checks, faults, grids
from jax_ext._core.checks import Implementation, OnOverflow
from jax_ext._core.containers import container
from jax_ext._core.operation import operation
from jax_ext.sparse import _cells
from jax_ext.sparse._geometry import Geometry, grid_shape

_OP = "voxelize"
_REDUCTIONS = {"mean": scatter.segment_mean, "sum": scatter.segment_sum, "max": scatter.segment_max}


@container
class Voxels(NamedTuple):
    """What `voxelize` returns. Rows ascend by their coords, with padding last."""

    features: Array  # [capacity, C]; 0 for padding
    coords: Array  # int32 [capacity, 4] as (batch, z, y, x); -1 for padding
    valid: Array  # bool [capacity]
    point_to_voxel: Array  # int32 [P]: each point's row, or -1 if it was left out
    dropped: Array  # the voxels that did not fit


def _per_axis(name: str, value: Any, dtype: Any) -> Array:
    vector = checks.array(_OP, name, value).astype(dtype)
    if vector.ndim:
        checks.shape(_OP, name, vector, [3], "as (x, y, z), or one number")
    return jnp.broadcast_to(vector, (1, 3))


def _cells_of(points: Array, lower: Any, voxel_size: Any) -> Array:
    """int32 (z, y, x) of each point; -1 where that is negative, too large or NaN."""
    dtype = checks.accumulator(points.dtype)
    origin, size = _per_axis("lower", lower, dtype), _per_axis("voxel_size", voxel_size, dtype)
    cells = jnp.floor(grids.in_cells(points.astype(dtype) - origin, size))
    return jnp.where((cells >= 0) & (cells < 2.0**31), cells, -1).astype(jnp.int32)[:, ::-1]


def _on_host(
    points: Any = None, lower: Any = None, voxel_size: Any = 1, **_: Any
) -> dict[str, Any]:
    grids.require_positive(_OP, "voxel_size", voxel_size)
    return grids.from_corner(points, lower)


@operation("points", "features", "lower", "voxel_size", "batch", on_host=_on_host)
def voxelize(
    points: ArrayLike,
    features: ArrayLike,
    *,
    lower: Any,
    voxel_size: Any,
    shape: tuple[int, int, int],
    capacity: int,
    batch: ArrayLike | None = None,
    reduce: Literal["mean", "sum", "max"] = "mean",
    on_overflow: OnOverflow = "warn",
    deterministic: bool = False,
    implementation: Implementation = None,
) -> Voxels:
    """Merge the points in each cell `floor((point - lower) / voxel_size)` into one row.

    Cells are found, and sums accumulate, in at least float32. Gradients reach `features`.
    `lower` is subtracted from float64 NumPy points in float64, so map coordinates stay exact.
    `jit` rounds its arguments to float32 first: subtract the origin before passing points to it.

    Args:
      points: `[P, 3]` as `(x, y, z)`. One that is NaN or outside the grid is left out.
      features: floats `[P, C]`.
      lower: the grid's lowest corner, `(x, y, z)`.
      voxel_size: `(x, y, z)`, or one number.
      shape: the grid, `(Z, Y, X)`.
      capacity: the rows to return. Voxels past it are counted in `dropped`.
      batch: integers `[P]`, each point's scan; 0 by default. A negative one leaves the point out.
      reduce: how the features of a voxel's points are merged.
      on_overflow: "warn" reports dropped voxels outside `jit` and under `checkify`.
      deterministic: makes the kernels give the same bits on every run.

    >>> points = jnp.array([[2.5, 0.0, 0.0], [0.1, 0.2, 0.3], [0.4, 0.5, 0.6]])
    >>> voxels = voxelize(
    ...     points, [[7.0], [1.0], [3.0]], lower=0, voxel_size=1, shape=(1, 1, 4), capacity=3
    ... )
    >>> voxels.features.tolist(), voxels.point_to_voxel.tolist()
    ([[2.0], [7.0], [0.0]], [1, 0, 0])
    """
    checks.implementation(_OP, implementation)
    checks.one_of(_OP, "reduce", reduce, _REDUCTIONS)
    grid, capacity = grid_shape(_OP, shape), checks.static_int(_OP, "capacity", capacity)
    points, (features,) = checks.array(_OP, "points", points), checks.floats(_OP, features=features)
    checks.shape(_OP, "points", points, ["P", 3])
    checks.shape(_OP, "features", features, [len(points), "C"], "to match points")
    cells = _cells_of(points, lower, voxel_size)
    scans = jnp.zeros_like(cells[:, 0]) if batch is None else checks.indices(_OP, "batch", batch)
    checks.shape(_OP, "batch", scans, [len(points)], "to match points")

    cells = jnp.concatenate([scans[:, None], cells], 1)
    path: dict[str, Any] = dict(implementation=implementation)
    new = _cells.outputs(
        dict(coords=cells), capacity=capacity, **Geometry(grid, grid)._asdict(), **path
    )
    faults.overflow(_OP, "voxels", new["dropped"], capacity, on_overflow)
    rows = _cells.find(dict(coords=new["out_coords"], queries=cells), shape=grid, **path)["rows"]
    merged = _REDUCTIONS[reduce](features, rows, capacity, deterministic=deterministic, **path)
    merged = jnp.where(new["valid"][:, None], merged, 0)
    return Voxels(merged, new["out_coords"], new["valid"], rows, new["dropped"])
