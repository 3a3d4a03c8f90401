"""`lift_splat` at widths that are not whole vectors, which it pads."""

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
def test_the_padding_does_not_show(implementation, channels, dtype):
    @jax.jit
    def run(depth, context, cells, d_pooled):
        splat = lambda *x: bev.lift_splat(*x, cells, GRID, implementation=implementation)
        pooled, pull = jax.vjp(splat, depth, context)
        return pooled, *pull(d_pooled)

    rng, shape = np.random.default_rng(0), (2, 2, 9, 5, 3)
    shapes = shape, (2, 2, 5, 3, channels), (2, 5, 7, channels)
    depth, context, d_pooled = cast(dtype, *(rng.normal(size=s) for s in shapes))
    arrays = depth, context, np.int32(draw_cells(rng, shape, GRID))
    gradients = oracles.lift_splat_gradients(*arrays, GRID, d_pooled)
    wanted = oracles.lift_splat(*arrays, GRID), *gradients
    assert_close(run(*arrays, d_pooled), wanted, TOLERANCE[dtype])
