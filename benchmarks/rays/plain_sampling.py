"""Marching and proposal sampling as a JAX user would write it without this library."""

import types

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.rays import plain_jax as compositing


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
