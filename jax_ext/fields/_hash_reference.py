"""The hash encoding and its transpose in jnp: what runs where there is no CUDA."""

import functools
import itertools
import operator
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ext._core import sharding
from jax_ext._core.kernel import Arrays

_PRIMES = (1, 2654435761, 805459861, 3674653429)
_SPLIT = 2.0**12  # multiples of its inverse, times a resolution up to it, are exact in float32


def _along_axis(x: Array, scale: np.ndarray) -> tuple[Array, Array, Array]:
    """For coordinates `[N]`, as `[L, N]`: the low vertex, the fraction, and its slope."""
    inside = (x >= 0) & (x <= 1)
    x = jnp.where(inside, x, x > 1)
    # A plain product would round away a dozen bits of the fraction at the finest levels.
    coarse = jnp.floor(x * _SPLIT) / _SPLIT
    beyond = lambda vertex: (coarse * scale - vertex) + (x - coarse) * scale
    vertex = jnp.minimum(jnp.floor(x * scale), scale - 1)
    vertex = jax.lax.stop_gradient(vertex - (beyond(vertex) < 0))
    return vertex.astype(np.uint32), beyond(vertex), inside * scale


def _high_weight(fraction: Array, slope: Array, order: int, interpolation: str) -> Array:
    """The weight of a cell's high side along one axis, differentiated `order` times."""
    f = fraction
    if interpolation == "linear":
        return slope if order else f
    forms = f * f * (3 - 2 * f), 6 * f * (1 - f), 6 - 12 * f, jnp.full_like(f, -12)
    return forms[order] * slope**order if order else forms[0]


def _corners(
    positions: Array,
    resolutions: tuple[int, ...],
    rows: int,
    starts: tuple[int, ...],
    interpolation: str,
    derivatives: tuple[int, ...],
    **_: Any,
) -> Iterator[tuple[Array, Array]]:
    """For each corner of the cells: its rows `[L, N]`, and their weights `[L, N, terms]`."""
    dimensions = positions.shape[1]
    scale = np.array(resolutions, positions.dtype)[:, None]
    axes = [_along_axis(x, scale) for x in positions.T]
    dense = np.array([(r + 1) ** dimensions <= rows for r in resolutions])[:, None]
    for sides in itertools.product((0, 1), repeat=dimensions):
        terms, factors = [], []
        for axis, (side, (vertex, fraction, slope)) in enumerate(zip(sides, axes, strict=True)):
            stride = np.where(dense, (scale.astype(np.int64) + 1) ** axis, _PRIMES[axis])
            terms.append((vertex + np.uint32(side)) * stride.astype(np.uint32))
            orders = [term >> 2 * axis & 3 for term in derivatives]
            rises = [
                (order, _high_weight(fraction, slope, order, interpolation)) for order in orders
            ]
            factors.append(jnp.stack([x if side else int(n == 0) - x for n, x in rises], -1))
        hashed = functools.reduce(operator.xor, terms) % np.uint32(rows)
        row = jnp.where(dense, functools.reduce(operator.add, terms), hashed)
        row += np.array(starts[:-1], np.uint32)[:, None]
        yield row, functools.reduce(operator.mul, factors)


def is_number(positions: Array) -> Array:
    """`[..., 1, 1]`, to mask an encoding with."""
    return ~jnp.isnan(positions).any(-1)[..., None, None]


_IN_RANGE: dict[str, Any] = dict(mode="promise_in_bounds", wrap_negative_indices=False)


def encode(positions: Array, table: Array, **layout: Any) -> Arrays:
    table = table.astype(positions.dtype)  # so that autodiff too sums in float32
    total: Any = sum(
        weight[..., None] * table.at[row].get(**_IN_RANGE)[:, :, None]
        for row, weight in _corners(positions, **layout)
    )
    total = jax.lax.collapse(total.transpose(1, 2, 0, 3), 2)
    return dict(encoded=jnp.where(is_number(positions), total, 0))


def spread(positions: Array, encoded: Array, **layout: Any) -> Arrays:
    levels = len(layout["resolutions"])
    values = jnp.where(is_number(positions), encoded, 0)
    values = values.reshape(*encoded.shape[:2], levels, encoded.shape[2] // levels)
    rows, weights = map(jnp.stack, zip(*_corners(positions, **layout), strict=True))
    column = sharding.vary_like(jnp.zeros(layout["starts"][-1], encoded.dtype), encoded)

    # On a CPU, one scatter for each feature is three times as fast as one for each corner.
    def add(feature: Array) -> Array:
        return column.at[rows].add((weights * feature).sum(-1), **_IN_RANGE)

    columns = [add(feature) for feature in values.transpose(3, 2, 0, 1)]
    return dict(table=jnp.stack(columns, -1) if columns else column[:, None][:, :0])
