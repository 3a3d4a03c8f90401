"""The best submanifold 3 x 3 x 3 convolution that a JAX user can write without this library."""

import jax.numpy as jnp
import numpy as np


def neighbours(coords, shape):
    """Row of each voxel's 27 neighbours, or N where there is none. The grid must fit 32 bits."""
    nz, ny, nx = (n + 2 for n in shape)
    b, z, y, x = coords.astype(jnp.uint32).T
    keys = ((b * nz + z + 1) * ny + y + 1) * nx + x + 1
    order = jnp.argsort(keys)
    steps = np.array([((i - 1) * ny + j - 1) * nx + k - 1 for i, j, k in np.ndindex(3, 3, 3)])
    wanted = keys[:, None] + steps.astype(np.uint32)
    at = jnp.searchsorted(keys[order], wanted, method="scan_unrolled").clip(max=keys.size - 1)
    return jnp.where(keys[order][at] == wanted, order[at], keys.size)


def patches(x, table):
    return x.at[table].get(mode="fill", fill_value=0)


def conv(x, w, table):
    return jnp.einsum("nki,kio->no", patches(x, table), w)


def conv_and_grads(x, w, dy, table):
    """The backward pass written by hand as a gather; autodiff's scatter is slower."""
    dw = jnp.einsum("nki,no->kio", patches(x, table), dy)
    return conv(x, w, table), conv(dy, w[::-1].mT, table), dw
