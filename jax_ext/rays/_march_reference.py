"""Marching in jnp: what runs where there is no CUDA.

The steps of all rays are cut into runs of 32, and a loop tests a block of runs at a time, so time
follows the steps really taken and memory follows the capacity. Each run that keeps a step writes a
record, with a bit for each step, at the slot of its first sample. Each sample then finds its ray
and its step from the last record at or before its own slot.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ext._core import checks, sharding
from jax_ext._core.kernel import Arrays

RUN = 32
_RUNS_PER_RAY = 4  # in one turn of the loop
_MOST_RUNS = 2**13


def reference(mask: Array, capacity: int, **schedules: Array) -> Arrays:
    """The `march` kernel. All operands but the mask start with an axis of marches."""
    one = functools.partial(_march, jnp.asarray(mask), capacity)
    if schedules["steps"].shape[0] == 1:  # a loop under vmap copies its buffers in every turn
        return jax.tree.map(lambda y: y[None], one({name: x[0] for name, x in schedules.items()}))
    return jax.vmap(one)(schedules)


def _step(schedule: Arrays, rays: Array, index: Array) -> tuple[Array, Array]:
    """The midpoints and widths of numbered steps."""
    start, size = schedule["start"][rays], schedule["step_size"]
    k = index.astype(start.dtype)
    middle = start + (k + 0.5) * size
    if "even_steps" not in schedule:
        return middle, jnp.broadcast_to(size, middle.shape)
    even, cone = schedule["even_steps"][rays], schedule["cone_angle"]
    edge = (start + even * size) * jnp.exp((k - even) * jnp.log1p(cone))
    is_even = k < even
    return jnp.where(is_even, middle, edge * (1 + cone / 2)), jnp.where(is_even, size, edge * cone)


def _occupied(mask: Array, point: list[Array]) -> Array:
    """The mask at points whose coordinates run from -1 to 1 across level 0."""
    reach = functools.reduce(jnp.maximum, map(jnp.abs, point))
    cell: Any = 0
    shrink: Any = 1.0
    for level in range(len(mask) - 1):
        beyond = reach > 2.0**level
        cell, shrink = cell + beyond.astype(np.int32), jnp.where(beyond, shrink / 2, shrink)
    for x, size in zip(point, mask.shape[1:], strict=True):
        index = (x * shrink * (size / 2) + size / 2).clip(0, size).astype(np.int32)
        cell = cell * size + jnp.minimum(index, size - 1)
    return mask.ravel().at[cell].get(mode="clip", wrap_negative_indices=False)


class _Found(NamedTuple):
    runs: Array  # how many have been tested
    stored: Array
    dropped: Array
    counts: Array  # [R, 2]: each ray's samples that were stored, and that were dropped
    records: Array  # [capacity, 3]: a run's ray, first step and bits


def _test_steps(mask: Array, capacity: int, schedule: Arrays) -> _Found:
    steps = schedule["steps"]
    runs = -(-steps // RUN)
    ends = jnp.cumsum(runs, dtype=np.int32)
    block, lanes = min(_RUNS_PER_RAY * len(steps), _MOST_RUNS), np.arange(RUN, dtype=np.int32)

    def test_block(so_far: _Found) -> _Found:
        run = so_far.runs + jnp.arange(block, dtype=np.int32)
        ray = jnp.searchsorted(ends[:-1], run, side="right").astype(np.int32)
        first = (run - (ends - runs)[ray]) * RUN
        rays, index = ray[:, None], first[:, None] + lanes
        t, _ = _step(schedule, rays, index)
        origins, directions = schedule["grid_origins"], schedule["grid_directions"]
        point = [origins[rays, axis] + t * directions[rays, axis] for axis in range(3)]
        kept = _occupied(mask, point) & (index < steps[rays])
        bits = jnp.where(kept, np.int32(1) << lanes, 0).sum(1, dtype=np.int32)
        wanted = lax.population_count(bits)
        before = jnp.cumsum(wanted, dtype=np.int32) - wanted
        stored = (capacity - so_far.stored - before).clip(0, wanted)
        place = jnp.where(stored > 0, so_far.stored + before, capacity)
        dropped = (wanted - stored).sum(dtype=np.int32)
        return _Found(
            runs=so_far.runs + block,
            stored=so_far.stored + stored.sum(dtype=np.int32),
            dropped=so_far.dropped + jnp.minimum(dropped, checks.INT32_MAX - so_far.dropped),
            counts=so_far.counts.at[ray].add(jnp.stack([stored, wanted - stored], 1)),
            records=so_far.records.at[place].set(jnp.stack([ray, first, bits], 1), mode="drop"),
        )

    shapes = [(), (), (), (len(steps), 2), (capacity, 3)]
    nothing = _Found(*(sharding.vary_like(jnp.zeros(s, np.int32), steps) for s in shapes))
    return lax.while_loop(lambda so_far: so_far.runs < ends[-1], test_block, nothing)


def _nth_set_bit(bits: Array, n: Array) -> Array:
    place = jnp.zeros_like(n)
    for width in (16, 8, 4, 2, 1):
        below = lax.population_count(bits & ((1 << (place + width)) - 1))
        place = jnp.where(below <= n, place + width, place)
    return place


def _march(mask: Array, capacity: int, schedule: Arrays) -> Arrays:
    ray_count = len(schedule["steps"])
    if ray_count == 0:  # the gathers below need a ray to read
        schedule = {
            n: jnp.zeros((1, *x.shape[1:]), x.dtype) if x.shape[:1] == (0,) else x
            for n, x in schedule.items()
        }
    found = _test_steps(mask, capacity, schedule)
    (counts, lost), records = found.counts[:ray_count].T, found.records
    slot = jnp.arange(capacity, dtype=np.int32)
    valid = slot < found.stored
    slot = jnp.where(valid, slot, 0)  # padding repeats the first sample
    record_slot = lax.cummax(jnp.where(records[:, 2] != 0, slot, 0))[slot]
    ray, first, bits = records[record_slot].T
    ts, deltas = _step(schedule, ray, first + _nth_set_bit(bits, slot - record_slot))
    directions = schedule["directions"][ray]
    positions = schedule["origins"][ray] + ts[:, None] * directions
    return dict(
        starts=jnp.cumsum(counts) - counts,
        counts=counts,
        fits=lost == 0,
        dropped=found.dropped,
        ts=jnp.where(valid, ts, 0),
        deltas=jnp.where(valid, deltas, 0),
        ray_ids=jnp.where(valid, ray, -1),
        valid=valid,
        positions=jnp.where(found.stored > 0, positions, schedule["centre"]),
        sample_directions=jnp.where(found.stored > 0, directions, np.array([0, 0, 1], ts.dtype)),
    )
