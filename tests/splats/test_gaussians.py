"""The trainable form of a scene, and its optimiser."""

import jax
import numpy as np
import pytest
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from jax_ext import splats
from tests.splats import scenes
from tests.support import assert_close


def test_from_points_sizes_each_by_its_neighbours():
    rng = np.random.default_rng(0)
    points, colors = rng.normal(size=(40, 3)), rng.random((40, 3))
    g = splats.Gaussians.from_points(np.r_[points, [[np.nan] * 3]], np.r_[colors, colors[:1]])
    spacing = np.sqrt((KDTree(points).query(points, 4)[0][:, 1:] ** 2).mean(1))
    assert_close(g.scales[:40], spacing[:, None].repeat(3, 1))
    assert_close(g.harmonics[:40, 0] * 0.28209479 + 0.5, colors)
    assert_close(g.opacities, np.r_[[0.1] * 40, 0])
    assert g.sh_degree == 3 and not g.harmonics[:, 1:].any()


@pytest.mark.parametrize("count", [0, 1, 5])
def test_from_points_that_have_no_neighbour_or_coincide(count):
    g = splats.Gaussians.from_points(np.ones((count, 3)), capacity=8, sh_degree=0)
    assert g.capacity == 8 and g.alive.sum() == count
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(g))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(capacity=3), "capacity is 3, but there are 4 points"),
        (dict(colors=np.ones((4, 3), np.uint8)), "colors has dtype uint8"),
        (dict(colors=np.ones((5, 3))), "colors has shape"),
        (dict(opacity=1), "opacity is 1"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        splats.Gaussians.from_points(np.ones((4, 3)), **options)


@pytest.mark.parametrize("turn", [[0.3, -1.2, 0.8], [np.pi, 0, 0]])
def test_a_transformed_scene_looks_the_same_from_a_transformed_camera(turn):
    g, camera = scenes.trainable(np.random.default_rng(0), 30, degree=4)
    matrix = np.eye(4)
    matrix[:3, :3], matrix[:3, 3] = 2.5 * Rotation.from_rotvec(turn).as_matrix(), [1, -2, 3]
    viewmat = np.diag([2.5, 2.5, 2.5, 1]) @ camera["viewmat"] @ np.linalg.inv(matrix)
    moved = scenes.picture(g.transformed(matrix), camera | dict(viewmat=viewmat))
    assert_close(moved, scenes.picture(g, camera), 1e-4)
    with pytest.raises(ValueError, match="only rotate, scale evenly and shift"):
        g.transformed(np.diag([1, 2, 1, 1]))


def test_adam_starts_each_degree_in_turn_and_leaves_the_mask():
    g, _ = scenes.trainable(np.random.default_rng(0), 2, degree=2)
    optimizer, gradients = (
        splats.adam(100, scene_scale=3, sh_every=1),
        jax.tree.map(np.ones_like, g),
    )
    first, state = optimizer.update(gradients, optimizer.init(g))
    second, _ = optimizer.update(gradients, state)
    np.testing.assert_allclose(first.harmonics[0, :, 0], [-2.5e-3] + [0] * 8, 1e-4)
    np.testing.assert_allclose(second.harmonics[0, 1:, 0], [-1.25e-4] * 3 + [0] * 5, 1e-4)
    np.testing.assert_allclose([first.means, second.means / 0.01**0.01], -3 * 1.6e-4, 1e-4)
    assert not first.mask.any()
