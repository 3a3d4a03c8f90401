"""Halving and doubling the last two axes with the 1-4-6-4-1 filter, in jnp.

Neither divides by the taps' total, so that integers stay exact.
"""

import jax.numpy as jnp
from jax import Array, lax

HALVED_TOTAL = 256
DOUBLED_TOTAL = 64


def level_shapes(shape: tuple[int, ...], levels: int) -> list[tuple[int, ...]]:
    """The sizes of an image and of its `levels` halvings."""
    return [tuple(-(-side >> level) for side in shape) for level in range(levels + 1)]


def _pad(x: Array, axis: int, reach: int, mode: str) -> Array:
    return jnp.pad(x, [(reach, reach) if a == axis else (0, 0) for a in range(x.ndim)], mode)


def _halve_axis(x: Array, axis: int, mode: str) -> Array:
    padded, size = _pad(x, axis, 2, mode), x.shape[axis]
    a, b, c, d, e = (lax.slice_in_dim(padded, i, i + size, 2, axis) for i in range(5))
    return a + e + 4 * (b + d) + 6 * c


def _double_axis(x: Array, axis: int, size: int, mode: str) -> Array:
    padded, count = _pad(x, axis, 1, mode), x.shape[axis]
    before, after = (lax.slice_in_dim(padded, i, i + count, 1, axis) for i in (0, 2))
    pairs = jnp.stack([before + 6 * x + after, 4 * (x + after)], axis + 1)
    return lax.slice_in_dim(lax.collapse(pairs, axis, axis + 2), 0, size, 1, axis)


def halve(x: Array, wrap: bool = False) -> Array:
    """The filtered even rows and columns. Beyond the edges lie zeros, unless the columns wrap."""
    x = _halve_axis(x, x.ndim - 2, "constant")
    return _halve_axis(x, x.ndim - 1, "wrap" if wrap else "constant")


def double(x: Array, shape: tuple[int, ...], edges: str, wrap: bool = False) -> Array:
    """`x` interpolated to the `shape` that it was halved from. `edges` is a mode of `jnp.pad`."""
    x = _double_axis(x, x.ndim - 1, shape[-1], "wrap" if wrap else edges)
    return _double_axis(x, x.ndim - 2, shape[-2], edges)
