"""Reads the transforms*.json files of NeRF, Instant-NGP and nerfstudio."""

import json
import math
import os
import posixpath
from pathlib import Path
from typing import Any

import numpy as np

from jax_ext.scenes import _images, _poses
from jax_ext.scenes._capture import Capture, Frame, Lens, some
from jax_ext.scenes._colmap import FISHEYES, PARAMETERS
from jax_ext.scenes._errors import BadScene
from jax_ext.scenes._points import read_points

COEFFICIENTS = ("k1", "k2", "k3", "k4", "k5", "k6", "p1", "p2")
DISTORTION_PARAMS = ("k1", "k2", "k3", "k4", "p1", "p2")  # nerfstudio's order, not OpenCV's
# Instant-NGP's other lenses. Its "latlong" is what everyone else calls equirectangular.
REFUSED = {
    "orthographic": "an orthographic camera",
    "ftheta_p1": "an f-theta lens",
    "equirectangular": "Instant-NGP's equal-area panorama (for longitude and latitude, use "
    '"camera_model": "EQUIRECTANGULAR")',
}


def find(folder: Path) -> Path | None:
    """The JSON file to train on in a folder."""
    usual = [folder / name for name in ("transforms_train.json", "transforms.json")]
    others = sorted(folder.glob("transforms*.json"))
    return next((f for f in usual if f.exists()), others[0] if len(others) == 1 else None)


def read(path: Path, images: Path | None, notes: list[str]) -> Capture:
    top = _load(path)
    frames = _frames(path, top, images, notes)
    if not frames:
        first = _spelling(top["frames"][0]["file_path"])
        also = "" if first.endswith(_images.EXTENSIONS) else " (.png or .jpg)"
        raise BadScene(
            f"{path}: no frame has an image: {(images or path.parent) / first}{also} is missing"
        )
    train, test = _split(path, top, frames, notes)
    if path.name == "transforms_train.json" and not test:
        for other in map(path.with_name, ("transforms_test.json", "transforms_val.json")):
            if other.exists() and not test:
                test = [frame for _, frame in _frames(other, _load(other), images, notes)]
        if not test:
            notes.append(f"{path}: there is no test image, so every eighth frame is held out")
    return Capture(path, train, test, *_points(path, top.get("ply_file_path"), notes))


def _load(path: Path) -> dict[str, Any]:
    try:
        top = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise BadScene(f"{path}: is not valid JSON: {error}") from None
    if not isinstance(top, dict) or not isinstance(top.get("frames"), list) or not top["frames"]:
        raise BadScene(f'{path}: needs "frames", a list with at least one entry')
    for index, own in enumerate(top["frames"]):
        if not isinstance(own, dict):
            raise BadScene(f"{path}: frame {index}: must be an object")
        if not isinstance(own.get("file_path"), str):
            raise BadScene(f'{path}: frame {index}: needs "file_path", a string')
    return top


def _spelling(name: str) -> str:
    return posixpath.normpath(name.replace("\\", "/"))


def _locate(
    path: Path, names: list[str], images: Path | None, notes: list[str]
) -> list[Path | None]:
    """Each name's image. With none there, a folder such as images_4 stands in for images."""
    below = [name.partition("/")[2] or name for name in names]
    found = [_images.find((images or path.parent) / name) for name in names]
    if any(found) or not (usual := names[0].partition("/")[0]):
        return found
    for folder in [images] if images else _images.reduced(path.parent / usual):
        found = [_images.find(folder / name) for name in below]
        if any(found):
            if not images:
                notes.append(f"{path}: using the smaller images in {folder}")
            break
    return found


