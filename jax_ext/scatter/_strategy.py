"""How a reduction runs on the GPU.

"atomics"    rows stay where they are; hot table rows are combined in shared memory
"sort"       row numbers are sorted by id, and each run is reduced in registers
"plan"       the same, with the sort already done
"presorted"  the same with no sort if the device finds the ids in order, and else "atomics"
"""

from typing import Any

import jax.numpy as jnp

_NARROW = 32  # up to this width, a row's atomics cost less than sorting it
_NARROW_WITH_PLAN = 16  # and up to this one, less than reading it out of order
_FEW_VALUES = 2**24  # the atomics for this many take as long as starting a sort
_CACHED_TABLE = 2**21  # values that stay in the L2 cache, where atomic sums cost a third as much
_MANY_PER_SEGMENT = 100  # rows, of which few then beat the extremum so far and need an atomic
_FEW_ROWS = 2**12  # even if all share one id, their atomics take about as long as a launch


def width(data: Any, ids: Any) -> int:
    return data.size // ids.size


def worthwhile(batch: int, data: Any, ids: Any, deterministic: bool = False, **_: Any) -> bool:
    """A few rows cost only their launch, and XLA launches its own scatter sooner than a handler."""
    return deterministic or data.dtype.itemsize != 4 or batch * ids.size > _FEW_ROWS


def in_order(ids: Any, planned: int, **_: Any) -> str:
    """A plan is of use only while its rows are whole: not cut by sharding, nor joined by vmap."""
    return "plan" if planned == ids.size else "sort"


def _atomics_suit(
    sums: bool, batch: int, data: Any, ids: Any, size: int, planned: int, **_: Any
) -> bool:
    rows, columns = batch * ids.size, width(data, ids)
    # In half precision they need a float32 table, which must cost less than a sort would.
    if data.dtype.itemsize == 2 and batch * size * columns > _FEW_VALUES // 2 + 12 * rows:
        return False
    if planned == ids.size:
        return columns <= _NARROW_WITH_PLAN
    cached = batch * size * columns <= _CACHED_TABLE
    if cached and not sums and ids.size >= _MANY_PER_SEGMENT * size:
        return True
    cheap = cached and sums and data.dtype == jnp.float32
    return rows * (columns - _NARROW) <= _FEW_VALUES * (3 if cheap else 1)


def for_sum(deterministic: bool, hinted: bool, **call: Any) -> str:
    data, ids, ordered = call["data"], call["ids"], in_order(**call)
    rounds = jnp.issubdtype(data.dtype, jnp.floating)
    onto_halves = "source" in call and data.dtype.itemsize == 2
    if (deterministic and rounds) or onto_halves:
        return ordered
    if hinted and ordered == "sort" and width(data, ids) > _NARROW and call["size"] <= ids.size:
        return "presorted"
    return "atomics" if _atomics_suit(sums=True, **call) else ordered


def for_extremum(outputs: tuple[str, ...], **call: Any) -> str:
    return (
        "atomics"
        if "arg" not in outputs and _atomics_suit(sums=False, **call)
        else in_order(**call)
    )
