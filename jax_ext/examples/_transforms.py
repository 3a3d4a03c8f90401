"""Reads the transforms*.json files of NeRF, Instant-NGP and nerfstudio, and their images."""

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from jax_ext.examples._views import Scene, Views

HOLD_OUT = 8  # without a test file, every eighth view is for testing
HALF_VIEW = 1.45  # what a camera sees to either side of the origin, as in NeRF's own scenes
EXTENSIONS = (".png", ".jpg", ".jpeg", ".PNG", ".JPG", ".JPEG")
DISTORTION = ("k1", "k2", "k3", "p1", "p2")
PINHOLES = ("OPENCV", "PINHOLE", "SIMPLE_PINHOLE", "RADIAL", "SIMPLE_RADIAL")


class BadScene(Exception):
    """Its message is one line that names the file."""


class Frame(NamedTuple):
    pose: np.ndarray
    lens: np.ndarray
    image: np.ndarray


def read_scene(path: Path, downscale: int = 1) -> Scene:
    """The scene in a folder or in one of its JSON files, moved and scaled to fit the field."""
    if path.is_dir():
        found = [path / name for name in ("transforms_train.json", "transforms.json")]
        if not any(file.exists() for file in found):
            raise BadScene(f"{path}: holds neither transforms_train.json nor transforms.json")
        path = next(file for file in found if file.exists())
    train = _read_frames(path, downscale)
    if path.name == "transforms_train.json":
        test = _read_frames(path.with_name("transforms_test.json"), downscale)
    elif len(train) < 2:
        raise BadScene(f"{path}: has one frame, but needs one to train on and one to test on")
    else:
        test = train[::HOLD_OUT]
        del train[::HOLD_OUT]
    if sum(frame.image.size // 4 for frame in train + test) >= 2**31:
        raise BadScene(f"{path}: its images have 2**31 pixels or more; use --downscale")

    focus, scale = _placement(train)
    for frame in train + test:
        frame.pose[:, 3] = (frame.pose[:, 3] - focus) * scale
    views = (Views.of(*zip(*frames, strict=True)) for frames in (train, test))
    return Scene(next(views), next(views), *_surroundings(train))


def _read_frames(path: Path, downscale: int) -> list[Frame]:
    try:
        top = json.loads(path.read_bytes())
    except OSError as error:
        raise BadScene(f"{path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise BadScene(f"{path}: is not valid JSON: {error}") from None
    if not isinstance(top, dict) or not isinstance(top.get("frames"), list) or not top["frames"]:
        raise BadScene(f'{path}: needs "frames", a list with at least one entry')
    frames = []
    for index, own in enumerate(top["frames"]):
        try:
            if not isinstance(own, dict):
                raise ValueError("must be an object")
            frames.append(_read_frame(path.parent, _inherit(top, own), downscale))
        except ValueError as error:
            raise BadScene(f"{path}: frame {index}: {error}") from None
    return frames


def _inherit(top: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """A frame's keys over the file's. A frame's focal length replaces the file's in any form."""
    top, own = ({k: v for k, v in keys.items() if v is not None} for keys in (top, own))
    focal = {"fl_x", "fl_y", "camera_angle_x", "camera_angle_y"}
    replaced = focal if own.keys() & {"fl_x", "camera_angle_x"} else set()
    return {k: v for k, v in top.items() if k not in replaced} | own


def _read_frame(folder: Path, keys: dict[str, Any], downscale: int) -> Frame:
    try:
        pose = np.array(keys.get("transform_matrix"), np.float64)
    except (TypeError, ValueError):
        pose = np.empty(0)
    if pose.shape not in ((4, 4), (3, 4)) or not np.isfinite(pose).all():
        raise ValueError('needs "transform_matrix", 4 x 4 or 3 x 4 finite numbers')
    if np.linalg.matrix_rank(pose[:3, :3]) < 3:
        raise ValueError('its "transform_matrix" holds no rotation')
    pose[:3, :3] /= np.linalg.norm(pose[:3, :3], axis=0)
    if not isinstance(keys.get("file_path"), str):
        raise ValueError('needs "file_path", a string')
    image = _read_image(folder / keys["file_path"].replace("\\", "/"))
    lens = _lens(keys, *image.size)
    if downscale > 1:
        size = np.maximum(np.array(image.size) // downscale, 1)
        lens[:4] *= np.tile(size / image.size, 2)
        image = image.resize(tuple(size.tolist()), Image.Resampling.BOX)
    return Frame(pose[:3], lens, np.asarray(image))


def _read_image(path: Path) -> Image.Image:
    candidates = (Path(f"{path}{extension}") for extension in ("", *EXTENSIONS))
    try:
        path = next((file for file in candidates if file.is_file()), path)
        with Image.open(path) as image:
            if image.mode.startswith("I"):  # Pillow would clip 16-bit grey
                return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8)).convert("RGBA")
            return image.convert("RGBA")
    except (FileNotFoundError, IsADirectoryError):
        also = "" if path.suffix in EXTENSIONS else " (.png or .jpg)"
        raise ValueError(f"the image {path}{also} is missing") from None
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"the image {path} cannot be read: {error}") from None


def _lens(keys: dict[str, Any], width: int, height: int) -> np.ndarray:
    def number(
        name: str, default: float = 0, low: float = -math.inf, high: float = math.inf
    ) -> float:
        try:
            value = float(keys.get(name, default))
        except (TypeError, ValueError, OverflowError):
            value = math.nan
        if not low < value < high:
            raise ValueError(
                f'"{name}" is {keys[name]!r}, but must be a number in ({low}, {high:.3})'
            )
        return value

    def focal(axis: str, pixels: float) -> float | None:
        if f"fl_{axis}" in keys:
            return number(f"fl_{axis}", low=0)
        if f"camera_angle_{axis}" in keys:
            return pixels / 2 / math.tan(number(f"camera_angle_{axis}", low=0, high=math.pi) / 2)
        return None

    if keys.get("is_fisheye") or keys.get("camera_model", "OPENCV") not in PINHOLES:
        model = keys.get("camera_model", "a fisheye")
        raise ValueError(f"the camera is {model}, but must be a pinhole; undistort the images")
    # The figures are for images of w x h, which may have been scaled since.
    w, h = number("w", width, low=0), number("h", height, low=0)
    if "w" in keys and "h" in keys and abs(width * h / w - height) > 1 + h / w:
        raise ValueError(
            f'{keys["file_path"]} is {width} x {height}, but "w" x "h" is {w:g} x {h:g}'
        )
    fx, fy = focal("x", w), focal("y", h)
    if fx is None and fy is None:
        raise ValueError('needs "camera_angle_x" or "fl_x", here or at the top of the file')
    pinhole = np.array([fx or fy, fy or fx, number("cx", w / 2), number("cy", h / 2)])
    return np.append(pinhole * np.tile([width / w, height / h], 2), list(map(number, DISTORTION)))


def _placement(frames: list[Frame]) -> tuple[np.ndarray, float]:
    """The point that the cameras look at, and the scale at which their view of it fills the box."""
    poses = np.stack([frame.pose for frame in frames])
    eyes, axes = poses[:, :, 3], -poses[:, :, 2]
    # Least squares on the distance to each axis. Parallel axes settle on a guess in front of them.
    guess = eyes.mean(0) + axes.mean(0) * (4 * np.linalg.norm(eyes.std(0)) or 1)
    across = np.eye(3) - axes[:, :, None] * axes[:, None, :]
    pull = (across @ (eyes - guess)[..., None]).mean(0)[:, 0]
    focus = guess + np.linalg.lstsq(across.mean(0), pull, rcond=1e-3)[0]
    tangents = [max(f.image.shape[1] / f.lens[0], f.image.shape[0] / f.lens[1]) / 2 for f in frames]
    half_view = np.mean(np.linalg.norm(eyes - focus, axis=1) * tangents)
    return focus, HALF_VIEW / (half_view or 1)


def _surroundings(frames: list[Frame]) -> tuple[bool, np.ndarray | None]:
    """`Scene.unbounded` and `Scene.backdrop`, judged by the borders of the images."""
    images = [frame.image for frame in frames]
    border = (
        np.concatenate([edge for x in images for edge in (x[0], x[-1], x[:, 0], x[:, -1])]) / 255
    )
    typical = np.median(border, 0)
    if typical[3] < 0.5:
        return False, None
    if (np.abs(border - typical).max(1) < 0.03).mean() > 0.8:
        return False, typical[:3].astype(np.float32)
    return True, None
