"""Gather and segment sum, which are each other's transposes, and the segment mean."""

from typing import Annotated, Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_ext._core import checks, segments
from jax_ext._core.checks import Implementation
from jax_ext._core.gradients import define_jvp, define_transpose
from jax_ext._core.kernel import Arrays, Kernel, Shapes
from jax_ext._core.operation import operation
from jax_ext._core.signature import Signature
from jax_ext.scatter import _indexing, _strategy
from jax_ext.scatter._indexing import Indexing, Indices


def _sum_shapes(data: Any, ids: Any, size: int, unrounded: bool = False, **_: Any) -> Shapes:
    dtype = checks.accumulator(data.dtype) if unrounded else data.dtype
    return {"table": (segments.table_shape(data, ids, size), dtype)}


def _gather_named(name: str, has_handler: bool) -> Kernel:
    kernel = Kernel(
        name,
        lambda table, ids, **_: {"data": ((*ids.shape, *table.shape[1:]), table.dtype)},
        lambda table, ids, **_: {"data": segments.take(table, ids)},
        tables=["table"],
        indexed=segments.longest_axis,
        has_handler=has_handler,
    )

    @define_jvp(kernel)
    def jvp(sig: Signature, operands: Arrays, results: Arrays, tangents: Arrays) -> Arrays:
        return kernel(operands | tangents, **sig.options)

    @define_transpose(kernel)
    def transpose(sig: Signature, operands: Arrays, linear: Any, cotangents: Arrays) -> Arrays:
        return sum_kernel(cotangents | operands, **sig.options)

    return kernel


gather_kernel = _gather_named("gather", has_handler=True)
# XLA fuses its own gather into the arithmetic that reads it, so that the rows are never stored.
_fused_gather = _gather_named("fused_gather", has_handler=False)
sum_kernel = Kernel(
    "segment_sum",
    _sum_shapes,
    lambda data, ids, size, **_: {"table": segments.total(data, ids, size)},
    tables=["table"],
    worthwhile=_strategy.worthwhile,
    strategy=_strategy.for_sum,
    indexed=segments.longest_axis,
)


@define_jvp(sum_kernel)
def _sum_jvp(sig: Signature, operands: Arrays, results: Arrays, tangents: Arrays) -> Arrays:
    return sum_kernel(operands | tangents, **sig.options)


@define_transpose(sum_kernel)
def _sum_transpose(sig: Signature, operands: Arrays, linear: Any, cotangents: Arrays) -> Arrays:
    table = cotangents["table"].astype(linear["data"].dtype)
    options: dict[str, Any] = sig.options | dict(unrounded=False)
    kernel = _fused_gather if options.get("fused") else gather_kernel
    return kernel(operands | dict(table=table), **options)


def read_rows(table: Array, index: Indexing, fused: bool = False) -> Array:
    """`fused` is for rows that go straight into elementwise arithmetic."""
    kernel = _fused_gather if fused else gather_kernel
    return index.call(kernel, dict(table=table), row_ndim=index.ids.ndim, fused=fused)["data"]


def sum_rows(data: Array, index: Indexing, unrounded: bool = False, fused: bool = False) -> Array:
    """`unrounded` leaves half-precision sums in float32. `fused` is for the transpose's rows."""
    options = dict(row_ndim=index.ids.ndim, unrounded=unrounded, fused=fused)
    return index.call(sum_kernel, dict(data=data), **options)["table"]


@operation("source", "indices")
def gather(
    source: Annotated[ArrayLike, "size *features"],
    indices: Annotated[Indices, "rows"],
    *,
    axis: int = 0,
    deterministic: bool = False,
    implementation: Implementation = None,
) -> Annotated[Array, "rows *features"]:
    """Reads the slices of `source` at `indices` along `axis`.

    The gradient is a `segment_sum`, which accumulates in at least float32.

    Args:
      source: floats, integers or booleans.
      indices: integers of any shape, or a `Plan`. An index that is negative or too large gives
        zeros.
      axis: the axis of `source` to index; static.
      deterministic: makes the kernels give the same bits for the gradient on every run.
      implementation: "cuda" for the kernels, "jnp" for plain JAX, or None to choose by platform.

    Returns:
      The slices, with the axes of `indices` in place of `axis`.

    Raises:
      TypeError: if a dtype is wrong.
      ValueError: if `axis` is out of range, or a plan was made for other sizes.

    Examples:
      >>> gather([10.0, 20.0, 30.0], [[2, 0], [-1, 2]])
      Array([[30., 10.],
             [ 0., 30.]], dtype=float32)
    """
    table = _indexing.numbers("gather", "source", source, booleans=True)
    axis = _indexing.checked_axis("gather", "source", table, axis)
    index = _indexing.indexing(
        "gather", "indices", indices, table.shape[axis], axis, deterministic, implementation
    )
    return read_rows(table, index)


@_indexing.segment_operation
def segment_sum(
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
    """Sums the rows of each segment.

    Floats accumulate in at least float32 and are rounded once. Integers wrap around.

    Args:
      data: floats or integers.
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
      The sums, in the dtype of `data`. An empty segment gives 0.

    Raises:
      TypeError: if a dtype is wrong, or `num_segments` is missing where the ids are traced.
      ValueError: if the ids do not match `data`, a plan was made for other sizes, or an option is
        invalid.

    Examples:
      >>> segment_sum([1.0, 2.0, 4.0, 8.0], [2, 0, 2, -1], 3)
      Array([2., 0., 5.], dtype=float32)
    """
    op = "segment_sum"
    x = _indexing.numbers(op, "data", data)
    index = _indexing.segments(
        op, x, segment_ids, num_segments, indices_are_sorted, axis, deterministic, implementation
    )
    return sum_rows(_indexing.widened(x), index).astype(x.dtype)


@_indexing.segment_operation
def segment_mean(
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
    """Averages the rows of each segment.

    The sum and the division are in at least float32, so a sum too large for float16 does no harm.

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
      The means, in the dtype of `data`. An empty segment gives 0.

    Raises:
      TypeError: if a dtype is wrong, or `num_segments` is missing where the ids are traced.
      ValueError: if the ids do not match `data`, a plan was made for other sizes, or an option is
        invalid.

    Examples:
      >>> segment_mean([1.0, 2.0, 4.0], [2, 0, 2], 3)
      Array([2. , 0. , 2.5], dtype=float32)
    """
    op = "segment_mean"
    (x,) = checks.floats(op, data=data)
    index = _indexing.segments(
        op, x, segment_ids, num_segments, indices_are_sorted, axis, deterministic, implementation
    )
    sums = sum_rows(x, index, unrounded=True)
    counts = sum_rows(jnp.ones_like(index.ids), index.replace(axis=0))
    divisors = index.along_axis(jnp.maximum(counts, 1), sums.ndim).astype(sums.dtype)
    return (sums / divisors).astype(x.dtype)
