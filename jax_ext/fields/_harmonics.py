"""Real spherical harmonics, which encode a viewing direction."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_ext._core import checks
from jax_ext._core.operation import operation

_HIGHEST_DEGREE = 4


def _normalised(directions: Array) -> tuple[Array, Array]:
    """Unit vectors, and `[..., 1]` that is true for a direction that is zero."""
    # Dividing by the largest coordinate first keeps the squares from overflowing or vanishing.
    largest = jax.lax.stop_gradient(jnp.abs(directions).max(-1, keepdims=True))
    zero = largest == 0
    scaled = jnp.where(zero, 1, directions) / jnp.where(zero, 1, largest)
    unit = scaled * jax.lax.rsqrt((scaled * scaled).sum(-1, keepdims=True))
    return unit, zero


def _polynomials(degree: int) -> tuple[np.ndarray, np.ndarray]:
    """Each harmonic's order m, and `[degree + 1, harmonics]` coefficients of rising powers of z.

    A harmonic is that polynomial times a part of `(x + iy)**abs(m)`, the imaginary one for m < 0.
    """
    pairs = [(n, m) for n in range(degree + 1) for m in range(-n, n + 1)]
    coefficients = np.zeros((degree + 1, len(pairs)))
    for column, (n, order) in zip(coefficients.T, pairs, strict=True):
        m = abs(order)
        scale = math.sqrt((2 * n + 1) / (4 * math.pi) / math.perm(n + m, 2 * m) * (2 - (m == 0)))
        legendre = np.polynomial.legendre.leg2poly(np.eye(n + 1)[n])
        column[: n - m + 1] = (-1) ** m * scale * np.polynomial.polynomial.polyder(legendre, m)
    return np.array([m for _, m in pairs]), coefficients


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
    unit, is_zero = _normalised(directions.astype(checks.accumulator(directions.dtype)))
    x, y, z = unit[..., :1], unit[..., 1:2], unit[..., 2:]
    orders, coefficients = _polynomials(degree)

    # Every column runs the same arithmetic with its own constants. Stacking separate terms
    # compiles to a kernel that is twenty times slower on a GPU.
    polar: Any = 0
    for row in coefficients.astype(unit.dtype)[::-1]:
        polar = polar * z + row
    real: Any = 1
    imaginary: Any = 0
    around = jnp.asarray(orders == 0, unit.dtype)
    for m in range(1, degree + 1):
        real, imaginary = x * real - y * imaginary, x * imaginary + y * real
        around = jnp.where(orders == m, real, jnp.where(orders == -m, imaginary, around))
    return jnp.where(is_zero & (np.arange(len(orders)) > 0), 0, polar * around).astype(
        directions.dtype
    )
