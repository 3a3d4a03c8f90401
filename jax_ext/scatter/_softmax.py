"""Logsumexp and softmax within segments, both from each segment's peak and sum of exponentials."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_ext._core import checks, segments
from jax_ext._core.checks import Implementation
from jax_ext._core.gradients import Differentiable
from jax_ext._core.kernel import Arrays, Kernel, Shapes
from jax_ext.scatter import _indexing, _strategy
from jax_ext.scatter._indexing import Indexing, Indices
from jax_ext.scatter._plan import kept
from jax_ext.scatter._sum import read_rows, sum_rows


def _shapes(data: Any, ids: Any, size: int, **_: Any) -> Shapes:
    shape = segments.table_shape(data, ids, size)
    return dict.fromkeys(("peak", "total"), (shape, checks.accumulator(data.dtype)))


def _below_peak(data: Array, ids: Array, peak: Array) -> Array:
    """exp(data - peak), or 0 in a dropped row."""
    values = jnp.where(
        segments.against(kept(ids, len(peak)), data), segments.for_sums(data), -jnp.inf
    )
    return jnp.exp(values - segments.take(peak, ids))


def _reference(data: Array, ids: Array, size: int, **_: Any) -> Arrays:
    constant = jax.lax.stop_gradient(segments.for_sums(data))
    largest = jnp.finfo(constant.dtype).max  # a finite peak makes no difference inf - inf
    peak = segments.extremum(constant, ids, size, smallest=False).clip(-largest, largest)
    return dict(peak=peak, total=segments.total(_below_peak(data, ids, peak), ids, size))


def _weigh_reference(data: Array, ids: Array, peak: Array, scale: Array, **_: Any) -> Arrays:
    return dict(weights=_below_peak(data, ids, peak) * segments.take(scale, ids))


_exponentials = Differentiable(
    Kernel(
        "segment_exponentials",
        _shapes,
        _reference,
        strategy=_strategy.in_order,
        indexed=segments.longest_axis,
    ),
    wrt=["data"],
    saved=["peak"],
)
_weigh = Kernel(
    "segment_weigh", lambda data, **_: {"weights": (data.shape, data.dtype)}, _weigh_reference
)


def _peak_and_total(data: Array, index: Indexing) -> tuple[Array, Array, Array]:
    """Also which totals were 0. They come back as 1, which is safe to divide by."""
    found = index.call(_exponentials, dict(data=data))
    empty = found["total"] == 0
    return jax.lax.stop_gradient(found["peak"]), jnp.where(empty, 1, found["total"]), empty


@jax.custom_jvp
def _softmax(data: Array, index: Indexing) -> Array:
    peak, total, _ = _peak_and_total(data, index)
    return index.call(_weigh, dict(data=data, peak=peak, scale=1 / total))["weights"]


@_softmax.defjvp
def _softmax_jvp(primals: tuple[Array, Indexing], tangents: Any) -> tuple[Array, Array]:
    data, index = primals
    weights = _softmax(data, index)
    counts = index.along_axis(kept(index.ids, index.size), data.ndim)
    wide, change = segments.for_sums(weights), segments.for_sums(jnp.where(counts, tangents[0], 0))
    average = read_rows(sum_rows(wide * change, index), index)
    return weights, (wide * (change - average)).astype(data.dtype)


@_indexing.segment_operation
def segment_logsumexp(
    data: ArrayLike,
    segment_ids: Indices,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    *,
    axis: int = 0,
    deterministic: bool = False,
    implementation: Implementation = None,
) -> Array:
    """log(sum(exp(data))) of each segment, without overflow. See `segment_sum` for the arguments.

    It is computed in at least float32. A segment that is empty or all -inf gives -inf, with
    gradient 0.

    >>> segment_logsumexp([1000.0, 0.0, 1000.0], [2, 0, 2], 3)
    Array([   0.    ,      -inf, 1000.6932], dtype=float32)
    """
    op = "segment_logsumexp"
    (x,) = checks.floats(op, data=data)
    index = _indexing.segments(
        op, x, segment_ids, num_segments, indices_are_sorted, axis, deterministic, implementation
    )
    peak, total, empty = _peak_and_total(x, index)
    return jnp.where(empty, -jnp.inf, peak + jnp.log(total)).astype(x.dtype)


@_indexing.segment_operation
def segment_softmax(
    data: ArrayLike,
    segment_ids: Indices,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    *,
    axis: int = 0,
    deterministic: bool = False,
    implementation: Implementation = None,
) -> Array:
    """The softmax within each segment, in the shape of `data`. See `segment_sum` for the arguments.

    It is computed in at least float32. A dropped row gives 0, and so does a segment of all -inf.

    >>> segment_softmax([1.0, 7.0, 1.0, 3.0], [2, 0, 2, -1], 3)
    Array([0.5, 1. , 0.5, 0. ], dtype=float32)
    """
    op = "segment_softmax"
    (x,) = checks.floats(op, data=data)
    index = _indexing.segments(
        op, x, segment_ids, num_segments, indices_are_sorted, axis, deterministic, implementation
    )
    return _softmax(x, index)
