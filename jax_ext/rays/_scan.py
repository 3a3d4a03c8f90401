"""Cumulative sums and products along rays."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_ext._core import checks
from jax_ext._core.checks import Implementation
from jax_ext._core.kernel import Arrays, Shapes
from jax_ext._core.operation import operation
from jax_ext.rays._packing import Packing
from jax_ext.rays._segments import Dense
from jax_ext.rays._tiled import RayOp, check_samples


def _shapes(per_ray: tuple[int, ...], x: Any, **_: Any) -> Shapes:
    return {"y": (x.shape, x.dtype)}


def _sums(rays: Dense, x: Array, exclusive: bool, reverse: bool) -> Arrays:
    y = rays.cumsum(rays.read(x), reverse)
    return {"y": rays.mask(rays.previous(y, 0, reverse) if exclusive else y)}


def _products(rays: Dense, x: Array, exclusive: bool, reverse: bool) -> Arrays:
    y = rays.scan(jnp.multiply, 1, rays.read(x), reverse)
    return {"y": rays.mask(rays.previous(y, 1, reverse) if exclusive else y)}


_OPS = {
    "cumsum": RayOp("cumsum", _shapes, _sums, ["x"]),
    "cumprod": RayOp("cumprod", _shapes, _products, ["x"]),
}


def _scan(
    op: str, x: ArrayLike, packing: Packing | None, implementation: Implementation, **flags: bool
) -> Array:
    [values] = checks.floats(op, x=x)
    check_samples(op, "x", values, packing)
    flags = {name: checks.static_bool(op, name, flag) for name, flag in flags.items()}
    return _OPS[op](op, {"x": values}, packing, implementation, **flags)["y"]


@operation("x", "packing")
def cumsum(
    x: ArrayLike,
    packing: Packing | None = None,
    *,
    exclusive: bool = False,
    reverse: bool = False,
    implementation: Implementation = None,
) -> Array:
    """The running sum along each ray, accumulated in at least float32. Padding gives 0.

    `x` is `[..., S]`, or `[N]` with a `packing`. `exclusive` leaves each sample out of its own sum,
    and `reverse` starts from the ray's end.

    >>> cumsum([1.0, 2.0, 3.0, 4.0], Packing.from_counts([2, 2])).tolist()
    [1.0, 3.0, 3.0, 7.0]
    """
    return _scan("cumsum", x, packing, implementation, exclusive=exclusive, reverse=reverse)


@operation("x", "packing")
def cumprod(
    x: ArrayLike,
    packing: Packing | None = None,
    *,
    exclusive: bool = False,
    reverse: bool = False,
    implementation: Implementation = None,
) -> Array:
    """The running product along each ray, like `cumsum`. The gradient is right at zeros too.

    >>> cumprod([2.0, 3.0, 4.0], exclusive=True).tolist()
    [1.0, 2.0, 6.0]
    """
    return _scan("cumprod", x, packing, implementation, exclusive=exclusive, reverse=reverse)
