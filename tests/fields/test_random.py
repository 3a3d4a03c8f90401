"""The hash kernels against the reference, on shapes, dtypes and options drawn from a seed."""

import jax
import pytest

from jax_ext import fields
from tests.support import TOLERANCE, assert_paths_agree, cast, precision_of, start

pytestmark = pytest.mark.gpu


def test_hash_encode(seed, sorting):
    rng, dtype = start(seed)
    sorting(seed % 3 != 1)
    shape = (rng.integers(1, 18), rng.choice([1, 77, 512, 4096]), rng.choice([1, 2, 2, 3, 4, 6, 8]))
    points, resolutions = (rng.integers(1, 3000), rng.integers(2, 4)), rng.geometric(0.03, shape[0])
    deterministic = bool(rng.random() < 0.3)

    def encode(table, positions, implementation):
        options = dict(deterministic=deterministic, implementation=implementation)
        encoded, pull = jax.vjp(
            lambda *x: fields.hash_encode(*x, resolutions, **options), table, positions
        )
        return encoded, pull(encoded)

    draw = lambda: (*cast(dtype, rng.normal(size=shape)), rng.uniform(-0.1, 1.1, points))
    with precision_of(dtype):
        assert_paths_agree(encode, draw, 2 * TOLERANCE[dtype], floor=1.0)
