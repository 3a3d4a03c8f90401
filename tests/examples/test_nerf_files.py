"""The NeRF example's reader of transforms*.json, and its cameras."""

import json
import re

import numpy as np
import pytest
from PIL import Image

from jax_ext.examples._transforms import BadScene, read_scene
from jax_ext.examples._views import image_rays, look_at_origin, orbit
from tests.support import assert_close, data_path

WIDTH, HEIGHT, FOCAL = 12, 8, 24.0
ANGLE = 2 * np.arctan(WIDTH / 2 / FOCAL)
DISTANCE = 1.45 * FOCAL / (WIDTH / 2)  # at which the reader leaves cameras where they are
EYES = DISTANCE * np.array([[0.6, 0, 0.8], [0, 0.6, 0.8], [-0.6, 0, 0.8], [0, -0.6, 0.8]])
POSES = np.stack([look_at_origin(eye, np.array([0.0, 0, 1])) for eye in EYES])
PIXELS = np.random.default_rng(0).integers(0, 256, (HEIGHT, WIDTH, 4), np.uint8)
LENS = np.array([FOCAL, FOCAL, WIDTH / 2, HEIGHT / 2, 0, 0, 0, 0, 0])


def write(folder, top=None, frame=None, image=PIXELS, name="a.png", encoding="utf-8", poses=POSES):
    (folder / "images").mkdir(exist_ok=True)
    Image.fromarray(image).save(folder / "images" / name)
    matrices = [[*pose.tolist(), [0, 0, 0, 1]] for pose in poses]
    frames = [
        dict(file_path=f"images/{name}", transform_matrix=m) | (frame or {}) for m in matrices
    ]
    keys = dict(camera_angle_x=ANGLE, frames=frames) | (top or {})
    (folder / "transforms.json").write_text(json.dumps(keys), encoding)
    return folder


@pytest.mark.parametrize(
    "changes",
    [
        {},
        dict(frame=dict(file_path="./images/a")),
        dict(frame=dict(file_path=".\\images\\a.png")),
        dict(frame=dict(file_path="images/a.001"), name="a.001.png"),
        dict(top=dict(camera_angle_x=None, fl_x=FOCAL, fl_y=FOCAL, cx=6, cy=4, w=12.0, h=8.0)),
        dict(top=dict(camera_angle_x=0.1, fl_x=4 * FOCAL, cx=24, cy=16, w=48, h=32)),
        dict(top=dict(fl_x=1, fl_y=1), frame=dict(camera_angle_x=ANGLE)),
        dict(top=dict(camera_angle_x=None), frame=dict(fl_x=str(FOCAL))),
        dict(encoding="utf-8-sig"),
        dict(encoding="utf-16"),
        dict(poses=POSES * [1, 1, 1, 100] + np.outer([5, 6, 7], [0, 0, 0, 1])),
    ],
)
def test_many_spellings_give_one_scene(changes, tmp_path):
    scene = read_scene(write(tmp_path, **changes))
    assert_close(np.concatenate([scene.test.poses, scene.train.poses]), POSES)
    assert_close(scene.train.lenses, np.tile(LENS, (3, 1)))
    np.testing.assert_array_equal(scene.train.image(2), PIXELS / 255)


def test_separate_files_with_images_of_different_sizes(tmp_path):
    write(tmp_path).joinpath("transforms.json").rename(tmp_path / "transforms_train.json")
    with pytest.raises(BadScene, match=r"transforms_test\.json: No such file"):
        read_scene(tmp_path)
    write(tmp_path, image=PIXELS[:4, :6], name="b.png")
    (tmp_path / "transforms.json").rename(tmp_path / "transforms_test.json")
    scene = read_scene(tmp_path, downscale=2)
    assert scene.train.sizes.tolist() == [[4, 6]] * 4 and scene.test.sizes.tolist() == [[2, 3]] * 4
    assert_close((scene.train.lenses[0], scene.test.lenses[0]), (LENS / 2, LENS / 4))


