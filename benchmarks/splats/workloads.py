"""Seeded Gaussian scenes, scattered over real scans, for timing a splat rasteriser.

They imitate trained scenes: sizes follow the scan's density with a long log-normal tail, shapes
are flat or needle-like, opacities are bimodal, and the order in memory is random. Conventions are
gsplat's: wxyz quaternions, activated scales and opacities, OpenCV cameras, world-to-camera poses.
"""

from typing import NamedTuple

import numpy as np

from benchmarks.data import DATA

NAMES = ("street_1m", "room_1m", "room_100k", "skewed_1m")


class Scene(NamedTuple):
    means: np.ndarray  # [n, 3]
    quats: np.ndarray  # [n, 4]
    scales: np.ndarray  # [n, 3]
    opacities: np.ndarray  # [n]
    sh: np.ndarray  # [n, 16, 3]
    viewmats: np.ndarray  # [cameras, 4, 4]
    Ks: np.ndarray  # [cameras, 3, 3]
    width: int
    height: int


def load(name: str, count: int | None = None, seed: int = 0) -> Scene:
    """One of `NAMES`, made from the real scans. `count` overrides its size."""
    if name not in NAMES:
        raise ValueError(f"name must be one of {NAMES}, not {name!r}")
    rng = np.random.default_rng(seed)
    count = count or (100_000 if name == "room_100k" else 1_000_000)
    if name.startswith("room"):
        size, focal = ((800, 800), 1111) if name == "room_100k" else ((1920, 1080), 2000)
        means, spacing = _resample(rng, np.load(DATA / "pcl_kinect_capture0001.npz")["xyz"], count)
        return _scene(
            rng, means, _scales(rng, 1.1 * spacing), np.eye(4), _intrinsics(focal, *size), size
        )

    scan = np.load(DATA / "pandaset_001_00.npz")
    pose, K = scan["cam2world"][0], scan["cam_K"][0]
    points = scan["xyz"][np.linalg.norm(scan["xyz"] - pose[:3, 3], axis=1) > 4]  # not the car
    sky = rng.normal(size=(5000, 3))  # a far shell, so that no pixel is empty
    sky *= 300 / np.linalg.norm(sky, axis=1, keepdims=True)
    means, spacing = _resample(rng, np.concatenate([points, sky]), count)
    scales = _scales(rng, 0.6 * spacing)
    if name == "skewed_1m":
        # 100 floaters fill the screen, and a tenth of the rest crowd a few tiles.
        crowd = slice(100, 100 + count // 10)
        means[:100] = rng.normal([0, 0, 2], 0.3, (100, 3)) @ pose[:3, :3].T + pose[:3, 3]
        scales[:100] = rng.lognormal(-1, 0.5, (100, 3))
        means[crowd] = rng.normal([0, 0, 6], 0.05, (count // 10, 3)) @ pose[:3, :3].T + pose[:3, 3]
        scales[crowd] = _scales(rng, np.full(count // 10, 0.001))
    scene = _scene(rng, means, scales, np.linalg.inv(pose), K, (1920, 1080))
    if name == "skewed_1m":  # faint, so that they do not hide the work behind them
        scene.opacities[: crowd.stop] = rng.uniform(0.01, 0.05, crowd.stop)
    return scene


def _resample(rng, points, count):
    """`count` jittered draws from a scan, and the distance between neighbouring draws."""
    spacing = np.full(len(points), np.inf)
    for cell in 2.0 ** np.arange(7, -7, -1):  # the finest cell with eight points decides
        keys = np.floor(points / cell).astype(np.int64) @ [1 << 40, 1 << 20, 1]
        _, which, counts = np.unique(keys, return_inverse=True, return_counts=True)
        spacing = np.where(
            (counts[which] >= 8) | np.isinf(spacing), cell / counts[which] ** 0.5, spacing
        )
    drawn = rng.integers(len(points), size=count)
    means = points[drawn] + spacing[drawn, None] * rng.normal(size=(count, 3))
    return means, spacing[drawn] * (len(points) / count) ** 0.5


def _scales(rng, size):
    return (
        size[:, None]
        * rng.lognormal(0, 0.7, (len(size), 1))
        * rng.lognormal([0.6, -0.3, -1.8], 0.5, (len(size), 3))
    )


def _intrinsics(focal, width, height):
    return np.array([[focal, 0, width / 2], [0, focal, height / 2], [0, 0, 1]])


def _scene(rng, means, scales, viewmat, K, size):
    count = len(means)
    quats = rng.normal(size=(count, 4))
    quats /= np.linalg.norm(quats, axis=1, keepdims=True)
    logits = rng.normal(np.where(rng.random(count) < 0.25, 3.0, -2.0), 1.3)
    sh = 0.04 * rng.standard_normal((count, 16, 3), np.float32)
    sh[:, 0] = np.sin(3 * means) + 8 * sh[:, 0]
    arrays = means, quats, scales, 1 / (1 + np.exp(-logits)), sh, viewmat[None], K[None]
    return Scene(*(np.ascontiguousarray(x, np.float32) for x in arrays), *size)
