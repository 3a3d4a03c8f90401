"""The radiance-field pipeline as a JAX user would write it without this library."""

import itertools
import math
import types

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.rays import plain_jax as compositing


def _rows(vertex, resolution, size):
    x, y, z = vertex
    side = resolution + 1
    hashed = (x ^ y * np.uint32(2654435761) ^ z * np.uint32(805459861)) % size
    return jnp.where(np.float64(side) ** 3 <= size, x + side * (y + side * z), hashed).astype(int)


def _cell(positions, resolution):
    scaled = positions.clip(0, 1) * resolution
    low = jnp.minimum(jnp.floor(scaled), resolution - 1)
    return low.astype(np.uint32), scaled - low


def hash_by_level(table, positions, resolutions):
    """One gather of all eight corners for each level."""
    corners = np.array(list(itertools.product((0, 1), repeat=3)), np.uint32)[:, ::-1]
    encoded = []
    for level, resolution in zip(table, resolutions, strict=True):
        low, fraction = _cell(positions[:, None], resolution)
        rows = _rows(jnp.moveaxis(low + corners, -1, 0), resolution, len(level))
        weights = jnp.where(corners, fraction, 1 - fraction).prod(-1, keepdims=True)
        encoded.append((weights * level.at[rows].get(mode="promise_in_bounds")).sum(1))
    return jnp.hstack(encoded)


def hash_by_corner(table, positions, resolutions):
    """One gather of all levels for each corner, level-major so that a level stays in cache."""
    levels, size, features = table.shape
    resolution = np.array(resolutions, np.uint32)[:, None]
    low, fraction = _cell(positions.T[:, None], resolution.astype(np.float32))
    flat, encoded = table.reshape(-1, features), 0
    for corner in itertools.product((0, 1), repeat=3):
        rows = _rows([x + np.uint32(c) for x, c in zip(low, corner, strict=True)], resolution, size)
        weights = math.prod(f if c else 1 - f for f, c in zip(fraction, corner, strict=True))
        rows += size * np.arange(levels)[:, None]
        encoded += weights[..., None] * flat.at[rows].get(mode="promise_in_bounds")
    return encoded.transpose(1, 0, 2).reshape(len(positions), -1)


def march(origins, directions, grid, *, step_size, capacity, most_steps, near=0.0, key=None, **_):
    """Tests `most_steps` steps of every ray against a grid of one level, and packs those kept."""
    mask = grid.mask.reshape(grid.resolution)
    planes = (jnp.stack([grid.lower, grid.upper])[:, None] - origins) / directions
    start, end = jnp.maximum(planes.min(0).max(-1), near), planes.max(0).min(-1)
    if key is not None:
        start += step_size * jax.random.uniform(key, start.shape)
    ts = start[:, None] + (jnp.arange(most_steps) + 0.5) * step_size
    scale = np.array(mask.shape) / (grid.upper - grid.lower)
    first, speed = (origins - grid.lower) * scale, directions * scale
    cells = tuple((first[:, [k]] + ts * speed[:, [k]]).astype(int) for k in range(3))
    kept = mask.at[cells].get(mode="clip", wrap_negative_indices=False) & (ts <= end[:, None])

    # Two searches for each sample are quicker than jnp.nonzero's scatter of every step.
    ranks = jnp.cumsum(kept, 1, dtype=np.int16)
    counts = ranks[:, -1].astype(int)
    ends, slots = jnp.cumsum(counts), jnp.arange(capacity)
    ray_ids = jnp.searchsorted(ends[:-1], slots, side="right", method="scan_unrolled")
    rank, index = slots - (ends - counts)[ray_ids], jnp.zeros(capacity, int)
    for bit in reversed(range((most_steps - 1).bit_length())):
        probe = jnp.minimum(index + (1 << bit), most_steps)
        index = jnp.where(ranks[ray_ids, probe - 1] <= rank, probe, index)
    ts = start[ray_ids] + (index + 0.5) * step_size
    return types.SimpleNamespace(
        ts=ts,
        deltas=jnp.where(slots < ends[-1], step_size, 0),
        positions=origins[ray_ids] + ts[:, None] * directions[ray_ids],
        directions=directions[ray_ids],
        packing=(jnp.minimum(ends - counts, capacity), ray_ids),
        complete=(ends <= capacity) | (counts == 0),
    )


def render(sigmas, colors, deltas, ts, packing, *, background, **_):
    scan = compositing.scan_and_total_by_cumsum
    color, opacity, depth, distortion = compositing.render(
        scan, sigmas, colors, deltas, ts, *packing
    )
    color += (1 - opacity[:, None]) * background
    return types.SimpleNamespace(color=color, opacity=opacity, depth=depth, distortion=distortion)


def _ranks(ascending, values):
    # The quadratic "compare_all" takes XLA more than five minutes to compile for a GPU.
    search = lambda a, v: jnp.searchsorted(a, v, side="right", method="scan_unrolled")
    return jax.vmap(search)(ascending, values)


def importance_sample(num_samples, edges, weights):
    sums = jnp.cumulative_sum(weights, axis=1, include_initial=True)
    targets = (jnp.arange(num_samples) + 0.5) / num_samples * sums[:, -1:]
    bins = _ranks(sums[:, 1:-1], targets)
    at = lambda x, shift: jnp.take_along_axis(x, bins + shift, 1, mode="promise_in_bounds")
    within = (targets - at(sums, 0)) / (at(sums, 1) - at(sums, 0))
    q = at(edges, 0) + within * (at(edges, 1) - at(edges, 0))
    middles = (q[:, 1:] + q[:, :-1]) / 2
    first = jnp.maximum(2 * q[:, :1] - middles[:, :1], edges[:, :1])
    return jnp.hstack([first, middles, jnp.minimum(2 * q[:, -1:] - middles[:, -1:], edges[:, -1:])])


def interlevel_loss(proposal_weights, proposal_edges, weights, edges):
    sums = jnp.cumulative_sum(proposal_weights, axis=1, include_initial=True)
    passed = _ranks(proposal_edges, edges)
    at = lambda index: jnp.take_along_axis(sums, index, 1, mode="clip")
    bound = at(passed[:, 1:]) - at(jnp.maximum(passed[:, :-1] - 1, 0))
    return (jnp.maximum(weights - bound, 0) ** 2 / (weights + 2.0**-23)).sum(1)
