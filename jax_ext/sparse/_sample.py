"""Reading a tensor at given cells, or between them."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_ext import scatter
from jax_ext._core import checks
from jax_ext._core.checks import Implementation
from jax_ext._core.operation import operation
from jax_ext.sparse import _ranks
from jax_ext.sparse._geometry import columns
from jax_ext.sparse._tensor import SparseTensor, check_tensor


@operation("x", "coords")
def lookup(x: SparseTensor, coords: ArrayLike, *, implementation: Implementation = None) -> Array:
    """Find cells among the rows of a tensor.

    `scatter.gather(x.features, rows)` then gives their features, with zeros for absent cells.

    Args:
      x: the tensor to search.
      coords: integers `[..., 1 + rank]`, in the columns of `x.coords`.
      implementation: None for the kernels on a GPU and jnp elsewhere, "cuda" or "jnp".

    Returns:
      int32 `[...]`: the row that holds each cell, or -1.

    Raises:
      TypeError, ValueError: an argument has the wrong type, shape or value.

    >>> x = SparseTensor([[5.0], [7.0]], [[0, 0, 0], [0, 1, 1]], (2, 2))
    >>> lookup(x, [[0, 1, 1], [0, 1, 0]]).tolist()
    [1, -1]
    """
    op = "lookup"
    checks.implementation(op, implementation)
    check_tensor(op, "x", x)
    coords = checks.indices(op, "coords", coords)
    checks.shape(op, "coords", coords, [..., 1 + len(x.shape)], columns(len(x.shape)))
    return _ranks.find(x.coords, coords, x.shape, implementation)


@operation("x", "positions")
def interpolate(
    x: SparseTensor,
    positions: ArrayLike,
    *,
    normalize: bool = False,
    deterministic: bool = False,
    implementation: Implementation = None,
) -> Array:
    """Multilinear samples of a tensor. Features and positions get gradients.

    Args:
      x: the tensor to sample.
      positions: `[..., 1 + rank]` in the columns and units of `x.coords`, the batch first. A row's
        features sit exactly at its coords, and absent cells count as 0. A position with NaN, inf or
        a negative batch is padding.
      normalize: divides by the weight of the cells that are present, so that a constant stays
        constant at the edge of a surface. Where none is, the result is 0.
      deterministic: makes the gradient of the features the same bits on every run.
      implementation: None for the kernels on a GPU and jnp elsewhere, "cuda" or "jnp".

    Returns:
      `[..., C]` in the dtype of `x.features`.

    Raises:
      TypeError, ValueError: an argument has the wrong type, shape or value.

    >>> x = SparseTensor([[4.0], [8.0]], [[0, 0, 0], [0, 0, 1]], (2, 2))
    >>> interpolate(x, [[0, 0, 0.25], [0, 0.5, 0.25]]).tolist()
    [[5.0], [2.5]]
    """
    op = "interpolate"
    checks.implementation(op, implementation)
    check_tensor(op, "x", x)
    rank, positions = len(x.shape), checks.array(op, "positions", positions)
    checks.shape(op, "positions", positions, [..., 1 + rank], columns(rank))
    normalize = checks.static_bool(op, "normalize", normalize)
    deterministic = checks.deterministic(op, deterministic)

    positions = positions.astype(checks.accumulator(positions.dtype))
    real = (jnp.abs(positions) < 2.0**31).all(-1, keepdims=True)
    positions = jnp.where(real, positions, -1)[..., None, :]
    low = jnp.floor(positions)
    corners = np.array(list(np.ndindex(1, *[2] * rank)), np.int32)  # the batch does not step
    rows = _ranks.find(x.coords, low.astype(jnp.int32) + corners, x.shape, implementation)

    wide = jnp.promote_types(positions.dtype, x.features.dtype)
    fractions = (positions - low).astype(wide)
    shares = jnp.where(corners == 1, fractions, 1 - fractions)
    weights = jnp.where(rows >= 0, shares[..., 1], 0)
    for axis in range(2, 1 + rank):
        weights *= shares[..., axis]
    if normalize:
        total = weights.sum(-1, keepdims=True)
        weights = jnp.where(total > 0, weights / jnp.where(total > 0, total, 1), 0)
    values = scatter.gather(
        x.features, rows, deterministic=deterministic, implementation=implementation
    )
    return (weights[..., None] * values.astype(wide)).sum(-2).astype(x.features.dtype)
