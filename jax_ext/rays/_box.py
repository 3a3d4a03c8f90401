"""Where rays meet an axis-aligned box."""

from typing import Annotated, Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_ext._core import checks
from jax_ext._core.operation import operation


def corner(op: str, name: str, value: Any) -> Array:
    """A corner of a box as `[..., 3]`. A single number stands for all three axes."""
    x = checks.array(op, name, value)
    if x.ndim == 0:
        return jnp.broadcast_to(x, (3,))
    checks.shape(op, name, x, [..., 3], "or a single number")
    return x


def crossing(origins: Array, directions: Array, lower: Array, upper: Array) -> tuple[Array, Array]:
    """Where each whole line enters and leaves the closed box. On a miss, entry > exit."""
    # An axis that the ray does not move along sets no bound, or rules the ray out. Harmless values
    # go into the division there, so that no NaN reaches a gradient.
    valid = (jnp.isfinite(origins) & jnp.isfinite(directions)).all(-1, keepdims=True)
    moves = valid & (directions != 0)
    start, speed = jnp.where(moves, origins, 0), jnp.where(moves, directions, 1)
    to_lower, to_upper = (lower - start) / speed, (upper - start) / speed
    enters = jnp.where(moves, jnp.where(speed > 0, to_lower, to_upper), -jnp.inf).max(-1)
    leaves = jnp.where(moves, jnp.where(speed > 0, to_upper, to_lower), jnp.inf).min(-1)
    possible = (moves | (lower <= origins) & (origins <= upper)).all(-1) & moves.any(-1)
    return jnp.where(possible, enters, jnp.inf), jnp.where(possible, leaves, -jnp.inf)


@operation("origins", "directions", "lower", "upper")
def intersect_box(
    origins: Annotated[ArrayLike, "*#rays 3"],
    directions: Annotated[ArrayLike, "*#rays 3"],
    lower: Annotated[ArrayLike, "*#rays 3"],
    upper: Annotated[ArrayLike, "*#rays 3"],
) -> tuple[Annotated[Array, "*rays"], Annotated[Array, "*rays"], Annotated[Array, "*rays"]]:
    """Finds the interval of each ray `origin + t * direction` that lies in an axis-aligned box.

    The box includes its faces. Rays start at `t = 0`, so `near` is 0 for an origin inside the box,
    and a box behind the origin is missed. A ray whose direction is zero, or that holds NaN or inf,
    misses every box. The op is plain jnp, computes in at least float32, and has gradients to all
    four arguments, which broadcast together.

    Args:
      origins: where the rays start.
      directions: the rays' directions, which need not have unit length.
      lower: the box's lowest corner, or one number for all three axes.
      upper: its highest corner, likewise.

    Returns:
      `(near, far, hit)`, where `hit` is boolean. On a miss, `near` and `far` are 0.

    Raises:
      TypeError: if an argument is not an array of numbers.
      ValueError: if a last axis is not 3, or the shapes do not broadcast.

    Examples:
      >>> near, far, hit = intersect_box([[0.0, 0, -3], [2, 0, -3]], [0.0, 0, 2], -1, 1)
      >>> print(near, far, hit)
      [1. 0.] [2. 0.] [ True False]
    """
    op = "intersect_box"
    named = dict(origins=origins, directions=directions)
    named |= dict(lower=corner(op, "lower", lower), upper=corner(op, "upper", upper))
    arrays = {name: checks.array(op, name, x) for name, x in named.items()}
    for name, x in arrays.items():
        checks.shape(op, name, x, [..., 3])
    try:
        jnp.broadcast_shapes(*(x.shape for x in arrays.values()))
    except ValueError:
        shapes = ", ".join(f"{name} {x.shape}" for name, x in arrays.items())
        raise ValueError(f"{op}: the shapes are {shapes}, but must broadcast together") from None
    dtype = jnp.result_type(*arrays.values(), float)
    near, far = crossing(*(x.astype(checks.accumulator(dtype)) for x in arrays.values()))
    near = jnp.where(near < 0, 0, near)
    hit = near <= far
    return jnp.where(hit, near, 0).astype(dtype), jnp.where(hit, far, 0).astype(dtype), hit
