"""Nearest neighbours, ball queries and Chamfer distance."""

import functools
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jax_ext import scatter
from jax_ext._core import checks
from jax_ext._core.checks import Implementation
from jax_ext._core.kernel import Arrays, Kernel, Shapes
from jax_ext._core.operation import operation
from jax_ext.points import _clouds, _search_reference


def _shapes(queries: Any, k: int, limits: Any = None, **_: Any) -> Shapes:
    shape = (queries.shape[0], k)
    distances = (shape, queries.dtype) if limits is None else None
    return {"indices": (shape, np.int32), "distances": distances}


# The cloud is a table, so a vmap over the queries alone indexes it once.
_knn, _knn_features, _ball_query = (
    Kernel(
        name,
        _shapes,
        _search_reference.search,
        tables=["points", "batch"],
        optional=["indices", "distances"],
        indexed=lambda points, **_: points.shape[0],
    )
    for name in ("knn", "knn_features", "ball_query")
)


def _operands(
    op: str,
    queries: Array,
    points: Array,
    query_batch: ArrayLike | None = None,
    batch: ArrayLike | None = None,
    exclude_self: bool = False,
) -> dict[str, Any]:
    if (batch is None) != (query_batch is None):
        raise ValueError(f"{op}: batch and query_batch must be given together")
    exclude_self = checks.static_bool(op, "exclude_self", exclude_self)
    return dict(
        queries=lax.stop_gradient(_clouds.widened(queries)),
        points=lax.stop_gradient(_clouds.widened(points)),
        query_batch=_clouds.ids(op, "query_batch", query_batch, queries),
        batch=_clouds.ids(op, "batch", batch, points),
        excluded=jnp.arange(len(queries), dtype=np.int32) if exclude_self else None,
    )


def _neighbours(
    queries: Array,
    points: Array,
    operands: Arrays,
    k: int,
    deterministic: bool,
    implementation: Implementation,
) -> tuple[Array, Array]:
    """Indices, and distances that have gradients and are in at least float32."""
    kernel = _knn
    if points.shape[1] not in (2, 3):
        kernel = _knn_features
        operands = operands | {
            ids: _clouds.ids_with_padding(operands[cloud], operands[ids])
            for cloud, ids in (("queries", "query_batch"), ("points", "batch"))
        }
    found = kernel(operands, implementation=implementation, row_ndim=1, k=k)
    pairs = _clouds.widened(queries), _clouds.widened(points), found["indices"]
    distances = _with_gradients(deterministic, implementation, *pairs, found["distances"])
    return found["indices"], distances


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _with_gradients(
    deterministic: bool,
    implementation: Implementation,
    queries: Array,
    points: Array,
    indices: Array,
    distances: Array,
) -> Array:
    """The search's own distances, as a function of the pairs that it found."""
    return distances


@_with_gradients.defjvp
def _distances_jvp(
    deterministic: bool, implementation: Implementation, primals: Any, tangents: Any
) -> tuple[Array, Array]:
    indices = primals[2]

    def differences(queries: Array, points: Array) -> Array:
        theirs = scatter.gather(
            points, indices, deterministic=deterministic, implementation=implementation
        )
        return jnp.where(indices[..., None] >= 0, queries[:, None] - theirs, 0)

    change = 2 * (differences(*primals[:2]) * differences(*tangents[:2])).sum(-1)
    return _with_gradients(deterministic, implementation, *primals), change


@operation(
    "queries",
    "points",
    "batch",
    "query_batch",
    on_host=_clouds.near_the_origin("points", "queries"),
)
def knn(
    queries: Annotated[ArrayLike, "queries dims"],
    points: Annotated[ArrayLike, "points dims"],
    k: int,
    *,
    exclude_self: bool = False,
    batch: Annotated[ArrayLike, "points"] | None = None,
    query_batch: Annotated[ArrayLike, "queries"] | None = None,
    deterministic: bool = False,
    implementation: Implementation = None,
) -> tuple[Annotated[Array, "queries k"], Annotated[Array, "queries k"]]:
    """The `k` nearest points of each query, exactly. Ties go to the lower index.

    A row with NaN or inf is padding: it has no neighbours, and is nobody's neighbour.

    Args:
      queries: The positions to search from. With two or three columns a large search uses a tree.
        With any other number, as for features, it tries every pair.
      points: The cloud to search.
      k: The static number of neighbours, which may exceed the number of points.
      exclude_self: Whether point i is never a neighbour of query i. Equal points still are.
      batch: The integer id of each point's cloud, for a ragged batch, in any order. A negative id
        marks padding.
      query_batch: The id of each query. A query finds only points with the same id.
      deterministic: Makes the kernels give the same bits for the gradient of `points` on every run.
      implementation: `"cuda"` runs the CUDA kernels and `"jnp"` runs plain jnp. `None` runs the
        kernels where it can.

    Returns:
      `(indices, distances)`, nearest first. Distances are squared, and are computed in at least
      float32. A missing neighbour has index -1 and distance inf. The distances have gradients with
      respect to `queries` and `points`.

    Raises:
      ValueError: For a wrong shape or option, or if only one of the two ids is given.
      TypeError: If the clouds are not floats, the ids are not integers, or `k` is traced.

    Examples:
      >>> indices, distances = knn([[0.0, 0.0]], [[3.0, 0.0], [0.0, 1.0]], 3)
      >>> indices.tolist(), distances.tolist()
      ([[1, 0, -1]], [[1.0, 9.0, inf]])
    """
    queries, points = _clouds.clouds("knn", any_width=True, queries=queries, points=points)
    operands = _operands("knn", queries, points, query_batch, batch, exclude_self)
    k, deterministic = checks.static_int("knn", "k", k), checks.deterministic("knn", deterministic)
    checks.implementation("knn", implementation)
    indices, distances = _neighbours(queries, points, operands, k, deterministic, implementation)
    return indices, distances.astype(points.dtype)


