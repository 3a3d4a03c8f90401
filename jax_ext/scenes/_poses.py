"""Geometry on the host. A rotation's rows are a camera's right, down and forward."""

from typing import Any

import numpy as np


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def positions(viewmat: Any) -> Any:
    """Where cameras stand. It takes JAX's arrays too."""
    return -(viewmat[..., :3, :3] * viewmat[..., :3, 3:]).sum(-2)


def viewmats(rotations: np.ndarray, eyes: np.ndarray) -> np.ndarray:
    result = np.tile(np.eye(4), (len(eyes), 1, 1))
    result[:, :3, :3], result[:, :3, 3:] = rotations, -rotations @ eyes[:, :, None]
    return result


def intrinsics(fx: float, fy: float, cx: float, cy: float) -> np.ndarray:
    return np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]], np.float64)


def centred(focal: float, size: Any) -> np.ndarray:
    return intrinsics(focal, focal, size[1] / 2, size[0] / 2)


def orthonormal(matrices: np.ndarray) -> np.ndarray:
    """The nearest orthonormal matrices."""
    left, _, right = np.linalg.svd(matrices)
    return left @ right


def rotation(axis: np.ndarray, angle: float) -> np.ndarray:
    """The rotation about a unit axis."""
    cross = np.cross(np.eye(3), axis)
    return np.eye(3) + np.sin(angle) * cross + (1 - np.cos(angle)) * cross @ cross


def subject(rotations: np.ndarray, eyes: np.ndarray) -> np.ndarray | None:
    """The point that the cameras look at, or None if they look outwards or all one way."""
    axes, middle = rotations[:, 2], eyes.mean(0)
    across = np.eye(3) - axes[:, :, None] * axes[:, None, :]
    if np.linalg.eigvalsh(across.mean(0))[0] < 0.005:  # the axes are within 4 degrees of parallel
        return middle if np.ptp(axes @ axes[0]) > 1 and _faced(middle, axes, eyes) else None
    # Least squares on the distance to each camera's axis.
    pull = (across @ (eyes - middle)[..., None]).mean(0)[:, 0]
    focus = middle + np.linalg.solve(across.mean(0), pull)
    return focus if _faced(focus, axes, eyes) else None


def _faced(point: np.ndarray, axes: np.ndarray, eyes: np.ndarray) -> bool:
    """Whether most cameras have the point within 45 degrees of their axis."""
    offsets = point - eyes
    return ((offsets * axes).sum(1) > 0.7 * np.linalg.norm(offsets, axis=1)).mean() >= 0.75
