"""Marching rays through an occupancy grid."""

import functools
import math
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_ext import scatter
from jax_ext._core import _jax, checks, faults
from jax_ext._core.checks import Implementation, OnOverflow
from jax_ext._core.kernel import Arrays, Kernel, Shapes
from jax_ext._core.operation import operation
from jax_ext.rays._box import crossing
from jax_ext.rays._march_reference import reference
from jax_ext.rays._occupancy import OccupancyGrid, check_scalar
from jax_ext.rays._packing import Packing
from jax_ext.rays._samples import Samples

MOST_STEPS = 2**23  # beyond this, float32 cannot represent index + 0.5, a step's midpoint


def _shapes(steps: Any, origins: Any, capacity: int, **_: Any) -> Shapes:
    marches = steps.shape[0]
    each_sample, each_point = (marches, capacity), (marches, capacity, 3)
    return dict(
        starts=(steps.shape, np.int32),
        counts=(steps.shape, np.int32),
        fits=(steps.shape, bool),
        dropped=((marches,), np.int32),
        ts=(each_sample, origins.dtype),
        deltas=(each_sample, origins.dtype),
        ray_ids=(each_sample, np.int32),
        valid=(each_sample, bool),
        positions=(each_point, origins.dtype),
        sample_directions=(each_point, origins.dtype),
    )


# To the kernel, one row is a whole call of `march`. Under vmap, all calls then share one mask.
march_kernel = Kernel(
    "march",
    _shapes,
    reference,
    tables=["mask"],
    optional=["ts", "deltas", "ray_ids", "valid", "positions", "sample_directions"],
    indexed=lambda steps, **_: steps.size,
)


@functools.partial(jax.jit, static_argnames=["levels", "max_steps"])
def _schedule(
    origins: Array,
    directions: Array,
    lower: Array,
    upper: Array,
    near: Array,
    far: Array,
    step_size: Array,
    cone_angle: Array | None,
    key: Array | None,
    levels: int,
    max_steps: int,
) -> tuple[Arrays, Array]:
    """The kernel's operands, and which rays `max_steps` cuts short.

    A ray takes `steps` steps from `start`. The first `even_steps` are `step_size` wide, and each
    later one is `1 + cone_angle` times as far out as the one before. The kernel and the reference
    both take this schedule, so they can disagree only on the cell that a step falls in.
    """
    centre, half = (lower + upper) / 2, (upper - lower) / 2
    margin = half * (2.0 ** (levels - 1) - 1)
    enters, leaves = crossing(origins, directions, lower - margin, upper + margin)
    start, end = jnp.maximum(near, enters), jnp.minimum(far, leaves)
    if key is not None:
        width = step_size if cone_angle is None else jnp.maximum(step_size, start * cone_angle)
        start += jax.random.uniform(key, start.shape, start.dtype) * width
    steps = jnp.floor((end - start) / step_size + 0.5)
    schedule = dict(origins=origins, directions=directions, start=start, step_size=step_size)
    if cone_angle is not None:
        even = jnp.ceil((step_size / cone_angle - start) / step_size).clip(0, MOST_STEPS + 1)
        first_middle = (start + even * step_size) * (1 + cone_angle / 2)
        growing = jnp.floor(jnp.log(end / first_middle) / jnp.log1p(cone_angle)) + 1
        steps = jnp.where(steps <= even, steps, even + jnp.fmax(growing, 0))
        schedule |= dict(even_steps=even, cone_angle=cone_angle)
    steps = jnp.where((start <= end) & jnp.isfinite(start), steps, 0)
    return schedule | dict(
        steps=jnp.fmax(steps, 0).clip(max=max_steps).astype(np.int32),
        grid_origins=(origins - centre) / half,
        grid_directions=directions / half,
        centre=centre,
    ), steps > max_steps


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _on_rays(
    deterministic: bool, implementation: Implementation, rays: Array, found: Arrays
) -> tuple[Array, Array]:
    """The samples' positions and directions as marched, with derivatives by `rays` `[R, 2, 3]`."""
    return found["positions"], found["sample_directions"]


@_on_rays.defjvp
def _on_rays_jvp(
    deterministic: bool, implementation: Implementation, primals: Any, tangents: Any
) -> tuple[Any, Any]:
    found = primals[1]
    moved = scatter.gather(
        tangents[0], found["ray_ids"], deterministic=deterministic, implementation=implementation
    )
    shift, turn = jnp.unstack(moved, axis=1)
    changes = shift + found["ts"][:, None] * turn, turn
    return _on_rays(deterministic, implementation, *primals), changes


def check_steps(op: str, step_size: Any = 1.0, cone_angle: Any = 0.0, **_: Any) -> dict[str, Any]:
    """Checks both numbers. A `cone_angle` known to be 0 becomes None, for a simpler kernel."""
    check_scalar(op, "step_size", step_size)
    check_scalar(op, "cone_angle", cone_angle, zero_allowed=True)
    return dict(
        cone_angle=cone_angle if _jax.is_traced(cone_angle) or float(cone_angle) > 0 else None
    )