def _frames(
    path: Path, top: dict[str, Any], images: Path | None, notes: list[str]
) -> list[tuple[str, Frame]]:
    """The frames that have an image, each after its "file_path"."""
    names = [_spelling(own["file_path"]) for own in top["frames"]]
    files = _locate(path, names, images, notes)
    frames, lost_masks = [], []
    for index, (own, name, file) in enumerate(zip(top["frames"], names, files, strict=True)):
        if file is None:
            continue
        keys, mask = _inherit(top, own), None
        try:
            if keys.get("mask_path"):
                mask_name = _spelling(str(keys["mask_path"]))
                if not (mask := _locate(path, [mask_name], None, [])[0]):
                    lost_masks.append(mask_name)
            photograph = _images.inspect(file)
            pose, lens = _pose(keys), _lens(keys, photograph.size)
        except ValueError as error:
            raise BadScene(f"{path}: frame {index}: {error}") from None
        full_name = posixpath.join(posixpath.dirname(name), file.name)
        frames.append((name, Frame(full_name, photograph, mask, *pose, lens)))
    if lost := [name for name, file in zip(names, files, strict=True) if file is None]:
        notes.append(f"{path}: {len(lost)} of {len(names)} frames have no image: {some(lost)}")
    if lost_masks:
        notes.append(
            f"{path}: {len(lost_masks)} masks are missing, so their images are used whole: "
            + some(lost_masks)
        )
    return frames


def _split(
    path: Path, top: dict[str, Any], frames: list[tuple[str, Frame]], notes: list[str]
) -> tuple[list[Frame], list[Frame]]:
    """The frames to train and test on, by nerfstudio's lists of file names if there are any."""
    known = {_spelling(own["file_path"]) for own in top["frames"]}

    def listed(split: str) -> set[str]:
        names = top.get(key := f"{split}_filenames") or []
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise BadScene(f'{path}: "{key}" must be a list of strings')
        spelt = set(map(_spelling, names))
        if unknown := sorted(spelt - known):
            notes.append(f'{path}: {len(unknown)} of "{key}" are in no frame: {some(unknown)}')
        return spelt & known

    train, val, test = listed("train"), listed("val"), listed("test")
    present = {name for name, _ in frames}
    train = train or known - val - test
    test = test & present or val & present
    if not train & present:
        raise BadScene(f"{path}: its lists of file names leave no image to train on")
    if shared := train & test:
        notes.append(f"{path}: {len(shared)} of its test images are training images too")
    return [f for name, f in frames if name in train], [f for name, f in frames if name in test]


