"""The pooling ops in obvious float64 NumPy."""

import numpy as np


def inside(cells, grid):
    return ((cells >= 0) & (cells < np.array(grid))).all(-1)


def _kept_points(cells, grid):
    """Which points are inside the grid, and their (batch, z, y, x)."""
    kept = inside(cells, grid)
    x, y, z = cells[kept].T
    return kept, (np.nonzero(kept)[0], z, y, x)


def voxel_pool(features, cells, grid, collapse_z=True):
    kept, where = _kept_points(cells, grid)
    pooled = np.zeros((len(cells), *grid[::-1], features.shape[-1]))
    np.add.at(pooled, where, np.asarray(features, np.float64)[kept])
    return pooled.sum(1) if collapse_z else pooled


def voxel_unpool(pooled, cells, grid, collapse_z=True):
    kept, (batch, z, y, x) = _kept_points(cells, grid)
    features = np.zeros((*kept.shape, pooled.shape[-1]))
    features[kept] = pooled[batch, y, x] if collapse_z else pooled[batch, z, y, x]
    return features


def lift_splat(depth, context, cells, grid, collapse_z=True):
    lifted = np.asarray(depth, np.float64)[..., None] * np.asarray(context, np.float64)[:, :, None]
    return voxel_pool(lifted, cells, grid, collapse_z)


def lift_splat_gradients(depth, context, cells, grid, d_pooled, collapse_z=True):
    depth, context = np.asarray(depth, np.float64), np.asarray(context, np.float64)
    d_lifted = voxel_unpool(d_pooled, cells, grid, collapse_z)
    return (d_lifted * context[:, :, None]).sum(-1), (d_lifted * depth[..., None]).sum(2)
