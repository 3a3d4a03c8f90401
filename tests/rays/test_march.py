"""`march`, `compact` and `intersect_box`."""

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
from tests.rays.sampling_cases import blobs, exact_rays, fields
from tests.support import assert_close, both_paths, cuda_text, needs_kernels

CAPACITY = 2048
seeds = st.integers(0, 2**32 - 1)


@functools.partial(jax.jit, static_argnames=["implementation", "max_steps"])
def march(origins, directions, mask, lower, upper, **options):
    """One compilation serves the many cases that have the same shapes."""
    grid = rays.OccupancyGrid.from_mask(mask, lower, upper)
    return rays.march(origins, directions, grid, capacity=CAPACITY, **options)


def one_ray(
    implementation,
    origin,
    direction,
    fill=True,
    box=(-1.0, 1.0),
    step_size=0.25,
    near=0.0,
    far=np.inf,
):
    given = (np.float32([origin]), np.float32([direction]), np.full((32, 32, 32), fill), *box)
    found = march(*given, step_size=step_size, near=near, far=far, implementation=implementation)
    assert found.complete.all() and found.dropped == 0
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(found))
    return np.asarray(found.ts)[: found.packing.counts[0]]


def check(implementation, *args, **options):
    found = march(*args, **options, implementation=implementation)
    assert_close(fields(found), oracles.march(*args, **options, capacity=CAPACITY))
    return found


@both_paths
def test_a_ray_that_starts_on_a_face_and_barely_moves_along_one_axis(implementation):
    ts = one_ray(implementation, (1, 0, 0), (-1, -1e-16, 0), far=3.0, step_size=0.001)
    assert_close(ts, (np.arange(2000) + 0.5) / 1000, 1e-6)


@both_paths
def test_near_and_far_within_one_cell_along_its_edge(implementation):
    grid = rays.OccupancyGrid.create(0, 1, resolution=1)
    options = dict(near=1.2, far=1.5, step_size=0.05, capacity=7, implementation=implementation)
    found = rays.march([[-1, 0, 0]], [[1.0, 0, 0]], grid, **options)
    assert_close(found.ts, np.append(np.linspace(1.225, 1.475, 6), 0))


@both_paths
@pytest.mark.parametrize("direction", [(0, 0, 1), (0, 0, 0), (np.nan, 0, 1)])
def test_an_empty_grid_gives_nothing(direction, implementation):
    assert one_ray(implementation, (0, 0, 0), direction, fill=False).size == 0


@both_paths
@pytest.mark.parametrize(
    ("origin", "direction", "options", "count"),
    [
        ((0, 0, 0), (0, 0, 0), {}, 0),
        ((0, 0, 0), (1, np.nan, 0), {}, 0),
        ((0, 0, 0), (np.inf, 0, 0), {}, 0),
        ((np.nan, 0, 0), (0, 0, 1), {}, 0),
        ((0, 0, -np.inf), (0, 0, 1), {}, 0),
        ((0, 0, 0), (0, 0, 1), dict(near=np.nan), 0),
        ((0, 0, 0), (0, 0, 1), dict(far=np.nan), 0),
        ((0, 0, 0), (0, 0, 1), dict(near=0.75, far=0.25), 0),
        ((0, 0, 0), (0, 0, 1), dict(near=-np.inf), 8),
        ((0, 0, 0), (-0.0, 0, 1), {}, 4),
        ((0, 0, 0), (0, 0, 2), {}, 2),
        ((0, 0, 1), (0, 0, 1), {}, 0),
        ((0, 0, 1), (0, 0, -1), {}, 8),
        ((1, -1, -3), (0, 0, 1), {}, 8),
        ((1.001, 0, -3), (0, 0, 1), {}, 0),
        ((0, 0, 3), (0, 0, 1), {}, 0),
    ],
)
def test_odd_rays_in_a_full_grid(origin, direction, options, count, implementation):
    assert one_ray(implementation, origin, direction, **options).size == count


