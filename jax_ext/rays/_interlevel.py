"""The loss that trains a proposal network."""

from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_ext._core import checks
from jax_ext._core.checks import Implementation
from jax_ext._core.gradients import Differentiable
from jax_ext._core.kernel import Arrays, Kernel, Shapes
from jax_ext._core.operation import operation
from jax_ext.rays._histograms import check_histogram, count_up_to

_EPSILON = float(np.finfo(np.float32).eps)


def _shapes(weights: Any, **_: Any) -> Shapes:
    return dict(loss=((), weights.dtype), slopes=(weights.shape, checks.accumulator(weights.dtype)))


def _reference(
    edges: Array, weights: Array, proposal_edges: Array, proposal_weights: Array
) -> Arrays:
    dtype = checks.accumulator(weights.dtype)
    weights = weights.astype(dtype)
    sums = jnp.cumulative_sum(proposal_weights.astype(dtype), include_initial=True)
    passed = count_up_to(proposal_edges, edges)
    first, end = jnp.maximum(passed[:-1] - 1, 0), jnp.minimum(passed[1:], len(proposal_weights))
    excess = jnp.maximum(weights - (sums[end] - sums[first]), 0)
    share = excess / (weights + _EPSILON)
    return dict(loss=(excess * share).sum(), slopes=-2 * share)


_interlevel_loss = Differentiable(
    Kernel("interlevel_loss", _shapes, _reference, optional=["slopes"]),
    wrt=["proposal_weights"],
    saved=["slopes"],
)


@operation("edges", "weights", "proposal_edges", "proposal_weights")
def interlevel_loss(
    edges: Annotated[ArrayLike, "*rays bins+1"],
    weights: Annotated[ArrayLike, "*rays bins"],
    proposal_edges: Annotated[ArrayLike, "*rays proposal_bins+1"],
    proposal_weights: Annotated[ArrayLike, "*rays proposal_bins"],
    *,
    implementation: Implementation = None,
) -> Annotated[Array, "*rays"]:
    """Computes the proposal loss of Mip-NeRF 360 (Barron et al., 2022) for each ray.

    The loss penalises proposal weights that fail to bound the final weights from above. It is
    `sum(max(0, w - bound)**2 / (w + eps))`, where `eps` is `2**-23` and `bound` sums the proposal
    weights whose intervals overlap that of `w`. As in the authors' code, a proposal interval that
    starts exactly where that of `w` ends counts too. Sums are in at least float32.

    Args:
      edges: the edges of the final intervals, ascending.
      weights: the final rendering weights, `w`.
      proposal_edges: the edges of the proposal's intervals, ascending.
      proposal_weights: the proposal's weights. This is the only argument that gets a gradient.
      implementation: "cuda" for the kernels, "jnp" for plain JAX, or None to choose by platform.

    Returns:
      The loss of each ray.

    Raises:
      TypeError: if the arrays are not floats.
      ValueError: if the shapes do not match.

    Examples:
      >>> print(f"{interlevel_loss([0.0, 1], [1.0], [0.0, 2, 4], [0.5, 0.5]):.2f}")
      0.25
    """
    op = "interlevel_loss"
    given = dict(edges=edges, weights=weights, proposal_edges=proposal_edges)
    *fixed, proposal_weights = checks.floats(op, **given, proposal_weights=proposal_weights)
    edges, weights, proposal_edges = jax.lax.stop_gradient(fixed)
    check_histogram(op, "", edges, weights)
    checks.shape(
        op, "proposal_weights", proposal_weights, [*weights.shape[:-1], "P"], "like weights"
    )
    check_histogram(op, "proposal_", proposal_edges, proposal_weights)
    operands = dict(edges=edges, weights=weights, proposal_edges=proposal_edges)
    return _interlevel_loss(
        operands | dict(proposal_weights=proposal_weights),
        batch_ndim=weights.ndim - 1,
        implementation=implementation,
    )["loss"]
