"""Marching rays through an occupancy grid."""

import functools
import math
from typing import Any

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

MOST_STEPS = 2**23  # beyond it, float32 cannot hold a step's index and a half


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


# A row is a whole march, so that the marches of a vmap share one mask.
march_kernel = Kernel(
    "march",
    _shapes,
    reference,
    tables=["mask"],
    optional=["ts", "deltas", "ray_ids", "valid", "positions", "sample_directions"],
    indexed=lambda steps, **_: steps.size,
)


@functools.partial(jax.jit, static_argnames=["levels", "max_steps"])
def _course(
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
    later one is `1 + cone_angle` times as far out as the one before. Deciding this here, for both
    paths, leaves them nothing to disagree on but the cell that a step falls in.
    """
    centre, half = (lower + upper) / 2, (upper - lower) / 2
    margin = half * (2.0 ** (levels - 1) - 1)
    enters, leaves = crossing(origins, directions, lower - margin, upper + margin)
    start, end = jnp.maximum(near, enters), jnp.minimum(far, leaves)
    if key is not None:
        width = step_size if cone_angle is None else jnp.maximum(step_size, start * cone_angle)
        start += jax.random.uniform(key, start.shape, start.dtype) * width
    steps = jnp.floor((end - start) / step_size + 0.5)
    course = dict(origins=origins, directions=directions, start=start, step_size=step_size)
    if cone_angle is not None:
        even = jnp.ceil((step_size / cone_angle - start) / step_size).clip(0, MOST_STEPS + 1)
        first_middle = (start + even * step_size) * (1 + cone_angle / 2)
        growing = jnp.floor(jnp.log(end / first_middle) / jnp.log1p(cone_angle)) + 1
        steps = jnp.where(steps <= even, steps, even + jnp.fmax(growing, 0))
        course |= dict(even_steps=even, cone_angle=cone_angle)
    steps = jnp.where((start <= end) & jnp.isfinite(start), steps, 0)
    return course | dict(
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
    """Steps that are known not to widen get a `cone_angle` of None, and a simpler kernel."""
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
    course, cut = _course(*reals, key, grid.levels, max_steps)
    return course | dict(mask=jnp.reshape(grid.mask, (grid.levels, *grid.resolution))), cut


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
    origins: ArrayLike,
    directions: ArrayLike,
    grid: OccupancyGrid,
    *,
    step_size: ArrayLike,
    capacity: int,
    near: ArrayLike = 0.0,
    far: ArrayLike = math.inf,
    cone_angle: ArrayLike = 0.0,
    max_steps: int = 65536,
    key: Array | None = None,
    differentiable: bool = False,
    on_overflow: OnOverflow = "warn",
    deterministic: bool = False,
    implementation: Implementation = None,
) -> Samples:
    """The steps of rays `origin + t * direction` whose midpoints lie in occupied cells.

    Steps start at `max(near, entry into the grid's outermost box)`, and go on while their midpoints
    are in that closed box and not beyond `far`. A step that starts at `t` is
    `max(step_size, t * cone_angle)` wide. Each is computed from its index, so no error builds up.
    A ray whose direction is zero, or that holds NaN or inf, has no samples.

    Samples are packed in ray order, the same on every run. They are float32, or float64 for
    float64 rays.

    Args:
      origins, directions: `[R, 3]`. Directions are not normalised: `t` is in their units.
      grid: which cells are occupied.
      step_size: the width of a step, in units of `t`.
      capacity: static; the length of the buffers. Overflow cuts the last rays.
      near, far: single numbers or `[R]`.
      cone_angle: above 0, steps widen with distance.
      max_steps: static; the most steps of one ray, empty ones included, up to 2**23. A ray that
        it cuts is not `complete`.
      key: shifts each ray's steps by one random share of its first step.
      differentiable: whether the samples' `positions` and `directions` carry gradients to `origins`
        and `directions`, as refining camera poses needs. A sample then moves with its ray at a
        fixed `t`, so `ts` and `deltas` remain constants. Padding passes no gradient.
      on_overflow: "warn" warns outside `jit` and is an error under `checkify`; or "ignore".
      deterministic: makes the kernels give the same bits for those gradients on every run.
      implementation: "cuda", "jnp", or None for the best that the platform has.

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
