"""The largest and smallest value of each segment, and where they are."""

import functools
from typing import Annotated, Any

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


def _shapes(data: Any, ids: Any, size: int, **_: Any) -> Shapes:
    shape = segments.table_shape(data, ids, size)
    return {"best": (shape, data.dtype), "arg": (shape, jnp.int32)}


def _first_rows(data: Array, ids: Array, best: Array) -> Array:
    holds = (data == segments.take(best, ids)) | jnp.isnan(data)
    rows = jnp.where(holds, segments.row_numbers(ids, data), checks.INT32_MAX)
    first = segments.extremum(rows, ids, len(best), smallest=True)
    return jnp.where(first == checks.INT32_MAX, -1, first)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2, 3))
def _best(data: Array, ids: Array, size: int, smallest: bool) -> Array:
    # XLA's scatters are slow in half precision.
    return segments.extremum(segments.for_sums(data), ids, size, smallest).astype(data.dtype)


@_best.defjvp
def _best_jvp(size: int, smallest: bool, primals: Any, tangents: Any) -> tuple[Array, Array]:
    data, ids = primals
    best = _best(data, ids, size, smallest)
    chosen = segments.take(_first_rows(data, ids, best), ids) == segments.row_numbers(ids, data)
    return best, segments.total(jnp.where(chosen, tangents[0], 0), ids, size).astype(best.dtype)


def _reference(data: Array, ids: Array, size: int, smallest: bool, **_: Any) -> Arrays:
    best = _best(data, ids, size, smallest)
    return dict(best=best, arg=_first_rows(data, ids, best))


def _backward_reference(data: Array, ids: Array, arg: Array, d_best: Array, **_: Any) -> Arrays:
    chosen = segments.take(arg, ids) == segments.row_numbers(ids, data)
    return dict(d_data=jnp.where(chosen, segments.take(d_best, ids), 0))


_extremum = Differentiable(
    Kernel(
        "segment_extremum",
        _shapes,
        _reference,
        optional=["best", "arg"],
        worthwhile=_strategy.worthwhile,
        strategy=_strategy.for_extremum,
        indexed=segments.longest_axis,
    ),
    wrt=["data"],
    saved=["arg"],
    reference=_backward_reference,
)


# Under jit, so that the result that is not wanted is never computed.
@functools.partial(jax.jit, static_argnames=("result", "smallest"))
def _find(result: str, data: Array, index: Indexing, *, smallest: bool) -> Array:
    if data.dtype.kind == "u":  # flipping the top bit gives signed integers in the same order
        top = data.dtype.type(1 << (8 * data.dtype.itemsize - 1))
        signed = (data ^ top).view(f"int{8 * data.dtype.itemsize}")
        found = _find(result, signed, index, smallest=smallest)
        return found if result == "arg" else found.view(data.dtype) ^ top
    wide = _indexing.widened(data)
    found = index.call(_extremum, dict(data=wide), smallest=smallest)[result]
    if result == "arg" or wide.dtype == data.dtype:
        return found
    if data.dtype == bool:
        return found > 0
    limits = jnp.iinfo(data.dtype)
    return found.clip(limits.min, limits.max).astype(data.dtype)


