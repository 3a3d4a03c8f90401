"""The distortion loss of Mip-NeRF 360, in the linear time of arXiv 2206.05085."""

from typing import Annotated, Any

from jax import Array
from jax.typing import ArrayLike

from jax_ext._core import checks
from jax_ext._core.checks import Implementation
from jax_ext._core.kernel import Arrays, Shapes
from jax_ext._core.operation import operation
from jax_ext.rays._packing import Packing
from jax_ext.rays._products import times
from jax_ext.rays._segments import Dense
from jax_ext.rays._tiled import RayOp, broadcast, check_samples


def distortion_terms(rays: Dense, weights: Array, deltas: Array, ts: Array) -> Array:
    """Each sample's term. The gap before it counts once for each pair of samples across it."""
    gaps = ts - rays.previous(ts, ts)
    before, onward = rays.previous(rays.cumsum(weights), 0), rays.cumsum(weights, reverse=True)
    return times(2 * before * onward, gaps) + times(weights * weights / 3, deltas)


def _shapes(per_ray: tuple[int, ...], weights: Any, **_: Any) -> Shapes:
    return {"loss": (per_ray, weights.dtype)}


def _reference(rays: Dense, weights: Array, deltas: Array, ts: Array) -> Arrays:
    return {"loss": rays.total(distortion_terms(rays, *map(rays.read, (weights, deltas, ts))))}


_distortion = RayOp("distortion_loss", _shapes, _reference, ["weights", "deltas", "ts"])


@operation("weights", "deltas", "ts", "packing")
def distortion_loss(
    weights: Annotated[ArrayLike, "*batch samples"],
    deltas: Annotated[ArrayLike, "*#batch #samples"],
    ts: Annotated[ArrayLike, "*#batch #samples"],
    packing: Packing | None = None,
    *,
    implementation: Implementation = None,
) -> Annotated[Array, "*rays"]:
    """Computes the distortion loss of Mip-NeRF 360 (Barron et al., 2022) for each ray.

    The loss is `sum_ij w_i w_j |t_i - t_j| + sum_i w_i**2 deltas_i / 3`. It takes linear time, as
    in Sun et al. (arXiv 2206.05085), and sums in at least float32. Only differences between
    neighbouring `ts` are used, so a ray far from the origin loses no precision.

    Args:
      weights: the rendering weight of each sample.
      deltas: the width of each sample's interval.
      ts: the midpoint of each interval, ascending along a ray.
      packing: which samples each ray owns, for packed samples. With None the samples are dense, and
        the last axis runs along the ray.
      implementation: "cuda" for the kernels, "jnp" for plain JAX, or None to choose by platform.

    Returns:
      The loss of each ray.

    Raises:
      TypeError: if the arrays are not floats, or `packing` is not a `Packing`.
      ValueError: if the shapes do not match, or an option is invalid.

    Examples:
      >>> distortion_loss([0.5, 0.5], [0.0, 0.0], [1.0, 3.0]).item()
      1.0
    """
    op = "distortion_loss"
    w, d, t = checks.floats(op, weights=weights, deltas=deltas, ts=ts)
    check_samples(op, "weights", w, packing)
    d = broadcast(op, "deltas", d, w.shape, "weights")
    t = broadcast(op, "ts", t, w.shape, "weights")
    return _distortion(op, dict(weights=w, deltas=d, ts=t), packing, implementation)["loss"]
