"""Compositing each tile's Gaussians from front to back.

The reference cuts the tiles' lists into chunks of equal length, and scans over groups of chunks. So
its time and memory follow the pairs of Gaussian and tile, however unevenly the tiles are filled.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ext._core import segments, sharding
from jax_ext._core.gradients import Differentiable
from jax_ext._core.kernel import Arrays, Kernel, Shapes
from jax_ext.splats._footprints import LEAST_ALPHA, TILE, UNSEEN, Footprints, tile_grid

MOST_ALPHA, LEAST_TRANSMITTANCE = 0.999, 1e-4
CHUNK = 16  # entries of one tile's list
STEPS, FEWEST_CHUNKS, MOST_CHUNKS = 256, 16, 256  # target scan length; chunks in a step

_full_precision = functools.partial(jnp.einsum, precision="highest")


class _Chunks(NamedTuple):
    tile: Array  # [S]; past the last tile for a spare chunk
    ids: Array  # [S, CHUNK], with -1 past the end of the list
    footprints: Array  # [S, CHUNK, 8]
    colors: Array  # [S, CHUNK, C]


def _chunks(footprints: Array, colors: Array, ids: Array, starts: Array) -> _Chunks:
    """With a leading axis of steps."""
    most = len(ids) // CHUNK + min(len(starts) - 1, len(ids))
    each = int(np.clip(most // STEPS, FEWEST_CHUNKS, MOST_CHUNKS))
    numbers = jnp.arange(most + -most % each, dtype=np.int32).reshape(-1, each)
    firsts = jnp.cumulative_sum(-(-jnp.diff(starts) // CHUNK), include_initial=True)
    tile = jnp.searchsorted(firsts, numbers, side="right") - 1
    slots = (starts[tile] + (numbers - firsts[tile]) * CHUNK)[..., None] + np.arange(CHUNK)
    own = jnp.where(slots < starts.at[tile + 1].get(mode="clip")[..., None], ids[slots], -1)
    return _Chunks(tile, own, segments.take(footprints, own), segments.take(colors, own))


def _composite(across: int, carried: Array, last_tile: Array, chunks: _Chunks) -> tuple[Any, Any]:
    """One step. `carried` is the log transmittance of `last_tile`'s pixels after the step before.

    It gives that for its own last tile, and what each chunk adds to the pixels of its tile.
    """
    f, listed = Footprints.of(chunks.footprints[:, None]), chunks.ids[:, None] >= 0
    # NumPy constants here would break the `cond` round this, under vmap inside shard_map.
    row, column = jnp.divmod(jnp.arange(TILE * TILE, dtype=np.int32)[:, None], TILE)
    top, left = jnp.divmod(chunks.tile[:, None, None], across)
    dx = (left * TILE + column).astype(f.x.dtype) + 0.5 - f.x
    dy = (top * TILE + row).astype(f.y.dtype) + 0.5 - f.y
    log_opacity = jnp.where(listed, f.log_opacity, UNSEEN)
    alpha = jnp.exp(log_opacity - ((f.u * dx + f.v * dy) ** 2 + (f.w * dy) ** 2) / 2)
    alpha = jnp.where(alpha < LEAST_ALPHA, 0, jnp.where(alpha > MOST_ALPHA, MOST_ALPHA, alpha))

    # Running sums are products with triangular matrices, which are far faster than scans on a CPU.
    logs = _full_precision("spg,hg->sph", jnp.log(1 - alpha), jnp.tri(CHUNK, dtype=alpha.dtype))
    earlier = jnp.tril(chunks.tile[:, None] == chunks.tile, -1).astype(alpha.dtype)
    entering = _full_precision("st,tp->sp", earlier, logs[..., -1])
    entering += jnp.where(chunks.tile[:, None] == last_tile, carried, 0)
    after = jnp.exp(logs + entering[..., None])
    passes = listed & (after > LEAST_TRANSMITTANCE)
    weights = jnp.where(passes, after * alpha / (1 - alpha), 0)

    depth = f.depth[:, 0, :, None]
    values = jnp.concatenate([chunks.colors, depth, jnp.ones_like(depth)], -1)
    sums = _full_precision("spg,sgc->spc", weights, values), passes.sum(-1, np.int32)
    return entering[-1] + logs[-1, :, -1], sums


def _reference(
    footprints: Array, colors: Array, ids: Array, starts: Array, width: int, height: int, **_: Any
) -> Arrays:
    across, down = tile_grid(width, height)
    steps = _chunks(footprints, colors, ids, starts)
    zeros = lambda *shape, dtype=colors.dtype: sharding.vary_like(jnp.zeros(shape, dtype), colors)
    blank = lambda n: (zeros(n, TILE**2, colors.shape[1] + 2), zeros(n, TILE**2, dtype=np.int32))

    @jax.checkpoint
    def unless_spare(carried: Array, last_tile: Array, chunks: _Chunks) -> tuple[Any, Any]:
        work = lambda: _composite(across, carried, last_tile, chunks)
        skip = lambda: (carried, blank(len(chunks.tile)))
        return jax.lax.cond(chunks.tile[0] < across * down, work, skip)

    def step(state: Any, chunks: _Chunks) -> tuple[Any, None]:
        carried, last_tile, totals = state
        carried, sums = unless_spare(carried, last_tile, chunks)
        totals = jax.tree.map(lambda x, y: x.at[chunks.tile].add(y, mode="drop"), totals, sums)
        return (carried, chunks.tile[-1], totals), None

    def image(tiles: Array) -> Array:
        grid = tiles.reshape(down, across, TILE, TILE, *tiles.shape[2:]).swapaxes(1, 2)
        return grid.reshape(down * TILE, across * TILE, *tiles.shape[2:])[:height, :width]

    start = zeros(TILE**2), steps.tile[0, 0], blank(across * down)
    sums, passed = map(image, jax.lax.scan(step, start, steps)[0][2])
    return dict(
        color=sums[..., :-2], depth=sums[..., -2], transmittance=1 - sums[..., -1], passed=passed
    )


def _shapes(colors: Any, width: int, height: int, **_: Any) -> Shapes:
    plane = (height, width), colors.dtype
    color = (height, width, colors.shape[1]), colors.dtype
    return dict(color=color, depth=plane, transmittance=plane, passed=((height, width), np.int32))


# `passed` counts the entries of its tile's list that each pixel passed before it stopped.
blend = Differentiable(
    Kernel("splat_blend", _shapes, _reference, optional=["depth", "passed"]),
    wrt=["footprints", "colors"],
    saved=["transmittance", "passed"],
)
