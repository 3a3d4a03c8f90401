"""Between rows with coords and a dense grid."""

import math
from collections.abc import Sequence
from typing import Annotated

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_ext import scatter
from jax_ext._core import checks, faults
from jax_ext._core.checks import Implementation, OnOverflow
from jax_ext._core.operation import operation
from jax_ext.sparse import _ranks
from jax_ext.sparse._cells_reference import inside
from jax_ext.sparse._geometry import AXES, coordinates, grid_shape
from jax_ext.sparse._maps import report_duplicates


def _cell_count(op: str, sizes: tuple[int, ...]) -> int:
    if (count := math.prod(sizes)) > checks.INT32_MAX:
        raise ValueError(
            f"{op}: the dense grid {sizes} has {count} cells, but must have under 2**31"
        )
    return count


def compact(keep: Array, capacity: int, implementation: Implementation) -> tuple[Array, Array]:
    """The first `capacity` indices where `keep` is true, then negative ones, and how many more."""
    places = jnp.where(keep, jnp.cumsum(keep, dtype=jnp.int32) - 1, -1)
    every = jnp.arange(len(keep), dtype=jnp.int32)
    indices = scatter.segment_max(every, places, capacity, implementation=implementation)
    return indices, jnp.maximum(keep.sum(dtype=jnp.int32) - capacity, 0)


@operation("features", "coords")
def to_dense(
    features: Annotated[ArrayLike, "rows channels"],
    coords: Annotated[ArrayLike, "rows 1+rank"],
    shape: Sequence[int],
    batch_size: int,
    *,
    on_overflow: OnOverflow = "warn",
    implementation: Implementation = None,
) -> Annotated[Array, "batch_size *shape channels"]:
    """Writes each row to its cell in a dense grid of zeros, leaving out padding.

    Args:
      features: The features of each row.
      coords: The integer cell of each row, such as `(batch, z, y, x)`, in any order. A row with a
        coordinate that is negative or outside `shape` is padding, and so is a row that repeats an
        earlier one.
      shape: The size of the grid: two to four static ints, such as `(Z, Y, X)`.
      batch_size: The number of scans in the result. Rows with a higher batch index are left out.
      on_overflow: `"warn"` reports repeated rows, and rows past `batch_size`, with a warning
        outside `jit` and an error under `checkify`. `"ignore"` does not.
      implementation: `None` runs the CUDA kernels on an NVIDIA GPU and jnp elsewhere. `"cuda"` or
        `"jnp"` forces one of the two.

    Returns:
      The grid, with channels last, in the dtype of `features`.

    Raises:
      TypeError: If an argument has the wrong type or dtype.
      ValueError: If an argument has the wrong shape or value.

    Examples:
      >>> to_dense([[5.0], [7.0]], [[0, 0, 0, 2], [-1, -1, -1, -1]], (1, 1, 3), 1).ravel().tolist()
      [0.0, 0.0, 5.0]
    """
    op = "to_dense"
    checks.implementation(op, implementation)
    grid, batch_size = grid_shape(op, shape), checks.static_int(op, "batch_size", batch_size)
    features, coords = checks.array(op, "features", features), coordinates(op, coords, grid)
    checks.shape(op, "features", features, [len(coords), "C"], "to match coords")
    count = _cell_count(op, (batch_size, *grid))

    real = inside(coords, grid, batch_size)
    cells = coords[:, 0]
    for axis, size in enumerate(grid, 1):
        cells = cells * size + coords[:, axis]
    valid, zeros = _ranks.valid_and_zeros(coords, grid, features, count, implementation)
    kept = real & valid
    report_duplicates(op, (real & ~kept).sum(), on_overflow)
    message = f"{{count}} rows of coords have a batch past batch_size={batch_size}"
    faults.warn_if(op, (inside(coords, grid) & ~real).sum(), on_overflow, message)
    cells = jnp.where(kept, cells, -1)
    dense = scatter.spread(
        zeros, features, cells, unique_indices=True, implementation=implementation
    )
    return dense.reshape(batch_size, *grid, features.shape[1])


@operation("dense")
def from_dense(
    dense: Annotated[ArrayLike, "batch *shape channels"],
    *,
    capacity: int,
    on_overflow: OnOverflow = "warn",
    implementation: Implementation = None,
) -> tuple[
    Annotated[Array, "capacity channels"], Annotated[Array, "capacity 1+rank"], Annotated[Array, ""]
]:
    """Lists the cells of a dense grid in which some channel is not 0.

    Args:
      dense: A grid with two to four spatial axes, and channels last.
      capacity: The static number of rows to return.
      on_overflow: `"warn"` reports dropped cells with a warning outside `jit` and an error under
        `checkify`. `"ignore"` does not.
      implementation: `None` runs the CUDA kernels on an NVIDIA GPU and jnp elsewhere. `"cuda"` or
        `"jnp"` forces one of the two.

    Returns:
      `(features, coords, dropped)`. The coords are in ascending order, with padding (-1) last, and
      `dropped` counts the cells that did not fit.

    Raises:
      TypeError: If an argument has the wrong type or dtype.
      ValueError: If an argument has the wrong shape or value.

    Examples:
      >>> features, coords, _ = from_dense(jnp.array([0.0, 5.0]).reshape(1, 1, 1, 2, 1), capacity=2)
      >>> features.tolist(), coords.tolist()
      ([[5.0], [0.0]], [[0, 0, 0, 1], [-1, -1, -1, -1]])
    """
    op = "from_dense"
    checks.implementation(op, implementation)
    dense, capacity = checks.array(op, "dense", dense), checks.static_int(op, "capacity", capacity)
    if dense.ndim - 2 not in AXES:
        checks.shape(op, "dense", dense, ["B", "Z", "Y", "X", "C"], "or have one axis more or less")
    flat = dense.reshape(_cell_count(op, dense.shape[:-1]), dense.shape[-1])

    cells, dropped = compact((flat != 0).any(1), capacity, implementation)
    faults.overflow(op, "active cells", dropped, capacity, on_overflow)
    coords = jnp.stack(jnp.unravel_index(cells, [max(n, 1) for n in dense.shape[:-1]]), 1)
    coords = jnp.where(cells[:, None] >= 0, coords, -1).astype(jnp.int32)
    return scatter.gather(flat, cells, implementation=implementation), coords, dropped
