"""From a path to a `Scene`: picks the reader, places the cameras and decodes the photographs."""

import bisect
import operator
import os
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from jax_ext.scenes import _colmap, _images, _placement, _poses, _transforms, _views
from jax_ext.scenes._cameras import Cameras
from jax_ext.scenes._capture import Capture, Frame
from jax_ext.scenes._errors import BadScene, SceneWarning
from jax_ext.scenes._views import Scene, Views

HOLD_OUT = 8  # without a split, every eighth view is for testing
LARGEST = 1e18  # a larger number is damage, and its square would overflow float32
SHORTEST_FOCAL = 1e-9  # in image sides; a shorter focal length is damage too
THREADS = 8  # each holds one photograph at its full size


def read(
    path: str | os.PathLike[str],
    *,
    downscale: int = 1,
    max_bytes: int | None = None,
    images: str | os.PathLike[str] | None = None,
) -> Scene:
    """Reads posed photographs.

    The scene is rotated, scaled and shifted, in float64, so that +z is up and its subject lies in
    `[-1, 1]^3`. A `SceneWarning` reports anything that is skipped, such as a frame with no image.

    Args:
        path: A folder with `transforms*.json`, one such file, a COLMAP folder, or a model within
            a COLMAP folder.
        downscale: A whole factor by which to shrink the images that are found.
        max_bytes: The most that the images may take after shrinking, at 4 bytes for each pixel of
            both splits. A larger capture is refused before anything is decoded, and the message
            gives the `downscale` that fits.
        images: The folder of the photographs, if it is not in its usual place.

    Returns:
        A `Scene` of NumPy arrays. Frames are in the order of their file for JSON, and of their
        names for COLMAP. Without a split, every eighth is for testing, from the first.

    Raises:
        BadScene: If a file is missing or malformed, or the images are too large.
        ValueError: If `downscale` is less than 1.
        ImportError: If the extra `scenes` is not installed.
    """
    if operator.index(downscale) < 1:
        raise ValueError(f"read: downscale must be at least 1, not {downscale}")
    notes: list[str] = []
    try:
        with np.errstate(all="ignore"):  # numbers that overflow are refused below
            capture = _capture(Path(path), None if images is None else Path(images), notes)
    except OSError as error:
        raise BadScene(f"{error.filename or path}: {error.strerror}") from None
    source, train, test, points, colors = capture
    if not test:
        if len(train) < 2:
            raise BadScene(f"{source}: has one frame, but needs one to train on and one to test on")
        train, test = [f for i, f in enumerate(train) if i % HOLD_OUT], train[::HOLD_OUT]
    _check_size(source, train + test, downscale, max_bytes)
    for frame in train + test:
        _check_camera(source, frame)
    if not (finite := (np.abs(np.hstack([points, colors])) <= LARGEST).all(1)).all():
        notes.append(f"{source}: {(~finite).sum()} points are not finite, and are skipped")
        points, colors = points[finite], colors[finite]
    for note in notes:
        warnings.warn(note, SceneWarning, stacklevel=2)

    to_world = _place(train, points)
    views = [_decode(f, _cameras(f, to_world, downscale)) for f in (train, test)]
    if views[0].runs is not None and not len(views[0].runs.views):
        raise BadScene(f"{source}: its masks are all black, which leaves no pixel to train on")
    points = _from_world(points, to_world).astype(np.float32)
    colors = (colors.clip(0, 255) / 255).astype(np.float32)
    return Scene(views[0], views[1], points, colors, to_world)


def needs_poses(path: str | os.PathLike[str]) -> bool:
    """Whether `path` is a folder of photographs with no poses, and so one for `reconstruct`.

    Args:
        path: Any path. It need not exist.

    Returns:
        True if it holds images, but neither `transforms*.json` nor a COLMAP model.
    """
    path = Path(path)
    if not path.is_dir() or any(path.glob("transforms*.json")) or _colmap.find(path):
        return False
    return bool(_images.photographs(path, _images.EXTENSIONS + _images.UNREADABLE))


