"""The film: it is smooth, and stays where the photographs were taken."""

import numpy as np
import pytest

from jax_ext import scenes
from jax_ext.scenes import Cameras
from tests.scenes.captures import ring, unit
from tests.support import data_path


def cameras_at(eyes, targets=(0, 0, 0), **options):
    return Cameras.look_at(eyes, targets, focal=20, size=(8, 12), **options)


def degrees(a, b):
    return np.degrees(np.arccos(np.clip((a * b).sum(-1), -1, 1)))


def assert_follows(film, cameras, off=20, step=20):
    forwards = film.viewmat[:, 2, :3]
    assert degrees(forwards[:, None], cameras.viewmat[:, 2, :3]).min(1).max() < off
    assert degrees(film.viewmat[1:, :3, :3], film.viewmat[:-1, :3, :3]).max() < step


@pytest.mark.parametrize("count", [2, 3, 4, 30])
def test_a_ring_in_any_order_is_followed_without_cutting_across(count):
    eyes = np.random.default_rng(0).permutation(ring(count, 3, 1))
    film = cameras_at(eyes).path(40)
    np.testing.assert_allclose(np.linalg.norm(film.positions, axis=1), np.sqrt(10), rtol=0.02)
    assert degrees(film.viewmat[:, 2, :3], -unit(film.positions)).max() < 1
    if count > 3:  # wider gaps than these are not closed
        steps = np.linalg.norm(film.positions - np.roll(film.positions, 1, 0), axis=1)
        np.testing.assert_allclose(steps, 2 * np.pi * 3 / 40, rtol=0.05)


def test_two_cameras_that_face_each_other_are_joined_round_the_subject():
    film = cameras_at(ring(2, 3)).path(20)
    np.testing.assert_allclose(np.linalg.norm(film.positions, axis=1), 3, rtol=0.02)


def test_a_dome_of_unordered_cameras_gets_a_calm_tour(seed):
    eyes = np.random.default_rng(seed).normal(size=(400, 3))
    cameras = cameras_at(3 * unit(np.hstack([eyes[:, :2], np.abs(eyes[:, 2:])])))
    film = cameras.path(60)
    assert_follows(film, cameras)
    np.testing.assert_allclose(np.linalg.norm(film.positions, axis=1), 3, rtol=0.02)


def test_a_walk_round_a_corner_is_followed_from_its_start_to_its_end():
    along = np.arange(30.0)
    eyes = np.stack([along.clip(max=15), (along - 15).clip(0), 0 * along], 1)
    cameras = cameras_at(eyes, eyes + np.gradient(eyes, axis=0))
    film = cameras.path(60)
    np.testing.assert_allclose(film.positions[[0, -1]], eyes[[0, -1]], atol=0.05)
    assert np.linalg.norm(film.positions[:, None] - eyes, axis=-1).min(1).max() < 0.6
    assert_follows(film, cameras, off=25)


def test_cameras_held_sideways_give_an_upright_film():
    cameras = cameras_at(ring(12, 3, 1))
    sideways = cameras.moved(np.tile([0, 0, np.pi / 2, 0, 0, 0], (12, 1)))
    film = sideways.path(10)
    assert film.sizes[0].tolist() == [12, 8] and (film.viewmat[:, 1, 2] < -0.9).all()
    assert sideways.path(10, up=None).sizes[0].tolist() == [8, 12]


def test_one_camera_gives_a_still_film():
    cameras = cameras_at([[1, 2, 3]])
    np.testing.assert_allclose(cameras.path(3).viewmat, cameras.viewmat[[0, 0, 0]])


@pytest.mark.filterwarnings("ignore::jax_ext.scenes.SceneWarning")
@pytest.mark.parametrize(("name", "off"), [("lund", 3), ("skull", 25), ("chair", 20)])
def test_films_of_real_captures_look_where_photographs_did(name, off):
    cameras = scenes.read(data_path(name), downscale=8).train.cameras
    assert_follows(cameras.path(60), cameras, off)