@both_paths
@given(seed=seeds, step_size=st.sampled_from([2.0**-3, 2.0**-6, 2.0**-8]))
def test_skipping_loses_no_step(seed, step_size, implementation):
    rng = np.random.default_rng(seed)
    limits = dict(near=rng.integers(0, 8, 9) / 8, far=rng.integers(0, 64, 9) / 8)
    mask = blobs(rng, (3, 32, 16, 20), count=6)
    check(implementation, *exact_rays(rng, 9), mask, -0.5, 0.5, step_size=step_size, **limits)


@both_paths
@given(seed=seeds, cone_angle=st.sampled_from([0.0, 1e-30, 0.02, 0.05, 0.3]))
def test_steps_widen_with_the_cone(seed, cone_angle, implementation):
    rng = np.random.default_rng(seed)
    origins, directions = np.float32(rng.normal(size=(2, 5, 3)) * [[[3]], [[0.7]]])
    box = np.float32([-1, -0.5, 0]), np.float32([0.7, 1.5, 1.1])
    mask = rng.random((4, 3, 5, 2)) < 0.6
    check(implementation, origins, directions, mask, *box, step_size=0.07, cone_angle=cone_angle)


@both_paths
def test_max_steps_ends_a_ray_that_hardly_moves(implementation):
    given = np.zeros((2, 3)), np.float32([[1e-20, 0, 0], [1, 0, 0]]), np.ones((1, 1, 1), bool)
    found = check(implementation, *given, -1, 1, step_size=0.125, max_steps=8)
    assert found.packing.counts.tolist() == [8, 8] and found.complete.tolist() == [False, True]


@both_paths
def test_a_key_shifts_each_ray_once(implementation):
    given = np.zeros((64, 3)), np.tile([1.0, 0, 0], (64, 1)), np.ones((1, 1, 1), bool), -1, 1
    run = lambda seed: march(
        *given, step_size=0.125, key=jax.random.key(seed), implementation=implementation
    )
    found = jax.device_get(run(0))
    shifts = found.ts[found.packing.starts] / 0.125 - 0.5
    assert 0 <= shifts.min() < 0.2 and 0.8 < shifts.max() < 1
    expected = oracles.march(*given, step_size=0.125, capacity=CAPACITY, near=shifts * 0.125)
    assert_close(fields(found), expected)
    np.testing.assert_array_equal(run(0).ts, found.ts)
    assert not np.array_equal(run(1).ts, found.ts)


def three_rays(**options):
    """Four samples, four, and a miss."""
    origins, grid = (
        np.float32([[0, 0, 0], [0, 0, 0], [0, 9, 0]]),
        rays.OccupancyGrid.create(-1, 1, 1),
    )
    return rays.march(origins, np.eye(3)[[0, 1, 2]], grid, **dict(step_size=0.25) | options)


@both_paths
@pytest.mark.parametrize(("capacity", "counts"), [(6, [4, 2, 0]), (0, [0, 0, 0])])
def test_overflow_cuts_the_last_rays(capacity, counts, implementation):
    with pytest.warns(
        RuntimeWarning, match=f"march: {8 - capacity} samples .* capacity=8 is needed"
    ):
        found = three_rays(capacity=capacity, implementation=implementation)
    assert found.packing.counts.tolist() == counts and found.dropped == 8 - capacity
    assert found.complete.tolist() == [capacity >= 4, False, True]


def test_overflow_is_an_error_under_checkify():
    error, _ = jax.jit(checkify.checkify(lambda: three_rays(capacity=6)))()
    assert "capacity=8 is needed" in error.get()


@pytest.mark.parametrize(
    ("options", "exception", "pattern"),
    [
        (dict(step_size=0), ValueError, "step_size is 0.0, but must be finite and above 0"),
        (dict(step_size=np.nan), ValueError, "step_size is nan"),
        (dict(step_size=np.ones(3)), ValueError, "step_size has shape"),
        (dict(cone_angle=-1), ValueError, "cone_angle is -1.0"),
        (dict(near=np.ones(2)), ValueError, r"near has shape \(2,\), but must be \[3\]"),
        (dict(capacity=-1), ValueError, "capacity is -1"),
        (dict(capacity=2.5), TypeError, "capacity is 2.5"),
        (dict(on_overflow="raise"), ValueError, "on_overflow is 'raise'"),
    ],
)
def test_bad_options_are_named(options, exception, pattern):
    with pytest.raises(exception, match=f"march: {pattern}"):
        jax.eval_shape(lambda: three_rays(**dict(capacity=8) | options))


