"""`accumulate` and `render` with many channels, against NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_ext import rays
from jax_ext.rays import Packing, _accumulate
from tests.rays.ops import packed_samples, scattered_runs
from tests.support import TOLERANCE, assert_close, assert_paths_agree, cast, precision_of, start

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True, scope="module")
def _as_if_large():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_accumulate, "_FEW_VALUES", 0)
        yield


@functools.partial(jax.jit, static_argnames="implementation")
def both_ways(weights, values, packing, d_totals, implementation="cuda"):
    total = functools.partial(rays.accumulate, packing=packing, implementation=implementation)
    totals, pull = jax.vjp(total, weights, values)
    return totals, *pull(d_totals)


def expected(weights, values, starts, counts, d_totals):
    weights, values, d_totals = (np.float64(x) for x in (weights, values, d_totals))
    totals, d_weights, d_values = (np.zeros_like(x) for x in (d_totals, weights, values))
    for ray, (first, count) in enumerate(zip(starts, counts, strict=True)):
        own = slice(first, first + count)
        totals[ray], d_weights[own] = weights[own] @ values[own], values[own] @ d_totals[ray]
        d_values[own] = np.outer(weights[own], d_totals[ray])
    return totals, d_weights, d_values


@pytest.mark.hostile
@pytest.mark.parametrize(
    ("channels", "dtype"),
    [
        *zip(range(1, 9), ["float32", "float16", "bfloat16"] * 3, strict=False),
        *[(9, "float64"), (40, "bfloat16"), (81, "float16"), (260, "float32")],
    ],
)
def test_long_short_and_empty_rays_in_any_order(channels, dtype):
    rng = np.random.default_rng(0)
    counts = np.concatenate([[4001, 1792, 513], rng.integers(0, 4, 300)])
    starts = scattered_runs(rng, counts)
    packing = Packing.from_packed_info(np.stack([starts, counts], 1))
    samples = packed_samples(rng, starts, counts, (starts + counts).max() + 603, dtype, channels)
    arrays = samples["weights"], samples["features"]
    (d_totals,) = cast(dtype, rng.normal(size=(len(counts), channels)))
    with precision_of(dtype):
        found = both_ways(*arrays, packing, d_totals)
    for got, want in zip(found, expected(*arrays, starts, counts, d_totals), strict=True):
        assert_close(got, want, TOLERANCE[dtype])


@pytest.mark.hostile
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((301, 1, 12), "float32"),
        ((1001, 3, 5), "float32"),
        ((3, 67, 771), "float32"),
        ((37, 13, 33), "bfloat16"),
        ((5, 701, 24), "float16"),
        ((3, 67, 515), "float32"),
        ((3, 1001, 8), "float32"),
        ((2, 2500, 11), "float64"),
    ],
)
def test_dense_rays(shape, dtype):
    rng, (count, length, channels) = np.random.default_rng(1), shape
    weights, values, d_totals = cast(
        dtype, *(rng.normal(size=s) for s in (shape[:2], shape, shape[::2]))
    )
    with precision_of(dtype):
        found = both_ways(weights, values, None, d_totals)
    runs = np.arange(count) * length, np.full(count, length)
    wanted = expected(weights.ravel(), values.reshape(-1, channels), *runs, d_totals)
    assert_close(
        found, [y.reshape(x.shape) for x, y in zip(found, wanted, strict=True)], TOLERANCE[dtype]
    )


@pytest.mark.hostile
def test_a_packing_of_garbage_does_not_stray():
    rng, ones = np.random.default_rng(0), np.ones((9001, 12), np.float32)
    for limit in (10, 10_000, 2**31):
        packing = Packing(*rng.integers(-limit // 8, limit, (3, 300), np.int32))
        totals, d_weights, _ = both_ways(ones[:, 0], ones, packing, ones[:300])
        assert ((totals >= 0) & (totals <= 9001)).all()
        assert np.isin(d_weights, [0, 12]).all()


def test_a_zero_cotangent_hides_an_infinite_value():
    values, d_totals = np.ones((2, 3, 8), np.float32), np.ones((2, 8), np.float32)
    values[0, 1, 5], d_totals[0, 5] = np.inf, 0
    _, d_weights, _ = both_ways(values[..., 0], values, None, d_totals)
    assert d_weights.tolist() == [[7, 7, 7], [8, 8, 8]]


def test_random_batches_of_renders(seed):
    rng, dtype = start(seed)
    size, count, channels = (int(2 ** rng.uniform(*span)) for span in [(3, 12), (0, 8), (3, 8)])

    def draw():
        counts = rng.multinomial(size - size // 7, rng.dirichlet(np.full(count, 0.3)), 2)
        return *cast(dtype, rng.random((2, size)), rng.random((2, size, channels))), counts

    def run(sigmas, colors, counts, implementation):
        def one(sigmas, colors, counts):
            packing = Packing.from_counts(counts)
            return rays.render(sigmas, colors, 0.05, 1.0, packing, implementation=implementation)[0]

        color, pull = jax.vjp(lambda *x: jax.vmap(one)(*x, counts), sigmas, colors)
        return color, pull(color)

    with precision_of(dtype):
        assert_paths_agree(run, draw, 4 * TOLERANCE[dtype])


@pytest.mark.large
@pytest.mark.parametrize("channels", [512, 515])
def test_values_past_2_to_the_31_elements(channels):
    count, length = 2**17 + 3, 32

    @jax.jit
    def right(scale):
        values = jnp.broadcast_to(jnp.repeat(scale, length)[:, None], (count * length, channels))
        packing = Packing.from_counts(jnp.full(count, length))
        totals, _, d_values = both_ways(
            jnp.ones_like(values[:, 0]), values, packing, values[::length]
        )
        return (totals == length * scale[:, None]).all() & (d_values == values).all()

    assert right((np.arange(count) % 7).astype(np.float16))
