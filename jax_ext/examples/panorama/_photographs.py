"""Overlapping photographs with their homographies: read from a folder, or made up."""

import collections
import dataclasses
import json
import math
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

INDEX = "homographies.json"
# The most pixels that deflate and Huffman-coded JPEG can pack into a byte. Pillow would allocate
# whatever size a header claims.
PIXELS_PER_BYTE = {"PNG": 8 * 1032, "JPEG": 8 * 64, "MPO": 8 * 64}


@dataclasses.dataclass(frozen=True)
class Photograph:
    name: str
    rgba: np.ndarray  # uint8 [H, W, 4]
    homography: np.ndarray  # from its pixels (x, y, 1) to those of the reference photograph


def read(folder: Path) -> list[Photograph]:
    """The photographs that the folder's index lists, and the one that they are mapped into.

    The index is `{"to_<reference>": {"<file name>": 3 x 3, ...}}`, where the reference's file name
    may lack its suffix. Raises ValueError or OSError, naming the file.
    """
    path = folder / INDEX
    try:
        index = json.loads(path.read_bytes(), object_pairs_hook=_checked_names)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    keys = [key for key in index if key.startswith("to_")] if isinstance(index, dict) else []
    if len(keys) != 1 or not isinstance(index[keys[0]], dict):
        raise ValueError(f'{path} needs one entry "to_<reference>": {{"<file name>": 3 x 3, ...}}')
    matrices = {name: _homography(path, name, rows) for name, rows in index[keys[0]].items()}
    reference = keys[0].removeprefix("to_")
    if not any(reference in (name, Path(name).stem) for name in matrices):
        matrices[_find(folder, reference)] = np.eye(3)
    return [Photograph(name, _rgba(folder / name), matrices[name]) for name in sorted(matrices)]


def _checked_names(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    counts = collections.Counter(name for name, _ in pairs)
    if broken := [name for name in counts if name.splitlines() not in ([], [name])]:
        raise ValueError(f"{broken[0]!r} holds a line break")
    if repeated := [name for name, count in counts.items() if count > 1]:
        raise ValueError(f'"{repeated[0]}" appears twice')
    return dict(pairs)


def _homography(path: Path, name: str, rows: Any) -> np.ndarray:
    try:
        matrix = np.array(rows, np.float64).reshape(3, 3)
        if np.isfinite(matrix).all() and np.linalg.matrix_rank(matrix) == 3:
            return matrix
    except (TypeError, ValueError, OverflowError):
        pass
    raise ValueError(f"{path}: the homography of {name} must be an invertible 3 x 3 of numbers")


def _find(folder: Path, reference: str) -> str:
    suffixes = Image.registered_extensions()
    pictures = (path for path in folder.iterdir() if path.suffix.lower() in suffixes)
    names = sorted(path.name for path in pictures if reference in (path.name, path.stem))
    if len(names) != 1:
        found = ", ".join(names) or "none"
        raise ValueError(f"{folder} must hold one picture named {reference}, but has {found}")
    return names[0]


def _rgba(path: Path) -> np.ndarray:
    try:
        with Image.open(path) as stored:
            (width, height), size = stored.size, path.stat().st_size
            if width * height > size * PIXELS_PER_BYTE.get(stored.format or "", math.inf):
                raise ValueError(f"its {size} bytes cannot hold {width} x {height} pixels")
            image = ImageOps.exif_transpose(stored)
            if image.mode.startswith("I;16"):  # Pillow would clip these to 255, not scale them
                image = Image.fromarray(np.round(np.asarray(image) / 257).astype(np.uint8))
            if image.mode in ("I", "F"):
                raise ValueError("it has 32-bit samples, but must have 8 or 16")
            return np.asarray(image.convert("RGBA"))
    except Exception as error:  # Pillow raises many kinds on a damaged file or EXIF block
        raise ValueError(
            f"cannot read {path}: {getattr(error, 'strerror', None) or error}"
        ) from None


def _landscape(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The colours, from 0 to 1, of an endless picture of a sun above striped hills."""
    height = np.clip(y / 150, 0, 1)[..., None]
    colors = (1 - height) * [0.25, 0.45, 0.8] + height * [0.8, 0.7, 0.6]
    sun = np.clip(26 - np.hypot(x - 250, y - 55), 0, 1)[..., None]
    colors += sun * ([0.85, 0.8, 0.45] - colors)
    for k, paint in enumerate([(0.4, 0.42, 0.55), (0.25, 0.45, 0.35), (0.5, 0.55, 0.2)]):
        ridge = 120 + 38 * k + 22 * np.sin(x / (70 + 25 * k) + 2 * k) + 5 * np.sin(x / 13 + k)
        stripes = 1 + 0.05 * k * np.sin((y - ridge) / 1.5)
        colors += np.clip(y - ridge, 0, 1)[..., None] * (stripes[..., None] * paint - colors)
    return colors


def invent(height: int = 240, width: int = 320) -> list[Photograph]:
    """Three views of one picture, each with its own exposure."""
    views = {
        "left": (0.8, [[1.08, -0.03, -215], [0.06, 1.06, -14], [2e-4, 0, 1]]),
        "middle": (1.0, np.eye(3)),
        "right": (1.15, [[0.86, 0.03, 205], [-0.05, 0.97, 8], [-2e-4, 0, 1]]),
    }
    rows, columns = np.mgrid[:height, :width]
    photographs = []
    for name, (exposure, homography) in views.items():
        x, y, w = np.tensordot(np.array(homography), [columns, rows, np.ones_like(rows)], 1)
        rgba = np.dstack([exposure * _landscape(x / w, y / w), np.ones_like(x)])
        pixels = np.round(255 * rgba.clip(0, 1)).astype(np.uint8)
        photographs.append(Photograph(name, pixels, np.array(homography)))
    return photographs
