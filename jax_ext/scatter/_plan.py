"""A sort by segment that is done once and used many times."""

import dataclasses
from typing import Annotated, Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_ext._core import checks, segments
from jax_ext._core.checks import Implementation
from jax_ext._core.containers import STATIC, container
from jax_ext._core.kernel import Arrays, Kernel
from jax_ext._core.operation import operation


@container
@dataclasses.dataclass(frozen=True)
class Plan:
    """Segment ids together with their sort, to pass in place of ids or indices.

    Make one with `plan`. It is a pytree, so it passes through `jit`, `vmap` and `scan`, but it
    cannot be sliced.

    Attributes:
      ids: the ids, as int32.
      sorted_ids: the ids in ascending order, with `num_segments` in place of each that is dropped.
      order: the flat position in `ids` of each sorted id. Equal ids keep their order.
      num_segments: the number of segments; static.
      num_rows: the number of ids that were sorted; static.
    """

    ids: Annotated[Array, "*rows"]
    sorted_ids: Annotated[Array, "*rows"]
    order: Annotated[Array, "*rows"]
    num_segments: int = dataclasses.field(metadata=STATIC)
    num_rows: int = dataclasses.field(metadata=STATIC)


def kept(ids: Array, size: int) -> Array:
    return (ids >= 0) & (ids < size)


def sort_ids(ids: Array, size: int) -> Arrays:
    keys = jnp.where(kept(ids, size), ids, size).ravel()
    keys, order = jax.lax.sort_key_val(keys, jnp.arange(ids.size, dtype=jnp.int32))
    return dict(sorted_ids=keys, order=order)


_sort = Kernel(
    "segment_plan",
    lambda ids, size: dict.fromkeys(("sorted_ids", "order"), (ids.shape, jnp.int32)),
    sort_ids,
    indexed=segments.longest_axis,
)


@operation("segment_ids")
def plan(
    segment_ids: Annotated[ArrayLike, "*rows"] | Plan,
    num_segments: int,
    *,
    implementation: Implementation = None,
) -> Plan:
    """Sorts ids once, for ops that use them many times, as on a fixed graph.

    Args:
      segment_ids: integers of any shape. A `Plan` is checked and returned as it is.
      num_segments: the number of segments, or the length of the axis that `gather` or a spread will
        index; static.
      implementation: "cuda" for the kernels, "jnp" for plain JAX, or None to choose by platform.

    Returns:
      The plan.

    Raises:
      TypeError: if the ids are not integers, or `num_segments` is not a static integer.
      ValueError: if `num_segments` is out of range, or a given plan was made for other sizes.

    Examples:
      >>> edges = plan([2, 0, 2, -1], 3)
      >>> edges.order
      Array([1, 0, 2, 3], dtype=int32)
    """
    checks.implementation("plan", implementation)
    size = checks.static_int("plan", "num_segments", num_segments)
    if isinstance(segment_ids, Plan):
        check_plan("plan", "segment_ids", segment_ids, size)
        return segment_ids
    ids = checks.indices("plan", "segment_ids", segment_ids)
    found: dict[str, Any] = _sort(dict(ids=ids), size=size, implementation=implementation)
    return Plan(ids, **found, num_segments=size, num_rows=ids.size)


def check_plan(op: str, name: str, given: Plan, size: int) -> None:
    if given.num_segments != size:
        raise ValueError(
            f"{op}: {name} is a Plan for {given.num_segments} segments, but must be one for {size}"
        )
    if given.ids.size != given.num_rows:
        raise ValueError(
            f"{op}: {name} is a Plan for {given.num_rows} ids, but holds shape {given.ids.shape}. "
            "A Plan cannot be sliced, and one made under vmap must be used under vmap."
        )
