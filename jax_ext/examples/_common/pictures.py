"""Rendered frames, and the pictures that are made of them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from jax_ext.scenes import Cameras

FILM_SECONDS = 6


class Frame(NamedTuple):
    color: np.ndarray  # [H, W, 3], from 0 to 1, with the background
    opacity: np.ndarray  # [H, W]
    distance: np.ndarray  # [H, W], along each pixel's ray, to what it meets


def over(rgba: Any, background: Any) -> Any:
    return rgba[..., :3] * rgba[..., 3:] + background * (1 - rgba[..., 3:])


def as_bytes(colors: np.ndarray) -> np.ndarray:
    return (255 * np.nan_to_num(colors).clip(0, 1)).round().astype(np.uint8)


def shaded_depth(frame: Frame) -> np.ndarray:
    """`[H, W, 3]`: near is light, far is dark, and empty is black."""
    closeness = 1 / frame.distance.clip(1e-6)
    far, near = np.percentile(closeness[frame.opacity >= frame.opacity.max() / 2], [5, 99])
    shade = 0.2 + 0.8 * ((closeness - far) / max(near - far, 1e-6)).clip(0, 1)
    return np.stack([shade * frame.opacity] * 3, -1)


def at_most(cameras: Cameras, side: int) -> Cameras:
    """The cameras, with each image shrunk to at most `side` pixels high and wide."""
    scale = np.minimum(1, side / cameras.sizes.max(1, keepdims=True))
    return cameras.resized(np.round(scale * cameras.sizes).clip(1))


def save_rows(path: Path, rows: Sequence[np.ndarray]) -> None:
    width = max(row.shape[1] for row in rows)
    padded = [np.pad(as_bytes(x), ((0, 0), (0, width - x.shape[1]), (0, 0))) for x in rows]
    Image.fromarray(np.vstack(padded)).save(path, compress_level=3)


def save_film(path: Path, frames: Sequence[np.ndarray]) -> None:
    first, *rest = (Image.fromarray(as_bytes(frame)) for frame in frames)
    milliseconds = 1000 * FILM_SECONDS // len(frames)
    first.save(path, save_all=True, append_images=rest, duration=milliseconds, loop=0)
