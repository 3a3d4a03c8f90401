"""Chooses how a reduction runs on the GPU, from the shapes alone.

The table is the result, with one row for each segment. An id is hot if many rows have it.
The strategies are:

"atomics"    rows stay where they are; hot table rows are combined in shared memory
"sort"       row numbers are sorted by id, and each run is reduced in registers
"plan"       the same, with the sort already done
"presorted"  the same with no sort if the device finds the ids in order, and else with atomics
"screened"   "atomics" for extrema of long segments, with no shared memory unless some ids are hot
"ranks"      atomics on a value together with its row, which find where an extremum is
"peaks"      atomics in two passes: for each segment's peak, and then for exponentials below it
"claims"     atomics on row numbers, which find the last row of each id
"""

from typing import Any

import jax.numpy as jnp

from jax_ext._core import checks

_NARROW = 32  # up to this width, a row's atomics cost less than sorting it
_NARROW_WITH_PLAN = 16  # and up to this one, less than reading it out of order
_FEW_VALUES = 2**24  # the atomics for this many take as long as starting a sort
_CACHED_TABLE = 2**21  # values that stay in the L2 cache, where atomic sums cost a third as much
_MANY_PER_SEGMENT = 100  # with this many rows, few beat the running extremum and need an atomic
_FEW_ROWS = 2**12  # atomics on this many rows take about as long as a launch, even with one id
_FEW_FOR_XLA = 2**15  # and so do XLA's on this many values
_FEW_IN_ORDER = 2**22  # atomics on this many values cost less than the launches of "presorted"
_CACHED_MOMENTS = 2**22  # results whose sums stay in the L2 cache through both passes
_VECTOR = 4  # values in one atomic
_NARROW_TERMS = 8  # the width up to which atomics on one value at a time cost less than a sort
_FEW_TERMS = 2**21  # such atomics on this many values take as long as starting a sort
_SMALL_TABLE = 2**21  # accumulators for this many results are quick to initialise and read
_ONE_PASS = 2**18  # a pass over this many costs less than the launches that would spare it
_CLAIMS_PER_ROW = 2**10  # entries of scratch memory that each id may cost, in place of a sort


def width(data: Any, ids: Any) -> int:
    return data.size // ids.size


def worthwhile(batch: int, data: Any, ids: Any, deterministic: bool = False, **_: Any) -> bool:
    """For few rows only the launch costs time, and XLA's own scatter launches sooner."""
    few = batch * ids.size <= _FEW_ROWS and batch * data.size <= _FEW_FOR_XLA
    return deterministic or data.dtype.itemsize != 4 or not few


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
    cached = batch * size * columns <= _CACHED_TABLE
    ragged = columns % _VECTOR != 0
    if ragged:
        columns *= 2  # these atomics then move one value at a time, where a sort's rows do not
    if planned == ids.size:
        return columns <= _NARROW_WITH_PLAN
    if cached and not sums and not ragged and ids.size >= _MANY_PER_SEGMENT * size:
        return True
    cheap = cached and sums and data.dtype == jnp.float32
    return rows * (columns - _NARROW) <= _FEW_VALUES * (3 if cheap else 1)


def _hint_helps(hinted: bool, ids: Any, size: int, planned: int, **_: Any) -> bool:
    return hinted and planned != ids.size and size <= ids.size


def _skips_sort(data: Any, **call: Any) -> bool:
    """For the reductions whose fallback, should the hint be false, takes at most 32 bits."""
    return _hint_helps(**call) and data.dtype.itemsize <= 4


def _many_wide_rows(batch: int, data: Any, ids: Any, **_: Any) -> bool:
    return width(data, ids) > _NARROW and batch * data.size > _FEW_IN_ORDER


def for_sum(deterministic: bool, **call: Any) -> str:
    data, ids, size, ordered = call["data"], call["ids"], call["size"], in_order(**call)
    rounds = jnp.issubdtype(data.dtype, jnp.floating)
    # Atomics onto a table in half precision widen all of it, and round it again.
    onto_halves = "source" in call and data.dtype.itemsize == 2
    if (deterministic and rounds) or (onto_halves and size > ids.size):
        return ordered
    if _hint_helps(**call) and _many_wide_rows(**call):
        return "presorted"
    return "atomics" if _atomics_suit(sums=True, **call) else ordered


def _terms_suit(batch: int, data: Any, ids: Any, size: int, planned: int, **_: Any) -> bool:
    """Whether to use the atomics of cuda/scatter/terms.cuh, which pass over the table twice."""
    columns = width(data, ids)
    if data.dtype.itemsize > 4 or planned == ids.size:
        return False
    if size > ids.size and batch * size * columns > _SMALL_TABLE:
        return False
    return columns <= _NARROW_TERMS or batch * data.size <= _FEW_TERMS


def _choose(suit: bool, deterministic: bool, **call: Any) -> str:
    if deterministic or call["data"].dtype not in checks.FLOATS:
        return in_order(**call)
    return "atomics" if suit else "presorted" if _skips_sort(**call) else in_order(**call)


def for_product(**call: Any) -> str:
    """Its atomics compare and swap, which is slow on many values and slower where ids repeat."""
    many = call["batch"] * call["data"].size > _ONE_PASS
    slow = many and (_skips_sort(**call) or width(call["data"], call["ids"]) >= _VECTOR)
    return _choose(_terms_suit(**call) and not slow, **call)


def for_moments(**call: Any) -> str:
    """Its atomics pass over the rows twice."""
    columns = width(call["data"], call["ids"])
    spills = call["batch"] * call["size"] * columns > _CACHED_MOMENTS
    many = columns > _NARROW_TERMS and 2 * call["batch"] * call["data"].size > _FEW_TERMS
    return _choose(_terms_suit(**call) and not (spills or many), **call)


def for_exponentials(**call: Any) -> str:
    chosen = _choose(_terms_suit(**call), **call)
    few = call["batch"] * call["data"].size <= _ONE_PASS
    return "peaks" if chosen == "atomics" and few else chosen


def for_extremum(outputs: tuple[str, ...], **call: Any) -> str:
    if "arg" not in outputs:
        if _skips_sort(**call) and _many_wide_rows(**call):
            return "presorted"
        if not _atomics_suit(sums=False, **call):
            return in_order(**call)
        long = call["ids"].size >= _MANY_PER_SEGMENT * call["size"]
        return "screened" if long else "atomics"
    if _terms_suit(**call):
        return "ranks"
    return "presorted" if _skips_sort(**call) else in_order(**call)


def for_distinct(ids: Any, size: int, planned: int, **_: Any) -> str:
    ordered = in_order(ids, planned)
    fits = size <= _CLAIMS_PER_ROW * ids.size
    return "claims" if ordered == "sort" and fits else ordered
