"""Weighted sums along rays."""

from typing import Any

from jax import Array
from jax.typing import ArrayLike

from jax_ext._core import checks, trial
from jax_ext._core.checks import Implementation
from jax_ext._core.kernel import Arrays, Shapes
from jax_ext._core.operation import operation
from jax_ext.rays._packing import Packing
from jax_ext.rays._products import weigh
from jax_ext.rays._segments import Dense
from jax_ext.rays._tiled import RayOp, check_samples

_NARROW = 7  # channels, up to which a thread can hold several samples' rows
_FEW_VALUES = 2**18  # packed ones, which take less time than the launches that finding owners adds


def _shapes(per_ray: tuple[int, ...], weights: Any, values: Any = None) -> Shapes:
    return {"totals": (per_ray if values is None else (*per_ray, values.shape[1]), weights.dtype)}


def _reference(rays: Dense, weights: Array, values: Array | None = None) -> Arrays:
    weights = rays.read(weights)
    terms = weights if values is None else weigh(weights, rays.read(values))
    return {"totals": rays.total(terms)}


def _strategy(batch: int, weights: Any, values: Any = None, starts: Any = None, **_: Any) -> str:
    """Whether threads share out the channels of "rows", or the samples of "tiles"."""
    if not trial.enabled() or values is None or values.shape[-1] <= _NARROW:
        return "tiles"
    fits = batch * max(weights.size, 1 if starts is None else starts.size) <= checks.INT32_MAX
    return "rows" if fits and (starts is None or batch * values.size > _FEW_VALUES) else "tiles"


_accumulate = RayOp("accumulate", _shapes, _reference, ["weights", "values"], strategy=_strategy)


@operation("weights", "values", "packing")
def accumulate(
    weights: ArrayLike,
    values: ArrayLike | None = None,
    packing: Packing | None = None,
    *,
    implementation: Implementation = None,
) -> Array:
    """The sum of `weights * values` over each ray, accumulated in at least float32.

    Packed, weights `[N]` and values `[N, C]` give `[R, C]`. Dense, `[..., S]` and `[..., S, C]`
    give `[..., C]`. Without `values` the weights themselves are summed, and there is no axis `C`.
    The product is the plain one, so a weight of 0 does not hide a value that is NaN or inf.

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
    return _accumulate(op, operands | dict(values=operands.get("values")), packing, implementation)[
        "totals"
    ]
