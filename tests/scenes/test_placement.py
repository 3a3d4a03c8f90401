"""Where the reader puts a scene: +z is up, and the cube holds what is worth detail."""

import json

import numpy as np
import pytest
from PIL import Image
from scipy.spatial.transform import Rotation

from jax_ext import scenes
from tests.scenes.captures import (
    PIXELS,
    POSES,
    looking,
    orbit,
    ring,
    save,
    to_file,
    to_scene,
    write_colmap,
    write_json,
)
from tests.support import assert_close, data_path

RNG = np.random.default_rng(0)
WALLS = RNG.normal(size=(300, 3))
WALLS *= 3 / np.abs(WALLS).max(1, keepdims=True)  # of a room 6 wide


def extent(scene, points):
    return np.abs(to_scene(scene, points)).max()


def test_a_tilted_capture_in_map_coordinates_is_levelled_and_comes_back(seed, tmp_path):
    turn, origin = Rotation.random(rng=seed).as_matrix(), np.array([500000.02, 4649776.02, 10])
    poses = turn @ orbit(16)[:7]  # from one side only, and all looking down
    poses[:, :, 3] += origin
    scene = scenes.read(write_json(tmp_path, poses=poses))
    np.testing.assert_allclose(
        to_file(scene, scene.train.cameras.positions), poses[1:, :, 3], rtol=0, atol=1e-5
    )
    assert scene.to_world.dtype == np.float64
    np.testing.assert_allclose(scene.to_world[:3, 2], turn[:, 2], atol=0.04)
    np.testing.assert_allclose(scene.to_world[:3, 3], origin, rtol=0, atol=1e-6)


def test_an_exif_rotation_tells_which_way_is_up(tmp_path):
    poses = orbit(9)
    poses[:, :, :3] = poses[:, :, :3] @ [[0, -1, 0], [1, 0, 0], [0, 0, 1]]
    poses[:, :, :2] *= -1  # the left of the stored pixels is now up
    write_json(tmp_path, poses=poses, image=PIXELS[..., :3], name="a.jpg")
    exif = Image.Exif()
    exif[0x112] = 6
    save(tmp_path / "images/a.jpg", PIXELS[..., :3], exif=exif)
    assert (poses[:, 2, 0] < 0).all()
    assert_close(scenes.read(tmp_path).to_world[:3, 2], np.array([0, 0, 1.0]))


def test_an_object_in_a_room_fills_the_cube_despite_walls_and_outliers(tmp_path):
    subject = RNG.uniform(-0.5, 0.5, (300, 3))
    points = np.vstack([subject, 2 * WALLS, [[1e6, 0, 0]]])
    assert 0.7 < extent(scenes.read(write_colmap(tmp_path, "bin", 9, points=points)), subject) < 1


def test_cameras_that_look_outwards_get_a_cube_that_holds_the_room(tmp_path):
    poses = looking(ring(12, 0.4), ring(12, 3))
    for folder in (
        write_json(tmp_path / "poses", poses=poses),
        write_colmap(tmp_path / "points", "bin", 12, points=WALLS, poses=poses),
    ):
        assert 0.5 < extent(scenes.read(folder), WALLS) < 1


def test_a_walk_gets_a_cube_that_holds_the_street(tmp_path):
    eyes = np.arange(20)[:, None] * [1, 0, 0] + RNG.normal(0, 0.05, (20, 3))
    poses = looking(eyes, eyes + np.array([1, 0, 0]) + RNG.normal(0, 0.1, (20, 3)))
    street = RNG.uniform([1, -4, -2], [22, 4, 6], (300, 3))
    for folder in (
        write_json(tmp_path / "poses", poses=poses),
        write_colmap(tmp_path / "points", "bin", 20, points=street, poses=poses),
    ):
        scene = scenes.read(folder)
        assert 0.6 < extent(scene, street) < 1.1 and extent(scene, eyes[1:]) < 1


@pytest.mark.parametrize("poses", [POSES[:2], POSES[[0, 0, 0]], POSES * [1, 1, 1, 0]])
def test_cameras_with_no_spread_still_get_a_place(poses, tmp_path):
    scene = scenes.read(write_json(tmp_path, poses=poses))
    assert_close(to_file(scene, scene.train.cameras.positions), poses[1:, :, 3], floor=1)
    assert 0.1 < np.linalg.norm(scene.to_world[:3, 0]) < 10


def test_the_chair_is_only_scaled():
    scene = scenes.read(data_path("chair"))
    frames = json.loads(data_path("chair/transforms_test.json").read_text())["frames"]
    eyes = np.array([f["transform_matrix"] for f in frames])[:, :3, 3]
    assert_close(scene.test.cameras.positions, eyes / 1.5, 0.01)
    assert (len(scene.train), scene.unbounded, scene.backdrop) == (100, False, None)


@pytest.mark.filterwarnings("ignore::jax_ext.scenes.SceneWarning")
@pytest.mark.parametrize(("name", "share"), [("skull", 0.98), ("lund", 0.8)])
def test_the_cube_fits_the_points_of_real_captures(name, share):
    distances = np.abs(scenes.read(data_path(name), downscale=8).points).max(1)
    assert (distances < 1).mean() > share and (distances < 0.5).mean() < 0.7


def test_near_planes_follow_the_points_that_each_camera_sees():
    eyes = [[4.0, 0, 0], [0, 6, 0], [0, 0.1, 0]]
    cameras = scenes.Cameras.look_at(
        eyes, [[0, 0, 0], [0, 9, 0], [0, 9, 0]], focal=20, size=(8, 12)
    )
    wall = np.random.default_rng(0).uniform(-0.01, 0.01, (200, 3)) + np.array([1, 0, 0])
    stray, unseen = [[3.9, 0, 0]], np.tile([4.0, 0.5, 0], (200, 1))
    found = cameras.near_planes(np.vstack([wall, stray, unseen]))
    np.testing.assert_allclose(found, [1.5, 2.5, 0.02], rtol=0.01)
    np.testing.assert_allclose(cameras.near_planes(np.zeros((0, 3))), [1.5, 2.5, 0.02], rtol=1e-6)