@pytest.mark.parametrize(
    ("image", "name", "unbounded", "backdrop"),
    [
        (PIXELS * np.uint8([1, 1, 1, 0]), "a.png", False, None),
        (np.full((HEIGHT, WIDTH, 3), 255, np.uint8), "a.JPG", False, [1, 1, 1]),
        (np.full((HEIGHT, WIDTH), 0x3333, np.uint16), "a.png", False, [0.2, 0.2, 0.2]),
        (PIXELS[..., :3], "a.jpeg", True, None),
    ],
)
def test_the_borders_tell_what_surrounds_the_subject(image, name, unbounded, backdrop, tmp_path):
    scene = read_scene(write(tmp_path, frame=dict(file_path="images/a"), image=image, name=name))
    assert scene.unbounded == unbounded
    assert scene.backdrop is None if backdrop is None else np.allclose(scene.backdrop, backdrop)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(frame=dict(file_path="images/b")), "images/b (.png or .jpg) is missing"),
        (dict(frame=dict(file_path="transforms.json")), "cannot be read"),
        (dict(frame=dict(file_path=None)), 'frame 0: needs "file_path"'),
        (dict(frame=dict(transform_matrix=[[1, 2], [3]])), 'needs "transform_matrix"'),
        (dict(poses=POSES * np.nan), "finite numbers"),
        (dict(poses=POSES * 0), "holds no rotation"),
        (dict(poses=POSES[:1]), "has one frame"),
        (dict(top=dict(frames=[])), 'needs "frames"'),
        (dict(top=dict(frames=[3])), "frame 0: must be an object"),
        (dict(top=dict(camera_angle_x=None)), 'needs "camera_angle_x" or "fl_x"'),
        (dict(top=dict(camera_angle_x=40)), '"camera_angle_x" is 40'),
        (dict(top=dict(fl_x="wide")), "\"fl_x\" is 'wide'"),
        (dict(top=dict(w=8, h=12)), 'is 12 x 8, but "w" x "h" is 8 x 12'),
        (dict(top=dict(camera_model="OPENCV_FISHEYE")), "must be a pinhole"),
    ],
)
def test_a_bad_file_gets_one_line_that_names_it(changes, message, tmp_path):
    with pytest.raises(BadScene, match=rf"^.*transforms\.json: .*{re.escape(message)}.*$"):
        read_scene(write(tmp_path, **changes))


def test_rays_project_back_to_their_pixels_through_a_distorting_lens():
    fx, fy, cx, cy, k1, k2, k3, p1, p2 = lens = np.array(
        [20, 22, 5, 4.5, -0.1, 0.05, 0.02, 0.01, -0.02]
    )
    origins, directions = image_rays(POSES[0], lens, (HEIGHT, WIDTH))
    right, up, back = (directions @ POSES[0, :, :3]).T
    x, y = right / -back, up / back
    r2 = x * x + y * y
    radial = 1 + k1 * r2 + k2 * r2**2 + k3 * r2**3
    columns = fx * (x * radial + 2 * p1 * x * y + p2 * (r2 + 2 * x * x)) + cx
    rows = fy * (y * radial + 2 * p2 * x * y + p1 * (r2 + 2 * y * y)) + cy
    assert_close(np.stack([rows, columns]), np.indices((HEIGHT, WIDTH)).reshape(2, -1) + 0.5)
    assert_close(origins[0], EYES[0])


def test_the_orbit_passes_through_a_ring_of_cameras(tmp_path):
    eyes = np.array(orbit(read_scene(write(tmp_path)).train._replace(poses=POSES), 8))[:, :, 3]
    np.testing.assert_allclose(eyes[:, 2], 0.8 * DISTANCE, rtol=0.01)
    np.testing.assert_allclose(np.linalg.norm(eyes, axis=1), DISTANCE, rtol=0.01)


def test_the_chair_stays_where_it_is():
    scene = read_scene(data_path("chair"))
    frames = json.loads(data_path("chair/transforms_test.json").read_text())["frames"]
    assert_close(scene.test.poses, np.array([f["transform_matrix"][:3] for f in frames]), 0.01)
    assert (len(scene.train.poses), scene.unbounded, scene.backdrop) == (100, False, None)
