"""The empty space in front of each camera of a capture, judged by its sparse points."""

import numpy as np

from jax_ext.scenes import _poses

MIN_DISTANCE = 0.02
SHARE = 0.5  # of the way to the nearest points; bare surfaces have none, and may lie nearer
OUTLIERS = 2  # the percentage of the points in view that may be mismatches in mid-air
MIN_POINTS = 10


def planes(
    viewmat: np.ndarray, K: np.ndarray, sizes: np.ndarray, flat: np.ndarray, points: np.ndarray
) -> np.ndarray:
    """See `Cameras.near_planes`. A camera that is not `flat` is taken to see in all directions."""
    nearest = np.linalg.norm(_poses.positions(viewmat), axis=1) - 1
    for i, pose in enumerate(viewmat):
        local = points @ pose[:3, :3].T + pose[:3, 3]
        if flat[i]:
            scaled, depths = local @ K[i, :2].T, local[:, 2:]  # pixels times their depths
            local = local[((scaled > 0) & (scaled < sizes[i, ::-1] * depths)).all(1)]
        if len(local) >= MIN_POINTS:
            nearest[i] = np.percentile(np.linalg.norm(local, axis=1), OUTLIERS)
    return np.maximum(SHARE * nearest, MIN_DISTANCE).astype(np.float32)
