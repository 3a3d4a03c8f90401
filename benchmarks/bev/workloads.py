"""Six cameras around a car, at the sizes of two published models."""

import dataclasses

import numpy as np

CHANNELS = 80


@dataclasses.dataclass(frozen=True)
class Rig:
    batch: int
    depths: np.ndarray
    feature_size: tuple[int, int]
    lower: tuple[float, float, float]
    cell_size: tuple[float, float, float]
    grid: tuple[int, int, int]


RIGS = {
    "BEVDepth": Rig(
        4,
        2.0 + 0.5 * np.arange(112),
        (16, 44),
        (-51.2, -51.2, -5.0),
        (0.8, 0.8, 8.0),
        (128, 128, 1),
    ),
    "BEVFusion": Rig(
        1,
        1.0 + 0.5 * np.arange(118),
        (32, 88),
        (-54.0, -54.0, -10.0),
        (0.3, 0.3, 20.0),
        (360, 360, 1),
    ),
}


def inputs(rig):
    """depth, context and cells. Images are 256 x 704, with a focal length of 557 pixels."""
    rng = np.random.default_rng(0)
    h, w = rig.feature_size
    stride = 704 // w
    d, v, u = np.meshgrid(rig.depths, np.arange(h), np.arange(w), indexing="ij")
    left = -(u - (w - 1) / 2) * stride / 557 * d
    up = 1.5 - (v - (80 / stride - 0.5)) * stride / 557 * d
    yaw = np.radians([0, 55, 110, 180, -110, -55]) + rng.uniform(-0.39, 0.39, (rig.batch, 1))
    cos, sin = (f(yaw)[:, :, None, None, None] for f in (np.cos, np.sin))
    xyz = np.stack(np.broadcast_arrays(cos * d - sin * left, sin * d + cos * left, up), -1)
    cells = np.floor((xyz - rig.lower) / rig.cell_size).astype(np.int32)
    depth = rng.random(cells.shape[:-1], dtype=np.float32)
    return depth, rng.standard_normal((rig.batch, 6, h, w, CHANNELS), dtype=np.float32), cells
