"""Mapping an unbounded scene into a cube."""

from typing import Annotated

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_ext._core import checks
from jax_ext._core.operation import operation

# Beyond this the largest coordinate already rounds to 1, in float64 too. Its square fits float32.
_FARTHEST = 2.0**60


@operation("x")
def contract(x: Annotated[ArrayLike, "*batch dimensions"]) -> Annotated[Array, "*batch dimensions"]:
    """Maps all of space into the cube `[-1, 1]`, so that a grid can cover an unbounded scene.

    This is the contraction of Mip-NeRF 360 (Barron et al., 2022) in the maximum norm, halved. The
    cube `[-1, 1]` shrinks to `[-0.5, 0.5]`. A point outside it, with `r = max(abs(x))`, goes to
    `x / r * (1 - 0.5 / r)`, so infinity lands on the surface. The op is plain jnp, computes in at
    least float32, and is differentiable.

    Args:
      x: positions, scaled so that the part of the scene that matters is within `[-1, 1]`.

    Returns:
      The contracted positions. Pass `contract(x) / 2 + 0.5` to `hash_encode`.

    Raises:
      TypeError: if `x` does not hold floats.
      ValueError: if it has no axes.

    Examples:
      >>> contract([[0.5, 0.0, -1.0], [4.0, 2.0, 0.0]]).tolist()
      [[0.25, 0.0, -0.5], [0.875, 0.4375, 0.0]]
    """
    (x,) = checks.floats("contract", x=x)
    checks.shape("contract", "x", x, [..., "D"])
    wide = x.astype(checks.accumulator(x.dtype)).clip(-_FARTHEST, _FARTHEST)
    reach = jnp.abs(wide).max(-1, keepdims=True, initial=1)
    return (wide / reach * (1 - 0.5 / reach)).astype(x.dtype)
