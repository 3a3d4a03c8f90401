"""Inputs that broke other libraries. Weights are all 1."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_ext import sparse
from tests.support import both_paths


def along_x(*xs):
    return np.array([[0, 0, 0, x] for x in xs])


def summed(features, kernel_map, implementation):
    weight = np.ones((*kernel_map.kernel_size, 1, 1), np.float32)
    column = np.float32(features)[:, None]
    return sparse.conv(column, weight, kernel_map, implementation=implementation)[:, 0].tolist()


@both_paths
def test_voxelize_with_no_point_out_of_range(implementation):
    grid = dict(lower=(0, 0, 0), voxel_size=(1, 1, 1), shape=(2, 2, 2), capacity=2)
    points, features = np.float32([[0.2] * 3, [0.7] * 3]), np.float32([[1], [3]])
    voxels = sparse.voxelize(points, features, **grid, implementation=implementation)
    assert voxels.valid.tolist() == [True, False]
    assert voxels.features.tolist() == [[2], [0]]


@both_paths
def test_a_repeated_cell_counts_once_and_is_reported(implementation):
    with pytest.warns(RuntimeWarning, match="submanifold_map: 1 duplicate"):
        same = sparse.submanifold_map(along_x(0, 0, 1), (1, 1, 2), 3, implementation=implementation)
    assert summed([1, 10, 100], same, implementation) == [101, 0, 101]
    assert same.duplicates == 1


@both_paths
def test_batches_stay_apart_in_a_grid_past_32_bits(implementation):
    coords, options = [[4, 0, 0, 0], [0, 0, 0, 0]], dict(capacity=2, implementation=implementation)
    down = sparse.conv_map(coords, (2048,) * 3, 2, stride=2, **options)
    assert down.coords[:, 0].tolist() == [0, 4]
    assert summed([10, 1], down, implementation) == [1, 10]


@both_paths
@pytest.mark.parametrize("capacity", [0, 3])
def test_no_rows(capacity, implementation):
    options = dict(capacity=capacity, implementation=implementation)

    def total(weight):
        kernel_map = sparse.conv_map(np.zeros((0, 4), int), (4, 4, 4), 3, **options)
        out = sparse.conv(jnp.zeros((0, 2)), weight, kernel_map, implementation=implementation)
        return out.sum(), out

    gradient, out = jax.jit(jax.grad(total, has_aux=True))(np.ones((3, 3, 3, 2, 5), np.float32))
    np.testing.assert_array_equal(out, np.zeros((capacity, 5)))
    np.testing.assert_array_equal(gradient, np.zeros((3, 3, 3, 2, 5)))


@both_paths
def test_kernel_one_with_stride_two(implementation):
    options = dict(stride=2, capacity=2, implementation=implementation)
    down = sparse.conv_map(along_x(0, 1, 2), (1, 1, 3), 1, **options)
    assert down.coords[:, 3].tolist() == [0, 1]
    assert summed([1, 10, 100], down, implementation) == [1, 100]


@both_paths
def test_one_voxel_of_18_bfloat16_channels(implementation):
    same = sparse.submanifold_map(along_x(0), (1, 1, 1), 3, implementation=implementation)
    features, weight = (np.ones(s, jnp.bfloat16) for s in [(1, 18), (3, 3, 3, 18, 18)])
    assert sparse.conv(features, weight, same, implementation=implementation).tolist() == [
        [18] * 18
    ]


def test_a_weight_for_another_kernel_is_refused():
    flat = sparse.submanifold_map(along_x(0), (1, 1, 1), (1, 3, 3))
    with pytest.raises(ValueError, match=r"weight has shape \(3, 3, 3, 1, 1\).*\(1, 3, 3\)"):
        sparse.conv(np.ones((1, 1)), np.ones((3, 3, 3, 1, 1)), flat)


@pytest.mark.gpu
def test_the_same_bits_on_every_run():
    cells = np.random.default_rng(0).permutation(2 * 32 * 128 * 128)[:300_000]
    coords = np.stack(np.unravel_index(cells, (2, 32, 128, 128)), 1)
    features = jax.random.normal(jax.random.key(0), (len(coords), 128), jnp.float16)
    weight = jax.random.normal(jax.random.key(1), (2, 2, 2, 128, 128), jnp.float16) / 64

    @jax.jit
    def run(coords, features, weight):
        options = dict(stride=2, capacity=2**17, implementation="cuda")
        down = sparse.conv_map(coords, (32, 128, 128), 2, **options)
        out, pull = jax.vjp(
            lambda *x: sparse.conv(*x, down, implementation="cuda"), features, weight
        )
        return out, *pull(out)

    first = run(coords, features, weight)
    for _ in range(19):
        assert all(map(jnp.array_equal, run(coords, features, weight), first))


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.parametrize(("dtype", "rows"), [("float32", 2**21 + 77), ("float16", 2**23 + 77)])
@pytest.mark.parametrize("width", [256, 1], ids=["full", "depthwise"])
def test_the_last_rows_of_a_huge_buffer(width, dtype, rows):
    """256 channels: past 2**31 bytes in float32, and past 2**31 elements in float16."""

    @jax.jit
    def run():
        row = jnp.arange(rows)
        coords = jnp.zeros((rows, 4), jnp.int32).at[:, 3].set(row)
        line = sparse.submanifold_map(coords, (1, 1, rows), (1, 1, 3), implementation="cuda")
        features = jnp.broadcast_to(jnp.maximum(row - rows + 4, 0)[:, None], (rows, 256))
        conv = lambda weight: sparse.conv(
            features.astype(dtype),
            weight,
            line,
            feature_group_count=256 // width,
            implementation="cuda",
        )
        out, pull = jax.vjp(conv, jnp.full((1, 1, 3, width, 256), 1 / width, dtype))
        return out[-5:], pull(out)[0][0, 0]

    tail, gradient = run()  # the features end in 0, 0, 1, 2, 3
    np.testing.assert_array_equal(tail, np.repeat([[0], [1], [3], [6], [5]], 256, 1))
    np.testing.assert_array_equal(gradient, np.ones((3, width, 256)) * [[[16]], [[30]], [[25]]])
