"""From points to the distinct cells that hold them."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_ext import scatter
from jax_ext._core import _jax, checks, faults, grids
from jax_ext._core.checks import Implementation, OnOverflow
from jax_ext._core.containers import container
from jax_ext._core.kernel import Arrays, Kernel
from jax_ext._core.operation import operation
from jax_ext.sparse import _ranks
from jax_ext.sparse._geometry import AXES, grid_shape

_OP = "voxelize"
_REDUCTIONS = {"mean": scatter.segment_mean, "sum": scatter.segment_sum, "max": scatter.segment_max}


@container
class Voxels(NamedTuple):
    """The result of `voxelize`. Rows ascend by their coords, with padding last.

    Attributes:
      features: The merged features of each voxel, with 0 for padding.
      coords: The int32 cell of each voxel, such as `(batch, z, y, x)`, with -1 for padding.
      valid: False for the rows that are padding.
      point_to_voxel: The int32 row of each point's voxel, or -1 if the point was left out.
      dropped: The number of voxels that did not fit the capacity.
    """

    features: Annotated[Array, "capacity channels"]
    coords: Annotated[Array, "capacity 1+rank"]
    valid: Annotated[Array, "capacity"]
    point_to_voxel: Annotated[Array, "points"]
    dropped: Annotated[Array, ""]


def _per_axis(name: str, value: Any, dtype: Any, rank: int) -> Array:
    vector = checks.array(_OP, name, value).astype(dtype)
    if vector.ndim:
        checks.shape(
            _OP, name, vector, [rank], f"as ({', '.join(AXES[rank][::-1])}), or one number"
        )
    return jnp.broadcast_to(vector, (1, rank))


def _cells_of(points: Array, lower: Any, voxel_size: Any) -> Array:
    """int32 (z, y, x) of each point; -1 where that is negative, too large or NaN."""
    dtype, rank = checks.accumulator(points.dtype), points.shape[1]
    origin = _per_axis("lower", lower, dtype, rank)
    size = _per_axis("voxel_size", voxel_size, dtype, rank)
    cells = jnp.floor(grids.in_cells(points.astype(dtype) - origin, size))
    return jnp.where((cells >= 0) & (cells < 2.0**31), cells, -1).astype(jnp.int32)[:, ::-1]


def _on_host(
    points: Any = None, lower: Any = None, voxel_size: Any = 1, **_: Any
) -> dict[str, Any]:
    grids.require_positive(_OP, "voxel_size", voxel_size)
    if isinstance(points, jax.Array) or _jax.is_traced([points, lower]):
        return {}
    rank = np.shape(points)[-1] if np.ndim(points) == 2 else 3
    if rank not in (2, 4) or np.shape(lower) not in ((), (rank,)):
        return grids.from_corner(points, lower)
    # `from_corner` takes rows of three, so each column goes as one axis of such rows.
    triples = zip(np.transpose(points), np.broadcast_to(lower, rank), strict=True)
    moved = [grids.from_corner(np.broadcast_to(x[:, None], (len(x), 3)), low) for x, low in triples]
    if not all(moved):
        return {}
    return dict(points=np.stack([axis["points"][:, 0] for axis in moved], 1), lower=0.0)


def _keep_first(rows: Array, limit: int) -> Arrays:
    """`rows`, with -1 for each point that `limit` earlier points share a row with."""
    ordered, points = jax.lax.sort_key_val(rows, jnp.arange(len(rows), dtype=jnp.int32))
    earlier = jnp.pad(ordered, (min(limit, len(rows)), 0), constant_values=-1)[: len(rows)]
    kept = jnp.where(ordered == earlier, -1, ordered)
    return {"kept": jnp.zeros_like(rows).at[points].set(kept, unique_indices=True)}


# XLA sorts as fast as a handler would. As a primitive, this is batched and sharded like one.
_first_points = Kernel(
    "sparse_first_points",
    lambda rows, **_: {"kept": (rows.shape, rows.dtype)},
    _keep_first,
    has_handler=False,
)


@operation("points", "features", "lower", "voxel_size", "batch", on_host=_on_host)
def voxelize(
    points: Annotated[ArrayLike, "points rank"],
    features: Annotated[ArrayLike, "points channels"],
    *,
    lower: Annotated[Any, "#rank"],
    voxel_size: Annotated[Any, "#rank"],
    shape: Sequence[int],
    capacity: int,
    batch: Annotated[ArrayLike, "points"] | None = None,
    reduce: Literal["mean", "sum", "max"] = "mean",
    max_points: int | None = None,
    on_overflow: OnOverflow = "warn",
    deterministic: bool = False,
    implementation: Implementation = None,
) -> Voxels:
    """Merges the points in each cell, `floor((point - lower) / voxel_size)`, into one row.

    Cells are found, and sums accumulate, in at least float32. Gradients reach `features`. Outside
    `jit`, `lower` is subtracted from float64 NumPy points in float64, so map coordinates stay
    exact. `jit` rounds its arguments to float32 first, so subtract an origin before passing points
    to it.

    Args:
      points: Positions, as `(x, y, z)`. A point that is NaN or outside the grid is left out.
      features: The float features of each point.
      lower: The grid's lowest corner, as `(x, y, z)` or one number.
      voxel_size: The size of a cell, as `(x, y, z)` or one number.
      shape: The grid, `(Z, Y, X)`. With `(Y, X)` or `(T, Z, Y, X)`, points, `lower` and
        `voxel_size` are `(x, y)` or `(x, y, z, t)`.
      capacity: The static number of rows to return. Voxels past it are counted in `dropped`.
      batch: The index of each point's scan, by default 0. A negative one leaves the point out.
      reduce: How the features of a voxel's points are merged.
      max_points: If given, only the first `max_points` points of each voxel are merged, as in
        spconv's CPU voxeliser. The others still have their voxel in `point_to_voxel`.
      on_overflow: `"warn"` reports dropped voxels with a warning outside `jit` and an error under
        `checkify`. `"ignore"` does not.
      deterministic: Whether the kernels must give the same bits on every run.
      implementation: `None` runs the CUDA kernels on an NVIDIA GPU and jnp elsewhere. `"cuda"` or
        `"jnp"` forces one of the two.

    Returns:
      The voxels, with the row that each point went to.

    Raises:
      TypeError: If an argument has the wrong type or dtype.
      ValueError: If an argument has the wrong shape or value.

    Examples:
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
    checks.shape(_OP, "points", points, ["P", len(grid)])
    checks.shape(_OP, "features", features, [len(points), "C"], "to match points")
    cells = _cells_of(points, lower, voxel_size)
    scans = jnp.zeros_like(cells[:, 0]) if batch is None else checks.indices(_OP, "batch", batch)
    checks.shape(_OP, "batch", scans, [len(points)], "to match points")

    cells = jnp.concatenate([scans[:, None], cells], 1)
    new = _ranks.distinct(cells, grid, capacity, implementation)
    faults.overflow(_OP, "voxels", new["dropped"], capacity, on_overflow)
    rows = members = _ranks.find(new["out_coords"], cells, grid, implementation)
    path: dict[str, Any] = dict(implementation=implementation)
    if max_points is not None:
        limit = checks.static_int(_OP, "max_points", max_points, 1)
        members = _first_points(dict(rows=rows), limit=limit, **path)["kept"]
    merged = _REDUCTIONS[reduce](features, members, capacity, deterministic=deterministic, **path)
    merged = jnp.where(new["valid"][:, None], merged, 0)
    return Voxels(merged, new["out_coords"], new["valid"], rows, new["dropped"])
