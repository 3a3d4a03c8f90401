"""Sampling kernels on ragged sizes and hostile values, and on buffers past 2**31 elements."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_ext import rays
from tests.rays import sampling_oracles as oracles
from tests.rays.sampling_cases import blobs, exact_rays, fields, histogram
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
