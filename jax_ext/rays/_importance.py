"""Drawing new intervals where a ray's weights are large."""

from typing import Annotated, Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_ext._core import checks
from jax_ext._core.checks import Implementation
from jax_ext._core.kernel import Arrays, Kernel
from jax_ext._core.operation import operation
from jax_ext.rays._histograms import check_histogram, count_up_to


def _reference(edges: Array, weights: Array, num_samples: int, offset: Any = 0.5) -> Arrays:
    dtype = checks.accumulator(weights.dtype)
    edges, weights = edges.astype(dtype), jnp.maximum(weights.astype(dtype), 0)
    if num_samples == 1:
        return dict(new_edges=jnp.stack([edges[0], edges[-1]]))
    sums = jnp.cumulative_sum(jnp.where(weights.sum() == 0, 1, weights), include_initial=True)
    # Staying below the total keeps the last quantile out of any empty bins at the end.
    shares = (jnp.arange(num_samples, dtype=dtype) + offset) / num_samples
    targets = jnp.minimum(shares, 1 - jnp.finfo(dtype).eps) * sums[-1]
    bins = count_up_to(sums[1:-1], targets)
    within = (targets - sums[bins]) / (sums[bins + 1] - sums[bins])
    quantiles = edges[bins] + within * (edges[bins + 1] - edges[bins])
    half_gaps = jnp.diff(quantiles) / 2
    first = jnp.maximum(quantiles[:1] - half_gaps[:1], edges[0])
    last = jnp.minimum(quantiles[-1:] + half_gaps[-1:], edges[-1])
    return dict(new_edges=jnp.concatenate([first, quantiles[:-1] + half_gaps, last]))


_importance_sample = Kernel(
    "importance_sample",
    lambda edges, num_samples, **_: dict(new_edges=((num_samples + 1,), edges.dtype)),
    _reference,
)


@operation("edges", "weights", "key")
def importance_sample(
    edges: Annotated[ArrayLike, "*rays bins+1"],
    weights: Annotated[ArrayLike, "*rays bins"],
    num_samples: int,
    *,
    key: Annotated[Array, ""] | None = None,
    implementation: Implementation = None,
) -> Annotated[Array, "*rays num_samples+1"]:
    """Resamples each ray into intervals of about equal weight, as in Mip-NeRF 360.

    The weights define a piecewise-constant density, whose quantiles `(k + b) / num_samples` are the
    new samples. The new edges lie midway between those. The two outer edges are mirrored about the
    outer samples and clamped to the old range, and a single interval covers that whole range. The
    op computes in at least float32, and stops gradients.

    Args:
      edges: the edges of the old intervals, ascending.
      weights: the weight of each old interval. They need not sum to 1. Negative weights count as 0,
        and weights that are all zero count as equal.
      num_samples: the number of new intervals; static.
      key: a PRNG key that draws one `b` from 0 to 1 for each ray. Without it, `b` is 0.5.
      implementation: "cuda" for the kernels, "jnp" for plain JAX, or None to choose by platform.

    Returns:
      The edges of the new intervals.

    Raises:
      TypeError: if the arrays are not floats, or `num_samples` is not a static integer.
      ValueError: if the shapes do not match, a ray has no weights, or `num_samples` is below 1.

    Examples:
      >>> print(importance_sample([0.0, 1, 2, 3], [0.0, 1, 0], 4))
      [1.   1.25 1.5  1.75 2.  ]
    """
    op = "importance_sample"
    edges, weights = jax.lax.stop_gradient(checks.floats(op, edges=edges, weights=weights))
    check_histogram(op, "", edges, weights)
    checks.static_int(op, "the number of weights of a ray", weights.shape[-1], 1)
    num_samples = checks.static_int(op, "num_samples", num_samples, 1, checks.INT32_MAX - 32)
    dtype = checks.accumulator(weights.dtype)
    offset = None if key is None else jax.random.uniform(key, weights.shape[:-1], dtype)
    return _importance_sample(
        dict(edges=edges, weights=weights, offset=offset),
        batch_ndim=weights.ndim - 1,
        implementation=implementation,
        num_samples=num_samples,
    )["new_edges"]