@operation(
    "queries",
    "points",
    "radius",
    "batch",
    "query_batch",
    on_host=_clouds.near_the_origin("points", "queries"),
)
def ball_query(
    queries: Annotated[ArrayLike, "queries dims"],
    points: Annotated[ArrayLike, "points dims"],
    radius: Annotated[ArrayLike, "#queries"],
    k: int,
    *,
    exclude_self: bool = False,
    batch: Annotated[ArrayLike, "points"] | None = None,
    query_batch: Annotated[ArrayLike, "queries"] | None = None,
    implementation: Implementation = None,
) -> Annotated[Array, "queries k"]:
    """The first `k` points by index that are nearer than `radius` to each query, as in PointNet++.

    Args:
      queries: The centres of the balls, with two or three columns. A row with NaN or inf is
        padding, here and in `points`.
      points: The cloud to search.
      radius: The radius, not squared: one number, or one for each query. It may be traced. A point
        at exactly this distance is outside, so a radius that is not positive finds nothing.
      k: The static number of results for each query, which may exceed the number of points.
      exclude_self: Whether point i is left out of the ball of query i.
      batch: The integer id of each point's cloud, for a ragged batch, in any order. A negative id
        marks padding.
      query_batch: The id of each query. A query finds only points with the same id.
      implementation: `"cuda"` runs the CUDA kernels and `"jnp"` runs plain jnp. `None` runs the
        kernels where it can.

    Returns:
      Indices into `points` in ascending order, followed by -1 where a ball holds fewer than `k`.

    Raises:
      ValueError: For a wrong shape or option, or if only one of the two ids is given.
      TypeError: If the clouds are not floats, the ids are not integers, or `k` is traced.

    Examples:
      >>> ball_query([[0.0, 0.0]], [[0.9, 0.0], [1.0, 0.0], [0.1, 0.0]], 1.0, 3).tolist()
      [[0, 2, -1]]
    """
    queries, points = _clouds.clouds("ball_query", queries=queries, points=points)
    operands = _operands("ball_query", queries, points, query_batch, batch, exclude_self)
    dtype, radius = operands["points"].dtype, checks.array("ball_query", "radius", radius)
    if radius.ndim:
        checks.shape("ball_query", "radius", radius, queries.shape[:1], "or a number")
    radius = lax.stop_gradient(radius).astype(dtype)
    limits = jnp.where(radius > 0, _clouds.squared_length([radius]), 0)
    operands["limits"] = jnp.broadcast_to(limits, queries.shape[:1])
    k = checks.static_int("ball_query", "k", k)
    return _ball_query(operands, implementation=implementation, row_ndim=1, k=k)["indices"]


@operation("a", "b", on_host=_clouds.near_the_origin("a", "b"))
def chamfer(
    a: Annotated[ArrayLike, "n dims"],
    b: Annotated[ArrayLike, "m dims"],
    *,
    deterministic: bool = False,
    implementation: Implementation = None,
) -> Annotated[Array, ""]:
    """The Chamfer distance between two clouds.

    It is the mean squared distance from a point to the nearest point of the other cloud, summed
    over both directions, and is computed in at least float32.

    Args:
      a: A cloud with two or three columns. A row with NaN or inf is padding, and does not count in
        the mean.
      b: The other cloud.
      deterministic: Makes the kernels give the same bits for the gradients on every run.
      implementation: `"cuda"` runs the CUDA kernels and `"jnp"` runs plain jnp. `None` runs the
        kernels where it can.

    Returns:
      A scalar with gradients in both clouds. It is 0 if either is empty or holds only padding.

    Raises:
      ValueError: For a wrong shape or option.
      TypeError: If the clouds are not floats.

    Examples:
      >>> float(chamfer([[0.0, 0.0], [0.0, 2.0]], [[1.0, 0.0]]))  # (1 + 5) / 2 + 1
      4.0
    """
    a, b = _clouds.clouds("chamfer", a=a, b=b)
    deterministic = checks.deterministic("chamfer", deterministic)
    checks.implementation("chamfer", implementation)

    def one_way(queries: Array, points: Array) -> Array:
        operands = _operands("chamfer", queries, points)
        indices, distances = _neighbours(
            queries, points, operands, 1, deterministic, implementation
        )
        count = jnp.maximum((indices >= 0).sum(), 1).astype(distances.dtype)
        return jnp.where(indices >= 0, distances, 0).sum() / count

    dtype, a, b = a.dtype, _clouds.widened(a), _clouds.widened(b)
    return (one_way(a, b) + one_way(b, a)).astype(dtype)
