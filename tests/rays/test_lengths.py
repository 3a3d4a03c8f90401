"""Rays of every length, so that tiles are whole, cut, and chained over many blocks."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jax_ext import rays
from jax_ext.rays import Packing
from tests.rays.ops import OPS, packed_samples, samples_for, scattered_runs
from tests.support import assert_close, both_paths

COMPILED = {name: jax.jit(op.with_gradients, static_argnums=2) for name, op in OPS.items()}


def assert_right(name, samples, runs, packing, implementation):
    """Values against the oracle, and each gradient against its slope along that gradient."""
    op = OPS[name]
    results, gradients = COMPILED[name](samples, packing, implementation)
    expected = op.expected(samples, *runs)
    assert_close(results, expected)
    for array, gradient in gradients.items():
        gradient, x = np.asarray(gradient, np.float64), samples[array].astype(np.float64)
        assert not gradient[np.isnan(x)].any()
        if array == "ts" or not gradient.any():  # a nudge could put the ts out of order
            continue
        step = 1e-9 * gradient / np.abs(gradient).max()
        ahead, behind = (op.expected(samples | {array: x + s}, *runs) for s in (step, -step))
        change = sum(np.vdot(y, a - b) / 2 for y, a, b in zip(expected, ahead, behind, strict=True))
        assert np.vdot(gradient, step) == pytest.approx(change, rel=1e-3, abs=1e-15)


@both_paths
@pytest.mark.parametrize("name", ["render", "distortion_loss", "cumsum_backwards"])
@given(counts=st.lists(st.integers(0, 12), min_size=6, max_size=6), stream=st.integers(0, 99))
def test_any_small_packing(name, implementation, counts, stream):
    rng, counts = np.random.default_rng(stream), np.array(counts)
    starts = scattered_runs(rng, counts)
    packing = Packing.from_packed_info(np.stack([starts, counts], 1))
    samples = packed_samples(rng, starts, counts, 41)  # which cuts some packings short
    assert_right(name, samples, (starts, counts), packing, implementation)


@pytest.mark.gpu
@pytest.mark.hostile
@pytest.mark.parametrize("name", OPS)
def test_long_and_short_rays_in_any_order(name):
    rng = np.random.default_rng(0)
    counts = np.concatenate([[70_001, 2048, 1792, 249, 5000], rng.integers(0, 3, 400)])
    starts = scattered_runs(rng, counts)
    packing = Packing.from_packed_info(np.stack([starts, counts], 1))
    samples = packed_samples(rng, starts, counts, (starts + counts).max() + 2003)
    assert_right(name, samples, (starts, counts), packing, "cuda")


@pytest.mark.gpu
@pytest.mark.hostile
@pytest.mark.parametrize(("name", "size"), [("render", 450_001), ("distortion_loss", 900_001)])
def test_enough_tiles_to_prefetch_for_later_ones(name, size):
    rng, op = np.random.default_rng(0), OPS[name]
    counts = rng.multinomial(size - 3000, rng.dirichlet(np.ones(3001)))
    starts, packing = np.cumsum(counts) - counts, Packing.from_counts(counts)
    samples = packed_samples(rng, starts, counts, size)
    run = jax.jit(op.with_gradients, static_argnums=(2, 3))
    results, gradients = run(samples, packing, "cuda", op.arrays[:1])
    assert_close(results, op.expected(samples, starts, counts))
    assert_close(gradients, run(samples, packing, "jnp", op.arrays[:1])[1], 1e-4)


@pytest.mark.gpu
@pytest.mark.hostile
@pytest.mark.parametrize("name", ["render", "cumsum_backwards"])
def test_long_runs_of_empty_rays(name):
    """Tiles with thousands of rays search for those that hold samples."""
    rng, counts = np.random.default_rng(0), np.zeros(30_000, int)
    counts[rng.integers(0, 25_000, 400)] = rng.choice([1, 1, 2, 9, 30], 400)
    counts[[6000, 17_000]] = 300, 2500
    starts = np.cumsum(counts) - counts + 3 + 5 * (np.arange(len(counts)) > 12_000)
    samples = packed_samples(rng, starts, counts, (starts + counts).max() + 77)
    assert_right(name, samples, (starts, counts), Packing(*np.int32([starts, counts])), "cuda")


@pytest.mark.gpu
@pytest.mark.hostile
def test_far_more_rays_than_samples():
    """Each tile then searches for its first ray."""
    rng, counts = np.random.default_rng(0), np.zeros(600_011, int)
    hit = np.sort(rng.choice(len(counts), 500, replace=False))
    counts[hit] = rng.choice([1, 2, 30, 2500], len(hit), p=[0.4, 0.3, 0.29, 0.01])
    starts = np.cumsum(counts) - counts
    samples = packed_samples(rng, starts[hit], counts[hit], counts.sum() + 4001)
    run = lambda packing: COMPILED["render"](samples, packing, "cuda")
    jax.block_until_ready(run(Packing(*rng.integers(-9, 2**14, (2, len(counts)), np.int32))))
    results, gradients = run(Packing.from_counts(counts))
    results = [x[hit] if len(x) == len(counts) else x for x in results]
    assert_close(results, OPS["render"].expected(samples, starts[hit], counts[hit]))
    assert_close(gradients, run(Packing.from_counts(counts[hit]))[1])


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["render", "accumulate", "cumprod_backwards"])
@pytest.mark.parametrize("shape", [(2500, 1), (333, 13), (3, 2041), (3, 2048), (3, 5003)])
def test_dense_rays_of_any_length(name, shape):
    samples = samples_for(np.random.default_rng(0), np.full(shape, shape[1]))
    assert_right(name, jax.tree.map(np.float32, samples), (), None, "cuda")


@pytest.mark.gpu
@pytest.mark.hostile
@pytest.mark.parametrize("name", ["render", "accumulate"])
def test_a_packing_of_garbage_neither_hangs_nor_strays(name):
    rng = np.random.default_rng(0)
    samples = jax.tree.map(np.float32, samples_for(rng, np.full(9001, 50)))
    for limit in (10, 10_000, 2**31):
        packing = Packing(*rng.integers(-limit // 8, limit, (3, 300), np.int32))
        jax.block_until_ready(COMPILED[name](samples, packing, "cuda"))
    starts, counts = np.arange(300) * 30, np.full(300, 30)
    assert_right(name, samples, (starts, counts), Packing.from_counts(counts), "cuda")


@pytest.mark.gpu
def test_the_same_bits_on_every_run():
    rng = np.random.default_rng(0)
    counts = np.concatenate([[300_000], rng.integers(0, 900, 200)])
    samples = packed_samples(rng, np.cumsum(counts) - counts, counts, counts.sum())
    args = jax.device_put(samples), Packing.from_counts(counts), "cuda"
    first = COMPILED["render"](*args)
    for _ in range(20):
        assert_close(COMPILED["render"](*args), first, 0)


@pytest.mark.gpu
@pytest.mark.large
def test_more_than_2_31_samples():
    shape = (2**23 + 5, 257)

    @jax.jit
    def wrong(scale):
        x = jax.numpy.broadcast_to(scale[:, None], shape)
        sums = rays.cumsum(x, exclusive=True, implementation="cuda")
        return (sums != x * np.arange(257, dtype=x.dtype)).sum()

    assert wrong((np.arange(shape[0]) % 7).astype(np.float16)) == 0


@pytest.mark.gpu
@pytest.mark.large
def test_packed_values_past_4_gib():
    count, size = 2**20, 384 * 2**20

    @jax.jit
    def colours(packing):
        colors = (jax.numpy.arange(size) // count)[:, None] * np.float32([1, 2, 3])
        return rays.render(
            colors[:, 0] * 0 + 1, colors, 1e-6, 1.0, packing, implementation="cuda"
        ).color

    expected = np.arange(384)[:, None] * [1, 2, 3] * -np.expm1(-count * 1e-6)
    assert_close(colours(Packing.from_counts(np.full(384, count))), expected)
