"""The kernels against the reference, on shapes, dtypes and options drawn from a seed."""

import jax
import numpy as np
import pytest

from jax_ext import fields
from tests.fields.networks import check, draw_network
from tests.fields.oracles import ACTIVATIONS
from tests.support import CASES, TOLERANCE, assert_paths_agree, cast, precision_of, start

pytestmark = pytest.mark.gpu


def test_hash_encode(seed, sorting):
    rng, dtype = start(seed)
    sorting(seed % 3 != 1)
    shape = (rng.integers(1, 18), rng.choice([1, 77, 512, 4096]), rng.choice([1, 2, 2, 3, 4, 6, 8]))
    points, resolutions = (rng.integers(1, 3000), rng.integers(2, 5)), rng.geometric(0.03, shape[0])
    options = dict(deterministic=bool(rng.random() < 0.3))
    if seed % 2:
        options |= dict(max_rows=int(shape[1]), interpolation="smoothstep")
        shape = fields.hash_rows(resolutions, shape[1], points[1]), shape[2]

    def encode(table, positions, implementation):
        encoded, pull = jax.vjp(
            lambda *x: fields.hash_encode(
                *x, resolutions, **options, implementation=implementation
            ),
            table,
            positions,
        )
        return encoded, pull(encoded)

    draw = lambda: (*cast(dtype, rng.normal(size=shape)), rng.uniform(-0.1, 1.1, points))
    with precision_of(dtype):
        assert_paths_agree(encode, draw, 2 * TOLERANCE[dtype], floor=1.0)


def test_mlp(seed):
    rng = np.random.default_rng(seed)
    dtype, activation = ("float16", "bfloat16")[seed % 2], str(rng.choice(list(ACTIVATIONS)))
    widths = rng.integers(1, rng.choice([33, 65, 129]), rng.integers(2, 10))
    rows, stored = rng.integers(1, 70_000), rng.choice([dtype, "float32"])
    for _ in range(CASES):
        check(draw_network(rng, widths, rows, stored), activation, dtype, "cuda")