def _inherit(top: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """A frame's keys over the file's. A frame's focal length replaces the file's in any form."""
    top, own = ({k: v for k, v in keys.items() if v is not None} for keys in (top, own))
    focal = {"fl_x", "fl_y", "camera_angle_x", "camera_angle_y"}
    replaced = focal if own.keys() & {"fl_x", "camera_angle_x"} else set()
    top = {k: v for k, v in top.items() if k not in replaced}
    return _named_coefficients(top) | _named_coefficients(own)


def _named_coefficients(keys: dict[str, Any]) -> dict[str, Any]:
    """Spells out a well-formed "distortion_params", which outranks the keys beside it."""
    values = keys.get("distortion_params")
    if isinstance(values, list) and len(values) == len(DISTORTION_PARAMS):
        rest = {k: v for k, v in keys.items() if k != "distortion_params"}
        return rest | dict(zip(DISTORTION_PARAMS, values, strict=True))
    return keys


def _pose(keys: dict[str, Any]) -> tuple[np.ndarray, np.ndarray]:
    """The rotation and the position, from a camera-to-world matrix in OpenGL's axes."""
    try:
        pose = np.array(keys.get("transform_matrix"), np.float64)
    except (TypeError, ValueError, OverflowError):
        pose = np.empty(0)
    if pose.shape not in ((4, 4), (3, 4)) or not np.isfinite(pose).all():
        raise ValueError('needs "transform_matrix", 4 x 4 or 3 x 4 finite numbers')
    if np.linalg.matrix_rank(pose[:3, :3]) < 3:
        raise ValueError('its "transform_matrix" holds no rotation')
    if len(pose) == 4 and np.abs(pose[3, :3]).max() > 1e-3 and not pose[:3, 3].any():
        raise ValueError('its "transform_matrix" is transposed: the position is its last row')
    return _poses.orthonormal(_poses.unit(pose[:3, :3].T) * [[1], [-1], [-1]]), pose[:3, 3]


def _number(
    keys: dict[str, Any],
    name: str,
    default: float = 0,
    low: float = -math.inf,
    high: float = math.inf,
) -> float:
    try:
        value = float(keys.get(name, default))
    except (TypeError, ValueError, OverflowError):
        value = math.nan
    if not low < value < high:
        raise ValueError(f'"{name}" is {keys[name]!r}, but must be a number in ({low}, {high:.3})')
    return value


def _lens(keys: dict[str, Any], size: tuple[int, int]) -> Lens:
    for key, meaning in REFUSED.items():
        if keys.get(key):
            raise ValueError(f'"{key}" is not supported: it stands for {meaning}')
    model = str(keys.get("camera_model", "OPENCV"))
    if model not in PARAMETERS:
        raise ValueError(f'"camera_model" is {model!r}, not one of {", ".join(PARAMETERS)}')
    if model == "EQUIRECTANGULAR" or keys.get("latlong"):
        return Lens.equirectangular(size)
    fisheye = model in FISHEYES or bool(keys.get("is_fisheye"))

    # The figures are for images of w x h, which may have been scaled since.
    h, w = _number(keys, "h", size[0], low=0), _number(keys, "w", size[1], low=0)
    if "w" in keys and "h" in keys and not _images.same_shape(size, (h, w)):
        raise ValueError(
            f'{keys["file_path"]} is {size[1]} x {size[0]}, but "w" x "h" is {w:g} x {h:g}'
        )
    if "w" not in keys:
        w = size[1] * h / size[0]
    elif "h" not in keys:
        h = size[0] * w / size[1]

    def focal(axis: str, pixels: float) -> float:
        if f"fl_{axis}" in keys:
            return _number(keys, f"fl_{axis}", low=0)
        if f"camera_angle_{axis}" in keys:
            half = _number(keys, f"camera_angle_{axis}", low=0, high=math.pi * (1 + fisheye)) / 2
            return pixels / 2 / (half if fisheye else math.tan(half))
        return 0

    fx, fy = focal("x", w), focal("y", h)
    if not fx and not fy:
        raise ValueError('needs "camera_angle_x" or "fl_x", here or at the top of the file')
    centre = dict(cx=_number(keys, "cx", w / 2), cy=_number(keys, "cy", h / 2))
    values = dict(fx=fx or fy, fy=fy or fx) | centre | _coefficients(keys, model, fisheye)
    return Lens.of(values, (h, w), fisheye)


def _coefficients(keys: dict[str, Any], model: str, fisheye: bool) -> dict[str, float]:
    if "distortion_params" in keys:
        raise ValueError(f'"distortion_params" must be six numbers: {", ".join(DISTORTION_PARAMS)}')
    values = {name: _number(keys, name) for name in COEFFICIENTS}
    if fisheye:
        if extra := [name for name in COEFFICIENTS[4:] if values[name]]:
            raise ValueError(f'"{extra[0]}" is not 0, but a fisheye has only k1 to k4')
    elif values["k4"] and model != "FULL_OPENCV" and not (values["k5"] or values["k6"]):
        raise ValueError(
            '"k4" is ambiguous: it multiplies r^8 in nerfstudio, and is in the denominator in '
            'OpenCV. Set "camera_model" to FULL_OPENCV or OPENCV_FISHEYE, or undistort the images'
        )
    return values


def _points(path: Path, name: Any, notes: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """The points of "ply_file_path", which are in the frames' coordinates, and their colours."""
    nothing = np.zeros((0, 3)), np.zeros((0, 3))
    if not name:
        return nothing
    file = path.parent / _spelling(str(name))
    if not os.path.isfile(file):
        notes.append(f"{path}: its sparse points, {file}, are missing")
        return nothing
    fields = read_points(file)
    points = fields["xyz"].astype(np.float64)
    for prefix in ("", "diffuse_"):
        channels = [fields.get(prefix + name, ()) for name in ("red", "green", "blue")]
        if all(np.shape(x) == (len(points),) for x in channels):
            colors = np.array(channels).T
            is_unit = colors.dtype.kind == "f" and colors.max(initial=0) <= 1
            return points, colors.astype(np.float64) * (255 if is_unit else 1)
    return points, np.full(points.shape, 128.0)
