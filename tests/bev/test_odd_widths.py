"""`lift_splat` at widths that are not whole vectors."""

import jax
import numpy as np
import pytest

from jax_ext import bev
from tests.bev import oracles
from tests.bev.entries import draw_cells
from tests.support import TOLERANCE, assert_close, both_paths, cast

GRID = (7, 5, 2)


@both_paths
@pytest.mark.parametrize(
    ("channels", "dtype"), [(81, "float32"), (12, "bfloat16"), (2, "float32"), (1, "bfloat16")]
)
@pytest.mark.parametrize("deterministic", [False, True])
def test_values_and_gradients(implementation, channels, dtype, deterministic):
    @jax.jit
    def run(depth, context, cells, d_pooled):
        options = dict(deterministic=deterministic, implementation=implementation)
        splat = lambda *x: bev.lift_splat(*x, cells, GRID, **options)
        pooled, pull = jax.vjp(splat, depth, context)
        return pooled, *pull(d_pooled)

    rng, shape = np.random.default_rng(0), (2, 2, 9, 5, 3)
    shapes = shape, (2, 2, 5, 3, channels), (2, 5, 7, channels)
    depth, context, d_pooled = cast(dtype, *(rng.normal(size=s) for s in shapes))
    arrays = depth, context, np.int32(draw_cells(rng, shape, GRID))
    gradients = oracles.lift_splat_gradients(*arrays, GRID, d_pooled)
    wanted = oracles.lift_splat(*arrays, GRID), *gradients
    assert_close(run(*arrays, d_pooled), wanted, TOLERANCE[dtype])
