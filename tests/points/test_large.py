"""Buffers past 2**31 elements or 4 GiB, and more clouds than one axis of a grid holds."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_ext import points
from tests.points import oracles
from tests.points.clouds import lattice

pytestmark = pytest.mark.gpu
CUDA = dict(implementation="cuda")
SEARCHED_IN_A_TREE = 101  # queries; see `try_scan` in cuda/points/scan.cu


def grid_of(shape):
    """Cell `i` is row `i`."""
    return jax.jit(lambda: jnp.indices(shape).reshape(len(shape), -1).T)()


@pytest.mark.large
def test_a_result_of_more_than_2_to_the_31_elements():
    cloud = lattice(np.random.default_rng(0), 100)
    queries = jnp.zeros((2**26 + 1, 3)).at[-1].set(20)
    expected = oracles.knn(np.asarray(queries[-2:]), cloud, 32)[0]
    found = jax.jit(lambda x: points.knn(x, cloud, 32, **CUDA)[0])(queries)
    np.testing.assert_array_equal(found[-2:], expected)


@pytest.mark.large
def test_a_sorted_cloud_of_more_than_4_gib():
    cloud = grid_of((1024, 1024, 260)).astype(np.float32)
    last = len(cloud) - 1
    around = [last, last - 1024 * 260, last - 260, last - 1]
    assert points.knn(cloud[-1:], cloud, 4, **CUDA)[0].tolist() == [around]
    assert points.ball_query(cloud[-1:], cloud, 1.1, 4, **CUDA).tolist() == [sorted(around)]
    assert points.farthest_points(cloud, 2, **CUDA).tolist() == [0, last]

    # Those calls scan the cloud as it is. Many queries, or ids, have it sorted.
    queries, ids = cloud[-SEARCHED_IN_A_TREE:], jnp.zeros(len(cloud), int)
    assert points.knn(queries, cloud, 4, **CUDA)[0][-1].tolist() == around
    assert points.ball_query(queries, cloud, 1.1, 4, **CUDA)[-1].tolist() == sorted(around)
    assert points.farthest_points(cloud, 2, batch=ids, **CUDA).tolist() == [0, last]


@pytest.mark.large
def test_features_of_more_than_2_to_the_31_elements():
    rows = jnp.zeros((2**21 + 1, 1024)).at[-1].set(1)
    indices, distances = points.knn(rows[-1:], rows, 2, **CUDA)
    assert indices.tolist() == [[2**21, 0]] and distances.tolist() == [[0, 1024]]


@pytest.mark.large
def test_cells_of_more_than_4_gib():
    order = points.curve_order(grid_of((1024, 1024, 512)), curve="morton", bits=10, **CUDA)
    assert order[:3].tolist() == [0, 1, 512] and order[-1] == 2**29 - 1


@pytest.mark.large
def test_more_than_65535_clouds():
    clouds = np.float32(np.random.default_rng(0).integers(9, size=(65_540, 3, 2)))
    nearest = jax.vmap(lambda x: points.knn(x[:1], x[1:], 1, **CUDA)[0])(clouds)
    expected = ((clouds[:, :1] - clouds[:, 1:]) ** 2).sum(-1).argmin(1)
    np.testing.assert_array_equal(nearest.ravel(), expected)
    in_tree = lambda x: points.knn(jnp.tile(x[:1], (SEARCHED_IN_A_TREE, 1)), x[1:], 2, **CUDA)[0]
    np.testing.assert_array_equal(jax.vmap(in_tree)(clouds)[:, -1, 0], expected)
