"""The kernels on ragged frustums that span several tiles, against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_ext import bev
from tests.bev import oracles
from tests.bev.entries import draw_cells
from tests.support import TOLERANCE, assert_close, precision_of

pytestmark = pytest.mark.gpu
CUDA = dict(implementation="cuda")
GRID = (7, 5, 2)


def hostile_cells(rng, shape):
    """Scattered with wild coordinates, in columns as a camera sees them, all in one, and none."""
    scattered = draw_cells(rng, shape, GRID)
    wild = rng.choice([-(2**31), 2**31 - 1, 2**30], scattered.shape)
    yield np.where(rng.random(scattered.shape) < 0.05, wild, scattered)
    yield np.broadcast_to(scattered[:, :, :, :1], scattered.shape)
    yield np.ones_like(scattered)
    yield -np.ones_like(scattered)


@pytest.mark.hostile
@pytest.mark.parametrize(
    ("shape", "channels", "dtype", "mode"),
    [
        ((2, 2, 35, 5, 7), 80, "float32", "columns"),
        ((1, 1, 9, 37, 3), 27, "float16", "columns"),
        ((2, 1, 67, 6, 5), 104, "bfloat16", "columns"),
        ((1, 1, 130, 2, 9), 196, "float32", "columns"),
        ((1, 3, 33, 3, 5), 104, "bfloat16", "plan"),
        ((2, 1, 67, 6, 9), 1, "float64", "sort"),
        ((2, 1, 17, 18, 3), 3, "float64", "columns"),
        ((2, 2, 37, 19, 5), 1, "float32", "columns"),
        ((1, 2, 35, 3, 7), 4, "bfloat16", "columns"),
        ((1, 1, 9, 5, 3), 13, "float32", "columns"),
        ((1, 2, 67, 17, 21), 104, "float32", "columns"),  # so many strips are staged
        ((1, 1, 67, 3, 41), 207, "bfloat16", "columns"),
        ((1, 1, 9, 5, 3), 517, "float32", "columns"),
    ],
)
def test_lift_splat(shape, channels, dtype, mode):
    @jax.jit
    def run(depth, context, cells, d_pooled):
        cells = bev.plan(cells, GRID, **CUDA) if mode == "plan" else cells
        options = dict(deterministic=mode != "columns", **CUDA)
        pooled, pull = jax.vjp(
            lambda *x: bev.lift_splat(*x, cells, GRID, **options), depth, context
        )
        return pooled, *pull(d_pooled)

    rng = np.random.default_rng(0)
    shapes = shape, (*shape[:2], *shape[3:], channels), (shape[0], 5, 7, channels)
    depth, context, d_pooled = (rng.normal(size=s).astype(jnp.dtype(dtype)) for s in shapes)
    for cells in hostile_cells(rng, shape):
        arrays = depth, context, cells.astype(np.int32)
        gradients = oracles.lift_splat_gradients(*arrays, GRID, d_pooled)
        with precision_of(dtype):
            found = run(*arrays, d_pooled)
        assert_close(found, (oracles.lift_splat(*arrays, GRID), *gradients), TOLERANCE[dtype])


@pytest.mark.hostile
@pytest.mark.parametrize("which", [0, 1])
def test_one_gradient_alone_with_nan_where_no_point_reads(which):
    rng, shape = np.random.default_rng(3), (1, 2, 70, 5, 3)
    cells = np.int32(draw_cells(rng, shape, GRID))
    cells[(cells[..., :2] == 0).all(-1)] = -1
    arrays = [rng.normal(size=s).astype("f4") for s in (shape, (1, 2, 5, 3, 100))]
    d_pooled = rng.normal(size=(1, 5, 7, 100)).astype("f4")
    expected = oracles.lift_splat_gradients(*arrays, cells, GRID, d_pooled)[which]
    d_pooled[0, 0, 0] = arrays[0][cells[..., 0] < 0] = np.nan
    splat = lambda x: bev.lift_splat(*arrays[:which], x, *arrays[which + 1 :], cells, GRID, **CUDA)
    assert_close(jax.vjp(splat, arrays[which])[1](d_pooled)[0], expected)


@pytest.mark.hostile
@pytest.mark.parametrize("deterministic", [False, True])
def test_voxel_pool(deterministic):
    rng, shape = np.random.default_rng(1), (2, 3, 11, 5, 7)
    features = rng.normal(size=(*shape, 20)).astype(np.float32)
    for cells in hostile_cells(rng, shape):
        pooled = bev.voxel_pool(features, cells, GRID, deterministic=deterministic, **CUDA)
        assert_close(pooled, oracles.voxel_pool(features, cells, GRID))
        unpooled = bev.voxel_unpool(pooled, cells, GRID, **CUDA)
        assert_close(unpooled, oracles.voxel_unpool(np.asarray(pooled), cells, GRID), 0)


def test_deterministic_gives_the_same_bits():
    rng, shape = np.random.default_rng(2), (2, 6, 40, 8, 22)
    cells, options = draw_cells(rng, shape, GRID), dict(deterministic=True, **CUDA)
    depth, context = rng.random(shape, "f4"), rng.random((2, 6, 8, 22, 16), "f4")

    @jax.jit
    def run(depth, context):
        def chain(*x):
            features = bev.voxel_unpool(
                bev.lift_splat(*x, cells, GRID, **options), cells, GRID, **options
            )
            return bev.voxel_pool(features, cells, GRID, **options)

        pooled, pull = jax.vjp(chain, depth, context)
        return pooled, *pull(pooled)

    bits = lambda: b"".join(np.asarray(x).tobytes() for x in run(depth, context))
    assert len({bits() for _ in range(20)}) == 1


@pytest.mark.large
@pytest.mark.parametrize("deterministic", [False, True])
def test_a_grid_of_more_than_4_gib(deterministic):
    grid, shape = (4096, 2050, 1), (1, 1, 8, 4, 4)
    cells = jnp.broadcast_to(jnp.array([4095, 2049, 0]), (*shape, 3))
    splat = lambda *x: bev.lift_splat(*x, cells, grid, deterministic=deterministic, **CUDA)
    pooled, pull = jax.vjp(splat, jnp.ones(shape), jnp.ones((1, 1, 4, 4, 128)))
    assert pooled.nbytes > 2**32
    assert (pooled[0, -1, -1] == 128).all() and pooled.sum() == 128 * 128
    d_depth, d_context = pull(pooled)
    assert (d_depth == 128 * 128).all() and (d_context == 8 * 128).all()
    assert (bev.voxel_unpool(pooled, cells, grid, **CUDA) == 128).all()
