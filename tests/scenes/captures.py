"""Small captures on disk, and the float64 geometry that tests compare with."""

import json

import numpy as np
import pytest
from PIL import Image

from jax_ext import scenes

WIDTH, HEIGHT, FOCAL = 12, 8, 24.0
ANGLE = 2 * np.arctan(WIDTH / 2 / FOCAL)
K = np.array([[FOCAL, 0, WIDTH / 2], [0, FOCAL, HEIGHT / 2], [0, 0, 1]])
PIXELS = np.random.default_rng(0).integers(0, 256, (HEIGHT, WIDTH, 4), np.uint8)
DISTANCE = 1.45 / 1.5 * FOCAL / (WIDTH / 2)  # at which the reader leaves cameras where they are


def unit(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def ring(count, radius=1.0, height=0.0):
    turns = 2 * np.pi * np.arange(count) / count
    return np.stack([radius * np.cos(turns), radius * np.sin(turns), np.full(count, height)], 1)


def looking(eyes, targets=0.0, up=(0, 0, 1)):
    """`[V, 3, 4]` from camera to world, in OpenGL's axes, as JSON files have them."""
    back = unit(eyes - targets)
    right = unit(np.cross(up, back))
    return np.stack([right, np.cross(back, right), back, eyes], -1)


def orbit(count):
    return looking(DISTANCE * ring(count, 0.6, 0.8))


POSES = orbit(4)


def viewmats(poses):
    last = np.tile([0, 0, 0, 1.0], (len(poses), 1, 1))
    return np.linalg.inv(np.concatenate([poses * [1, -1, -1, 1], last], 1))


def to_file(scene, points):
    return np.float64(points) @ scene.to_world[:3, :3].T + scene.to_world[:3, 3]


def to_scene(scene, points):
    return np.linalg.solve(scene.to_world[:3, :3], (points - scene.to_world[:3, 3]).T).T


def save(path, image=PIXELS, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(image).save(path, **options)


def write_json(
    folder,
    top=None,
    frame=None,
    image=PIXELS,
    name="a.png",
    encoding="utf-8",
    poses=POSES,
    file="transforms.json",
):
    """`name` may hold {} for the frame's number. `frame` is a dict, or a function of that."""
    frames = []
    for i, pose in enumerate(poses):
        save(folder / "images" / name.format(i), image)
        matrix = [*pose.tolist(), [0, 0, 0, 1]]
        own = frame(i) if callable(frame) else frame or {}
        frames.append(dict(file_path=f"images/{name.format(i)}", transform_matrix=matrix) | own)
    keys = dict(camera_angle_x=ANGLE, frames=frames) | (top or {})
    (folder / file).write_text(json.dumps(keys), encoding)
    return folder


def write_colmap(folder, form, names=4, cameras=None, points=(), model="sparse/0", poses=None):
    """A model that pycolmap writes, with its images.

    `cameras` holds a (model, width, height, parameters) for each image. The ids have gaps, and run
    against the order of the names. The first two images see every point.
    """
    pycolmap = pytest.importorskip("pycolmap")
    names = [f"{i:03}.png" for i in range(names)] if isinstance(names, int) else names
    cameras = cameras or [("SIMPLE_PINHOLE", WIDTH, HEIGHT, [FOCAL, 6, 4])] * len(names)
    matrices = viewmats(orbit(len(names)) if poses is None else poses)
    result, ids = pycolmap.Reconstruction(), [5000 - 7 * i for i in range(len(names))]
    for key, name, (kind, w, h, values), matrix in zip(ids, names, cameras, matrices, strict=True):
        result.add_camera_with_trivial_rig(
            pycolmap.Camera(camera_id=key + 1, model=kind, width=w, height=h, params=values)
        )
        keypoints = np.ones((len(points), 2))
        image = pycolmap.Image(name=name, keypoints=keypoints, camera_id=key + 1, image_id=key)
        result.add_image_with_trivial_frame(image, pycolmap.Rigid3d(matrix[:3]))
        save(folder / "images" / name, np.resize(PIXELS[..., :3], (h, w, 3)))
    for i, point in enumerate(points):
        track = pycolmap.Track([pycolmap.TrackElement(key, i) for key in ids[:2]])
        result.add_point3D(point, track, np.uint8([255, 51, 0]))
    (folder / model).mkdir(parents=True, exist_ok=True)
    (result.write_binary if form == "bin" else result.write_text)(folder / model)
    return folder


def read_warning(path, pattern, **options):
    with pytest.warns(scenes.SceneWarning, match=pattern):
        return scenes.read(path, **options)


def refusal(path, **options):
    with pytest.raises(scenes.BadScene) as caught:
        scenes.read(path, **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)
