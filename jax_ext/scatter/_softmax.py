"""Logsumexp, softmax and log-softmax, all from each segment's peak and total.

The peak is the shift that keeps the exponentials in range: the segment's maximum, or a number near
it. The total is the segment's sum of `exp(value - peak)`.
"""

from typing import Annotated, Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_ext._core import checks, segments
from jax_ext._core.checks import Implementation
from jax_ext._core.gradients import Differentiable, define_jvp
from jax_ext._core.kernel import Arrays, Kernel, Shapes
from jax_ext._core.signature import Signature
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
    largest = jnp.finfo(constant.dtype).max  # keeping the peak finite avoids inf - inf
    peak = segments.extremum(constant, ids, size, smallest=False).clip(-largest, largest)
    return dict(peak=peak, total=segments.total(_below_peak(data, ids, peak), ids, size))


def _weigh_reference(data: Array, ids: Array, peak: Array, scale: Array, **_: Any) -> Arrays:
    return dict(weights=_below_peak(data, ids, peak) * segments.take(scale, ids))


def _backward_reference(data: Array, ids: Array, peak: Array, d_total: Array, **_: Any) -> Arrays:
    return dict(d_data=_below_peak(data, ids, peak) * segments.take(d_total, ids))


def _change_reference(data: Array, ids: Array, peak: Array, change: Array, **_: Any) -> Arrays:
    return dict(total=segments.total(_below_peak(data, ids, peak) * change, ids, len(peak)))


# A kernel's peak need not be the maximum, so derivatives of the total go by the peak that it gave.
_exponentials = Differentiable(
    Kernel(
        "segment_exponentials",
        _shapes,
        _reference,
        strategy=_strategy.for_exponentials,
        indexed=segments.longest_axis,
    ),
    wrt=["data"],
    saved=["peak"],
    reference=_backward_reference,
)
_weigh = Kernel(
    "segment_weigh", lambda data, **_: {"weights": (data.shape, data.dtype)}, _weigh_reference
)
_change = Kernel(
    "segment_exponentials_change",
    lambda peak, **_: {"total": (peak.shape, peak.dtype)},
    _change_reference,
    has_handler=False,
)


@define_jvp(_exponentials.forward)
def _total_jvp(sig: Signature, operands: Arrays, results: Arrays, tangents: Arrays) -> Arrays:
    given = operands | dict(peak=results["peak"], change=tangents["data"])
    return _change(given, **sig.replace(implementation="jnp").options)


def _peak_and_total(data: Array, index: Indexing) -> tuple[Array, Array, Array]:
    """The peaks, the totals with 1 in place of 0 for safe division, and which totals were 0."""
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
    wide, change = segments.for_sums(weights), index.wide(tangents[0])
    average = _average(wide, change, index)
    return weights, (wide * (change - average)).astype(data.dtype)


def _average(weights: Array, values: Array, index: Indexing) -> Array:
    """For each row, the weighted sum of the values in its segment."""
    return read_rows(sum_rows(weights * values, index, fused=True), index, fused=True)


@jax.custom_jvp
def _log_softmax(data: Array, index: Indexing) -> Array:
    peak, total, _ = _peak_and_total(data, index)
    # The peak goes first, so that a large one does not round the logarithm away.
    below_peak = index.wide(data) - read_rows(peak, index, fused=True)
    return below_peak - read_rows(jnp.log(total), index, fused=True)


@_log_softmax.defjvp
def _log_softmax_jvp(primals: tuple[Array, Indexing], tangents: Any) -> tuple[Array, Array]:
    data, index = primals
    logs, change = _log_softmax(data, index), index.wide(tangents[0])
    return logs, change - _average(jnp.exp(logs), change, index)


