"""Reads COLMAP's binary models through pycolmap, after checking that their files are whole.

pycolmap 4.2 does not notice the end of a file. It accepts half of a cameras.bin, and never returns
from a truncated points3D.bin or frames.bin. So each file's records are first stepped over here.
"""

import contextlib
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jax_ext.scenes._colmap_records import Camera, Model, Pose
from jax_ext.scenes._errors import BadScene, require

POSE = 56  # the bytes of a quaternion and a translation


@contextlib.contextmanager
def quiet_pycolmap() -> Iterator[Any]:
    """pycolmap, with its log turned off. Its errors still arrive as exceptions."""
    pycolmap = require("pycolmap")
    level, pycolmap.logging.minloglevel = pycolmap.logging.minloglevel, int(pycolmap.logging.FATAL)
    try:
        yield pycolmap
    finally:
        pycolmap.logging.minloglevel = level


def read(folder: Path) -> Model:
    steps = dict(cameras=_camera, images=_image, points3D=_point, rigs=_rig, frames=_frame)
    for name, step in steps.items():
        file = folder / f"{name}.bin"
        if name not in ("rigs", "frames") or file.exists():  # older models have neither
            _count_records(file, step)
    with quiet_pycolmap() as pycolmap:
        try:
            model = pycolmap.Reconstruction()
            model.read_binary(folder)
            return _convert(model)
        except (ValueError, IndexError, RuntimeError) as error:
            files = ", ".join(f"{name}.bin" for name in steps if (folder / f"{name}.bin").exists())
            raise BadScene(f"{folder}: {files} do not agree with each other: {error}") from None


def count_images(file: Path) -> int:
    return _count_records(file, _image)


def _convert(model: Any) -> Model:
    cameras = {
        key: Camera(camera.model.name, (camera.height, camera.width), camera.params.tolist())
        for key, camera in model.cameras.items()
    }
    poses = []
    for image in model.images.values():
        if image.has_pose:
            pose = image.cam_from_world()
            quaternion = np.roll(pose.rotation.quat, 1).tolist()
            poses.append(Pose(image.name, image.camera_id, quaternion, pose.translation.tolist()))
    points = [point for _, point in sorted(model.points3D.items())]
    xyz, colors = np.array([p.xyz for p in points]), np.array([p.color for p in points])
    return Model(cameras, poses, xyz.reshape(-1, 3), colors.reshape(-1, 3))


def _count_records(file: Path, step: Callable[[bytes, int], int]) -> int:
    """Checks that a file is a count and then that many records. `step` gives a record's end."""
    data = file.read_bytes()
    try:
        count, end = _integer("<Q", data, 0), 8
        for _ in range(count):  # a false count soon runs off the end
            end = step(data, end)
    except (struct.error, OverflowError):
        end = len(data) + 1
    except ValueError as error:
        raise BadScene(f"{file}: is truncated or damaged: {error}") from None
    if end != len(data):
        cause = "it ends within a record" if end > len(data) else "bytes follow its last record"
        raise BadScene(f"{file}: is truncated or damaged: {cause}")
    return count


def _integer(code: str, data: bytes, at: int) -> int:
    return struct.unpack_from(code, data, at)[0]


def _camera(data: bytes, at: int) -> int:
    """An id, a model, a width and a height, then the model's parameters."""
    pycolmap, model = require("pycolmap"), _integer("<i", data, at + 4)
    if model < 0 or model not in map(int, pycolmap.CameraModelId.__members__.values()):
        raise ValueError(f"it has a camera of the unknown model {model}")
    example = pycolmap.Camera.create_from_model_id(0, pycolmap.CameraModelId(model), 1.0, 1, 1)
    return at + 24 + 8 * len(example.params)


def _image(data: bytes, at: int) -> int:
    """An id, a pose, a camera and a name that ends in 0, then the keypoints."""
    at = data.find(0, at + 4 + POSE + 4) + 1 or len(data)
    return at + 8 + 24 * _integer("<Q", data, at)


def _point(data: bytes, at: int) -> int:
    """An id, a position, a colour and an error, then the track."""
    return at + 51 + 8 * _integer("<Q", data, at + 43)


def _rig(data: bytes, at: int) -> int:
    """An id, then the sensors. All but the first have a flag that says whether a pose follows."""
    sensors = _integer("<I", data, at + 4)
    at += 16 if sensors else 8
    for _ in range(sensors - 1):
        at += 9 + POSE * bool(_integer("B", data, at + 8))
    return at


def _frame(data: bytes, at: int) -> int:
    """An id, a rig and a pose, then the images."""
    return at + 12 + POSE + 16 * _integer("<I", data, at + 8 + POSE)
