"""Listing, for each tile, the Gaussians that reach it, nearest first.

A Gaussian reaches a tile if the ellipse in which its alpha is at least 1 / 255 meets the rectangle
of the tile's pixel centres. Pairs are numbered by depth and then by tile, and those past the
capacity are dropped.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ext._core import sharding
from jax_ext._core.checks import INT32_MAX
from jax_ext._core.kernel import Arrays, Kernel, Shapes
from jax_ext.splats._footprints import LOG_LEAST_ALPHA, TILE, UNSEEN, Footprints, tile_grid

SLACK = 0.01  # in squared standard deviations, against rounding


def _tiles_of(low: Array, high: Array, size: int) -> tuple[Array, Array]:
    """The first tile along an axis whose pixel centres span part of an interval, and how many."""
    low, high = low.clip(min=0.5), high.clip(max=size - 0.5)
    first, last = jnp.ceil((low - (TILE - 0.5)) / TILE), jnp.floor((high - 0.5) / TILE)
    found = jnp.where(low <= high, jnp.stack([first, last + 1 - first]), 0).astype(np.int32)
    return found[0], found[1]


def _squared_radius(f: Footprints) -> Array:
    return 2 * (f.log_opacity - LOG_LEAST_ALPHA) + SLACK


def _rows(f: Footprints, height: int) -> tuple[Array, Array]:
    half = jnp.where(f.log_opacity > UNSEEN, jnp.sqrt(_squared_radius(f)) / f.w, -1)
    return _tiles_of(f.y - half, f.y + half, height)


def _tiles_in_row(f: Footprints, row: Array, width: int, height: int) -> tuple[Array, Array]:
    squared = _squared_radius(f)
    half = jnp.sqrt(squared) / f.w
    low = (row * TILE + 0.5 - f.y).clip(min=-half)
    high = ((row * TILE + TILE).clip(max=height) - 0.5 - f.y).clip(max=half)

    def edge(side: int) -> Array:
        dy = (-side * half * f.v / jnp.hypot(f.v, f.w)).clip(low, high)
        return f.x + (side * jnp.sqrt((squared - (f.w * dy) ** 2).clip(0)) - f.v * dy) / f.u

    return _tiles_of(edge(-1), jnp.where(low <= high, edge(1), -jnp.inf), width)


def _walk(f: Footprints, nth: Array, width: int, height: int) -> tuple[Array, Array]:
    """How many tiles each footprint reaches, and the number of the `nth` of them."""
    first_row, rows = _rows(f, height)

    def step(i: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        count, tile = state
        first, more = _tiles_in_row(f, first_row + i, width, height)
        here = (first_row + i) * tile_grid(width, height)[0] + first + nth - count
        more = jnp.where(i < rows, more, 0)
        return count + more, jnp.where((more > 0) & (nth >= count), here, tile)

    none = sharding.vary_like(jnp.zeros_like(rows), rows)
    return jax.lax.fori_loop(0, rows.max(), step, (none, none))


def _reference(footprints: Array, width: int, height: int, capacity: int) -> Arrays:
    across, down = tile_grid(width, height)
    # One more Gaussian, which reaches no tile, owns the spare slots.
    padded = jnp.pad(footprints, ((0, 1), (0, 0)), constant_values=UNSEEN)
    order = jnp.argsort(Footprints.of(padded).depth).astype(np.int32)
    counts = _walk(Footprints.of(padded), jnp.int32(0), width, height)[0][order]
    saturating = lambda a, b: a + jnp.minimum(b, np.uint32(2**32 - 1) - a)
    ends = jax.lax.associative_scan(saturating, counts.astype(np.uint32))

    slots = jnp.arange(max(capacity, 1), dtype=np.uint32)
    ranks = jnp.searchsorted(ends, slots, side="right").clip(max=len(order) - 1)
    used = slots < jnp.minimum(ends[-1], capacity)
    ids = jnp.where(used, order[ranks], -1)
    nth = (slots - ends[ranks]).astype(np.int32) + counts[ranks]
    tiles = jnp.where(used, _walk(Footprints.of(padded[ids]), nth, width, height)[1], across * down)
    tiles, ids = jax.lax.sort_key_val(tiles, ids)
    starts = jnp.searchsorted(tiles, jnp.arange(across * down + 1, dtype=np.int32))
    dropped = (jnp.maximum(ends[-1], capacity) - capacity).clip(max=INT32_MAX)
    return dict(ids=ids, starts=starts, dropped=dropped)


def _shapes(footprints: Any, width: int, height: int, capacity: int) -> Shapes:
    across, down = tile_grid(width, height)
    # An empty result would send a call that only counts to the reference.
    sizes = dict(ids=(max(capacity, 1),), starts=(across * down + 1,), dropped=())
    return {name: (shape, np.int32) for name, shape in sizes.items()}


bin_by_tile = Kernel("splat_bin", _shapes, _reference)
