"""The camera models: from directions in a camera's frame to its image plane, and back.

Every model has two stages. A projection takes a direction to an *ideal* point: x/z and y/z for a
pinhole, the angle from the axis for a fisheye, longitude and latitude for a panorama. Distortion
then moves that to the *seen* point, which `K` turns into pixels. Points are pairs of arrays.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

MODELS = ("pinhole", "opencv", "fisheye", "equirectangular")
PINHOLE, OPENCV, FISHEYE, EQUIRECTANGULAR = range(4)
NEWTON_STEPS = 10
SOLVED = 1e-3  # a larger error on the image plane means that the distortion has no inverse there

Pair = tuple[Array, Array]


def to_direction(
    seen: Pair, distortion: Array, model: Array, models: tuple[str, ...]
) -> tuple[Array, ...]:
    """The x, y and z of the direction that lands on `seen`, of any length."""
    x, y = _undistort(seen, _terms(distortion, model)) if _distorts(models) else seen

    def direction(name: str) -> tuple[Array, ...]:
        if name == "equirectangular":
            return jnp.cos(y) * jnp.sin(x), jnp.sin(y), jnp.cos(y) * jnp.cos(x)
        if name == "fisheye":
            angle = _length(x, y)
            return x * jnp.sin(angle) / angle, y * jnp.sin(angle) / angle, jnp.cos(angle)
        return x, y, jnp.ones_like(x)

    return _by_model(direction, model, models)


def to_plane(
    x: Array, y: Array, z: Array, distortion: Array, model: Array, models: tuple[str, ...]
) -> tuple[Pair, Array]:
    """Where a direction lands, and whether the lens takes it in at all."""

    def project(name: str) -> tuple[Array, ...]:
        if name == "equirectangular":
            longitude = jnp.arctan2(x, jnp.where((x == 0) & (z == 0), 1, z))
            return longitude, jnp.arctan2(y, _length(x, z)), (x != 0) | (y != 0) | (z != 0)
        if name == "fisheye":
            scale = jnp.arctan2(_length(x, y), z) / _length(x, y)
            visible = (x != 0) | (y != 0) | (z > 0)
            return jnp.where(visible, x * scale, 0), jnp.where(visible, y * scale, 0), visible
        # Nearer to 90 degrees than this, the distortion's polynomial would overflow.
        visible = z > 1e-3 * _length(x, y)
        depth = jnp.where(visible, z, jnp.inf)
        return x / depth, y / depth, visible

    u, v, visible = _by_model(project, model, models)
    if not _distorts(models):
        return (u, v), visible
    terms = _terms(distortion, model)
    seen = _distort((u, v), terms)
    # Outside the field of view the polynomial can fold back into the image. A point out there
    # lands on a pixel whose own ray goes elsewhere.
    back_u, back_v = _undistort(*jax.lax.stop_gradient((seen, terms)))
    return seen, visible & (_length(back_u - u, back_v - v) < SOLVED * (1 + _length(u, v)))


def _distorts(models: tuple[str, ...]) -> bool:
    return "opencv" in models or "fisheye" in models


def _length(x: Array, y: Array) -> Array:
    """`hypot`, with a finite gradient at zero."""
    return jnp.sqrt(x * x + y * y + 1e-18)


def _by_model(
    rule: Callable[[str], tuple[Array, ...]], model: Array, models: tuple[str, ...]
) -> tuple[Array, ...]:
    """Each element by the rule of its own model. Only the models that are present are traced."""
    result = rule(models[0])
    for name in models[1:]:
        chosen = model == MODELS.index(name)
        result = tuple(jnp.where(chosen, a, b) for a, b in zip(rule(name), result, strict=True))
    return result


def _terms(distortion: Array, model: Array) -> tuple[Array, ...]:
    """The coefficients of `_distort`, which covers both of OpenCV's models."""
    columns = jnp.unstack(distortion, axis=-1)
    k1, k2, p1, p2, k3, k4, k5, k6 = (jnp.where(model == OPENCV, c, 0) for c in columns)
    f1, f2, f3, f4 = (jnp.where(model == FISHEYE, c, 0) for c in columns[:4])
    return k1 + f1, k2 + f2, k3 + f3, f4, k4, k5, k6, p1, p2


def _distort(ideal: Pair, terms: tuple[Array, ...]) -> Pair:
    (x, y), (a1, a2, a3, a4, b1, b2, b3, p1, p2) = ideal, terms
    r2 = x * x + y * y
    above = 1 + r2 * (a1 + r2 * (a2 + r2 * (a3 + r2 * a4)))
    radial = above / (1 + r2 * (b1 + r2 * (b2 + r2 * b3)))
    return (
        x * radial + 2 * p1 * x * y + p2 * (r2 + 2 * x * x),
        y * radial + 2 * p2 * x * y + p1 * (r2 + 2 * y * y),
    )


def _undistort(seen: Pair, terms: tuple[Array, ...]) -> Pair:
    """Inverts `_distort` by Newton's method, halving any step that does not help.

    Where a poorly fitted lens has no inverse, the result is the nearest point found, and finite.
    """
    target, fixed = jax.lax.stop_gradient((seen, terms))

    def iterate(_: Array, state: Any) -> Any:
        (x, y), (dx, dy), error, _ = state
        trial = x + dx, y + dy
        (u, v), slope = jax.linearize(lambda point: _distort(point, fixed), trial)
        (a, c), (b, d) = slope((one, zero)), slope((zero, one))
        determinant = a * d - b * c
        inverse = tuple(entry / determinant for entry in (d, -b, -c, a))
        miss = target[0] - u, target[1] - v
        better = (_length(*miss) <= error) & (determinant > 1e-6) & (a + d > 0)
        taken = trial, _apply(inverse, miss), _length(*miss), inverse
        halved = (x, y), (dx / 2, dy / 2), error, state[3]
        return jax.tree.map(lambda new, old: jnp.where(better, new, old), taken, halved)

    zero, one = jnp.zeros_like(target[0]), jnp.ones_like(target[0])
    start = (zero, zero), target, _length(*target), (one, zero, zero, one)
    (x, y), _, error, inverse = jax.lax.fori_loop(0, NEWTON_STEPS, iterate, start)
    # One more step, outside the loop, has the gradient of the implicit function theorem.
    u, v = _distort((x, y), terms)
    dx, dy = _apply(inverse, (seen[0] - u, seen[1] - v))
    solved = ~(error > SOLVED)  # NaN stays NaN
    return x + jnp.where(solved, dx, 0), y + jnp.where(solved, dy, 0)


def _apply(matrix: tuple[Array, ...], vector: Pair) -> Pair:
    (a, b, c, d), (x, y) = matrix, vector
    return a * x + b * y, c * x + d * y