@both_paths
@pytest.mark.parametrize("capacity", [20, 300])
def test_samples_carry_gradients_to_their_rays(capacity, implementation):
    rng = np.random.default_rng(0)
    origins, directions = map(np.float32, exact_rays(rng, 9))
    origins[4] = np.nan
    grid = rays.OccupancyGrid.create(-2, 2, 2)
    options = dict(step_size=0.5, far=9, capacity=capacity, implementation=implementation)
    plain = jax.jit(lambda *x: rays.march(*x, grid, **options))(origins, directions)
    valid, ts = np.asarray(plain.valid), np.asarray(plain.ts)
    cotangents = np.where(valid[:, None], rng.normal(size=(2, capacity, 3)), np.nan)

    @jax.jit
    def pulled(*ends):
        def points(*ends):
            found = rays.march(*ends, grid, differentiable=True, **options)
            return jnp.stack([found.positions, found.directions])

        found, pull = jax.vjp(points, *ends)
        return found, pull(np.float32(cotangents))

    owned = np.arange(9)[:, None] == np.asarray(plain.ray_ids)[valid]
    by_position, by_direction = cotangents[:, valid]
    expected = owned @ by_position, owned @ (ts[valid, None] * by_position + by_direction)
    found, gradients = pulled(origins, directions)
    assert valid.sum() >= 20
    assert_close(found, np.stack([plain.positions, plain.directions]))
    assert_close(gradients, expected)


def test_march_stops_gradients():
    grid = rays.OccupancyGrid.create(-1, 1, 1)
    total = lambda x: rays.march(x, x, grid, step_size=0.25, capacity=8).positions.sum()
    assert not jax.jit(jax.grad(total))(jnp.full((1, 3), 0.5)).any()


@needs_kernels
def test_the_marches_of_a_vmap_share_one_grid():
    run = lambda x, grid: rays.march(x, x, grid, step_size=0.1, capacity=8, implementation="cuda")
    text = cuda_text(
        jax.vmap(run, (0, None)), np.ones((5, 2, 3)), rays.OccupancyGrid.create(0, 1, 7)
    )
    assert "1x7x7x7xi1" in text and "5x1x7x7x7" not in text


@given(seed=seeds, share=st.sampled_from([0, 0.1, 0.5, 1]))
def test_compact_after_march(seed, share):
    rng = np.random.default_rng(seed)
    limits = dict(near=np.zeros(9), far=np.full(9, 8.0), step_size=2.0**-6, implementation=None)
    samples = march(*exact_rays(rng, 9), rng.random((3, 32, 16, 20)) < 0.8, -0.5, 0.5, **limits)
    keep = rng.random(CAPACITY) < share
    found = jax.jit(rays.compact, static_argnames="capacity")(samples, keep, capacity=500)
    assert_close(fields(found), oracles.compact(jax.device_get(fields(samples)), keep, 500))


def test_compact_warns_of_overflow():
    samples = three_rays(capacity=8)
    with pytest.warns(RuntimeWarning, match="compact: 2 samples .* capacity=8 is needed"):
        assert rays.compact(samples, samples.valid, capacity=6).complete.tolist() == [1, 0, 1]


def test_intersect_box_on_odd_rays():
    origins, directions = exact_rays(np.random.default_rng(0), 400, reach=1.25)
    directions[:3], origins[3:5, 0] = [[0], [np.nan], [np.inf]], [np.nan, np.inf]
    expected = oracles.intersect_box(origins, directions, [-1] * 3, [1] * 3)
    assert_close(jax.jit(rays.intersect_box)(origins, directions, -1, 1), expected)
    length = lambda *ray: sum(rays.intersect_box(*ray, -1, 1)[:2]).sum()
    assert np.isfinite(jax.jit(jax.grad(length, (0, 1)))(origins, directions)).all()