@_indexing.segment_operation
def segment_logsumexp(
    data: Annotated[ArrayLike, "rows *features"],
    segment_ids: Annotated[Indices, "rows"],
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    *,
    axis: int = 0,
    deterministic: bool = False,
    implementation: Implementation = None,
) -> Annotated[Array, "num_segments *features"]:
    """Computes `log(sum(exp(data)))` over each segment, without overflow.

    The op computes in at least float32.

    Args:
      data: floats.
      segment_ids: the segment of each row, or a `Plan`. A row whose id is negative or too large is
        dropped. Ids with several axes match the axes of `data` from `axis` on.
      num_segments: the number of segments; static. It defaults to that of a plan or, where the ids
        are not traced, to the largest id plus one.
      indices_are_sorted: a hint that the ids ascend. A false hint costs time, never correctness.
      unique_indices: accepted as in `jax.ops`, and ignored.
      axis: the axis of `data` that the ids index; static.
      deterministic: makes the kernels give the same bits on every run, for gradients too.
      implementation: "cuda" for the kernels, "jnp" for plain JAX, or None to choose by platform.

    Returns:
      The results, in the dtype of `data`. A segment that is empty or all -inf gives -inf, with
      gradient 0.

    Raises:
      TypeError: if a dtype is wrong, or `num_segments` is missing where the ids are traced.
      ValueError: if the ids do not match `data`, a plan was made for other sizes, or an option is
        invalid.

    Examples:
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
    data: Annotated[ArrayLike, "rows *features"],
    segment_ids: Annotated[Indices, "rows"],
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    *,
    axis: int = 0,
    deterministic: bool = False,
    implementation: Implementation = None,
) -> Annotated[Array, "rows *features"]:
    """Computes the softmax within each segment, as in attention over the edges of a graph.

    The op computes in at least float32.

    Args:
      data: floats.
      segment_ids: the segment of each row, or a `Plan`. A row whose id is negative or too large is
        dropped. Ids with several axes match the axes of `data` from `axis` on.
      num_segments: the number of segments; static. It defaults to that of a plan or, where the ids
        are not traced, to the largest id plus one.
      indices_are_sorted: a hint that the ids ascend. A false hint costs time, never correctness.
      unique_indices: accepted as in `jax.ops`, and ignored.
      axis: the axis of `data` that the ids index; static.
      deterministic: makes the kernels give the same bits on every run, for gradients too.
      implementation: "cuda" for the kernels, "jnp" for plain JAX, or None to choose by platform.

    Returns:
      The weights, in the dtype of `data`. A dropped row gives 0, and so does a segment of all -inf.

    Raises:
      TypeError: if a dtype is wrong, or `num_segments` is missing where the ids are traced.
      ValueError: if the ids do not match `data`, a plan was made for other sizes, or an option is
        invalid.

    Examples:
      >>> segment_softmax([1.0, 7.0, 1.0, 3.0], [2, 0, 2, -1], 3)
      Array([0.5, 1. , 0.5, 0. ], dtype=float32)
    """
    op = "segment_softmax"
    (x,) = checks.floats(op, data=data)
    index = _indexing.segments(
        op, x, segment_ids, num_segments, indices_are_sorted, axis, deterministic, implementation
    )
    return _softmax(x, index)


@_indexing.segment_operation
def segment_log_softmax(
    data: Annotated[ArrayLike, "rows *features"],
    segment_ids: Annotated[Indices, "rows"],
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    *,
    axis: int = 0,
    deterministic: bool = False,
    implementation: Implementation = None,
) -> Annotated[Array, "rows *features"]:
    """Computes the logarithm of the softmax within each segment, without underflow.

    The op computes in at least float32.

    Args:
      data: floats.
      segment_ids: the segment of each row, or a `Plan`. A row whose id is negative or too large is
        dropped. Ids with several axes match the axes of `data` from `axis` on.
      num_segments: the number of segments; static. It defaults to that of a plan or, where the ids
        are not traced, to the largest id plus one.
      indices_are_sorted: a hint that the ids ascend. A false hint costs time, never correctness.
      unique_indices: accepted as in `jax.ops`, and ignored.
      axis: the axis of `data` that the ids index; static.
      deterministic: makes the kernels give the same bits on every run, for gradients too.
      implementation: "cuda" for the kernels, "jnp" for plain JAX, or None to choose by platform.

    Returns:
      The logarithms, in the dtype of `data`. A dropped row gives 0, and a segment of all -inf gives
      -inf.

    Raises:
      TypeError: if a dtype is wrong, or `num_segments` is missing where the ids are traced.
      ValueError: if the ids do not match `data`, a plan was made for other sizes, or an option is
        invalid.

    Examples:
      >>> segment_log_softmax([0.0, 7.0, 1000.0, 3.0], [2, 0, 2, -1], 3)
      Array([-1000.,     0.,     0.,     0.], dtype=float32)
    """
    op = "segment_log_softmax"
    (x,) = checks.floats(op, data=data)
    index = _indexing.segments(
        op, x, segment_ids, num_segments, indices_are_sorted, axis, deterministic, implementation
    )
    return _log_softmax(x, index).astype(x.dtype)
