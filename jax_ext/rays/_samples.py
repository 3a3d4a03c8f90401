"""The packed samples that `march` makes, and pruning them."""

import functools
from typing import Annotated, NamedTuple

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
    """The result of `march` and `compact`: samples in ray order, padded to a fixed capacity.

    Padding repeats the position and direction of a real sample, so that a network's output stays
    finite there.

    Attributes:
      ts: the midpoint of each step, or 0 for padding.
      deltas: the width of each step, or 0 for padding.
      ray_ids: the ray of each sample as int32, or -1 for padding.
      valid: false for padding.
      positions: `origin + t * direction` for each sample.
      directions: the direction of each sample's ray, not normalised.
      packing: where each ray's samples lie, to pass to `render` and the other compositing ops.
      complete: false for a ray that lost samples. Leave such rays out of a loss.
      dropped: the number of samples that did not fit the capacity, as int32.
    """

    ts: Annotated[Array, "capacity"]
    deltas: Annotated[Array, "capacity"]
    ray_ids: Annotated[Array, "capacity"]
    valid: Annotated[Array, "capacity"]
    positions: Annotated[Array, "capacity 3"]
    directions: Annotated[Array, "capacity 3"]
    packing: Packing
    complete: Annotated[Array, "rays"]
    dropped: Annotated[Array, ""]


@operation("samples", "keep")
def compact(
    samples: Samples,
    keep: Annotated[ArrayLike, "old_capacity"],
    *,
    capacity: int,
    on_overflow: OnOverflow = "warn",
) -> Samples:
    """Moves the chosen samples into a buffer of a new size, keeping their order.

    Use it to drop the samples that a first pass without gradients shows to be hidden or empty. The
    op is plain jnp, and gradients pass through it.

    Args:
      samples: the result of `march` or `compact`.
      keep: true for each sample to keep. Padding is never kept.
      capacity: the length of the new buffers; static. On overflow the last rays lose samples.
      on_overflow: "warn" reports dropped samples, as a warning outside `jit` and as an error under
        `checkify`. "ignore" does not.

    Returns:
      The kept samples. A ray that was incomplete stays incomplete, but `dropped` counts only what
      this call lost.

    Raises:
      TypeError: if `samples` is not a `Samples`, `keep` is not boolean, or `capacity` is not
        static.
      ValueError: if `keep` does not have the shape of `samples.ts`, or an option is invalid.

    Examples:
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
