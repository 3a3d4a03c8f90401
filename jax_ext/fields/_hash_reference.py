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

_PRIMES = (1, 2654435761, 805459861)
_SPLIT = 2.0**12  # multiples of its inverse, times a resolution up to it, are exact in float32


def _along_axis(x: Array, scale: np.ndarray) -> tuple[Array, Array, Array]:
    """For coordinates `[N]`, as `[L, N]`: the low vertex, the way to the next, and its slope."""
    inside = (x >= 0) & (x <= 1)
    x = jnp.where(inside, x, x > 1)
    # A plain product would round away a dozen bits of the fraction at the finest levels.
    coarse = jnp.floor(x * _SPLIT) / _SPLIT
    beyond = lambda vertex: (coarse * scale - vertex) + (x - coarse) * scale
    vertex = jnp.minimum(jnp.floor(x * scale), scale - 1)
    vertex = jax.lax.stop_gradient(vertex - (beyond(vertex) < 0))
    return vertex.astype(np.uint32), beyond(vertex), inside * scale


def _corners(
    positions: Array, resolutions: tuple[int, ...], rows: int, derivatives: tuple[int, ...]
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
            value, change = (fraction, slope) if side else (1 - fraction, -slope)
            factors.append(jnp.stack([change if d >> axis & 1 else value for d in derivatives], -1))
        hashed = functools.reduce(operator.xor, terms) % np.uint32(rows)
        row = jnp.where(dense, functools.reduce(operator.add, terms), hashed)
        yield row.astype(np.int32), functools.reduce(operator.mul, factors)


def is_number(positions: Array) -> Array:
    """`[..., 1, 1]`, to mask an encoding with."""
    return ~jnp.isnan(positions).any(-1)[..., None, None]


_IN_RANGE: dict[str, Any] = dict(mode="promise_in_bounds", wrap_negative_indices=False)


def encode(
    positions: Array,
    table: Array,
    resolutions: tuple[int, ...],
    derivatives: tuple[int, ...],
    **_: Any,
) -> Arrays:
    levels, rows, features = table.shape
    table = table.astype(positions.dtype)  # so that autodiff too sums in float32
    read = jax.vmap(lambda level, row: level.at[row].get(**_IN_RANGE))
    total: Any = sum(
        weight[..., None] * read(table, row)[:, :, None]
        for row, weight in _corners(positions, resolutions, rows, derivatives)
    )
    total = total.transpose(1, 2, 0, 3).reshape(
        positions.shape[0], len(derivatives), levels * features
    )
    return dict(encoded=jnp.where(is_number(positions), total, 0))


def spread(
    positions: Array,
    encoded: Array,
    resolutions: tuple[int, ...],
    derivatives: tuple[int, ...],
    rows: int,
    **_: Any,
) -> Arrays:
    levels = len(resolutions)
    features = encoded.shape[-1] // levels
    values = jnp.where(is_number(positions), encoded, 0)
    values = values.reshape(*encoded.shape[:2], levels, features).transpose(2, 0, 1, 3)
    add = jax.vmap(lambda level, row, x: level.at[row].add(x, **_IN_RANGE))
    table = sharding.vary_like(jnp.zeros((levels, rows, features), encoded.dtype), encoded)
    for row, weight in _corners(positions, resolutions, rows, derivatives):
        table = add(table, row, (weight[..., None] * values).sum(2))
    return dict(table=table)
