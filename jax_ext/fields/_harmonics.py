"""Real spherical harmonics, which encode a viewing direction."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_ext._core import checks
from jax_ext._core.operation import operation

_HIGHEST_DEGREE = 4


def _normalised(directions: Array) -> tuple[Array, Array]:
    """Unit vectors, and their squared lengths: 1, or 0 for a direction that is zero."""
    # Dividing by the largest coordinate first keeps the squares from overflowing or vanishing.
    largest = jax.lax.stop_gradient(jnp.abs(directions).max(-1, keepdims=True))
    zero = largest == 0
    scaled = jnp.where(zero, 1, directions) / jnp.where(zero, 1, largest)
    unit = scaled * jax.lax.rsqrt((scaled * scaled).sum(-1, keepdims=True))
    return jnp.where(zero, 0, unit), (~zero[..., 0]).astype(directions.dtype)


@operation("directions")
def spherical_harmonics(directions: ArrayLike, degree: int) -> Array:
    """The real, orthonormal spherical harmonics of each direction, up to `degree`.

    The order and the signs are those of 3D Gaussian splatting: degree `l` and order `m` are at
    index `l * (l + 1) + m`, and degree 1 is `0.4886 * (-y, z, -x)`. It is plain jnp, computed in at
    least float32, and differentiable.

    Args:
      directions: `[..., 3]`, of any length. One that is zero gives 0 above degree 0, and gets
        gradient 0.
      degree: static, from 0 to 4.

    Returns:
      `[..., (degree + 1)**2]`.

    >>> [round(y, 4) for y in spherical_harmonics([3.0, 4.0, 0.0], 1).tolist()]
    [0.2821, -0.3909, 0.0, -0.2932]
    """
    op = "spherical_harmonics"
    (directions,) = checks.floats(op, directions=directions)
    checks.shape(op, "directions", directions, [..., 3])
    degree = checks.static_int(op, "degree", degree, 0, _HIGHEST_DEGREE)
    unit, length_squared = _normalised(directions.astype(checks.accumulator(directions.dtype)))
    x, y, z = jnp.unstack(unit, axis=-1)

    # Each harmonic is an associated Legendre polynomial in z times a part of (x + iy)**m.
    terms: dict[int, Array] = {}
    imaginary = 0 * length_squared  # not zeros_like, which vmap would leave unsharded
    real = 1 + imaginary
    for m in range(degree + 1):
        below: Any = 0.0
        legendre: Any = (-1.0) ** m * math.prod(range(1, 2 * m, 2))
        for n in range(m, degree + 1):
            scale = math.sqrt(
                (2 * n + 1) / (4 * math.pi) / math.perm(n + m, 2 * m) * (2 - (m == 0))
            )
            terms[n * (n + 1) - m] = scale * legendre * imaginary
            terms[n * (n + 1) + m] = scale * legendre * real
            above = ((2 * n + 1) * z * legendre - (n + m) * length_squared * below) / (n - m + 1)
            below, legendre = legendre, above
        real, imaginary = x * real - y * imaginary, x * imaginary + y * real
    return jnp.stack([terms[k] for k in sorted(terms)], -1).astype(directions.dtype)
