"""`to_cells` and `voxelize` put a point in the cell that holds it."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jax_ext import bev, sparse
from tests.support import CUDA

# Both are plain jnp here, but a GPU divides differently. The marked case is the one run on it.
on_every_device = pytest.mark.parametrize("implementation", [None, CUDA])


def by_voxelize(points, lower, size, implementation=None):
    grid = dict(lower=lower, voxel_size=size, shape=(512, 512, 512), capacity=len(points))
    voxels = sparse.voxelize(
        points, np.ones((len(points), 1)), **grid, implementation=implementation
    )
    return voxels.coords[voxels.point_to_voxel, :0:-1]


def by_to_cells(points, lower, size, implementation=None):
    return bev.to_cells(points, lower, size)


either = pytest.mark.parametrize("cells", [by_voxelize, by_to_cells])


@on_every_device
@either
def test_map_coordinates_keep_their_digits(cells, implementation):
    points = np.array([(500000.02, 4649776.02 + 0.1 * k, 10.02) for k in range(3)])
    lower, expected = (500000, 4649776, 10), [[0, 0, 0], [0, 1, 0], [0, 2, 0]]
    assert cells(points, lower, 0.1, implementation).tolist() == expected
    assert cells(points.tolist(), np.array(lower), 0.1, implementation).tolist() == expected
    assert jax.jit(lambda: cells(points, lower, 0.1, implementation))().tolist() == expected


@on_every_device
@either
def test_a_point_on_a_face_is_in_the_cell_above(cells, implementation):
    points = np.float32(np.arange(300)[:, None] * [10.25, 41, 0.75])
    found = jax.jit(lambda x: cells(x, 0, (10.25, 41, 0.75), implementation))(points)
    np.testing.assert_array_equal(found, np.arange(300).repeat(3).reshape(300, 3))


@on_every_device
@given(seed=st.integers(0, 2**32 - 1))
def test_cells_are_those_of_a_correctly_rounded_division(seed, implementation):
    rng = np.random.default_rng(seed)
    size = np.float32(rng.uniform(0.01, 50, 3))
    points = np.float32(rng.integers(-500, 500, (2000, 3))) * size
    np.testing.assert_array_equal(bev.to_cells(points, 0, size), np.floor(points / size))
