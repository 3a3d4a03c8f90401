"""The hash encoding and the network as a JAX user would write them without this library."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np


def _rows(vertex, resolution, size):
    x, y, z = vertex
    side = resolution + 1
    hashed = (x ^ y * np.uint32(2654435761) ^ z * np.uint32(805459861)) % size
    return jnp.where(np.float64(side) ** 3 <= size, x + side * (y + side * z), hashed).astype(int)


def _cell(positions, resolution):
    scaled = positions.clip(0, 1) * resolution
    low = jnp.minimum(jnp.floor(scaled), resolution - 1)
    return low.astype(np.uint32), scaled - low


def _sizes(table, resolutions, max_rows):
    """The table as `[R, F]`, the rows of a hashed level, and where each level starts."""
    if max_rows is None:
        levels, size, features = table.shape
        return table.reshape(-1, features), size, size * np.arange(levels)
    used = -(-np.minimum((np.array(resolutions) + 1) ** 3, max_rows) // 8) * 8
    return table, max_rows, np.cumsum(used) - used


def hash_by_level(table, positions, resolutions, max_rows=None, **_):
    """One gather of all eight corners for each level."""
    corners = np.array(list(itertools.product((0, 1), repeat=3)), np.uint32)[:, ::-1]
    _, size, starts = _sizes(table, resolutions, max_rows)
    levels, encoded = table if max_rows is None else jnp.split(table, starts[1:]), []
    for level, resolution in zip(levels, resolutions, strict=True):
        low, fraction = _cell(positions[:, None], resolution)
        rows = _rows(jnp.moveaxis(low + corners, -1, 0), resolution, size)
        weights = jnp.where(corners, fraction, 1 - fraction).prod(-1, keepdims=True)
        encoded.append((weights * level.at[rows].get(mode="promise_in_bounds")).sum(1))
    return jnp.hstack(encoded)


def hash_by_corner(table, positions, resolutions, max_rows=None, **_):
    """One gather of all levels for each corner, level-major so that a level stays in cache."""
    flat, size, starts = _sizes(table, resolutions, max_rows)
    resolution = np.array(resolutions, np.uint32)[:, None]
    low, fraction = _cell(positions.T[:, None], resolution.astype(np.float32))
    encoded = 0
    for corner in itertools.product((0, 1), repeat=3):
        rows = _rows([x + np.uint32(c) for x, c in zip(low, corner, strict=True)], resolution, size)
        weights = math.prod(f if c else 1 - f for f, c in zip(fraction, corner, strict=True))
        rows += starts[:, None]
        encoded += weights[..., None] * flat.at[rows].get(mode="promise_in_bounds")
    return encoded.transpose(1, 0, 2).reshape(len(positions), -1)


HASH_FORMS = (hash_by_level, hash_by_corner)


def mlp(weights, x, dtype=None):
    x = x.astype(dtype or x.dtype)
    for weight in weights[:-1]:
        x = jax.nn.relu(x @ weight.astype(x.dtype))
    return x @ weights[-1].astype(x.dtype)
