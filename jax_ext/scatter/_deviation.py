"""The standard deviation of each segment."""

import functools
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

# The corrected two-pass algorithm subtracts the effect of the mean's rounding from the sum of
# squares. If less than this fraction remains, the remainder is rounding too: the values are equal.
_NOISE = 2.0**-10
_RESULTS = ("variance", "mean", "count")


def _shapes(data: Any, ids: Any, size: int, **_: Any) -> Shapes:
    shape = segments.table_shape(data, ids, size)
    return dict.fromkeys(_RESULTS, (shape, checks.accumulator(data.dtype)))


def _per_degree(x: Array, count: Array, ddof: int) -> Array:
    """`x` over the degrees of freedom, or times 0 where there are none."""
    return x * jnp.where(count > ddof, 1 / jnp.maximum(count - ddof, 1), 0)


def _reference(data: Array, ids: Array, size: int, ddof: int, **_: Any) -> Arrays:
    values = segments.for_sums(data)
    sums = segments.total(values, ids, size)
    count = segments.total(jnp.ones_like(ids), ids, size).astype(sums.dtype)
    count = jnp.broadcast_to(segments.against(count, sums), sums.shape)
    # The barrier makes XLA round this mean once, for both the deviations and the result.
    rough = jax.lax.optimization_barrier(sums / jnp.maximum(count, 1))
    deviations = values - segments.read_rows(rough, ids)
    drift = segments.total(deviations, ids, size)
    squares = segments.total(deviations * deviations, ids, size)
    shift = drift / jnp.maximum(count, 1)
    corrected = squares - drift * shift
    corrected = jnp.where(corrected < _NOISE * squares, 0, corrected)
    return dict(variance=_per_degree(corrected, count, ddof), mean=rough + shift, count=count)


_moments_kernel = Kernel(
    "segment_moments",
    _shapes,
    _reference,
    optional=["mean", "count"],
    strategy=_strategy.for_moments,
    indexed=segments.longest_axis,
)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _moments(data: Array, index: Indexing, ddof: int) -> tuple[Array, ...]:
    found = index.call(_moments_kernel, dict(data=data), ddof=ddof)
    return tuple(found[name] for name in _RESULTS)


@_moments.defjvp
def _moments_jvp(ddof: int, primals: tuple[Array, Indexing], tangents: Any) -> Any:
    data, index = primals
    _, mean, count = found = _moments(data, index, ddof)
    deviations = index.wide(data) - read_rows(mean, index, fused=True)
    change = index.wide(tangents[0])
    d_variance = _per_degree(2 * sum_rows(deviations * change, index, fused=True), count, ddof)
    d_mean = _per_degree(sum_rows(change, index, fused=True), count, 0)
    return found, (d_variance, d_mean, jnp.zeros_like(count))


@_indexing.segment_operation
def segment_std(
    data: Annotated[ArrayLike, "rows *features"],
    segment_ids: Annotated[Indices, "rows"],
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    *,
    ddof: int = 0,
    axis: int = 0,
    deterministic: bool = False,
    implementation: Implementation = None,
) -> Annotated[Array, "num_segments *features"]:
    """Computes the standard deviation of each segment.

    The squared deviations from the mean are summed in at least float32, so a large mean costs no
    precision.

    Args:
      data: floats.
      segment_ids: the segment of each row, or a `Plan`. A row whose id is negative or too large is
        dropped. Ids with several axes match the axes of `data` from `axis` on.
      num_segments: the number of segments; static. It defaults to that of a plan or, where the ids
        are not traced, to the largest id plus one.
      indices_are_sorted: a hint that the ids ascend. A false hint costs time, never correctness.
      unique_indices: accepted as in `jax.ops`, and ignored.
      ddof: the sum of squares is divided by the number of rows minus this, as in `jnp.std`; static.
      axis: the axis of `data` that the ids index; static.
      deterministic: makes the kernels give the same bits on every run, for gradients too.
      implementation: "cuda" for the kernels, "jnp" for plain JAX, or None to choose by platform.

    Returns:
      The standard deviations, in the dtype of `data`. A segment of equal values, or of at most
      `ddof` rows, gives 0 with gradient 0.

    Raises:
      TypeError: if a dtype is wrong, or `num_segments` is missing where the ids are traced.
      ValueError: if the ids do not match `data`, a plan was made for other sizes, or an option is
        invalid.

    Examples:
      >>> segment_std([1.0, 2.0, 4.0], [2, 0, 2], 3)
      Array([0. , 0. , 1.5], dtype=float32)
    """
    op = "segment_std"
    (x,) = checks.floats(op, data=data)
    index = _indexing.segments(
        op, x, segment_ids, num_segments, indices_are_sorted, axis, deterministic, implementation
    )
    variance = _moments(x, index, checks.static_int(op, "ddof", ddof))[0]
    flat = variance == 0
    return jnp.where(flat, 0, jnp.sqrt(jnp.where(flat, 1, variance))).astype(x.dtype)
