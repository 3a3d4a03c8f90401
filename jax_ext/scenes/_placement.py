"""Chooses a scene's own coordinates: +z is up, and the part worth detail lies in [-1, 1]^3.

Everything here is float64, in the file's coordinates, which may be those of a map.
"""

import numpy as np

from jax_ext.scenes import _poses

MIN_POINTS = 30  # fewer sparse points than this say little
SUBJECT_TRIM = 2  # the percentage of a subject's points to leave outside each face of the box
SURROUNDINGS_TRIM = 10  # the same for other scenes, whose farthest points are background
MARGIN = 1.15  # by which a box of points is widened
VIEW_MARGIN = 1.5 / 1.45  # NeRF's own scenes lie within 1.5, and their cameras see 1.45 to a side


def to_world(
    rotations: np.ndarray,
    eyes: np.ndarray,
    ups: np.ndarray,
    tangents: np.ndarray,
    points: np.ndarray,
) -> np.ndarray:
    """The `[4, 4]` similarity from the scene's coordinates to the file's.

    Args:
        rotations: `[V, 3, 3]`, from the file's coordinates to each training camera's.
        eyes: `[V, 3]`, where the cameras stand.
        ups: `[V, 3]`, the direction that is up in each photograph as it is meant to be shown.
        tangents: `[V]`, the tangent of half of each camera's wider field of view.
        points: `[P, 3]`, the sparse points.
    """
    level = _level(_up(ups, rotations[:, 2]))
    rotations, eyes, points = rotations @ level, eyes @ level, points @ level
    focus = _poses.subject(rotations, eyes)
    if focus is None:
        centre, half = _surroundings(rotations[:, 2], eyes, points)
    else:
        centre, half = _subject(focus, eyes, tangents, points)
    if half <= 1e-12 * np.abs(centre).max():  # all the cameras stand at one point
        half = 1
    result = np.eye(4)
    result[:3, :3], result[:3, 3] = level * half, level @ centre
    return result


def _up(ups: np.ndarray, forwards: np.ndarray) -> np.ndarray:
    """People tilt a camera but seldom roll it, so up is at right angles to every image's rows."""
    rights = np.cross(forwards, ups)
    # Where the rows leave it open, the images' mean up decides; from a drone, their mean back.
    hints = (ups.mean(0), -forwards.mean(0), ups[0])
    hint = next(hint for hint in hints if np.linalg.norm(hint) > 0.1)
    up = _poses.unit(np.linalg.solve(rights.T @ rights / len(ups) + 0.01 * np.eye(3), hint))
    # A file that is already level keeps its own axis.
    return np.round(up) if np.abs(up).max() > np.cos(np.radians(2)) else up


def _level(up: np.ndarray) -> np.ndarray:
    """The least rotation that takes +z to `up`."""
    axis = np.cross([0, 0, 1], up)
    sine = np.linalg.norm(axis)
    return _poses.rotation(axis / sine if sine else np.eye(3)[0], np.arctan2(sine, up[2]))


def _subject(
    focus: np.ndarray, eyes: np.ndarray, tangents: np.ndarray, points: np.ndarray
) -> tuple[np.ndarray, float]:
    """The centre and half side of a cube round what inward-looking cameras look at."""
    distances = np.linalg.norm(eyes - focus, axis=1)
    view = VIEW_MARGIN * float(np.mean(distances * np.minimum(tangents, 1)))
    # Points much farther from the focus than a photograph is wide belong to the room.
    near = points[np.linalg.norm(points - focus, axis=1) < 2 * view]
    if len(near) < MIN_POINTS:
        return focus, view
    centre, half = _cube(np.percentile(near, [SUBJECT_TRIM, 100 - SUBJECT_TRIM], axis=0))
    return centre, max(MARGIN * half, view / 4)


def _surroundings(
    forwards: np.ndarray, eyes: np.ndarray, points: np.ndarray
) -> tuple[np.ndarray, float]:
    """The same for a walk or for outward-looking cameras: it holds them and what they see."""
    if len(points) >= MIN_POINTS:
        seen = np.percentile(points, [SURROUNDINGS_TRIM, 100 - SURROUNDINGS_TRIM], axis=0)
    else:
        seen = eyes + forwards * _reach(forwards, eyes) * np.linalg.norm(eyes.std(0))
    centre, half = _cube(np.vstack([eyes, seen]))
    return centre, MARGIN * half


def _reach(forwards: np.ndarray, eyes: np.ndarray) -> float:
    """A guess at how far off the surroundings are, in standard deviations of the cameras."""
    steps = np.diff(eyes, axis=0)
    if abs((steps * forwards[1:]).sum()) > 0.6 * np.linalg.norm(steps, axis=1).sum():
        return 1  # a walk, which passes close to what it sees
    if np.linalg.norm(forwards.mean(0)) > 0.5:
        return 4  # cameras that all face one way
    return 7  # cameras that look all round from the middle of a room


def _cube(points: np.ndarray) -> tuple[np.ndarray, float]:
    lower, upper = points.min(0), points.max(0)
    return (lower + upper) / 2, (upper - lower).max() / 2