@_indexing.segment_operation
def segment_max(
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
    """Finds the maximum of each segment.

    The result is exact, and a NaN in a segment makes it NaN. Of elements that tie, the first gets
    the whole gradient.

    Args:
      data: floats, integers or booleans.
      segment_ids: the segment of each row, or a `Plan`. A row whose id is negative or too large is
        dropped. Ids with several axes match the axes of `data` from `axis` on.
      num_segments: the number of segments; static. It defaults to that of a plan or, where the ids
        are not traced, to the largest id plus one.
      indices_are_sorted: a hint that the ids ascend. A false hint costs time, never correctness.
      unique_indices: accepted as in `jax.ops`, and ignored.
      axis: the axis of `data` that the ids index; static.
      deterministic: accepted for uniformity. Every run gives the same bits either way.
      implementation: "cuda" for the kernels, "jnp" for plain JAX, or None to choose by platform.

    Returns:
      The maxima, in the dtype of `data`. An empty segment gives -inf, the dtype's least integer, or
      False.

    Raises:
      TypeError: if a dtype is wrong, or `num_segments` is missing where the ids are traced.
      ValueError: if the ids do not match `data`, a plan was made for other sizes, or an option is
        invalid.

    Examples:
      >>> segment_max([1.0, 2.0, 4.0], [2, 0, 2], 3)
      Array([  2., -inf,   4.], dtype=float32)
    """
    op = "segment_max"
    x = _indexing.numbers(op, "data", data, booleans=True)
    index = _indexing.segments(
        op, x, segment_ids, num_segments, indices_are_sorted, axis, deterministic, implementation
    )
    return _find("best", x, index, smallest=False)


@_indexing.segment_operation
def segment_min(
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
    """Finds the minimum of each segment.

    The result is exact, and a NaN in a segment makes it NaN. Of elements that tie, the first gets
    the whole gradient.

    Args:
      data: floats, integers or booleans.
      segment_ids: the segment of each row, or a `Plan`. A row whose id is negative or too large is
        dropped. Ids with several axes match the axes of `data` from `axis` on.
      num_segments: the number of segments; static. It defaults to that of a plan or, where the ids
        are not traced, to the largest id plus one.
      indices_are_sorted: a hint that the ids ascend. A false hint costs time, never correctness.
      unique_indices: accepted as in `jax.ops`, and ignored.
      axis: the axis of `data` that the ids index; static.
      deterministic: accepted for uniformity. Every run gives the same bits either way.
      implementation: "cuda" for the kernels, "jnp" for plain JAX, or None to choose by platform.

    Returns:
      The minima, in the dtype of `data`. An empty segment gives inf, the dtype's greatest integer,
      or True.

    Raises:
      TypeError: if a dtype is wrong, or `num_segments` is missing where the ids are traced.
      ValueError: if the ids do not match `data`, a plan was made for other sizes, or an option is
        invalid.

    Examples:
      >>> segment_min([1.0, 2.0, 4.0], [2, 0, 2], 3)
      Array([ 2., inf,  1.], dtype=float32)
    """
    op = "segment_min"
    x = _indexing.numbers(op, "data", data, booleans=True)
    index = _indexing.segments(
        op, x, segment_ids, num_segments, indices_are_sorted, axis, deterministic, implementation
    )
    return _find("best", x, index, smallest=True)


@_indexing.segment_operation
def segment_argmax(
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
    """Finds the position of the maximum of each segment.

    Of elements that tie, the first is chosen. NaN counts as the maximum.

    Args:
      data: floats, integers or booleans.
      segment_ids: the segment of each row, or a `Plan`. A row whose id is negative or too large is
        dropped. Ids with several axes match the axes of `data` from `axis` on.
      num_segments: the number of segments; static. It defaults to that of a plan or, where the ids
        are not traced, to the largest id plus one.
      indices_are_sorted: a hint that the ids ascend. A false hint costs time, never correctness.
      unique_indices: accepted as in `jax.ops`, and ignored.
      axis: the axis of `data` that the ids index; static.
      deterministic: accepted for uniformity. Every run gives the same bits either way.
      implementation: "cuda" for the kernels, "jnp" for plain JAX, or None to choose by platform.

    Returns:
      The positions along `axis`, as int32. An empty segment gives -1. For ids with several axes, a
      position is a flat index into them.

    Raises:
      TypeError: if a dtype is wrong, or `num_segments` is missing where the ids are traced.
      ValueError: if the ids do not match `data`, a plan was made for other sizes, or an option is
        invalid.

    Examples:
      >>> segment_argmax([4.0, 2.0, 4.0], [2, 0, 2], 3)
      Array([ 1, -1,  0], dtype=int32)
    """
    op = "segment_argmax"
    x = _indexing.numbers(op, "data", data, booleans=True)
    index = _indexing.segments(
        op, x, segment_ids, num_segments, indices_are_sorted, axis, deterministic, implementation
    )
    return _find("arg", jax.lax.stop_gradient(x), index, smallest=False)


@_indexing.segment_operation
def segment_argmin(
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
    """Finds the position of the minimum of each segment.

    Of elements that tie, the first is chosen. NaN counts as the minimum.

    Args:
      data: floats, integers or booleans.
      segment_ids: the segment of each row, or a `Plan`. A row whose id is negative or too large is
        dropped. Ids with several axes match the axes of `data` from `axis` on.
      num_segments: the number of segments; static. It defaults to that of a plan or, where the ids
        are not traced, to the largest id plus one.
      indices_are_sorted: a hint that the ids ascend. A false hint costs time, never correctness.
      unique_indices: accepted as in `jax.ops`, and ignored.
      axis: the axis of `data` that the ids index; static.
      deterministic: accepted for uniformity. Every run gives the same bits either way.
      implementation: "cuda" for the kernels, "jnp" for plain JAX, or None to choose by platform.

    Returns:
      The positions along `axis`, as int32. An empty segment gives -1. For ids with several axes, a
      position is a flat index into them.

    Raises:
      TypeError: if a dtype is wrong, or `num_segments` is missing where the ids are traced.
      ValueError: if the ids do not match `data`, a plan was made for other sizes, or an option is
        invalid.

    Examples:
      >>> segment_argmin([4.0, 2.0, 3.0], [2, 0, 2], 3)
      Array([ 1, -1,  2], dtype=int32)
    """
    op = "segment_argmin"
    x = _indexing.numbers(op, "data", data, booleans=True)
    index = _indexing.segments(
        op, x, segment_ids, num_segments, indices_are_sorted, axis, deterministic, implementation
    )
    return _find("arg", jax.lax.stop_gradient(x), index, smallest=True)
