"""Weighted sums along rays."""

from typing import Annotated, Any

from jax import Array
from jax.typing import ArrayLike

from jax_ext._core import checks
from jax_ext._core.checks import Implementation
from jax_ext._core.kernel import Arrays, Shapes
from jax_ext._core.operation import operation
from jax_ext.rays._packing import Packing
from jax_ext.rays._products import weigh
from jax_ext.rays._segments import Dense
from jax_ext.rays._tiled import RayOp, check_samples

_NARROW = 7  # up to this many channels, one thread can hold the rows of several samples
# Up to this many packed values, finding each sample's ray costs more launches than it is worth.
_FEW_VALUES = 2**18


def _shapes(per_ray: tuple[int, ...], weights: Any, values: Any = None) -> Shapes:
    return {"totals": (per_ray if values is None else (*per_ray, values.shape[1]), weights.dtype)}


def _reference(rays: Dense, weights: Array, values: Array | None = None) -> Arrays:
    weights = rays.read(weights)
    terms = weights if values is None else weigh(weights, rays.read(values))
    return {"totals": rays.total(terms)}


def _strategy(batch: int, weights: Any, values: Any = None, starts: Any = None, **_: Any) -> str:
    """ "rows" divides a sample's channels among threads; "tiles" divides the samples."""
    if values is None or values.shape[-1] <= _NARROW:
        return "tiles"
    fits = batch * max(weights.size, 1 if starts is None else starts.size) <= checks.INT32_MAX
    return "rows" if fits and (starts is None or batch * values.size > _FEW_VALUES) else "tiles"


_accumulate = RayOp("accumulate", _shapes, _reference, ["weights", "values"], strategy=_strategy)


@operation("weights", "values", "packing")
def accumulate(
    weights: Annotated[ArrayLike, "*batch samples"],
    values: Annotated[ArrayLike, "*batch samples channels"] | None = None,
    packing: Packing | None = None,
    *,
    implementation: Implementation = None,
) -> Annotated[Array, "*rays channels"]:
    """Sums `weights * values` over each ray.

    Sums accumulate in at least float32. The product is the ordinary one, so a weight of 0 does not
    hide a value that is NaN or inf.

    Args:
      weights: one for each sample.
      values: the channels of each sample. With None, the weights themselves are summed.
      packing: which samples each ray owns, for packed samples. With None the samples are dense, and
        the last axis runs along the ray.
      implementation: "cuda" for the kernels, "jnp" for plain JAX, or None to choose by platform.

    Returns:
      The sums of each ray. Without `values` there is no axis of channels.

    Raises:
      TypeError: if the arrays are not floats, or `packing` is not a `Packing`.
      ValueError: if the shapes do not match, or an option is invalid.

    Examples:
      >>> accumulate([0.5, 0.25, 1.0], [[2.0], [4.0], [3.0]], Packing.from_counts([2, 1])).tolist()
      [[2.0], [3.0]]
    """
    op = "accumulate"
    given = {"weights": weights} if values is None else {"weights": weights, "values": values}
    operands = dict(zip(given, checks.floats(op, **given), strict=True))
    check_samples(op, "weights", operands["weights"], packing)
    if values is not None:
        wanted = [*operands["weights"].shape, "C"]
        checks.shape(op, "values", operands["values"], wanted, "to match weights")
    all_operands = operands | dict(values=operands.get("values"))
    return _accumulate(op, all_operands, packing, implementation)["totals"]
