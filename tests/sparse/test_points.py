"""Pooling, voxelizing, and the ways to and from a dense grid."""

import functools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from jax_ext import sparse
from tests.sparse import oracles
from tests.support import CUDA, assert_close, both_paths, every_path

REDUCTIONS = {"mean": np.mean, "sum": np.sum, "max": np.max}
POSITIONS = st.sampled_from(
    [-1, -0.75, 0, 0.25, 0.5, 1, 1.5, 2.75, -1.25, 3, 2**99, np.inf, np.nan]
)
GRID = dict(lower=(-1, -1, -1), voxel_size=(1, 2, 4), shape=(1, 2, 4), capacity=6)


@functools.cache
def voxelizer(reduce, implementation):
    options = dict(reduce=reduce, implementation=implementation, **GRID)
    return jax.jit(lambda *x, batch: sparse.voxelize(*x, batch=batch, **options))


def check_voxelize(points, reduce, implementation):
    rng = np.random.default_rng(0)
    features, batch = (
        rng.normal(size=(len(points), 3)).astype("f") - 1,
        rng.integers(-1, 2, len(points)),
    )
    found = voxelizer(reduce, implementation)(points, features, batch=batch)
    assert_close(
        found, oracles.voxelize(points, features, batch, *GRID.values(), REDUCTIONS[reduce])
    )


@both_paths
@pytest.mark.parametrize("reduce", REDUCTIONS)
@given(points=arrays(np.float32, (40, 3), elements=POSITIONS, fill=st.nothing()))
def test_voxelize(reduce, implementation, points):
    check_voxelize(points, reduce, implementation)


@pytest.mark.hostile
@pytest.mark.parametrize("implementation", [CUDA])
def test_voxelize_hostile_points(implementation):
    points = np.random.default_rng(1).choice([-1, 0.5, 2, 2.5, 1e30, np.nan], (301, 3))
    check_voxelize(points.astype("f"), "mean", implementation)


def test_jit_does_not_move_points_that_lie_on_a_face():
    points = np.arange(300, dtype="f")[:, None] * np.float32([0.1, 0, 0])
    grid = dict(lower=0, voxel_size=0.1, shape=(1, 1, 300), capacity=300)
    with jax.default_device(jax.devices("cpu")[0]):
        voxels = jax.jit(lambda x: sparse.voxelize(x, x, **grid))(points)
    cells = np.asarray(voxels.coords)[voxels.point_to_voxel, 3]
    np.testing.assert_array_equal(cells, np.floor(points[:, 0] / np.float32(0.1)))


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        (dict(reduce="min"), "reduce is 'min'"),
        (dict(voxel_size=(1, 0, 1)), "voxel_size.*must be positive"),
        (dict(lower=(0, 0)), r"lower has shape \(2,\)"),
        (dict(batch=np.zeros(3, int)), r"batch has shape \(3,\)"),
    ],
)
def test_voxelize_names_bad_options(options, pattern):
    with pytest.raises(ValueError, match=f"voxelize: {pattern}"):
        sparse.voxelize(np.zeros((2, 3)), np.zeros((2, 1)), **GRID | options)


def test_whatever_is_left_out_is_reported():
    ones = np.ones((2, 1), "f")
    with pytest.warns(RuntimeWarning, match="voxelize: 1 voxels.*capacity=2 is needed"):
        sparse.voxelize(np.eye(2, 3), ones, **GRID | dict(capacity=1))
    with pytest.warns(RuntimeWarning, match="to_dense: 1 duplicate"):
        sparse.to_dense(ones, np.zeros((2, 4), int), (1, 1, 1), 1)
    with pytest.warns(RuntimeWarning, match="to_dense: 1 rows.*batch_size=1"):
        sparse.to_dense(ones, [[0, 0, 0, 0], [1, 0, 0, 0]], (1, 1, 1), 1)
    with pytest.warns(RuntimeWarning, match="from_dense: 1 active cells.*capacity=2 is needed"):
        sparse.from_dense(ones.reshape(1, 1, 1, 2, 1), capacity=1)


def test_a_dense_grid_past_32_bits_is_refused():
    with pytest.raises(ValueError, match=r"to_dense: the dense grid \(1, 2048, 2048, 2048\)"):
        sparse.to_dense(np.ones((1, 1)), np.zeros((1, 4), int), (2048,) * 3, 1)


@every_path
def test_max_pool_ties_nan_and_infinities(implementation):
    coords = [[0, 0, 0, 2], [0, 0, 0, 0], [0, 0, 0, 1]]
    features = np.float32([[5, 1, -np.inf, -3], [5, np.nan, -np.inf, -2], [5, np.nan, -np.inf, -4]])

    @jax.jit
    def run(features):
        whole = sparse.conv_map(
            coords, (1, 1, 3), (1, 1, 3), capacity=2, implementation=implementation
        )
        out, pull = jax.vjp(
            lambda x: sparse.max_pool(x, whole, implementation=implementation), features
        )
        return out, pull(np.float32([[1] * 4, [np.nan] * 4]))[0]

    out, gradient = run(features)
    np.testing.assert_array_equal(out, [[5, np.nan, -np.inf, -2], [0] * 4])
    np.testing.assert_array_equal(gradient, [[1, 0, 1, 0], [0, 1, 0, 1], [0] * 4])
