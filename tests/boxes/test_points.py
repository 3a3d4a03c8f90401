"""Points in boxes, and corners."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import shapely

from jax_ext import boxes
from tests.boxes import oracles
from tests.support import assert_close, both_paths, precision_of


@both_paths
def test_faces_count_and_lost_points_do_not(implementation):
    points = [[2, 0, 0], [0, -1, 0.5], [0, 0, 0.51], [np.nan, 0, 0], [0, np.inf, 0], [0, 0, 0]]
    given = np.float32([[0] * 7, [0, 0, 0, 4, 2, 1, 0]])
    holders = boxes.points_in_boxes(np.float32(points), given, implementation=implementation)
    assert holders.tolist() == [1, 1, -1, -1, -1, 1]


@pytest.mark.gpu
@pytest.mark.hostile
@pytest.mark.parametrize(
    ("count", "box_count", "dtype"), [(1, 1, "f4"), (257, 129, "f8"), (700, 300, "f4")]
)
def test_ragged_sizes(count, box_count, dtype):
    rng = np.random.default_rng(count)
    points = (rng.normal(size=(count, 3)) * (9, 9, 0.5)).astype(dtype)
    given = oracles.draw(rng, box_count, 15).astype(dtype)
    with precision_of(dtype):
        holders = boxes.points_in_boxes(points, given, implementation="cuda")
    assert_close(holders, oracles.points_in_boxes(points, given))


@pytest.mark.gpu
@pytest.mark.large
def test_points_of_more_than_2_to_the_31_numbers():
    points = jnp.zeros((720_000_000, 3)).at[-1, 0].set(5)
    given = np.float32([[0, 0, 0, 1, 1, 1, 0], [5, 0, 0, 1, 1, 1, 0]])
    holders = boxes.points_in_boxes(points, given, implementation="cuda")
    assert points.size > 2**31 and holders[-1] == 1 and not holders[:-1].any()


def test_corners():
    given = np.float32(oracles.draw(np.random.default_rng(0), 6)).reshape(2, 3, 7)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        found = np.asarray(boxes.corners(given))
    rings = shapely.get_coordinates(oracles.outlines(given)).reshape(2, 3, 5, 2)[:, :, :4]
    assert_close(found[..., :2], np.tile(rings, (2, 1)))
    assert_close(found[..., 2], given[..., 2:3] + given[..., 5:6] * np.repeat([-0.5, 0.5], 4))


def test_the_corners_of_padding_are_0_with_gradient_0():
    found, pull = jax.vjp(boxes.corners, jnp.full(7, jnp.nan))
    assert not found.any() and not pull(jnp.ones((8, 3)))[0].any()
