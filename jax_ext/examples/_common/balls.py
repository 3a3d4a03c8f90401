"""A small scene that needs no files: four striped balls, ray-traced on a transparent ground."""

import jax
import numpy as np

from jax_ext.scenes import Cameras, Scene, Views

DISTANCE = 8 / 3  # of the cameras
# Centre, radius and colour.
BALLS = np.array(
    [
        [0.0, 0.0, 0.0, 0.4, 0.9, 0.3, 0.2],
        [0.567, 0.067, -0.167, 0.233, 0.2, 0.7, 0.3],
        [-0.3, 0.467, -0.2, 0.2, 0.2, 0.4, 0.9],
        [-0.267, -0.4, 0.333, 0.2, 0.95, 0.8, 0.2],
    ]
)


def shade(origins: np.ndarray, directions: np.ndarray) -> np.ndarray:
    """The RGBA, from 0 to 1, that rays `[..., 3]` meet."""
    nearest, rgba = np.full(origins.shape[:-1], np.inf), np.zeros((*origins.shape[:-1], 4))
    for centre, (radius,), color in (np.split(ball, [3, 4]) for ball in BALLS):
        along = ((centre - origins) * directions).sum(-1)
        inside = radius**2 + along**2 - ((centre - origins) ** 2).sum(-1)
        t = along - np.sqrt(inside.clip(0))
        hit = (inside > 0) & (t > 0) & (t < nearest)
        normals = (origins + t[..., None] * directions - centre)[hit] / radius
        stripes = 0.85 + 0.15 * np.sin(9 * normals[:, 2])
        light = (0.7 + 0.3 * normals @ [0.48, 0.36, 0.8]) * stripes
        nearest[hit], rgba[hit, :3], rgba[hit, 3] = t[hit], light[:, None] * color, 1
    return rgba


def _photograph(cameras: Cameras, size: int) -> Views:
    """Four rays go through each pixel."""
    pixels = (np.stack(np.meshgrid(*[np.arange(2 * size)] * 2), -1) + 0.5) / 2
    rgba = shade(*jax.device_get(cameras.rays(np.arange(len(cameras))[:, None, None], pixels)))
    rgba = rgba.reshape(-1, size, 2, size, 2, 4).mean((2, 4))
    rgba[..., :3] /= rgba[..., 3:].clip(1e-6)
    return Views.create(cameras, list((255 * rgba).round().astype(np.uint8)))


def scene(size: int = 64, train: int = 40, test: int = 4) -> Scene:
    eyes = np.random.default_rng(0).normal(size=(train + test, 3))
    eyes *= DISTANCE / np.linalg.norm(eyes, axis=1, keepdims=True)
    eyes[:, 2] = np.abs(eyes[:, 2])
    cameras = Cameras.look_at(eyes, focal=1.5 * size, size=(size, size))
    return Scene(_photograph(cameras[:train], size), _photograph(cameras[train:], size))
