"""Real spherical harmonics, which encode a viewing direction."""

import math
from typing import Annotated, Any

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
def spherical_harmonics(
    directions: Annotated[ArrayLike, "*batch 3"], degree: int
) -> Annotated[Array, "*batch (degree+1)**2"]:
    """Evaluates the real, orthonormal spherical harmonics of each direction.

    The order and the signs are those of 3D Gaussian splatting: degree `l` and order `m` are at
    index `l * (l + 1) + m`, and degree 1 is `0.4886 * (-y, z, -x)`. The op is plain jnp, computes
    in at least float32, and is differentiable.

    Args:
      directions: vectors of any length, which the op normalises. A zero vector gives 0 above degree
        0, and gets gradient 0.
      degree: the highest degree, from 0 to 4; static.

    Returns:
      The harmonics of every degree up to `degree`.

    Raises:
      TypeError: if `directions` does not hold floats, or `degree` is not a static integer.
      ValueError: if the last axis is not 3, or `degree` is out of range.

    Examples:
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
    azimuthal = jnp.asarray(orders == 0, unit.dtype)
    for m in range(1, degree + 1):
        real, imaginary = x * real - y * imaginary, x * imaginary + y * real
        azimuthal = jnp.where(orders == m, real, jnp.where(orders == -m, imaginary, azimuthal))
    harmonics = jnp.where(is_zero & (np.arange(len(orders)) > 0), 0, polar * azimuthal)
    return harmonics.astype(directions.dtype)
