"""One real sweep with its boxes: reading it, holding out a sector, and augmenting the rest."""

from collections.abc import Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ext import boxes, scenes
from jax_ext.examples.detect._scene import Scene

REACH = 76.8  # boxes further from the sensor than this are ignored
LARGEST = 1e18  # a larger number is damage, and its square would overflow float32
FEWEST_BOXES = 4
STEEPEST = 0.06  # slope that augmentation gives the ground
SAME_OBJECT = 0.5  # the IoU above which two labels are taken for one
LINE = "x y z dx dy dz yaw, and optionally a class"


def _read_boxes(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """A text file with a box on each line, as in OpenPCDet's custom datasets."""
    rows, names = [], []
    for number, line in enumerate(path.read_text("utf-8-sig", "replace").splitlines(), 1):
        if not (words := line.partition("#")[0].replace(",", " ").split()):
            continue
        try:
            row = [float(word) for word in words[:7]]
        except ValueError:
            row = []
        if len(row) < 7 or not sum(map(abs, row)) <= LARGEST or min(row[3:6]) <= 0:
            raise ValueError(f"line {number} of {path} must be {LINE}, with positive sizes")
        rows.append(row)
        names.append(" ".join(words[7:]))
    return np.reshape(rows, (-1, 7)), np.array(names, str)


def _labels(fields: dict[str, np.ndarray], path: Path | None) -> tuple[np.ndarray, np.ndarray]:
    if path is not None:
        return _read_boxes(path)
    if "boxes" not in fields:
        raise ValueError(f"it has no boxes to train on; give --boxes FILE, with lines of {LINE}")
    truth = fields["boxes"]
    if truth.ndim != 2 or truth.shape[1] != 7 or truth.dtype.kind not in "iuf":
        raise ValueError(f"boxes is {truth.dtype} {truth.shape}, but must be numbers, [M, 7]")
    names = fields.get("box_label", np.full(len(truth), "")).ravel().astype(str)
    if len(names) != len(truth):
        raise ValueError(f"box_label has {len(names)} names for {len(truth)} boxes")
    real = (np.abs(truth, dtype=np.float64) <= LARGEST).all(1) & (truth[:, 3:6] > 0).all(1)
    return truth[real].astype(np.float64), names[real]


def read(
    path: Path, boxes_path: Path | None, columns: Sequence[str] | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The points `[P, 3]` and the boxes `[M, 7]` in float64, and the class of each box."""
    fields = scenes.read_points(path, columns=columns)
    xyz, (truth, names) = fields["xyz"], _labels(fields, boxes_path)
    xyz = xyz[(np.abs(xyz) <= LARGEST).all(1)].astype(np.float64)
    if not len(xyz) or not len(truth):
        raise ValueError(f"it has {len(xyz)} points and {len(truth)} boxes, but needs both")
    return xyz, truth, names


def load(
    path: Path,
    boxes_path: Path | None,
    classes: Sequence[str] | None,
    columns: Sequence[str] | None,
) -> tuple[Scene, Sequence[str]]:
    """The sweep, and the classes to find in it: by default, the commonest.

    Raises OSError, or a ValueError that says what is wrong.
    """
    xyz, truth, names = read(path, boxes_path, columns)
    known, counts = np.unique(names, return_counts=True)
    classes = classes or [str(known[counts.argmax()])]
    if missing := set(classes) - set(known):
        raise ValueError(f"it has no box of class {min(missing)!r}, only of {known.tolist()}")

    wanted, middle = np.isin(names, classes), np.median(xyz[:, :2], axis=0)
    ground = np.median(truth[wanted, 2] - truth[wanted, 5] / 2)
    # Map coordinates lose their origin here, in float64, before jit can round them.
    origin = np.append(middle * (np.abs(middle).max() > 50), ground)
    truth[:, :3] -= origin
    # Datasets differ in which side they call dx. The detector takes it to be the longer one.
    wide = truth[:, 4] > truth[:, 3]
    truth[wide] = truth[wide][:, [0, 1, 2, 4, 3, 5, 6]] + np.eye(7)[6] * np.pi / 2
    ignored = ~wanted | (np.hypot(truth[:, 0], truth[:, 1]) >= REACH)
    # PandaSet, for one, labels an object again for each lidar that sees it.
    once = np.asarray(boxes.nms(np.float32(truth), np.float32(wanted), SAME_OBJECT))
    arrays = jax.device_put((np.float32(xyz - origin), np.float32(truth[once]), ignored[once]))
    return Scene(*arrays).ignoring_hidden(), classes


def split(sweep: Scene, spacing: float) -> tuple[Scene, Scene]:
    """The part to train on, and the sector that is held out, with points thinned to `spacing`.

    The sector holds a third of the boxes to find. A box that straddles its edge stays whole.
    """
    points, truth, ignored = map(np.asarray, sweep)
    angles, box_angles = (np.arctan2(x[:, 1], x[:, 0]) for x in (points, truth))
    order = np.sort(box_angles[~ignored])
    if len(order) < FEWEST_BOXES:
        raise ValueError(
            f"{len(order)} of its boxes hold enough points and lie within {REACH} m, but "
            f"{FEWEST_BOXES} must. Are the boxes in the frame of the points?"
        )
    start, end = (order[i - 1 : i + 1].mean() for i in (len(order) // 3, 2 * len(order) // 3))
    holders = np.asarray(boxes.points_in_boxes(points, truth))
    angles = np.where(holders >= 0, box_angles[holders], angles)
    kept = np.zeros(len(points), bool)
    kept[np.unique(np.floor(points / spacing), axis=0, return_index=True)[1]] = True

    def part(held_out: bool) -> Scene:
        own_points, own = (((a > start) & (a <= end)) == held_out for a in (angles, box_angles))
        if ignored[own].all():
            raise ValueError(
                "its boxes must lie in several directions from the origin, to be split"
            )
        return Scene(*jax.device_put((points[own_points & kept], truth[own], ignored[own])))

    return part(False), part(True)


def augmented(key: Array, scene: Scene, reach: float) -> Scene:
    """The scene about a place near one of its boxes, mirrored, zoomed, sloped and turned at random.

    Without the slope, the detector would learn that whatever lies a metre up is a car.
    """
    keys = jax.random.split(key, 3)
    chosen = scene.truth[jax.random.categorical(keys[0], jnp.where(scene.ignored, -jnp.inf, 0))]
    limits = np.array([reach / 2, reach / 2, 0.5, 0.08, STEEPEST, np.pi], np.float32)
    x, y, z, zoom, slope, yaw = jax.random.uniform(keys[1], (6,), minval=-1) * limits
    mirror = jax.random.rademacher(keys[2], (), np.float32)

    def moved(xyz: Array) -> Array:
        xyz = (xyz - jnp.stack([chosen[0] + x, chosen[1] + y, z])) * (1 + zoom)
        return xyz.at[:, 1].multiply(mirror).at[:, 2].add(slope * xyz[:, 0])

    centres, sizes, yaws = jnp.split(scene.truth, [3, 6], 1)
    truth = jnp.hstack([moved(centres), sizes * (1 + zoom), yaws * mirror])
    return Scene(moved(scene.points), truth, scene.ignored).turned(yaw)
