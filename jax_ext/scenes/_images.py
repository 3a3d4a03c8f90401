"""Finds and decodes photographs and masks.

Pixels are taken as they are stored. An EXIF rotation is not applied, because COLMAP's poses are for
the stored pixels; it only tells which way is up.
"""

import contextlib
import math
import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jax_ext.scenes._errors import BadScene, require

EXTENSIONS = (".png", ".jpg", ".jpeg", ".PNG", ".JPG", ".JPEG")
UNREADABLE = (".heic", ".heif", ".dng")  # what phones write besides, which Pillow cannot decode
_JPEG = ("JPEG", "MPO")  # many phones write the second
# The most pixels that a byte of a file can hold. Deflate expands a byte to 1,032 at most, each of 8
# one-bit pixels, and Huffman-coded JPEG spends at least one bit on each block of 8 x 8.
_PIXELS_PER_BYTE = {"PNG": 8 * 1032, "JPEG": 8 * 64, "MPO": 8 * 64}
_ORIENTATION, _MAKE, _MODEL, _EXIF, _FOCAL_LENGTH = 0x112, 0x10F, 0x110, 0x8769, 0x920A
# Which way is up in the stored pixels, in camera axes, for each EXIF orientation that turns them.
_UP = {3: (0, 1, 0), 4: (0, 1, 0), 5: (-1, 0, 0), 6: (-1, 0, 0), 7: (1, 0, 0), 8: (1, 0, 0)}


class Photograph(NamedTuple):
    """What an image's header says."""

    path: Path
    size: tuple[int, int]  # height and width
    up: tuple[int, int, int]
    device: str  # equal for photographs from one camera at one zoom


def find(path: Path) -> Path | None:
    """The image at `path`, whose extension may have been left out or changed since."""
    stems = [str(path)] + ([str(path.with_suffix(""))] if path.suffix in EXTENSIONS else [])
    candidates = [str(path)] + [stem + extension for stem in stems for extension in EXTENSIONS]
    if not path.as_posix().isascii():  # macOS and other systems spell accents differently
        base = next(parent for parent in path.absolute().parents if os.path.isdir(parent))
        respell = lambda form, file: unicodedata.normalize(form, os.path.relpath(file, base))
        candidates += [str(base / respell(f, c)) for f in ("NFC", "NFD") for c in candidates]
    return next((Path(file) for file in candidates if os.path.isfile(file)), None)


def reduced(folder: Path) -> list[Path]:
    """The smaller copies of a folder of images, such as images_2 and images_4, largest first."""
    pattern = re.compile(re.escape(folder.name) + r"_(\d+)")
    matches = filter(None, (pattern.fullmatch(path.name) for path in folder.parent.glob("*_*/")))
    return [folder.parent / m[0] for m in sorted(matches, key=lambda m: int(m[1]))]


def photographs(folder: Path, extensions: tuple[str, ...] = EXTENSIONS) -> list[str]:
    """The names of the images below a folder, except masks, smaller copies and hidden files."""
    names = []
    for parent, folders, files in os.walk(folder):
        unwanted = r"\..*|__MACOSX|masks(_\d+)?" + (r"|images_\d+" if "images" in folders else "")
        folders[:] = [name for name in folders if not re.fullmatch(unwanted, name)]
        wanted = (f for f in files if f.lower().endswith(extensions) and not f.startswith("."))
        names += [Path(parent, file).relative_to(folder).as_posix() for file in wanted]
    return sorted(names)


def same_shape(size: tuple[float, float], original: tuple[float, float]) -> bool:
    """Whether `size` is `original` scaled evenly, with each side rounded either way."""
    slope = original[0] / original[1]
    return abs(size[1] * slope - size[0]) <= 1 + slope


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    """An image that is not yet decoded. Pillow would allocate whatever size its header claims."""
    pillow = require("PIL.Image")
    try:
        with pillow.open(path) as image:
            (width, height), size = image.size, path.stat().st_size
            if width * height > size * _PIXELS_PER_BYTE.get(image.format, math.inf):
                raise ValueError(f"its {size} bytes cannot hold {width} x {height} pixels")
            yield image
    except (OSError, SyntaxError, ValueError, pillow.DecompressionBombError) as error:
        raise BadScene(f"the image {path} cannot be read: {error}") from None


def inspect(path: Path) -> Photograph:
    """Reads an image's header, and decodes nothing."""
    with _opened(path) as image:
        if image.mode == "F":
            raise ValueError(f"it is a float {image.format}; save it as an 8-bit or 16-bit PNG")
        if image.format not in _JPEG:
            return Photograph(path, image.size[::-1], (0, -1, 0), "")
        exif = image.getexif()
        device = exif.get(_MAKE), exif.get(_MODEL), exif.get_ifd(_EXIF).get(_FOCAL_LENGTH)
        up = _UP.get(exif.get(_ORIENTATION), (0, -1, 0))
        return Photograph(path, image.size[::-1], up, repr(device))


def decode(path: Path, size: tuple[int, int]) -> np.ndarray:
    """`[H, W, 4]`, uint8 RGBA, averaged down to `size`."""
    pillow = require("PIL.Image")
    with _opened(path) as image:
        if image.mode.startswith("I"):  # Pillow would clip 16-bit grey
            grey = np.asarray(image)
            if grey.min() < 0 or grey.max() >= 2**16:
                raise ValueError("it holds 32-bit integers; save it as an 8-bit or 16-bit PNG")
            image = pillow.fromarray((grey >> 8).astype(np.uint8))
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
        return np.asarray(image.resize(size[::-1], pillow.Resampling.BOX).convert("RGBA"))


def decode_mask(path: Path, photograph: Photograph, size: tuple[int, int]) -> np.ndarray:
    """`[H, W]`, true where every pixel that is averaged into it is neither black nor clear."""
    pillow = require("PIL.Image")
    with _opened(path) as image:
        own = image.size[::-1]
        if not (same_shape(own, photograph.size) or same_shape(photograph.size, own)):
            raise ValueError(
                f"this mask is {own[1]} x {own[0]}, but {photograph.path.name} is "
                f"{photograph.size[1]} x {photograph.size[0]}"
            )
        if image.format in _JPEG:  # whose black is not exact
            hidden = np.asarray(image.convert("L")) < 128
        else:
            rgba = np.asarray(image.convert("RGBA"))
            hidden = ~rgba[..., :3].any(-1) | (rgba[..., 3] == 0)
    share = pillow.fromarray(hidden.astype(np.float32)).resize(size[::-1], pillow.Resampling.BOX)
    return np.asarray(share) == 0
