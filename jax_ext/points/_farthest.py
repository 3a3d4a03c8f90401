"""Farthest point sampling."""

from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jax_ext._core import checks, faults
from jax_ext._core.checks import Implementation
from jax_ext._core.kernel import Arrays, Kernel
from jax_ext._core.operation import operation
from jax_ext.points import _clouds


def _reference(
    points: Array, starts: Array, n: int, by_id: bool, batch: Array | None = None
) -> Arrays:
    """The state is each point's distance to the nearest pick, or -1 if it cannot be picked."""
    count, samples = len(points), len(starts)
    if count == 0:
        return {"picks": jnp.full((samples, n), -1)}
    ids, columns = _clouds.ids_with_padding(points, batch), points.T
    rows = jnp.arange(count, dtype=np.int32)
    # From one value for each sample to one for each point, and back.
    spread = (lambda x: x[..., ids]) if by_id else (lambda x: x)

    def greatest(x: Array) -> Array:
        return jax.ops.segment_max(x, ids, samples) if by_id else x.max(keepdims=True)

    def farthest(distances: Array) -> Array:
        best = (distances == spread(greatest(distances))) & (distances >= 0)
        countdown = greatest(jnp.where(best, count - rows, 0))
        return jnp.where(countdown > 0, count - countdown, -1)

    def step(state: tuple[Array, Array], _: Any) -> tuple[tuple[Array, Array], Array]:
        distances, picks = state
        nearer = jnp.minimum(distances, _clouds.squared_length(columns - spread(columns[:, picks])))
        affected = (distances >= 0) & (True if batch is None else ids == spread(ids[picks]))
        distances = jnp.where(rows == spread(picks), -1, jnp.where(affected, nearer, distances))
        return (distances, farthest(distances)), picks

    distances = jnp.where(ids >= 0, jnp.full(count, np.inf, points.dtype), -1)
    given = farthest(jnp.where(rows == spread(starts), distances, -1))
    first = jnp.where(given >= 0, given, farthest(distances))
    _, picks = lax.scan(step, (distances, first), length=min(n, count))
    return {"picks": jnp.pad(picks.T, ((0, 0), (0, n - len(picks))), constant_values=-1)}


_farthest_points = Kernel(
    "farthest_points",
    lambda starts, n, **_: {"picks": ((starts.shape[0], n), np.int32)},
    _reference,
    indexed=lambda points, **_: points.shape[0],
)


@operation("points", "start", "batch", on_host=_clouds.near_the_origin("points"))
def farthest_points(
    points: Annotated[ArrayLike, "points dims"],
    n: int,
    *,
    start: Annotated[ArrayLike, "*#batch_size"] = 0,
    batch: Annotated[ArrayLike, "points"] | None = None,
    batch_size: int | None = None,
    implementation: Implementation = None,
) -> Annotated[Array, "*batch_size n"]:
    """Picks `n` points, each as far as possible from those before it. Ties go to the lower index.

    Args:
      points: A cloud with two or three columns. A row with NaN or inf is padding, and is never
        picked.
      n: The static number of picks, which may exceed the number of points.
      start: The index of the first pick, which may be traced. With `batch_size`, there may be one
        for each cloud. If it is not a point of the cloud, the cloud's first point is taken.
      batch: The integer id of each point's cloud, for a ragged batch, in any order. A negative id
        marks padding. Points with different ids count as infinitely far apart, so the clouds share
        the `n` picks and are thinned to the same spacing.
      batch_size: The static number of clouds. If it is given, each cloud gets `n` picks of its own.
      implementation: `"cuda"` runs the CUDA kernels and `"jnp"` runs plain jnp. `None` runs the
        kernels where it can.

    Returns:
      Indices into `points`, with a leading axis only if `batch_size` is given. No index comes
      twice, even among equal points, and -1 follows once all points have been picked.

    Raises:
      ValueError: For a wrong shape or option. Outside `jit`, also for an id of `batch_size` or
        more, which is padding within it.
      TypeError: If the points are not floats, an index or id is not an integer, or `n` is traced.

    Examples:
      >>> farthest_points([[0.0, 0.0], [0.0, 0.0], [1.0, 0.0]], 4).tolist()
      [0, 2, 1, -1]
    """
    op = "farthest_points"
    (points,) = _clouds.clouds(op, points=points)
    n, start = checks.static_int(op, "n", n), checks.indices(op, "start", start)
    ids, samples = _clouds.ids(op, "batch", batch, points), 1
    if batch_size is not None:
        if ids is None:
            raise ValueError(f"{op}: batch_size needs batch, the id of each point")
        samples = checks.static_int(op, "batch_size", batch_size, 1)
        faults.refuse_if(ids >= samples, f"{op}: batch has an id of batch_size={samples} or more")
        ids = jnp.where(ids < samples, ids, -1)
    if start.ndim:
        checks.shape(op, "start", start, () if batch_size is None else (samples,))
    operands = dict(
        points=lax.stop_gradient(_clouds.widened(points)),
        starts=jnp.broadcast_to(start, (samples,)),
        batch=ids,
    )
    by_id = batch_size is not None
    picks = _farthest_points(operands, implementation=implementation, n=n, by_id=by_id)["picks"]
    return picks if by_id else picks[0]
