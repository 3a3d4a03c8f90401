"""The loss that trains a proposal network."""

from typing import Any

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
    edges: ArrayLike,
    weights: ArrayLike,
    proposal_edges: ArrayLike,
    proposal_weights: ArrayLike,
    *,
    implementation: Implementation = None,
) -> Array:
    """How far a proposal's weights fall short of bounding the final ones, as in Mip-NeRF 360.

    The loss of a ray is `sum(max(0, w - bound)**2 / (w + eps))`, where `eps` is float32's and
    `bound` sums the proposal weights whose intervals overlap that of `w`. As in the authors' code,
    a proposal interval that starts just where that of `w` ends counts too.

    Only `proposal_weights` gets a gradient. Sums are in at least float32.

    Args:
      edges, weights: `[..., S + 1]`, ascending, and `[..., S]`.
      proposal_edges, proposal_weights: `[..., P + 1]`, ascending, and `[..., P]`.

    Returns:
      `[...]`.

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
