"""Reading a tensor at given cells, or between them."""

from typing import Annotated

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
def lookup(
    x: SparseTensor,
    coords: Annotated[ArrayLike, "*queries 1+rank"],
    *,
    implementation: Implementation = None,
) -> Annotated[Array, "*queries"]:
    """Finds cells among the rows of a tensor.

    `scatter.gather(x.features, rows)` then gives their features, with zeros for absent cells.

    Args:
      x: The tensor to search.
      coords: The integer cells to find, with the same columns as `x.coords`.
      implementation: `None` runs the CUDA kernels on an NVIDIA GPU and jnp elsewhere. `"cuda"` or
        `"jnp"` forces one of the two.

    Returns:
      The int32 row that holds each cell, or -1.

    Raises:
      TypeError: If an argument has the wrong type or dtype.
      ValueError: If an argument has the wrong shape or value.

    Examples:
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
    positions: Annotated[ArrayLike, "*queries 1+rank"],
    *,
    normalize: bool = False,
    deterministic: bool = False,
    implementation: Implementation = None,
) -> Annotated[Array, "*queries channels"]:
    """Samples a tensor between its cells, by multilinear interpolation.

    The arithmetic is in at least float32. Gradients reach the features and the positions.

    Args:
      x: The tensor to sample.
      positions: Where to sample, in the columns and units of `x.coords`, with the batch index
        first. A row's features sit exactly at its coords, and absent cells count as 0. A position
        with NaN, inf or a negative batch index is padding.
      normalize: Whether to divide by the total weight of the cells that are present, so that a
        constant field stays constant at the edge of a surface. Where no cell is present, the result
        is 0.
      deterministic: Whether the gradient of the features must have the same bits on every run.
      implementation: `None` runs the CUDA kernels on an NVIDIA GPU and jnp elsewhere. `"cuda"` or
        `"jnp"` forces one of the two.

    Returns:
      The samples, in the dtype of `x.features`.

    Raises:
      TypeError: If an argument has the wrong type or dtype.
      ValueError: If an argument has the wrong shape or value.

    Examples:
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