def _capture(path: Path, images: Path | None, notes: list[str]) -> Capture:
    path.stat()  # raises if there is no such path
    if not path.is_dir():
        if path.stem not in _colmap.FILES or path.suffix not in _colmap.FORMATS:
            return _transforms.read(path, images, notes)
        path = path.parent
    elif file := _transforms.find(path):
        return _transforms.read(file, images, notes)
    if models := _colmap.find(path):
        return _colmap.read(models, images, notes)
    if needs_poses(path):
        raise BadScene(f"{path}: holds photographs but no poses; `reconstruct` can find them")
    raise BadScene(
        f"{path}: holds neither transforms_train.json nor transforms.json, nor a COLMAP model"
    )


def _check_camera(source: Path, frame: Frame) -> None:
    lens, where = frame.lens, f"{source}: the camera of {frame.name}"
    if not (np.abs([*frame.eye, *lens.K.flat, *lens.distortion]) <= LARGEST).all():
        raise BadScene(f"{where} has a number above {LARGEST}")
    if min(lens.size) < 1 or lens.K.diagonal()[:2].min() < SHORTEST_FOCAL * max(lens.size):
        raise BadScene(f"{where} has a size or a focal length that is almost 0")


def _sizes(frames: list[Frame], downscale: int) -> np.ndarray:
    return np.maximum(np.array([f.photograph.size for f in frames], np.int64) // downscale, 1)


def _check_size(source: Path, frames: list[Frame], downscale: int, max_bytes: int | None) -> None:
    limit = min(4 * _views.MAX_PIXELS, np.inf if max_bytes is None else max_bytes)
    needed = lambda factor: 4 * int(_sizes(frames, factor).prod(1).sum())
    if needed(downscale) <= limit:
        return
    factors = range(1, _sizes(frames, 1).max() + 1)
    fits = 1 + bisect.bisect_left(factors, True, key=lambda factor: needed(factor) <= limit)
    advice = (
        f"use downscale={fits} (--downscale {fits})" if fits in factors else "no downscale fits"
    )
    raise BadScene(
        f"{source}: its {len(frames)} images need {needed(downscale) / 2**20:,.4g} MiB, and the "
        f"limit is {limit / 2**20:,.4g} MiB; {advice}"
    )


def _place(frames: list[Frame], points: np.ndarray) -> np.ndarray:
    return _placement.to_world(
        np.array([f.rotation for f in frames]),
        np.array([f.eye for f in frames]),
        np.array([f.rotation.T @ f.photograph.up for f in frames]),
        np.array([max(f.lens.size / f.lens.K.diagonal()[1::-1]) / 2 for f in frames]),
        points,
    )


def _from_world(points: np.ndarray, to_world: np.ndarray) -> np.ndarray:
    return (points - to_world[:3, 3]) @ np.linalg.inv(to_world[:3, :3]).T


def _cameras(frames: list[Frame], to_world: np.ndarray, downscale: int) -> Cameras:
    rotations = np.array([f.rotation for f in frames]) @ _poses.unit(to_world[:3, :3])
    eyes = _from_world(np.array([f.eye for f in frames]), to_world)
    sizes = _sizes(frames, downscale)
    K = np.array([f.lens.K for f in frames])
    K[:, :2] *= (sizes / [f.lens.size for f in frames])[:, ::-1, None]
    distortion, model = [f.lens.distortion for f in frames], [f.lens.model for f in frames]
    viewmat = _poses.viewmats(rotations, eyes)
    return Cameras.create(viewmat, K, sizes, distortion=distortion, model=model)


def _decode(frames: list[Frame], cameras: Cameras) -> Views:
    pixels, slots = _views.allocate(cameras)

    def fill(frame: Frame, slot: np.ndarray) -> np.ndarray | None:
        size = slot.shape[0], slot.shape[1]
        slot[:] = _images.decode(frame.photograph.path, size)
        if frame.mask is None:
            return None
        return _views.mask_edges(_images.decode_mask(frame.mask, frame.photograph, size))

    with ThreadPoolExecutor(min(THREADS, os.cpu_count() or 1)) as pool:
        edges = list(pool.map(fill, frames, slots))
    return _views.assemble(cameras, pixels, edges, [frame.name for frame in frames])
