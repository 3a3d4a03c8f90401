"""Cumulative sums and products along rays."""

from typing import Annotated, Any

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


def _needs_scan(x: Any, starts: Any = None, **_: Any) -> bool:
    """On a very short dense ray, XLA adds up each sum by itself in less time than a scan takes."""
    return starts is not None or x.shape[0] > 8


_OPS = {
    "cumsum": RayOp("cumsum", _shapes, _sums, ["x"], worthwhile=_needs_scan),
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
    x: Annotated[ArrayLike, "*batch samples"],
    packing: Packing | None = None,
    *,
    exclusive: bool = False,
    reverse: bool = False,
    implementation: Implementation = None,
) -> Annotated[Array, "*batch samples"]:
    """Computes the cumulative sum along each ray.

    Sums accumulate in at least float32.

    Args:
      x: one value for each sample.
      packing: which samples each ray owns, for packed samples. With None the samples are dense, and
        the last axis runs along the ray.
      exclusive: whether to leave each sample out of its own sum; static.
      reverse: whether to start from the end of each ray; static.
      implementation: "cuda" for the kernels, "jnp" for plain JAX, or None to choose by platform.

    Returns:
      The cumulative sum at each sample, and 0 for padding.

    Raises:
      TypeError: if the arrays are not floats, or `packing` is not a `Packing`.
      ValueError: if the shapes do not match, or an option is invalid.

    Examples:
      >>> cumsum([1.0, 2.0, 3.0, 4.0], Packing.from_counts([2, 2])).tolist()
      [1.0, 3.0, 3.0, 7.0]
    """
    return _scan("cumsum", x, packing, implementation, exclusive=exclusive, reverse=reverse)


@operation("x", "packing")
def cumprod(
    x: Annotated[ArrayLike, "*batch samples"],
    packing: Packing | None = None,
    *,
    exclusive: bool = False,
    reverse: bool = False,
    implementation: Implementation = None,
) -> Annotated[Array, "*batch samples"]:
    """Computes the cumulative product along each ray.

    The op computes in at least float32. Gradients are correct even where a factor is 0.

    Args:
      x: one value for each sample.
      packing: which samples each ray owns, for packed samples. With None the samples are dense, and
        the last axis runs along the ray.
      exclusive: whether to leave each sample out of its own product; static.
      reverse: whether to start from the end of each ray; static.
      implementation: "cuda" for the kernels, "jnp" for plain JAX, or None to choose by platform.

    Returns:
      The cumulative product at each sample, and 0 for padding.

    Raises:
      TypeError: if the arrays are not floats, or `packing` is not a `Packing`.
      ValueError: if the shapes do not match, or an option is invalid.

    Examples:
      >>> cumprod([2.0, 3.0, 4.0], exclusive=True).tolist()
      [1.0, 2.0, 6.0]
    """
    return _scan("cumprod", x, packing, implementation, exclusive=exclusive, reverse=reverse)
