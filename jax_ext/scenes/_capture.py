"""What a reader of poses hands on: a capture in its file's coordinates, with no pixels yet."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from jax_ext.scenes import _poses
from jax_ext.scenes._images import Photograph


class Lens(NamedTuple):
    model: str
    K: np.ndarray
    distortion: np.ndarray  # [8], as in `Cameras`
    size: tuple[float, float]  # the height and width that K is for

    @classmethod
    def of(cls, values: dict[str, float], size: tuple[float, float], fisheye: bool) -> "Lens":
        """A lens from its figures, by OpenCV's names. The absent coefficients are 0."""
        order = "k1 k2 k3 k4" if fisheye else "k1 k2 p1 p2 k3 k4 k5 k6"
        distortion = np.array([values.get(name, 0.0) for name in order.split()])
        model = "fisheye" if fisheye else "opencv" if distortion.any() else "pinhole"
        K = _poses.intrinsics(*(values[name] for name in ("fx", "fy", "cx", "cy")))
        return cls(model, K, np.pad(distortion, (0, 8 - len(distortion))), size)

    @classmethod
    def equirectangular(cls, size: tuple[float, float]) -> "Lens":
        height, width = size
        K = _poses.intrinsics(width / (2 * np.pi), height / np.pi, width / 2, height / 2)
        return cls("equirectangular", K, np.zeros(8), size)


class Frame(NamedTuple):
    name: str
    photograph: Photograph
    mask: Path | None
    rotation: np.ndarray  # [3, 3], from the world to OpenCV's camera axes
    eye: np.ndarray
    lens: Lens


class Capture(NamedTuple):
    source: Path  # the file or folder that messages name
    train: list[Frame]
    test: list[Frame]  # empty if the capture has no split of its own
    points: np.ndarray  # [P, 3]
    colors: np.ndarray  # [P, 3], from 0 to 255


def some(names: list[str]) -> str:
    """The first few of a list of names, for a message."""
    return ", ".join(names[:3]) + (", ..." if len(names) > 3 else "")
