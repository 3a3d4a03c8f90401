"""Nearest neighbours, ball queries and Chamfer distance."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jax_ext import scatter
from jax_ext._core import checks, trial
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
        worthwhile=trial.enabled,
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
    queries: ArrayLike,
    points: ArrayLike,
    k: int,
    *,
    exclude_self: bool = False,
    batch: ArrayLike | None = None,
    query_batch: ArrayLike | None = None,
    deterministic: bool = False,
    implementation: Implementation = None,
) -> tuple[Array, Array]:
    """The `k` nearest points of each query, exactly. Ties go to the lower index.

    A row with NaN or inf is padding: it has no neighbours, and is nobody's neighbour.

    Args:
      queries: `[Q, D]`. Two or three columns are searched through a tree, and any other number,
        as for features, by trying every pair.
      points: `[N, D]`.
      k: static, and may exceed N.
      exclude_self: whether point i is never a neighbour of query i. Equal points still are.
      batch: `[N]` integer ids in any order, for a ragged batch. A negative id marks padding.
      query_batch: `[Q]` ids. A query sees only the points that have its own.
      deterministic: makes the kernels give the same bits for the gradient of `points` on every run.
      implementation: "cuda", "jnp", or None for the best that the platform has.

    Returns:
      `indices` and squared `distances`, each `[Q, k]`, nearest first. A missing neighbour has index
      -1 and distance inf. The distances have gradients in `queries` and `points`.

    Raises:
      ValueError: for a wrong shape or option, or if only one of the two ids is given.
      TypeError: if the clouds are not floats, the ids are not integers, or `k` is traced.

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
    queries: ArrayLike,
    points: ArrayLike,
    radius: ArrayLike,
    k: int,
    *,
    exclude_self: bool = False,
    batch: ArrayLike | None = None,
    query_batch: ArrayLike | None = None,
    implementation: Implementation = None,
) -> Array:
    """The first `k` points by index that are nearer than `radius` to each query, as in PointNet++.

    Args:
      queries: `[Q, 2]` or `[Q, 3]`. A row with NaN or inf is padding, here and in `points`.
      points: `[N, 2]` or `[N, 3]`.
      radius: not squared; a number or `[Q]`, which may be traced. A point at exactly this distance
        is outside, so a radius that is not positive finds nothing.
      k: static, and may exceed N.
      exclude_self: whether point i is left out of the ball of query i.
      batch: `[N]` integer ids in any order, for a ragged batch. A negative id marks padding.
      query_batch: `[Q]` ids. A query sees only the points that have its own.
      implementation: "cuda", "jnp", or None for the best that the platform has.

    Returns:
      `[Q, k]` indices in rising order, followed by -1 where a ball holds fewer.

    Raises:
      ValueError: for a wrong shape or option, or if only one of the two ids is given.
      TypeError: if the clouds are not floats, the ids are not integers, or `k` is traced.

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
    a: ArrayLike,
    b: ArrayLike,
    *,
    deterministic: bool = False,
    implementation: Implementation = None,
) -> Array:
    """The mean squared distance to the nearest point of the other cloud, summed over both ways.

    Args:
      a: `[N, 2]` or `[N, 3]`. A row with NaN or inf is padding, and does not count in the mean.
      b: `[M, 2]` or `[M, 3]`, likewise.
      deterministic: makes the kernels give the same bits for the gradients on every run.
      implementation: "cuda", "jnp", or None for the best that the platform has.

    Returns:
      A scalar with gradients in both clouds. It is 0 if either is empty or holds only padding.

    Raises:
      ValueError: for a wrong shape or option.
      TypeError: if the clouds are not floats.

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
