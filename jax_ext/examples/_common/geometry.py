"""A coloured mesh and point cloud from rendered views, in the capture's own coordinates."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from numpy.typing import ArrayLike
from scipy.ndimage import map_coordinates
from skimage.measure import marching_cubes

from jax_ext.examples._common import fusion, ply
from jax_ext.scenes import Cameras

MAX_RESOLUTION = 512  # the grids alone then take 3 GiB


class Geometry(NamedTuple):
    xyz: np.ndarray  # [N, 3] float64
    colors: np.ndarray  # [N, 3] uint8
    faces: np.ndarray | None = None  # [F, 3], anticlockwise from outside; None for a point cloud


def export(
    folder: Path,
    images: Sequence[np.ndarray],
    distances: Sequence[np.ndarray],
    cameras: Cameras,
    *,
    lower: ArrayLike,
    upper: ArrayLike,
    resolution: int,
    to_world: np.ndarray,
    max_points: int = 1_000_000,
) -> list[Path]:
    """Write `mesh.ply` and `points.ply`, print a line about each, and return the files written.

    One that would be empty is not written.

    Args:
        folder: Where to write them.
        images: `[H, W, 3]` colours for each view, as uint8 or from 0 to 1. Sizes may differ.
        distances: `[H, W]` for each view, along each pixel's unit ray. NaN marks a ray that hit
            nothing, which is evidence of empty space all along it.
        cameras: The camera of each view, at the size of its image.
        lower: The lower corner of the box to export, `[3]` or a number, in the cameras' space.
        upper: Its upper corner.
        resolution: The number of grid nodes along the box's longest side.
        to_world: `[4, 4]`, the similarity from the cameras' space to that of the files.
        max_points: The most points in the cloud.
    """
    scene = (images, distances, cameras, lower, upper, to_world)
    results = {"mesh.ply": mesh(*scene, resolution), "points.ply": point_cloud(*scene, max_points)}
    folder.mkdir(parents=True, exist_ok=True)
    written = []
    for name, (xyz, colors, faces) in results.items():
        path = folder / name
        if len(xyz) == 0:
            stale = "; the file that is there is from an earlier run" * path.exists()
            print(f"did not write {path}: the views show no surface inside the box{stale}")
            continue
        ply.write(path, xyz, colors, faces)
        written.append(path)
        count = f"{len(xyz):,} points" if faces is None else f"{len(faces):,} triangles"
        print(f"wrote {path}: {count}")
    return written


def mesh(
    images: Sequence[np.ndarray],
    distances: Sequence[np.ndarray],
    cameras: Cameras,
    lower: ArrayLike,
    upper: ArrayLike,
    to_world: np.ndarray,
    resolution: int,
) -> Geometry:
    """The surface that the views agree on, open where none saw it. See `export` for arguments."""
    _check_views(images, distances, cameras)
    if not 2 <= resolution <= MAX_RESOLUTION:
        raise ValueError(
            f"the mesh's resolution is {resolution}, but must be 2 to {MAX_RESOLUTION}"
        )
    colors = [_unit_colors(image) for image in images]
    volume = fusion.fuse(colors, distances, cameras, *_box(lower, upper), resolution)
    vertices, faces = _observed_surface(volume.distances)
    *sums, weights = (
        map_coordinates(x, vertices.T, order=1, mode="nearest") for x in volume.colors
    )
    mean = np.stack(sums, -1) / np.maximum(weights, 1e-20)[:, None]
    if np.linalg.det(to_world[:3, :3]) < 0:  # a mirror turns each triangle inside out
        faces = faces[:, ::-1]
    xyz = volume.lower + volume.cell_size * vertices
    return Geometry(_transform(to_world, xyz), _bytes(mean), faces)


def point_cloud(
    images: Sequence[np.ndarray],
    distances: Sequence[np.ndarray],
    cameras: Cameras,
    lower: ArrayLike,
    upper: ArrayLike,
    to_world: np.ndarray,
    max_points: int,
) -> Geometry:
    """Where the pixels' rays end inside the box. See `export` for arguments.

    If more than `max_points` rays hit something, an even random sample of them is taken.
    """
    _check_views(images, distances, cameras)
    low, high = _box(lower, upper)
    counts = [np.isfinite(depth).sum() for depth in distances]
    share, rng = min(1, max_points / max(sum(counts), 1)), np.random.default_rng(0)
    parts = []
    for view, (image, depth) in enumerate(zip(images, distances, strict=True)):
        hits = np.flatnonzero(np.isfinite(depth))
        chosen = rng.choice(hits, int(share * len(hits)), replace=False)
        y, x = np.divmod(chosen, depth.shape[1])
        centres = np.stack([x, y], -1).astype(np.float32) + 0.5
        parts.append((np.full(len(x), view), centres, depth[y, x], _unit_colors(image[y, x])))
    views, pixels, depths, colors = map(np.concatenate, zip(*parts, strict=True))
    origins, directions = jax.device_get(cameras.rays(views, pixels))
    xyz = origins + directions * depths[:, None].astype(np.float64)
    inside = ((xyz >= low) & (xyz <= high)).all(-1)
    return Geometry(_transform(to_world, xyz[inside]), _bytes(colors[inside]))


def _observed_surface(distances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Vertices, in units of cells, and triangles in the cells whose eight corners were all seen."""
    observed = ~np.isnan(distances)
    filled = np.where(observed, distances, np.float32(-1))
    if not filled.min() < 0 < filled.max():
        return np.zeros((0, 3)), np.zeros((0, 3), int)
    vertices, faces, _, _ = marching_cubes(filled, 0)
    cells = np.minimum(vertices[faces].mean(1).astype(int), np.subtract(filled.shape, 2))
    corners = itertools.product((0, 1), repeat=3)
    kept = np.all([observed[tuple((cells + corner).T)] for corner in corners], axis=0)
    used, renumbered = np.unique(faces[kept], return_inverse=True)
    return vertices[used].astype(np.float64), renumbered.reshape(-1, 3)


def _check_views(
    images: Sequence[np.ndarray], distances: Sequence[np.ndarray], cameras: Cameras
) -> None:
    if not len(images) == len(distances) == len(cameras) > 0:
        raise ValueError(
            f"there are {len(images)} images, {len(distances)} depth maps and {len(cameras)} "
            "cameras, but there must be as many of each, and at least one"
        )
    for view, (height, width) in enumerate(np.asarray(cameras.sizes).tolist()):
        if images[view].shape != (height, width, 3) or distances[view].shape != (height, width):
            raise ValueError(
                f"view {view} has an image of shape {images[view].shape} and distances of shape "
                f"{distances[view].shape}, but its camera has {height} rows and {width} columns"
            )


def _box(lower: ArrayLike, upper: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    low, high = (np.broadcast_to(np.asarray(corner, np.float64), 3) for corner in (lower, upper))
    if not (np.isfinite(high - low) & (low < high)).all():
        raise ValueError(f"the box from {low} to {high} must be finite and have a volume")
    return low, high


def _unit_colors(colors: np.ndarray) -> np.ndarray:
    """Floats from 0 to 1. The colour of an empty ray may be NaN, which must not spread."""
    return colors / np.float32(255) if colors.dtype == np.uint8 else np.nan_to_num(colors)


def _bytes(colors: np.ndarray) -> np.ndarray:
    return np.round(255 * colors.clip(0, 1)).astype(np.uint8)


def _transform(matrix: np.ndarray, xyz: np.ndarray) -> np.ndarray:
    return xyz @ matrix[:3, :3].T + matrix[:3, 3]
