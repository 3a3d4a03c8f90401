"""Rendering whole frames in fixed memory, with rays that stop once they are opaque.

Marching is cheap and the field is not. So an outer loop marches as many rays as a large buffer of
steps holds. An inner loop then gives the field a few steps of every ray that is still lit, until
none is.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jax_ext._core import _jax, checks, faults, sharding
from jax_ext._core.checks import Implementation, OnOverflow
from jax_ext._core.containers import container
from jax_ext._core.kernel import Arrays
from jax_ext.rays._accumulate import accumulate
from jax_ext.rays._march import MOST_STEPS, check_steps, march_kernel, march_operands
from jax_ext.rays._occupancy import OccupancyGrid
from jax_ext.rays._packing import Packing
from jax_ext.rays._render import weights_from_density
from jax_ext.rays._tiled import broadcast

Field = Callable[[Array, Array], tuple[Array, Array]]

_MARCHED_PER_SAMPLE = 16  # steps in the outer loop's buffer, for each sample that the field takes
_MOST_CAPACITY = 2**26
_QUOTAS = (2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 128, 512, 4096)  # steps of one ray in one turn
_PER_RAY = (
    "origins",
    "directions",
    "start",
    "steps",
    "even_steps",
    "grid_origins",
    "grid_directions",
)


@container
class Traced(NamedTuple):
    """What `trace` returns. The fields mean what they do in `Rendering`.

    Attributes:
      color: `[..., C]`.
      opacity: `[...]`.
      depth: `[...]`, not divided by the opacity.
    """

    color: Array
    opacity: Array
    depth: Array


def _share_out(waiting: Array, capacity: int) -> Packing:
    """The steps that each ray gets in one turn: the largest equal quota that fits them all."""
    quota = jnp.int32(_QUOTAS[0])
    for larger in _QUOTAS[1:]:
        quota = jnp.where(jnp.minimum(waiting, larger).sum() <= capacity, larger, quota)
    wanted = jnp.minimum(waiting, quota)
    ends = jnp.cumsum(wanted, dtype=np.int32)
    starts = jnp.minimum(ends - wanted, capacity)
    return Packing(starts, jnp.minimum(ends, capacity) - starts)


def _composite(
    field: Field,
    rays: Arrays,
    marched: Arrays,
    totals: Array,
    capacity: int,
    threshold: float,
    implementation: Implementation,
) -> Array:
    """The inner loop. `totals` is `[R, C + 2]`: colour, opacity and depth, all 0 at first."""
    last = marched["starts"] + marched["counts"]

    def turn(state: tuple[Array, Array]) -> tuple[Array, Array]:
        cursors, totals = state
        packing = _share_out(last - cursors, capacity)
        heads = jnp.where(packing.counts > 0, packing.starts, capacity)
        ids = jnp.arange(len(heads), dtype=np.int32)
        ray = lax.cummax(jnp.zeros(capacity, np.int32).at[heads].set(ids, mode="drop"))
        # Padding repeats the last sample, so that the field sees only real positions.
        used = packing.starts[-1] + packing.counts[-1]
        step = (cursors - packing.starts)[ray] + jnp.arange(capacity, dtype=np.int32).clip(
            max=used - 1
        )
        ts, deltas, directions = (
            marched["ts"][step],
            marched["deltas"][step],
            rays["directions"][ray],
        )
        found = field(rays["origins"][ray] + ts[:, None] * directions, directions)
        sigmas, colors = (lax.stop_gradient(x).astype(ts.dtype) for x in found)

        path: dict[str, Any] = dict(packing=packing, implementation=implementation)
        weights, light = weights_from_density(sigmas, deltas, **path)
        entering = (1 - totals[:, -2])[ray]
        weights = jnp.where(entering * light < threshold, 0, entering * weights)
        totals += accumulate(weights, jnp.column_stack([colors, jnp.ones_like(ts), ts]), **path)
        return jnp.where(1 - totals[:, -2] < threshold, last, cursors + packing.counts), totals

    return lax.while_loop(lambda s: (s[0] < last).any(), turn, (marched["starts"], totals))[1]


def _channels(op: str, field: Field, capacity: int, like: Array) -> int:
    points = lambda: sharding.vary_like(jnp.zeros((capacity, 3), like.dtype), like)
    found = jax.eval_shape(lambda: field(points(), points()))
    if not isinstance(found, tuple | list) or len(found) != 2:
        raise TypeError(f"{op}: field must return a pair, (sigmas, colors)")
    checks.shape(op, "the field's sigmas", found[0], [capacity], "(one for each position)")
    checks.shape(op, "the field's colors", found[1], [capacity, "C"])
    return found[1].shape[1]


@_jax.standard_promotion()
def trace(
    field: Field,
    origins: ArrayLike,
    directions: ArrayLike,
    grid: OccupancyGrid,
    *,
    step_size: ArrayLike,
    capacity: int,
    min_transmittance: float = 1e-4,
    background: ArrayLike | None = None,
    near: ArrayLike = 0.0,
    far: ArrayLike = math.inf,
    cone_angle: ArrayLike = 0.0,
    max_steps: int = 65536,
    on_overflow: OnOverflow = "warn",
    implementation: Implementation = None,
) -> Traced:
    """What `march` and `render` give, for any number of rays, without the samples that are hidden.

    It is a loop on the device, which no number of samples can overflow. Call it under `jit`, with
    the field's parameters as arguments: outside `jit`, each call compiles anew. It has no gradient.

    Args:
      field: from positions and directions, each `[capacity, 3]`, to `(sigmas, colors)`, which are
        `[capacity]` and `[capacity, C]`.
      origins, directions: `[..., 3]`, such as a whole image. They broadcast.
      grid, step_size, cone_angle, max_steps: as for `march`.
      capacity: static; how many samples the field gets at once. About 2**20 suits a GPU, and 2**14
        a CPU. Beside the field's own memory, each costs about 300 bytes.
      min_transmittance: static; a ray stops at the first sample that less light reaches.
      background: broadcasts to `[..., C]`; black by default.
      near, far: single numbers or `[...]`.
      on_overflow: "warn" reports rays that `max_steps` cuts short, as a warning outside `jit` and
        an error under `checkify`; or "ignore".
      implementation: "cuda", "jnp", or None for the best that the platform has.

    >>> grid = OccupancyGrid.create(-1, 1, resolution=4)
    >>> floor = lambda x, _: (1e3 * (x[:, 2] < 0), jnp.ones_like(x))
    >>> out = trace(floor, [[0.0, 0, 3]], [[0.0, 0, -1]], grid, step_size=0.5, capacity=8)
    >>> out.color.tolist(), out.depth.tolist()
    ([[1.0, 1.0, 1.0]], [3.25])
    """
    op = "trace"
    checks.implementation(op, implementation)
    capacity = checks.static_int(op, "capacity", capacity, 1, _MOST_CAPACITY)
    threshold = checks.static_float(op, "min_transmittance", min_transmittance)
    if not 0 <= threshold <= 1:
        raise ValueError(f"{op}: min_transmittance is {threshold}, but must be from 0 to 1")
    origins, directions = checks.floats(op, origins=origins, directions=directions)
    if found := checks.symbolic_shape(dict(origins=origins, directions=directions)):
        raise ValueError(f"{op}: {found}, but its sizes must be static")
    checks.shape(op, "origins", origins, [..., 3])
    checks.shape(op, "directions", directions, [..., 3])
    like = "origins" if origins.size > directions.size else "directions"
    shape = (origins if like == "origins" else directions).shape[:-1]
    count = checks.static_int(op, "the number of rays", math.prod(shape), 0, 2**31 - 2**27)

    def flat(name: str, x: Any, *row: int) -> Array:
        return broadcast(op, name, checks.array(op, name, x), (*shape, *row), like).reshape(
            count, *row
        )

    operands, cut = march_operands(
        op,
        flat("origins", origins, 3),
        flat("directions", directions, 3),
        grid,
        step_size=step_size,
        near=flat("near", near),
        far=flat("far", far),
        max_steps=max_steps,
        **check_steps(op, step_size, cone_angle),
    )
    message = f"{{count}} rays have more than max_steps={max_steps} steps, and were cut short"
    faults.warn_if(op, cut.sum(dtype=np.int32), on_overflow, message)
    start = operands["start"]
    width = _channels(op, field, capacity, start) + 2
    # The loops start from a zero that has every batch axis of the rays and the grid, as sharded.
    zero = 0 * (operands["steps"][:1].sum(dtype=np.int32) + operands["mask"][0, 0, 0, 0])
    zeros = lambda *size: jnp.zeros(size, start.dtype) + zero.astype(start.dtype)
    # The buffer holds more than any one ray, so every round finishes at least one.
    buffer = max(_MARCHED_PER_SAMPLE * capacity, min(max_steps, MOST_STEPS) + 1)
    chunk = min(count, capacity)
    ids = jnp.arange(chunk, dtype=np.int32)

    def render_chunk(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        done, tried, totals = state
        first = jnp.minimum(done, count - chunk)
        window = lambda x: lax.dynamic_slice_in_dim(x, first, chunk)
        rays = {name: window(x) if name in _PER_RAY else x for name, x in operands.items()}
        new = (first + ids >= done) & (first + ids - done < tried)
        rays["steps"] = jnp.where(new, rays["steps"], 0)
        wanted = ["starts", "counts", "fits", "ts", "deltas"]
        marched = march_kernel(rays, capacity=buffer, outputs=wanted, implementation=implementation)
        whole = new & (ids < jnp.where(marched["fits"], chunk, ids).min())
        marched["counts"] = jnp.where(whole, marched["counts"], 0)
        found = _composite(
            field, rays, marched, zeros(chunk, width), capacity, threshold, implementation
        )
        totals = lax.dynamic_update_slice_in_dim(totals, window(totals) + found, first, 0)
        # Where the rays overflow the buffer, counting the steps of a whole chunk would be wasted.
        finished = whole.sum(dtype=np.int32)
        return done + finished, jnp.where(marched["fits"].all(), chunk, 2 * finished), totals

    totals = zeros(count, width)
    if count:
        state = zero, zero + chunk, totals
        totals = lax.while_loop(lambda state: state[0] < count, render_chunk, state)[2]
    totals = totals.reshape(*shape, width)
    color, opacity, depth = totals[..., :-2], totals[..., -2], totals[..., -1]
    if background is not None:
        behind = checks.array(op, "background", background).astype(color.dtype)
        behind = broadcast(op, "background", behind, color.shape, "the rays' colours")
        color += (1 - opacity)[..., None] * behind
    return lax.stop_gradient(Traced(color, opacity, depth))
