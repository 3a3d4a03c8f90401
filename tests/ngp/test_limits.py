"""Every kernel on ragged sizes and hostile values, and on buffers past 2**31 elements."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_ext import rays
from tests.ngp import oracles
from tests.ngp.cases import blobs, exact_rays, fields, histogram
from tests.support import assert_close

pytestmark = pytest.mark.gpu
ODD = [np.nan, np.inf, -np.inf, 3e38, -3e38]


@pytest.mark.hostile
@pytest.mark.parametrize(("depth", "capacity", "cone_angle"), [(13, 333, 0.0), (16, 4099, 1e-4)])
def test_hostile_march(depth, capacity, cone_angle):
    rng = np.random.default_rng(0)
    origins, directions = exact_rays(rng, 515)
    origins[:5, 0], directions[:5, 0], directions[5:8, 1], directions[8] = ODD, 0, ODD[:3], 0
    origins[9], directions[9] = 0.0625, 2.0**-60
    mask = blobs(rng, (2, 9, 17, depth), count=9)
    options = dict(step_size=0.25, capacity=capacity, cone_angle=cone_angle, max_steps=1031)

    @jax.jit
    def march(origins, directions, mask):
        grid = rays.OccupancyGrid.from_mask(mask, -1, 1)
        return fields(rays.march(origins, directions, grid, **options, implementation="cuda"))

    assert_close(
        march(origins, directions, mask), oracles.march(origins, directions, mask, -1, 1, **options)
    )


@pytest.mark.hostile
@pytest.mark.parametrize(
    ("dimensions", "features", "strategy"),
    [(3, 4, "given"), (2, 3, "fixed point"), (3, 2, "sorted"), (2, 1, "sorted")],
)
def test_hostile_hash_encode(dimensions, features, strategy, sorting):
    rng = np.random.default_rng(0)
    sorting(strategy == "sorted")
    resolutions, deterministic = (1, 2, 13, 4001, 2**24), strategy == "fixed point"
    table = np.float32(rng.normal(size=(5, 2749, features)))
    positions = rng.random((1259, dimensions), np.float32)
    positions[600:] /= 5000  # a crowd, whose corners overflow a block's cache
    positions[:5, 1], positions[5], positions[6] = ODD, 0, 1

    @jax.jit
    def run(table, positions):
        options = dict(deterministic=deterministic, implementation="cuda")
        encode = functools.partial(rays.hash_encode, resolutions=resolutions, **options)
        encoded, pull = jax.vjp(encode, table, positions)
        second = jax.grad(lambda t: jax.grad(lambda p: encode(t, p).sum())(positions).sum())(table)
        return encoded, *pull(encoded), second

    encoded, gradient, *derivatives = jax.device_get(run(table, positions))
    assert_close(encoded, oracles.hash_encode(table, positions, resolutions))
    assert_close(
        gradient, oracles.hash_table_gradient(table.shape, positions, resolutions, encoded)
    )
    assert all(np.isfinite(x).all() for x in derivatives)


@pytest.mark.hostile
@pytest.mark.parametrize("bins", [33, 1025])
def test_hostile_proposals(bins):
    rng = np.random.default_rng(0)
    args = [np.float32(x) for n in (bins, 45) for x in histogram(rng, (7, n))]
    for x in args:
        x[5], x[6] = rng.permutation(x[5]), rng.choice([*ODD, 0], x.shape[1])

    @jax.jit
    def run(*args):
        loss, pull = jax.vjp(functools.partial(rays.interlevel_loss, implementation="cuda"), *args)
        return rays.importance_sample(*args[:2], 67, implementation="cuda"), loss, pull(loss)[3]

    edges, loss, gradient = (x[:5] for x in jax.device_get(run(*args)))
    sound = [x[:5] for x in args]
    assert_close(edges, oracles.importance_sample(*sound[:2], 67))
    assert_close(loss, oracles.interlevel_loss(*sound), floor=0.1)
    assert (gradient <= 0).all()


@pytest.mark.large
def test_an_encoding_past_2_to_the_31_elements():
    count, resolutions = 2**26 + 3, (1, 7, 30, 90)
    table = jax.random.normal(jax.random.key(0), (4, 4096, 8))
    positions = jax.random.uniform(jax.random.key(1), (count, 3))
    encode = functools.partial(rays.hash_encode, resolutions=resolutions, implementation="cuda")
    table_there, last = np.asarray(table), np.asarray(positions[-5:])
    found = jax.jit(lambda *x: encode(*x)[-5:])(table, positions)
    assert_close(found, oracles.hash_encode(table_there, last, resolutions))
    gradient = jax.jit(jax.grad(lambda *x: encode(*x)[-5:].sum()))(table, positions)
    assert_close(
        gradient, oracles.hash_table_gradient(table.shape, last, resolutions, np.ones((5, 32)))
    )


@pytest.mark.large
def test_a_march_past_2_to_the_31_elements_and_steps():
    count, steps, capacity = 2**16 + 8, 2**15, 2**31 // 3 + 1000

    @jax.jit
    def march(origins):
        grid, directions = (
            rays.OccupancyGrid.create(0, 1, 4),
            jnp.zeros_like(origins).at[:, 2].set(1),
        )
        options = dict(step_size=1 / steps, capacity=capacity, implementation="cuda")
        found = rays.march(origins, directions, grid, **options)
        return found.positions[-1], found.dropped

    origins = np.zeros((count, 3), np.float32)
    origins[:, 0] = np.arange(count) / 2**17
    position, dropped = march(origins)
    ray, step = divmod(capacity - 1, steps)
    assert position.tolist() == [ray / 2**17, 0, (step + 0.5) / steps]
    assert dropped == count * steps - capacity
