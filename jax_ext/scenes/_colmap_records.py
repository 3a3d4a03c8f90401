"""What both forms of a COLMAP model hold, as far as a scene needs it."""

from typing import NamedTuple

import numpy as np


class Camera(NamedTuple):
    model: str
    size: tuple[int, int]  # height and width
    parameters: list[float]


class Pose(NamedTuple):
    """From the world to the camera of one image."""

    name: str
    camera: int
    quaternion: list[float]  # w, x, y, z
    translation: list[float]


class Model(NamedTuple):
    cameras: dict[int, Camera]
    poses: list[Pose]
    points: np.ndarray  # [P, 3]
    colors: np.ndarray  # [P, 3], from 0 to 255
    notes: tuple[str, ...] = ()  # to warn of
