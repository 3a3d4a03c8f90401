"""The hash kernels on ragged sizes and hostile values, and on buffers past 2**31 elements."""

import functools

import jax
import numpy as np
import pytest

from jax_ext import fields
from tests.fields import oracles
from tests.support import assert_close

pytestmark = pytest.mark.gpu
ODD = [np.nan, np.inf, -np.inf, 3e38, -3e38]


@pytest.mark.hostile
@pytest.mark.parametrize(
    ("dimensions", "features", "strategy"),
    [
        (3, 4, "given"),
        (2, 3, "fixed point"),
        (3, 2, "sorted"),
        (2, 1, "sorted"),
        (4, 2, "given"),
        (3, 2, "stably sorted"),
        (2, 3, "stably sorted"),
    ],
)
def test_hostile_hash_encode(dimensions, features, strategy, sorting):
    rng = np.random.default_rng(0)
    sorting(strategy.endswith("sorted"))
    resolutions, deterministic = (
        (1, 2, 13, 4001, 2**24),
        strategy in ("fixed point", "stably sorted"),
    )
    table = np.float32(rng.normal(size=(5, 2749, features)))
    positions = rng.random((1259, dimensions), np.float32)
    positions[600:] /= 5000  # a crowd, whose corners overflow a block's cache
    positions[:5, 1], positions[5], positions[6] = ODD, 0, 1

    @jax.jit
    def run(table, positions):
        options = dict(deterministic=deterministic, implementation="cuda")
        encode = functools.partial(fields.hash_encode, resolutions=resolutions, **options)
        encoded, pull = jax.vjp(encode, table, positions)
        second = jax.grad(lambda t: jax.grad(lambda p: encode(t, p).sum())(positions).sum())(table)
        return encoded, *pull(encoded), second

    encoded, gradient, *derivatives = jax.device_get(run(table, positions))
    assert_close(encoded, oracles.hash_encode(table, positions, resolutions))
    assert_close(
        gradient, oracles.hash_table_gradient(table.shape, positions, resolutions, encoded)
    )
    assert all(np.isfinite(x).all() for x in derivatives)


@pytest.mark.large
def test_an_encoding_past_2_to_the_31_elements():
    count, resolutions = 2**26 + 3, (1, 7, 30, 90)
    table = jax.random.normal(jax.random.key(0), (4, 4096, 8))
    positions = jax.random.uniform(jax.random.key(1), (count, 3))
    encode = functools.partial(fields.hash_encode, resolutions=resolutions, implementation="cuda")
    table_there, last = np.asarray(table), np.asarray(positions[-5:])
    found = jax.jit(lambda *x: encode(*x)[-5:])(table, positions)
    assert_close(found, oracles.hash_encode(table_there, last, resolutions))
    gradient = jax.jit(jax.grad(lambda *x: encode(*x)[-5:].sum()))(table, positions)
    assert_close(
        gradient, oracles.hash_table_gradient(table.shape, last, resolutions, np.ones((5, 32)))
    )
