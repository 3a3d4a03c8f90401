"""`trace`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.experimental import checkify

from jax_ext import rays
from tests.rays import sampling_oracles as oracles
from tests.rays.sampling_cases import blobs, exact_rays
from tests.support import assert_close, both_paths

smoke = functools.partial(oracles.smoke, xp=jnp)
FULL = rays.OccupancyGrid.create(-1, 1, 2)
DOWN = np.array([0.0, 0, 3]), np.array([0.0, 0, -1])


@functools.partial(jax.jit, static_argnames=["capacity", "min_transmittance", "implementation"])
def traced(origins, directions, mask, **options):
    grid = rays.OccupancyGrid.from_mask(mask, -1, 1)
    return rays.trace(smoke, origins, directions, grid, step_size=1 / 8, max_steps=300, **options)


@both_paths
@pytest.mark.parametrize(("capacity", "least"), [(1, 0.2), (23, 0.0), (23, 0.2), (5000, 1e-4)])
@given(stream=st.integers(0, 99))
def test_any_capacity_gives_the_oracles_frame(stream, capacity, least, implementation):
    rng = np.random.default_rng(stream)
    args = *map(np.float32, exact_rays(rng, 60)), blobs(rng, (2, 8, 8, 8), 9)
    options = dict(capacity=capacity, min_transmittance=least)
    expected = oracles.trace(*args, step_size=1 / 8, **options)
    assert_close(traced(*args, **options, implementation=implementation), expected, floor=1)


@both_paths
def test_an_image_equals_march_and_render(implementation):
    rng, path = np.random.default_rng(0), dict(implementation=implementation)
    grid = rays.OccupancyGrid.from_mask(blobs(rng, (3, 16, 16, 16), 9), -1, 1)
    directions = np.float32(DOWN[1] + rng.normal(size=(31, 45, 3)) / 3)
    near, background = rng.random((31, 45), np.float32), np.float32([0.1, 0.5, 0.9])
    steps = dict(step_size=0.02, cone_angle=0.01, far=6.0, **path)

    @jax.jit
    def both(directions):
        origins, flat = jnp.broadcast_to(DOWN[0], (31 * 45, 3)), directions.reshape(-1, 3)
        s = rays.march(origins, flat, grid, capacity=2**17, near=near.ravel(), **steps)
        along = *smoke(s.positions, s.directions), s.deltas, s.ts, s.packing
        whole = rays.render(*along, background=background, min_transmittance=1e-4, **path)
        options = dict(capacity=1000, near=near, background=background)
        return (
            rays.trace(smoke, DOWN[0], directions, grid, **options, **steps),
            whole[:3],
            s.dropped,
        )

    found, expected, dropped = both(directions)
    assert dropped == 0 and found.color.shape == (31, 45, 3) and found.opacity.mean() > 0.3
    assert_close(found, [x.reshape(y.shape) for x, y in zip(expected, found, strict=True)], 1e-4)


@pytest.mark.parametrize(("origins", "directions"), [((1,), ()), ((2, 1), (3,)), ((), (0,))])
def test_origins_and_directions_broadcast_together(origins, directions):
    tiled = np.tile(DOWN[0], (*origins, 1)), np.tile(DOWN[1], (*directions, 1))
    found = rays.trace(smoke, *tiled, FULL, step_size=0.5, capacity=4)
    assert found.opacity.shape == np.broadcast_shapes(origins, directions)
    assert (found.opacity > 0).all()


def test_hidden_samples_never_reach_the_field():
    deepest = []

    def wall(positions, directions):
        jax.debug.callback(deepest.append, positions[:, 2].min())
        return jnp.full(len(positions), 1e4), positions

    found = rays.trace(wall, np.tile(DOWN[0], (50, 1)), DOWN[1], FULL, step_size=0.01, capacity=200)
    jax.effects_barrier()
    assert found.opacity.min() == 1 and len(deepest) == 1 and deepest[0] > 0.95


def test_it_has_no_gradient_and_does_not_break_one():
    def loss(scale):
        field = lambda x, d: (scale * jnp.ones(len(x)), scale * x)
        return scale + rays.trace(field, *DOWN, FULL, step_size=0.5, capacity=4).color.sum()

    assert jax.grad(loss)(2.0) == 1


def test_rays_that_are_cut_short_are_reported():
    run = lambda: rays.trace(smoke, *DOWN, FULL, step_size=0.1, capacity=8, max_steps=5)
    with pytest.warns(RuntimeWarning, match="1 rays have more than max_steps=5"):
        run()
    assert "max_steps=5" in jax.jit(checkify.checkify(run))()[0].get()


@pytest.mark.parametrize(
    ("field", "message"),
    [
        (lambda x, d: x, "must return a pair"),
        (lambda x, d: (x, x), r"sigmas has shape \(4, 3\), but must be \[4\]"),
        (lambda x, d: (x[:, 0], x[:, 0]), "colors has shape"),
    ],
)
def test_a_field_of_the_wrong_shape(field, message):
    with pytest.raises((TypeError, ValueError), match=message):
        rays.trace(field, *DOWN, FULL, step_size=0.5, capacity=4)
