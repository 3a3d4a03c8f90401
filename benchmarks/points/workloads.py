"""Clouds drawn from the real scans: a PandaSet lidar sweep and a Kinect's view of a room."""

from typing import NamedTuple

import numpy as np

from benchmarks.data import DATA

K, RADIUS, SAMPLES = 16, 0.8, 32
FILES = ("pandaset_001_00.npz", "pcl_kinect_capture0001.npz")


class Clouds(NamedTuple):
    lidar: np.ndarray  # [169171, 3], in the sensor's order
    scenes: np.ndarray  # [8, 16384, 3] of it, shuffled, as PointRCNN takes them
    pair: tuple[np.ndarray, np.ndarray]  # [100000, 3] each, of the room, 2 cm apart
    objects: np.ndarray  # [32, 1024, 3] of the room


def clouds() -> Clouds:
    lidar, room = (np.load(DATA / name)["xyz"] for name in FILES)
    rng = np.random.default_rng(0)
    pick = lambda x, n: x[np.sort(rng.choice(len(x), n, replace=False))]
    return Clouds(
        lidar,
        np.stack([rng.permutation(pick(lidar, 16384)) for _ in range(8)]),
        (pick(room, 100_000), pick(room, 100_000) + np.float32([0.01, 0.02, 0.01])),
        np.stack([pick(room, 1024) for _ in range(32)]),
    )


def ten_times(cloud: np.ndarray, noise: float) -> np.ndarray:
    """As if ten scans of the same place had been merged."""
    rng = np.random.default_rng(1)
    return np.concatenate(
        [cloud + np.float32(rng.normal(0, noise, cloud.shape)) for _ in range(10)]
    )


def awkward(cloud: np.ndarray) -> dict[str, np.ndarray]:
    """Clouds of the same size on which a grid or a tree may come to trying every pair."""
    rng, count = np.random.default_rng(2), len(cloud)
    outlier, filled = cloud.copy(), cloud.copy()
    outlier[count // 3], filled[count // 2 :] = 1e12, 1e10
    return {
        "all equal": np.ones_like(cloud),
        "along a line": np.float32(rng.random((count, 1)) * [300, 200, 100]),
        "one far outlier": outlier,
        "half at a far filler": filled,
        "far from the origin": cloud + np.float32([5e5, 4.6e6, 0]),
    }
