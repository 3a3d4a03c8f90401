"""Kernels against the reference, on random shapes, dtypes and options."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_ext import bev
from tests.bev import test_attention as attention
from tests.bev.entries import draw_cells
from tests.support import FLOATS, TOLERANCE, assert_paths_agree, precision_of, start

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("name", "deterministic"),
    [("voxel_pool", False), ("voxel_unpool", True), ("lift_splat", False), ("lift_splat", True)],
)
def test_pooling(seed, name, deterministic):
    rng = np.random.default_rng([seed, len(name), deterministic])
    dtype, channels = str(rng.choice(FLOATS)), int(rng.choice([1, 3, 8, 27, 80, 132]))
    shape, grid = (tuple(rng.integers(1, n).tolist()) for n in ([4, 4, 40, 20, 10], [30, 30, 4]))
    planned, collapse_z = (rng.random(2) < [0.3, 0.7]).tolist()
    shapes = {
        "voxel_pool": [(*shape, channels)],
        "voxel_unpool": [(shape[0], *grid[::-1][collapse_z:], channels)],
        "lift_splat": [shape, (*shape[:2], *shape[3:], channels)],
    }[name]

    def draw():
        cells = draw_cells(rng, shape, grid)
        cells = np.where(rng.random((*shape, 1)) < rng.random(), cells, cells[:, :, :, :1])
        return [rng.normal(size=s).astype(jnp.dtype(dtype)) for s in shapes], cells

    def run(arrays, cells, implementation):
        options = dict(collapse_z=collapse_z, implementation=implementation)
        cells = bev.plan(cells, grid, **options) if planned else cells
        call = lambda *x: getattr(bev, name)(
            *x, cells, grid, deterministic=deterministic, **options
        )
        result, pull = jax.vjp(call, *arrays)
        return result, pull(result)

    with precision_of(dtype):
        assert_paths_agree(run, draw, 4 * TOLERANCE[dtype], floor=1)


@pytest.mark.parametrize("deterministic", [False, True])
def test_attention(seed, deterministic):
    rng, dtype = start(2 * seed + deterministic)
    levels = tuple(map(tuple, rng.integers(1, 40, (rng.integers(1, 5), 2)).tolist()))
    sizes = *rng.integers(1, [3, 300, 4, 10]).tolist(), int(rng.choice([1, 6, 16, 32, 72]))
    run = functools.partial(attention.with_gradients, levels=levels, deterministic=deterministic)
    with precision_of(dtype):
        assert_paths_agree(
            run, lambda: attention.draw(rng, levels, *sizes, dtype=dtype), 4 * TOLERANCE[dtype]
        )
