"""The fixed inputs. NumPy only, so that every contender gets the same arrays."""

import functools

import numpy as np

from benchmarks.data import DATA

CLOUDS = {"lidar": ("pandaset_001_00.npz", 0.1), "indoor": ("pcl_kinect_capture0001.npz", 0.01)}
# One lidar scan in voxels so many times as large, as the deep layers of a U-Net see it.
COARSE = {"deep": 8, "deepest": 32}
BATCH = 4


@functools.cache
def voxels(cloud: str, batch: int = BATCH, seed: int = 0) -> tuple[np.ndarray, tuple[int, ...]]:
    """Distinct (batch, z, y, x) cells of a real scan, turned `batch` ways, and the grid's shape.

    Rows keep the order in which the sensor first hit them, as a voxeliser leaves them.
    """
    if cloud in COARSE:
        coords, shape = voxels("lidar", 1, seed)
        return np.unique(coords // np.int32([1, *[COARSE[cloud]] * 3]), axis=0), shape
    name, size = CLOUDS[cloud]
    xyz = np.load(DATA / name)["xyz"]
    xyz = xyz[(np.abs(xyz) < (75.2, 75.2, 6.0)).all(1)]
    scans = []
    for b, yaw in enumerate(np.random.default_rng(seed).uniform(-0.4, 0.4, batch)):
        turn = np.array([[np.cos(yaw), -np.sin(yaw), 0], [np.sin(yaw), np.cos(yaw), 0], [0, 0, 1]])
        cells = np.floor(xyz @ turn / size).astype(np.int32)[:, ::-1]
        keys = np.ravel_multi_index((cells - cells.min(0)).T, np.ptp(cells, axis=0) + 1)
        first = np.sort(np.unique(keys, return_index=True)[1])
        scans.append(np.pad(cells[first], ((0, 0), (1, 0)), constant_values=b))
    coords = np.concatenate(scans)
    coords -= coords.min(0)
    return np.ascontiguousarray(coords), tuple((coords.max(0)[1:] + 1).tolist())
