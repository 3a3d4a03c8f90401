"""The packed samples that `march` makes, and pruning them."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_ext._core import checks, faults
from jax_ext._core.checks import OnOverflow
from jax_ext._core.containers import container
from jax_ext._core.operation import operation
from jax_ext.rays._packing import Packing


@container
class Samples(NamedTuple):
    """The samples of `R` rays, back to back in ray order, then padding up to the capacity.

    Padding has ray id -1, and `ts` and `deltas` of 0. It repeats a real position and direction, so
    that a network fed with it stays finite.

    Attributes:
      ts, deltas: `[capacity]`, the midpoints and widths of the steps.
      ray_ids: int32 `[capacity]`.
      valid: bool `[capacity]`, false for padding.
      positions, directions: `[capacity, 3]`. Directions are the rays' own, not normalised.
      packing: where each ray's samples lie, for `render` and the scans.
      complete: bool `[R]`, false for a ray that was cut short. Leave those out of a loss.
      dropped: int32, how many samples did not fit the capacity.
    """

    ts: Array
    deltas: Array
    ray_ids: Array
    valid: Array
    positions: Array
    directions: Array
    packing: Packing
    complete: Array
    dropped: Array


@operation("samples", "keep")
def compact(
    samples: Samples, keep: ArrayLike, *, capacity: int, on_overflow: OnOverflow = "warn"
) -> Samples:
    """The samples where `keep` is true, in their order, in a buffer of a new size.

    Use it to drop what a cheap first pass shows to be hidden or empty. Padding is never kept.
    Overflow cuts the last rays, as in `march`. A ray that was incomplete stays so, but `dropped`
    counts only what this call lost. This is plain jnp, and gradients pass through it.

    Args:
      samples: from `march` or `compact`.
      keep: bool, like `samples.ts`.
      capacity: static; the length of the new buffers.
      on_overflow: "warn" warns outside `jit` and is an error under `checkify`; or "ignore".

    >>> from jax_ext.rays import OccupancyGrid, march
    >>> grid = OccupancyGrid.create(0, 1, resolution=1)
    >>> samples = march([[0.0, 0, 0]], [[1.0, 0, 0]], grid, step_size=0.25, capacity=8)
    >>> print(compact(samples, samples.ts > 0.5, capacity=3).ts)
    [0.625 0.875 0.   ]
    """
    op = "compact"
    if not isinstance(samples, Samples):
        raise TypeError(f"{op}: samples is a {type(samples).__name__}, but must be Samples")
    capacity = checks.static_int(op, "capacity", capacity)
    keep = checks.array(op, "keep", keep)
    if keep.dtype != bool:
        raise TypeError(f"{op}: keep has dtype {keep.dtype}, but must be bool")
    checks.shape(op, "samples.ts", samples.ts, ["N"], "(use vmap for a batch)")
    checks.shape(op, "keep", keep, samples.ts.shape, "like samples.ts")

    kept = _compact(samples, keep, capacity)
    faults.overflow(op, "samples", kept.dropped, capacity, on_overflow)
    return kept


@functools.partial(jax.jit, static_argnames="capacity")
def _compact(samples: Samples, keep: Array, capacity: int) -> Samples:
    keep &= samples.valid
    kept_before = jnp.cumulative_sum(keep, dtype=np.int32, include_initial=True)
    runs, total = samples.packing, kept_before[-1]
    starts, ends = kept_before[runs.starts], kept_before[runs.starts + runs.counts]
    counts = jnp.minimum(ends, capacity) - jnp.minimum(starts, capacity)

    # Padding reads the first sample that is kept, or else whatever is first.
    places, first = jnp.arange(keep.size, dtype=np.int32), jnp.argmax(keep) if keep.size else 0
    targets = jnp.where(keep, kept_before[:-1], capacity)
    sources = jnp.full(capacity, first, np.int32).at[targets].set(places, mode="drop")
    valid = jnp.arange(capacity) < total

    def take(x: Array) -> Array:
        if keep.size == 0:
            return jnp.ones((capacity, *x.shape[1:]), x.dtype)
        # Masking gives `x` any batch axis of `keep`, which a gather needs under explicit sharding.
        return jnp.where(keep | (places == first), x.T, 0).T[sources]

    def repeating(x: Array) -> Array:
        return jnp.where(valid[:, None], x, jax.lax.stop_gradient(x))

    return Samples(
        ts=jnp.where(valid, take(samples.ts), 0),
        deltas=jnp.where(valid, take(samples.deltas), 0),
        ray_ids=jnp.where(valid, take(samples.ray_ids), -1),
        valid=valid,
        positions=repeating(take(samples.positions)),
        directions=repeating(take(samples.directions)),
        packing=Packing(jnp.minimum(starts, capacity), counts),
        complete=samples.complete & (counts == ends - starts),
        dropped=jnp.maximum(total - capacity, 0),
    )
