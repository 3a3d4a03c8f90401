"""Posed photographs for the NeRF example, their rays, and a small scene that needs no files."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

BOUND = 1.5  # the subject of a scene lies within this of the origin along each axis


class Views(NamedTuple):
    """Images of any sizes, each with its camera. Cameras have OpenGL axes: they look along -z."""

    poses: Any  # [V, 3, 4], camera to world
    lenses: Any  # [V, 9]: fx, fy, cx, cy in pixels, then OpenCV's k1, k2, k3, p1, p2
    sizes: Any  # [V, 2]: height and width
    offsets: Any  # [V]: where each image starts in `pixels`
    pixels: Any  # [P, 4], uint8 RGBA

    @classmethod
    def of(cls, poses: Any, lenses: Any, images: Sequence[np.ndarray]) -> "Views":
        sizes = np.array([image.shape[:2] for image in images], np.int32)
        offsets = (np.cumsum(sizes.prod(1)) - sizes.prod(1)).astype(np.int32)
        pixels = np.concatenate([image.reshape(-1, 4) for image in images])
        return cls(np.float32(poses)[:, :3], np.float32(lenses), sizes, offsets, pixels)  # type: ignore

    def image(self, view: int) -> np.ndarray:
        """`[H, W, 4]`, from 0 to 1."""
        (height, width), start = self.sizes[view], self.offsets[view]
        return self.pixels[start : start + height * width].reshape(height, width, 4) / 255

    def draw(self, key: Array, count: int) -> tuple[Array, Array, Array]:
        """The origins, directions and RGBA of random pixels."""
        draws = (jax.random.bits(key, (2, count), np.uint32) >> 1).astype(np.int32)
        view = draws[0] % len(self.sizes)
        height, width = self.sizes[view].T
        pixel = draws[1] % (height * width)
        rays = pixel_rays(self.poses[view], self.lenses[view], *jnp.divmod(pixel, width))
        return *rays, self.pixels[self.offsets[view] + pixel] / np.float32(255)


class Scene(NamedTuple):
    train: Views
    test: Views
    unbounded: bool = False  # the photographs show surroundings beyond BOUND
    backdrop: np.ndarray | None = None  # the plain colour behind the subject of opaque images


@jax.jit
def pixel_rays(pose: Array, lens: Array, row: Array, column: Array) -> tuple[Array, Array]:
    """Origins and unit directions through the centres of pixels. The arguments broadcast."""
    fx, fy, cx, cy, k1, k2, k3, p1, p2 = jnp.moveaxis(lens, -1, 0)
    x, y = seen_x, seen_y = (column + 0.5 - cx) / fx, (row + 0.5 - cy) / fy
    for _ in range(5):  # OpenCV's way to undo the distortion
        r2 = x * x + y * y
        radial = 1 + r2 * (k1 + r2 * (k2 + r2 * k3))
        x, y = (
            (seen_x - 2 * p1 * x * y - p2 * (r2 + 2 * x * x)) / radial,
            (seen_y - 2 * p2 * x * y - p1 * (r2 + 2 * y * y)) / radial,
        )
    directions = pose[..., 0] * x[..., None] - pose[..., 1] * y[..., None] - pose[..., 2]
    directions /= jnp.linalg.norm(directions, axis=-1, keepdims=True)
    return jnp.broadcast_to(pose[..., 3], directions.shape), directions


def image_rays(pose: Any, lens: Any, size: Any) -> tuple[np.ndarray, np.ndarray]:
    """The rays of a whole image, row by row."""
    return jax.device_get(pixel_rays(pose, lens, *np.indices(size, np.int32).reshape(2, -1)))


def over(rgba: Any, background: Any) -> Any:
    return rgba[..., :3] * rgba[..., 3:] + background * (1 - rgba[..., 3:])


def look_at_origin(eye: np.ndarray, up: np.ndarray) -> np.ndarray:
    back = eye / np.linalg.norm(eye)
    right = np.cross(up, back) / np.linalg.norm(np.cross(up, back))
    return np.stack([right, np.cross(back, right), back, eye], 1).astype(np.float32)


def orbit(views: Views, frames: int) -> list[np.ndarray]:
    """Poses on a circle round the origin, at the mean height and distance of the cameras."""
    eyes, up = views.poses[:, :, 3], views.poses[:, :, 1].sum(0) + 1e-3 * views.poses[0, :, 1]
    up = up / np.linalg.norm(up)
    across = np.linalg.svd(up[None])[2][1:]
    height, radius = (eyes @ up).mean(), np.linalg.norm(eyes @ across.T, axis=1).mean() + 1e-3
    turns = np.linspace(0, 2 * np.pi, frames, endpoint=False)
    circle = radius * np.stack([np.cos(turns), np.sin(turns)], 1) @ across
    return [look_at_origin(eye + height * up, up) for eye in circle]


# Centre, radius and colour.
_BALLS = np.array(
    [
        [0.0, 0.0, 0.0, 0.6, 0.9, 0.3, 0.2],
        [0.85, 0.1, -0.25, 0.35, 0.2, 0.7, 0.3],
        [-0.45, 0.7, -0.3, 0.3, 0.2, 0.4, 0.9],
        [-0.4, -0.6, 0.5, 0.3, 0.95, 0.8, 0.2],
    ]
)


def _photograph_balls(pose: np.ndarray, lens: np.ndarray, size: int) -> np.ndarray:
    """Ray-traces four striped balls, with four rays for each pixel."""
    origins, directions = image_rays(pose, 2 * lens, (2 * size, 2 * size))
    nearest, rgba = np.full(len(origins), np.inf), np.zeros((len(origins), 4))
    for centre, (radius,), colour in (np.split(ball, [3, 4]) for ball in _BALLS):
        along = ((centre - origins) * directions).sum(1)
        inside = radius**2 + along**2 - ((centre - origins) ** 2).sum(1)
        t = along - np.sqrt(inside.clip(0))
        hit = (inside > 0) & (t < nearest)
        normals = (origins + t[:, None] * directions - centre)[hit] / radius
        light = (0.7 + 0.3 * normals @ [0.48, 0.36, 0.8]) * (
            0.85 + 0.15 * np.sin(9 * normals[:, 2])
        )
        nearest[hit], rgba[hit, :3], rgba[hit, 3] = t[hit], light[:, None] * colour, 1
    rgba = rgba.reshape(size, 2, size, 2, 4).mean((1, 3))
    rgba[..., :3] /= rgba[..., 3:].clip(1e-6)
    return (255 * rgba).round().astype(np.uint8)


def built_in_scene(size: int = 64, train: int = 40, test: int = 4) -> Scene:
    eyes = np.random.default_rng(0).normal(size=(train + test, 3))
    eyes *= 4 / np.linalg.norm(eyes, axis=1, keepdims=True)
    eyes[:, 2] = np.abs(eyes[:, 2])
    poses = [look_at_origin(eye, np.array([0.0, 0, 1])) for eye in eyes]
    lens = size * np.array([1.5, 1.5, 0.5, 0.5, 0, 0, 0, 0, 0], np.float32)

    def photograph(poses: list[np.ndarray]) -> Views:
        return Views.of(
            poses, [lens] * len(poses), [_photograph_balls(p, lens, size) for p in poses]
        )

    return Scene(photograph(poses[:train]), photograph(poses[train:]))
