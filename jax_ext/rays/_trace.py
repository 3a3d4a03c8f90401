"""Rendering whole frames in fixed memory, with rays that stop once they are opaque.

Marching is cheap and the field is not. So an outer loop marches as many rays as a large buffer of
steps holds. An inner loop then gives the field a few steps of every ray that is not yet opaque,
until none is left. One iteration of the inner loop is called a turn.
"""

import math
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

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
from jax_ext.rays._render import checked_threshold, weights_from_density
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
    """The result of `trace`.

    Attributes:
      color: the colour of each ray, including the background.
      opacity: the sum of each ray's weights.
      depth: `sum(weights * ts)` for each ray. Divide it by `opacity` for the expected depth.
    """

    color: Annotated[Array, "*rays channels"]
    opacity: Annotated[Array, "*rays"]
    depth: Annotated[Array, "*rays"]


def _allot_steps(waiting: Array, capacity: int) -> Packing:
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
        packing = _allot_steps(last - cursors, capacity)
        heads = jnp.where(packing.counts > 0, packing.starts, capacity)
        ids = jnp.arange(len(heads), dtype=np.int32)
        ray = lax.cummax(jnp.zeros(capacity, np.int32).at[heads].set(ids, mode="drop"))
        # Padding repeats the last sample, so that the field sees only real positions.
        used = packing.starts[-1] + packing.counts[-1]
        slots = jnp.arange(capacity, dtype=np.int32).clip(max=used - 1)
        step = (cursors - packing.starts)[ray] + slots
        ts, deltas = marched["ts"][step], marched["deltas"][step]
        directions = rays["directions"][ray]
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
    origins: Annotated[ArrayLike, "*#rays 3"],
    directions: Annotated[ArrayLike, "*#rays 3"],
    grid: OccupancyGrid,
    *,
    step_size: Annotated[ArrayLike, ""],
    capacity: int,
    min_transmittance: float = 1e-4,
    background: Annotated[ArrayLike, "*#rays #channels"] | None = None,
    near: Annotated[ArrayLike, "*#rays"] = 0.0,
    far: Annotated[ArrayLike, "*#rays"] = math.inf,
    cone_angle: Annotated[ArrayLike, ""] = 0.0,
    max_steps: int = 65536,
    on_overflow: OnOverflow = "warn",
    implementation: Implementation = None,
) -> Traced:
    """Renders any number of rays in fixed memory, and stops each ray once it is opaque.

    The result equals that of `march` followed by `render`, but the field is evaluated at few of the
    hidden samples, and no number of samples can overflow. The op is a loop on the device, and has
    no gradient. Call it under `jit`, with the field's parameters as arguments of the jitted
    function: outside `jit`, every call compiles again.

    Args:
      field: a function from positions and directions, each `[capacity, 3]`, to `(sigmas, colors)`,
        which are `[capacity]` and `[capacity, channels]`.
      origins: where the rays start. It broadcasts with `directions`, so a pinhole camera needs only
        one.
      directions: the rays' directions, such as those of a whole image. They are not normalised.
      grid: the cells in which to place samples.
      step_size: the width of a step, in units of `t`.
      capacity: how many samples the field gets at once; static. About `2**20` suits a GPU, and
        `2**14` a CPU. Each costs about 300 bytes, besides the field's own memory.
      min_transmittance: a ray stops at the first sample whose transmittance is below this; static.
      background: the colour behind the rays; black by default.
      near: the least `t`, as one number or one for each ray.
      far: the greatest `t`, likewise.
      cone_angle: if above 0, a step that starts at `t` is `max(step_size, t * cone_angle)` wide.
      max_steps: the most steps that a ray takes, including those in empty cells. It is static, and
        acts as at most `2**23`.
      on_overflow: "warn" reports rays that `max_steps` cuts short, as a warning outside `jit` and
        as an error under `checkify`. "ignore" does not.
      implementation: "cuda" for the kernels, "jnp" for plain JAX, or None to choose by platform.

    Returns:
      The colour, opacity and depth of each ray. They are float32, or float64 for float64 rays.

    Raises:
      TypeError: if the rays are not floats, `grid` is not an `OccupancyGrid`, `field` does not
        return a pair, or a static argument is traced.
      ValueError: if a shape is wrong or symbolic, or an option is invalid.

    Examples:
      >>> grid = OccupancyGrid.create(-1, 1, resolution=4)
      >>> floor = lambda x, _: (1e3 * (x[:, 2] < 0), jnp.ones_like(x))
      >>> out = trace(floor, [[0.0, 0, 3]], [[0.0, 0, -1]], grid, step_size=0.5, capacity=8)
      >>> out.color.tolist(), out.depth.tolist()
      ([[1.0, 1.0, 1.0]], [3.25])
    """
    op = "trace"
    checks.implementation(op, implementation)
    capacity = checks.static_int(op, "capacity", capacity, 1, _MOST_CAPACITY)
    threshold = checked_threshold(op, min_transmittance)
    origins, directions = checks.floats(op, origins=origins, directions=directions)
    if found := checks.symbolic_shape(dict(origins=origins, directions=directions)):
        raise ValueError(f"{op}: {found}, but its sizes must be static")
    checks.shape(op, "origins", origins, [..., 3])
    checks.shape(op, "directions", directions, [..., 3])
    try:
        shape = jnp.broadcast_shapes(origins.shape, directions.shape)[:-1]
    except ValueError:
        raise ValueError(
            f"{op}: origins has shape {origins.shape}, but must broadcast with directions, of "
            f"shape {directions.shape}"
        ) from None
    count = checks.static_int(op, "the number of rays", math.prod(shape), 0, 2**31 - 2**27)

    def flat(name: str, x: Any, *row: int) -> Array:
        x = broadcast(op, name, checks.array(op, name, x), (*shape, *row), "the rays")
        return x.reshape(count, *row)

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
    # A loop's carry must keep its type. Deriving this zero from the rays and the grid gives the
    # initial state the batch axes and the sharding that the loop's results will have.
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
        # After an overflow, try only twice as many rays as fitted: marching the rest is wasted.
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
