"""The product of each segment, with a derivative that is right at zeros too."""

from typing import Annotated, Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_ext._core import checks, segments
from jax_ext._core.checks import Implementation
from jax_ext._core.kernel import Arrays, Kernel, Shapes
from jax_ext.scatter import _indexing, _strategy
from jax_ext.scatter._indexing import Indexing, Indices
from jax_ext.scatter._sum import read_rows, sum_rows


def _shapes(data: Any, ids: Any, size: int, **_: Any) -> Shapes:
    shape = segments.table_shape(data, ids, size)
    dtype = checks.accumulator(data.dtype) if data.dtype in checks.FLOATS else data.dtype
    return {"product": (shape, dtype), "zeros": (shape, jnp.int32)}


def _reference(data: Array, ids: Array, size: int, **_: Any) -> Arrays:
    factors = segments.for_sums(jnp.where(data == 0, 1, data))
    ones = jnp.ones(segments.table_shape(data, ids, size), factors.dtype)
    zeros = segments.total((data == 0).astype(jnp.int32), ids, size)
    return dict(product=ones.at[ids].multiply(factors, **segments.DROP), zeros=zeros)


_factors = Kernel(
    "segment_product",
    _shapes,
    _reference,
    strategy=_strategy.for_product,
    indexed=segments.longest_axis,
)


@jax.custom_jvp
def _without_zeros(data: Array, index: Indexing) -> tuple[Array, Array]:
    """The product of each segment's values other than zeros, and the number of zeros."""
    found = index.call(_factors, dict(data=data))
    return found["product"], found["zeros"]


@_without_zeros.defjvp
def _without_zeros_jvp(primals: tuple[Array, Indexing], tangents: Any) -> Any:
    data, index = primals
    product, zeros = _without_zeros(data, index)
    values, change = index.wide(data), index.wide(tangents[0])
    shares = jnp.where(values == 0, 0, change / jnp.where(values == 0, 1, values))
    unchanged = jnp.zeros_like(zeros, jax.dtypes.float0)
    return (product, zeros), (product * sum_rows(shares, index, fused=True), unchanged)


@jax.custom_jvp
def _sum_of_zeros(data: Array, index: Indexing, like: Array) -> Array:
    """For each row, the sum of the other zeros in its segment. Only its derivative is not 0."""
    return jnp.zeros_like(like)


@_sum_of_zeros.defjvp
def _sum_of_zeros_jvp(primals: tuple[Array, Indexing, Array], tangents: Any) -> tuple[Array, Array]:
    data, index, _ = primals
    change = jnp.where(data == 0, index.wide(tangents[0]), 0)
    return _sum_of_zeros(*primals), read_rows(sum_rows(change, index), index) - change


def _whole(product: Array, zeros: Array) -> Array:
    return jnp.where(zeros > 0, product * 0, product)  # NaN and inf make NaN of a zero


@jax.custom_jvp
def _product(data: Array, index: Indexing) -> Array:
    return _whole(*_without_zeros(data, index))


@_product.defjvp
def _product_jvp(primals: tuple[Array, Indexing], tangents: Any) -> tuple[Array, Array]:
    data, index = primals
    product, zeros = _without_zeros(data, index)
    values = index.wide(data)
    # The product of the other rows: of those that are not zeros, times that of those that are.
    rest = read_rows(product, index, fused=True) / jnp.where(values == 0, 1, values)
    other_zeros = read_rows(zeros, index, fused=True) - (values == 0).astype(zeros.dtype)
    lone_zero = jnp.where(other_zeros == 1, _sum_of_zeros(data, index, values), 0)
    others = jnp.where(other_zeros == 0, rest, rest * lone_zero)
    change = sum_rows(others * index.wide(tangents[0]), index, fused=True)
    return _product(data, index), change


@_indexing.segment_operation
def segment_prod(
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
    """Multiplies the rows of each segment.

    Floats are multiplied in at least float32 and rounded once. Integers wrap around. First and
    second derivatives are correct at zeros too, as long as the product of the segment's other
    values neither overflows nor underflows.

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
      The products, in the dtype of `data`. An empty segment gives 1.

    Raises:
      TypeError: if a dtype is wrong, or `num_segments` is missing where the ids are traced.
      ValueError: if the ids do not match `data`, a plan was made for other sizes, or an option is
        invalid.

    Examples:
      >>> segment_prod([3.0, 2.0, 4.0], [2, 0, 2], 3)
      Array([ 2.,  1., 12.], dtype=float32)
    """
    op = "segment_prod"
    x = _indexing.numbers(op, "data", data)
    index = _indexing.segments(
        op, x, segment_ids, num_segments, indices_are_sorted, axis, deterministic, implementation
    )
    if x.dtype in checks.FLOATS:
        return _product(x, index).astype(x.dtype)
    return _whole(**index.call(_factors, dict(data=_indexing.widened(x)))).astype(x.dtype)