def march_operands(
    op: str,
    origins: Array,
    directions: Array,
    grid: OccupancyGrid,
    *,
    step_size: Any,
    near: Any,
    far: Any,
    cone_angle: Any,
    max_steps: int,
    key: Array | None = None,
) -> tuple[Arrays, Array]:
    """Checks the arguments. Gives the kernel's operands, and which rays `max_steps` cuts short."""
    if not isinstance(grid, OccupancyGrid):
        raise TypeError(f"{op}: grid is a {type(grid).__name__}, but must be an OccupancyGrid")
    checks.shape(op, "grid.lower", grid.lower, [3], "(use vmap for a batch of grids)")
    checks.shape(op, "origins", origins, ["R", 3])
    checks.shape(op, "directions", directions, origins.shape, "like origins")
    max_steps = min(checks.static_int(op, "max_steps", max_steps), MOST_STEPS)
    near, far = checks.array(op, "near", near), checks.array(op, "far", far)
    for name, x in dict(near=near, far=far).items():
        if x.ndim:
            checks.shape(op, name, x, origins.shape[:1], "or a single number")

    dtype = checks.accumulator(origins.dtype)
    reals = [origins, directions, grid.lower, grid.upper, near, far, step_size]
    reals = jax.tree.map(
        lambda x: jax.lax.stop_gradient(jnp.asarray(x, dtype)), [*reals, cone_angle]
    )
    schedule, cut = _schedule(*reals, key, grid.levels, max_steps)
    return schedule | dict(mask=jnp.reshape(grid.mask, (grid.levels, *grid.resolution))), cut


@operation(
    "origins",
    "directions",
    "grid",
    "step_size",
    "near",
    "far",
    "cone_angle",
    "key",
    on_host=functools.partial(check_steps, "march"),
)
def march(
    origins: Annotated[ArrayLike, "rays 3"],
    directions: Annotated[ArrayLike, "rays 3"],
    grid: OccupancyGrid,
    *,
    step_size: Annotated[ArrayLike, ""],
    capacity: int,
    near: Annotated[ArrayLike, "#rays"] = 0.0,
    far: Annotated[ArrayLike, "#rays"] = math.inf,
    cone_angle: Annotated[ArrayLike, ""] = 0.0,
    max_steps: int = 65536,
    key: Annotated[Array, ""] | None = None,
    differentiable: bool = False,
    on_overflow: OnOverflow = "warn",
    deterministic: bool = False,
    implementation: Implementation = None,
) -> Samples:
    """Marches rays through an occupancy grid and packs their samples, as in Instant-NGP.

    A ray `origin + t * direction` starts at `near` or where it enters the grid's outermost box,
    whichever is later. It takes steps while their midpoints are in that box and not beyond `far`,
    and a step whose midpoint is in an occupied cell becomes a sample. Each step is computed from
    its index, so rounding errors do not build up. A ray whose direction is zero, or that holds NaN
    or inf, has no samples.

    Args:
      origins: where the rays start.
      directions: the rays' directions. They are not normalised, so `t` is in their units.
      grid: the cells in which to place samples.
      step_size: the width of a step, in units of `t`.
      capacity: the length of the sample buffers; static. On overflow the last rays lose samples.
      near: the least `t`, as one number or one for each ray.
      far: the greatest `t`, likewise.
      cone_angle: if above 0, a step that starts at `t` is `max(step_size, t * cone_angle)` wide.
      max_steps: the most steps that a ray takes, including those in empty cells. It is static, and
        acts as at most `2**23`. A ray that it cuts short is not `complete`.
      key: a PRNG key that shifts each ray's steps by a random fraction of its first step.
      differentiable: whether the samples' `positions` and `directions` carry gradients to `origins`
        and `directions`, as is needed to refine camera poses. A sample then moves with its ray at a
        fixed `t`, so `ts` and `deltas` remain constants. Padding passes no gradient.
      on_overflow: "warn" reports dropped samples, as a warning outside `jit` and as an error under
        `checkify`. "ignore" does not.
      deterministic: makes the kernels give the same bits for those gradients on every run.
      implementation: "cuda" for the kernels, "jnp" for plain JAX, or None to choose by platform.

    Returns:
      The samples in ray order, the same on every run. They are float32, or float64 for float64
      rays.

    Raises:
      TypeError: if the rays are not floats, `grid` is not an `OccupancyGrid`, or a static argument
        is traced.
      ValueError: if a shape is wrong, `step_size` is not positive, or another option is invalid.

    Examples:
      >>> grid = OccupancyGrid.from_mask(np.array([[[True, False, True]]]), 0, 3)
      >>> samples = march([[1.0, 1, -1]], [[0.0, 0, 1]], grid, step_size=0.5, capacity=5)
      >>> print(samples.ts, samples.ray_ids)
      [1.25 1.75 3.25 3.75 0.  ] [ 0  0  0  0 -1]
    """
    op = "march"
    origins, directions = checks.floats(op, origins=origins, directions=directions)
    capacity = checks.static_int(op, "capacity", capacity)
    steps: dict[str, Any] = dict(
        step_size=step_size, near=near, far=far, cone_angle=cone_angle, key=key
    )
    operands, cut = march_operands(op, origins, directions, grid, max_steps=max_steps, **steps)
    found = march_kernel(operands, capacity=capacity, implementation=implementation)
    faults.overflow(op, "samples", found["dropped"], capacity, on_overflow)
    points = found["positions"], found["sample_directions"]
    deterministic = checks.deterministic(op, deterministic)
    if checks.static_bool(op, "differentiable", differentiable):
        rays = jnp.stack([origins, directions], 1).astype(found["ts"].dtype)
        points = _on_rays(deterministic, implementation, rays, found)
    return Samples(
        ts=found["ts"],
        deltas=found["deltas"],
        ray_ids=found["ray_ids"],
        valid=found["valid"],
        positions=points[0],
        directions=points[1],
        packing=Packing(found["starts"], found["counts"]),
        complete=found["fits"] & ~cut,
        dropped=found["dropped"],
    )
