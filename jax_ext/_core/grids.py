"""Measuring points in the cells of a regular grid, for `bev.to_cells` and `sparse.voxelize`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ext._core import _jax


def require_positive(op: str, name: str, size: Any) -> None:
    """Refuse a cell size that is known, and is not positive. Other checks name a wrong type."""
    if _jax.is_traced(size) or (x := np.asarray(size)).dtype.kind in "OSU":
        return
    if not (x > 0).all():
        raise ValueError(f"{op}: {name} is {size}, but must be positive")


def from_corner(points: Any, lower: Any) -> dict[str, Any]:
    """64-bit `points` on the host as offsets from `lower`, with a `lower` of 0; else nothing.

    In map coordinates, millions of metres from the origin, float32 has steps of half a metre. So
    the corner must be subtracted before JAX rounds the points.
    """
    if isinstance(points, jax.Array) or _jax.is_traced([points, lower]):
        return {}
    xyz, corner = np.asarray(points), np.asarray(lower)
    fitting = xyz.shape[-1:] == (3,) and corner.shape in ((), (3,)) and corner.dtype.kind in "iuf"
    if not fitting or xyz.dtype not in (np.float64, np.int64):
        return {}
    with np.errstate(invalid="ignore"):
        return dict(points=xyz - corner.astype(np.float64), lower=0.0)


def in_cells(offsets: Array, size: Array) -> Array:
    """`offsets / size` of float32 or float64, correctly rounded, so that `floor` finds the cell.

    XLA turns a division by a constant into a product with its reciprocal, and a GPU's float32
    division is approximate. Either can move a point that lies on a face into the cell below.
    """
    offsets, size = jax.lax.stop_gradient((offsets, size))
    if offsets.dtype == np.float64:
        return offsets / jax.lax.optimization_barrier(jnp.broadcast_to(size, offsets.shape))
    # In float64 the product is near enough to round to the true float32 quotient.
    with jax.enable_x64():
        return (offsets.astype(np.float64) * (1 / size.astype(np.float64))).astype(np.float32)
