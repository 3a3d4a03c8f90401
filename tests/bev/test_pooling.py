"""The pooling ops: inputs that broke other libraries, edge cases and properties."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from jax_ext import bev
from tests.bev import oracles
from tests.support import assert_close, both_paths, every_path

GRID = (3, 2, 2)
SHAPE = (2, 1, 3, 2, 2)


@both_paths
def test_one_point_on_the_last_device(implementation):
    device = jax.devices()[-1]
    arrays = jax.device_put((jnp.full((1, 1, 1), 5.0), jnp.zeros((1, 1, 3), int)), device)
    pooled = bev.voxel_pool(*arrays, (1, 1, 1), implementation=implementation)
    assert pooled.tolist() == [[[[5]]]]
    assert pooled.devices() == {device}


@every_path
def test_a_point_outside_gets_a_gradient_of_zero(implementation):
    cells = np.array([[[0, 0, 0], [3, 0, 0], [0, 0, 2], [2**32, 0, 0]]])
    total = lambda x: bev.voxel_pool(x, cells, GRID, implementation=implementation).sum()
    assert jax.grad(total)(jnp.ones((1, 4, 2))).tolist() == [[[1, 1], [0, 0], [0, 0], [0, 0]]]


@functools.partial(jax.jit, static_argnums=(0, 1))
def pool_all(implementation, collapse_z, depth, context, cells):
    options = dict(grid=GRID, collapse_z=collapse_z, implementation=implementation)
    plan = bev.plan(cells, **options)
    pooled = bev.voxel_pool(depth[..., None] * context[:, :, None], plan, **options)
    splats = [bev.lift_splat(depth, context, where, **options) for where in (cells, plan)]
    return pooled, *splats, bev.voxel_unpool(pooled, plan, **options)


@both_paths
@pytest.mark.parametrize("collapse_z", [True, False])
@given(
    cells=arrays(np.int32, (*SHAPE, 3), elements=st.sampled_from([0, 0, 1, 1, 2, -1, 2**31 - 1]))
)
def test_all_ops_agree_with_the_oracle(implementation, collapse_z, cells):
    rng = np.random.default_rng(0)
    depth, context = rng.random(SHAPE), rng.normal(size=(2, 1, 2, 2, 5))
    pooled = oracles.lift_splat(depth, context, cells, GRID, collapse_z)
    expected = pooled, pooled, pooled, oracles.voxel_unpool(pooled, cells, GRID, collapse_z)
    assert_close(pool_all(implementation, collapse_z, depth, context, cells), expected)


@every_path
def test_every_point_in_one_cell_in_bfloat16(implementation):
    depth, context = (jnp.ones(s, jnp.bfloat16) for s in [(1, 1, 1024, 2, 2), (1, 1, 2, 2, 1)])
    cells = np.zeros((*depth.shape, 3), int)
    splat = lambda x: bev.lift_splat(depth, x, cells, (1, 1, 1), implementation=implementation)
    pooled, pull = jax.vjp(splat, context)
    assert pooled.item() == 4096
    assert (pull(jnp.ones_like(pooled))[0] == 1024).all()


@both_paths
def test_nan_stays_in_its_own_cell(implementation):
    cells = np.array([[0, 0, 0], [1, 0, 0], [-1, 0, 0]]).reshape(1, 1, 1, 3, 1, 3)
    context = np.array([np.nan, 2, np.inf]).reshape(1, 1, 3, 1, 1)
    depth = np.ones((1, 1, 1, 3, 1))
    pooled = bev.lift_splat(depth, context, cells, (3, 1, 1), implementation=implementation)
    assert_close(pooled.ravel(), np.array([np.nan, 2, 0]))


@both_paths
def test_lift_splat_never_builds_the_product(implementation):
    shape = (4, 6, 112, 16, 44)
    depth, context = (jax.ShapeDtypeStruct(s, "f4") for s in [shape, (4, 6, 16, 44, 80)])

    def both(depth, context, cells):
        splat = lambda *x: bev.lift_splat(*x, cells, (128, 128, 1), implementation=implementation)
        pooled, pull = jax.vjp(splat, depth, context)
        return pooled, pull(pooled)

    compiled = (
        jax.jit(both).lower(depth, context, jax.ShapeDtypeStruct((*shape, 3), "i4")).compile()
    )
    assert compiled.memory_analysis().temp_size_in_bytes < 64 * 2**20  # the product takes 577 MiB


@pytest.mark.parametrize(
    ("options", "exception", "pattern"),
    [
        (dict(grid=(2, 3, 2)), ValueError, r"Plan for grid=\(3, 2, 2\).*grid=\(2, 3, 2\)"),
        (dict(grid=GRID, collapse_z=False), ValueError, "collapse_z=True, but"),
        (dict(grid=(3, 2)), ValueError, r"grid is \(3, 2\), but must be \(X, Y, Z\)"),
        (dict(grid=(3, 2.0, 2)), TypeError, r"voxel_pool: grid\[1\] is 2.0"),
    ],
)
def test_a_wrong_grid_is_named(options, exception, pattern):
    plan = bev.plan(np.zeros((1, 4, 3), int), GRID)
    with pytest.raises(exception, match=pattern):
        bev.voxel_pool(np.ones((1, 4, 2)), plan, **options)


def test_a_grid_too_large_to_index_is_refused():
    with pytest.raises(ValueError, match=r"plan: grid .* fewer than 2\*\*31"):
        bev.plan(np.zeros((2, 1, 3), int), (2**15, 2**15, 1))
