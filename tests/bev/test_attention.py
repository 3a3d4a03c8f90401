"""Deformable attention: conventions, hard inputs, and every branch of its kernels."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import map_coordinates

from jax_ext import bev
from tests.bev import attention_oracle as oracle
from tests.support import (
    TOLERANCE,
    assert_close,
    both_paths,
    cast,
    precision_of,
)

LEVELS = ((5, 7), (1, 3), (2, 1))


@functools.partial(jax.jit, static_argnames=["levels", "deterministic", "implementation"])
def with_gradients(value, locations, weights, d_out, levels=LEVELS, **options):
    attend = lambda value, *rest: bev.deformable_attention(value, levels, *rest, **options)
    out, pull = jax.vjp(attend, value, locations, weights)
    return out, *pull(d_out)


def draw(rng, levels, *sizes, dtype="float32"):
    value, locations, weights = oracle.draw(rng, levels, *sizes)
    d_out = rng.normal(size=(*weights.shape[:3], value.shape[3]))
    value, weights, d_out = cast(dtype, value, weights, d_out)
    return value, locations.astype("f8" if dtype == "float64" else "f4"), weights, d_out


def assert_right(value, locations, weights, d_out, levels=LEVELS, tolerance=1e-5, **options):
    found = with_gradients(value, locations, weights, d_out, levels, **options)
    out = oracle.attend(value, levels, locations, weights)
    gradients = oracle.gradients(value, levels, locations, weights, d_out)
    assert_close(found, (out, *gradients), tolerance)


@both_paths
@given(st.integers(0, 2**32))
def test_one_sample_is_scipys_bilinear_interpolation(implementation, case):
    rng = np.random.default_rng(case)
    image, at = rng.normal(size=(4, 6)), rng.uniform(-0.3, 1.3, (50, 2))
    arrays = cast("f4", image.reshape(1, 24, 1, 1), at.reshape(1, 50, 1, 1, 1, 2))
    ones = np.ones((1, 50, 1, 1, 1), "f4")
    found = bev.deformable_attention(
        arrays[0], [(4, 6)], arrays[1], ones, implementation=implementation
    )
    expected = map_coordinates(image, (at[:, ::-1] * (4, 6) - 0.5).T, order=1, mode="grid-constant")
    assert_close(found.ravel(), expected)


@both_paths
def test_a_batch_of_96(implementation):
    assert_right(
        *draw(np.random.default_rng(0), LEVELS, 96, 2, 1, 1, 4), implementation=implementation
    )


@pytest.mark.hostile
@both_paths
def test_wild_locations_read_nothing_and_nan_stays_in_its_samples(implementation):
    value, locations, weights, d_out = draw(np.random.default_rng(1), LEVELS, 1, 9, 2, 2, 4)
    for query, wild in enumerate([np.nan, np.inf, -np.inf, 3e38, -1e10, 2.0**31]):
        locations[0, query, ..., query % 2], weights[0, query] = wild, np.nan
    d_out[0, 0] = value[0, 0, 0] = value[0, -1, 1] = np.nan
    assert_right(value, locations, weights, d_out, implementation=implementation)


def test_half_precision_values_keep_their_dtype_beside_float32_locations():
    arrays = draw(np.random.default_rng(2), LEVELS, 1, 2, 1, 1, 4, dtype="bfloat16")
    found = jax.eval_shape(with_gradients, *arrays)
    assert [x.dtype.name for x in found] == ["bfloat16", "bfloat16", "float32", "bfloat16"]


def test_the_fallback_stores_no_sampled_values():
    levels, taps = ((40, 50), (20, 25)), (2, 3000, 8, 2, 32)
    shapes = (2, 2500, 8, 32), (*taps, 2), taps, (2, 3000, 8, 32)
    arrays = [jax.ShapeDtypeStruct(shape, "float32") for shape in shapes]
    memory = with_gradients.lower(*arrays, levels).compile().memory_analysis()
    sampled_bytes = np.prod(taps) * 32 * 4
    assert memory.temp_size_in_bytes < sampled_bytes / 3


@pytest.mark.parametrize(
    ("levels", "error", "pattern"),
    [
        ((2, 2), ValueError, r"level_shapes is \(2, 2\), but must be \(\(h, w\), ...\)"),
        (((2, 2.0),), TypeError, "a size in level_shapes is 2.0"),
        (((2, 0),), ValueError, "a size in level_shapes is 0"),
        (((1, 1),) * 33, ValueError, "the number of levels is 33"),
    ],
)
def test_bad_levels_are_named(levels, error, pattern):
    value, locations, weights, _ = draw(np.random.default_rng(0), [(2, 2)], 1, 1, 1, 1, 1)
    with pytest.raises(error, match=pattern):
        bev.deformable_attention(value, levels, locations, weights)


def test_levels_may_be_an_array():
    value, locations, weights, _ = draw(np.random.default_rng(0), LEVELS, 1, 2, 1, 1, 1)
    for levels in (np.array(LEVELS), jnp.array(LEVELS)):
        found = bev.deformable_attention(value, levels, locations, weights)
        assert_close(found, oracle.attend(value, LEVELS, locations, weights))


@pytest.mark.gpu
@pytest.mark.hostile
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(
    ("dtype", "channels"),
    [("float32", 32), ("float32", 37), ("bfloat16", 44), ("float16", 3), ("float64", 33)],
)
def test_ragged_sizes(dtype, channels, deterministic):
    levels = ((97, 101), (3, 2), (1, 1))  # more pixels than a block's sort has buckets
    arrays = draw(np.random.default_rng(3), levels, 2, 131, 2, 3, channels, dtype=dtype)
    options = dict(deterministic=deterministic, implementation="cuda")
    with precision_of(dtype):
        assert_right(*arrays, levels, 2 * TOLERANCE[dtype], **options)


@pytest.mark.gpu
@pytest.mark.parametrize("copies", [9, 280])
def test_enough_queries_for_larger_blocks(copies):
    """Small calls are divided among more blocks. Copies of one must agree with it."""
    arrays = draw(np.random.default_rng(4), LEVELS, 1, 131, 2, 7, 12)
    assert_right(*arrays, implementation="cuda")
    repeat = lambda arrays: [np.repeat(x, copies, 0) for x in arrays]
    found = with_gradients(*repeat(arrays), implementation="cuda")
    assert_close(found, repeat(with_gradients(*arrays, implementation="cuda")))


@pytest.mark.gpu
@pytest.mark.hostile
def test_every_sample_on_the_same_pixels():
    value, locations, weights, d_out = draw(np.random.default_rng(4), [(4, 4)], 1, 128, 1, 8, 8)
    assert_right(value, locations * 0 + 0.4, weights, d_out, ((4, 4),), implementation="cuda")


@pytest.mark.gpu
@pytest.mark.hostile
@pytest.mark.parametrize("wanted", [0, 1, 2])
def test_one_gradient_alone(wanted):
    *arrays, d_out = draw(np.random.default_rng(5), LEVELS, 1, 5, 2, 2, 4)
    attend = lambda v, *x: bev.deformable_attention(v, LEVELS, *x, implementation="cuda")
    found = jax.jit(jax.grad(lambda *x: (attend(*x) * d_out).sum(), wanted))(*arrays)
    assert_close(found, oracle.gradients(arrays[0], LEVELS, *arrays[1:], d_out)[wanted])


@pytest.mark.gpu
def test_deterministic_gives_the_same_bits():
    arrays = draw(np.random.default_rng(6), LEVELS, 2, 500, 2, 4, 16)
    run = lambda: with_gradients(*arrays, deterministic=True, implementation="cuda")
    assert len({b"".join(np.asarray(x).tobytes() for x in run()) for _ in range(10)}) == 1


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.parametrize("deterministic", [False, True])
def test_values_of_more_than_4_gib(deterministic):
    levels = ((2048, 2048), (2, 2))
    value = jnp.zeros((2, 2048**2 + 4, 8, 36)).at[1, -1].set(1)
    locations, weights = jnp.full((2, 3, 8, 2, 1, 2), 0.75), jnp.ones((2, 3, 8, 2, 1))
    options = dict(deterministic=deterministic, implementation="cuda")
    d_out = jnp.ones((2, 3, 8, 36))
    out, d_value, _, d_weights = with_gradients(value, locations, weights, d_out, levels, **options)
    assert value.size > 2**31
    assert (out[0] == 0).all() and (out[1] == 1).all() and (d_weights[1, :, :, 1] == 36).all()
    assert (d_value[:, -1] == 3).all() and d_value.sum() == 2 * d_out.size
