"""The best 3 x 3 x 3 convolutions and look-ups that a JAX user can write without this library."""

import jax.numpy as jnp
import numpy as np


def _keys(coords, shape):
    nz, ny, nx = (n + 2 for n in shape)
    b, z, y, x = jnp.moveaxis(coords.astype(jnp.uint32), -1, 0)
    return ((b * nz + z + 1) * ny + y + 1) * nx + x + 1


def _search(keys, wanted):
    order = jnp.argsort(keys)
    at = jnp.searchsorted(keys[order], wanted, method="scan_unrolled").clip(max=keys.size - 1)
    return jnp.where(keys[order][at] == wanted, order[at], keys.size)


def neighbours(coords, shape):
    """Row of each voxel's 27 neighbours, or N where there is none. The grid must fit 32 bits."""
    _, ny, nx = (n + 2 for n in shape)
    steps = np.array([((i - 1) * ny + j - 1) * nx + k - 1 for i, j, k in np.ndindex(3, 3, 3)])
    keys = _keys(coords, shape)
    return _search(keys, keys[:, None] + steps.astype(np.uint32))


def lookup(coords, queries, shape):
    """The row of each query, or N. Queries may be one cell outside the grid."""
    return _search(_keys(coords, shape), _keys(queries, shape))


def interpolate(x, positions, coords, shape):
    corners = np.array(list(np.ndindex(1, 2, 2, 2)))
    low = jnp.floor(positions)[:, None]
    weights = (1 - jnp.abs(positions[:, None] - low - corners)).prod(-1)
    rows = lookup(coords, low.astype(jnp.int32) + corners, shape)
    return (weights[..., None] * patches(x, rows)).sum(1).astype(x.dtype)


def patches(x, table):
    return x.at[table].get(mode="fill", fill_value=0)


def conv(x, w, table):
    return jnp.einsum("nki,kio->no", patches(x, table), w)


def conv_and_grads(x, w, dy, table):
    """The backward pass written by hand as a gather; autodiff's scatter is slower."""
    dw = jnp.einsum("nki,no->kio", patches(x, table), dy)
    return conv(x, w, table), conv(dy, w[::-1].mT, table), dw


def depthwise(x, w, table):
    """XLA fuses the gather into the sum, and stores no patches."""
    return (patches(x, table).astype("float32") * w).sum(1).astype(x.dtype)


def depthwise_and_grads(x, w, dy, table):
    dw = (patches(x, table).astype("float32") * dy[:, None]).sum(0).astype(w.dtype)
    return depthwise(x, w, table), depthwise(dy, w[::-1], table), dw


def prune(x, coords, keep, capacity):
    (rows,) = jnp.nonzero(keep, size=capacity, fill_value=len(keep))
    return patches(x, rows), coords.at[rows].get(mode="fill", fill_value=-1)


def union(a, a_coords, b, b_coords, shape, capacity):
    coords = jnp.concatenate([a_coords, b_coords])
    options = dict(return_index=True, return_inverse=True, size=capacity)
    _, first, rows = jnp.unique(_keys(coords, shape), **options)
    return jnp.zeros((capacity, a.shape[1]), a.dtype).at[rows].add(jnp.vstack([a, b])), coords[
        first
    ]
