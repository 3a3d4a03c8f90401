"""The segment reductions: inputs that broke other libraries, edge cases and properties."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from jax_ext import scatter
from tests.scatter import oracles
from tests.support import assert_close, both_paths, every_path, precision_of

NAMES = ("sum", "mean", "max", "min", "argmax", "argmin", "logsumexp", "softmax")
NAMES += ("log_softmax", "prod", "std")
INF, NAN = np.inf, np.nan


@functools.partial(jax.jit, static_argnames=("names", "size", "axis", "implementation"))
def reduce_all(data, ids, size, names=NAMES, axis=0, implementation=None):
    options = dict(axis=axis, implementation=implementation)
    return [getattr(scatter, f"segment_{name}")(data, ids, size, **options) for name in names]


@both_paths
def test_max_of_negative_values(implementation):
    data, ids = np.float32([-0.1, -0.2, -0.3]), [0, 1, 0]
    assert_close(scatter.segment_max(data, ids, implementation=implementation), data[:2], 0)
    assert scatter.segment_argmax(data, ids, implementation=implementation).tolist() == [0, 1]


@every_path
def test_logsumexp_of_minus_infinity(implementation):
    reduce = lambda x: scatter.segment_logsumexp(x, [0, 1, 1], implementation=implementation)
    found, pull = jax.vjp(reduce, jnp.array([-INF, -INF, 0]))
    assert found.tolist() == [-INF, 0]
    assert pull(jnp.ones(2))[0].tolist() == [0, 0, 1]


@both_paths
def test_max_of_an_empty_last_axis(implementation):
    found = scatter.segment_max(np.zeros((4, 5, 0)), [], 6, axis=-1, implementation=implementation)
    assert_close(found, np.full((4, 5, 6), -INF))


@every_path
def test_half_precision_sums_in_float32(implementation):
    ones, ids = jnp.ones(4096, jnp.bfloat16), np.zeros(4096, int)
    assert scatter.segment_sum(ones, ids, 1, implementation=implementation).tolist() == [4096]
    large = jnp.full(4096, 60000, jnp.float16)
    assert scatter.segment_mean(large, ids, 1, implementation=implementation).tolist() == [60000]


@both_paths
@given(
    data=arrays(np.float32, (14, 2), elements=st.sampled_from([-INF, INF, NAN, -2, -0.0, 0, 1, 3])),
    ids=arrays(np.int32, 14, elements=st.integers(-1, 7)),
)
def test_ties_nan_and_infinities(implementation, data, ids):
    names = tuple(name for name in NAMES if not name.endswith("softmax"))
    found = reduce_all(data, ids, 7, names, implementation=implementation)
    assert_close(found, [oracles.segment(name, data, ids, 7) for name in names], floor=1)


@both_paths
@given(
    data=arrays(np.float32, (2, 3, 4, 2), elements=st.integers(-40, 40).map(lambda n: n / 4)),
    ids=arrays(np.int32, (3, 4), elements=st.integers(-2, 5)),
)
def test_ids_with_two_axes_in_the_middle(implementation, data, ids):
    found = reduce_all(data, ids, 4, axis=-3, implementation=implementation)
    assert_close(found, [oracles.segment(name, data, ids, 4, 1) for name in NAMES], floor=1)


@both_paths
@pytest.mark.parametrize(("shape", "size"), [((3, 2), 0), ((3, 0), 2)])
def test_no_segments_or_no_columns(implementation, shape, size):
    data, ids = np.ones(shape, np.float32), np.arange(3)
    found = reduce_all(data, ids, size, implementation=implementation)
    assert_close(found, [oracles.segment(name, data, ids, size) for name in NAMES])


@both_paths
@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "uint32", "int64", "uint64"])
def test_integers_over_their_whole_range(implementation, dtype):
    limits, rng = np.iinfo(dtype), np.random.default_rng(0)
    data = rng.integers(limits.min, limits.max, (12, 2), dtype, endpoint=True)
    data[:2] = np.array([[limits.min], [limits.max]], dtype)
    ids = np.r_[0, 1, rng.integers(2, 4, 10)]
    names = ("sum", "prod", "max", "min", "argmax", "argmin")
    with precision_of(dtype):
        found = reduce_all(data, ids, 5, names, implementation=implementation)
    assert [y.dtype for y in found[:4]] == [dtype] * 4
    assert_close(found, [oracles.segment(name, data, ids, 5) for name in names])


@every_path
def test_the_first_of_a_tie_gets_the_gradient(implementation):
    total = lambda x: scatter.segment_min(x, [0, 0, 0, 1, 1], implementation=implementation).sum()
    assert jax.jit(jax.grad(total))(jnp.array([2, 1, 1, NAN, 0])).tolist() == [0, 1, 0, 1, 0]


@both_paths
def test_softmax_of_large_and_masked_values(implementation):
    data, ids = jnp.array([1e6, 1e6 + 1, -INF, -INF, -INF, 5]), [0, 0, 0, 1, 1, 2]
    softmax = lambda x: scatter.segment_softmax(x, ids, implementation=implementation)
    found, pull = jax.vjp(jax.jit(softmax), data)
    low = 1 / (1 + np.e)
    assert_close(found, np.array([low, 1 - low, 0, 0, 0, 1]))
    assert_close(pull(jnp.arange(6.0))[0], low * (1 - low) * np.array([-1, 1, 0, 0, 0, 0]))


@both_paths
@pytest.mark.parametrize("width", [1, 40])
def test_false_hints_do_no_harm(implementation, width):
    rng = np.random.default_rng(0)
    data, ids = rng.normal(size=(50, width)), rng.integers(-1, 6, 50)
    found = scatter.segment_sum(data, ids, 5, True, True, implementation=implementation)
    assert_close(found, oracles.segment("sum", data, ids, 5))


@both_paths
@pytest.mark.parametrize("dtype", ["int64", "uint64"])
def test_wide_ids_are_dropped_not_wrapped(implementation, dtype):
    ids = np.array([2**32 + 1, 1], dtype)
    assert scatter.segment_sum([1.0, 2.0], ids, 2, implementation=implementation).tolist() == [0, 2]


def test_num_segments_defaults_as_in_jax_ops():
    assert scatter.segment_sum([1, 2], [3, -1]).tolist() == [0, 0, 0, 1]
    assert jax.jit(lambda x: scatter.segment_sum(x, np.array([1, 1])))(jnp.ones(2)).shape == (2,)
    with pytest.raises(TypeError, match="segment_sum: num_segments is None"):
        jax.jit(scatter.segment_sum)(jnp.ones(2), jnp.arange(2))


@pytest.mark.parametrize(
    ("call", "exception", "pattern"),
    [
        (lambda: scatter.segment_sum([1], [0], -1), ValueError, "num_segments is -1"),
        (lambda: scatter.segment_sum([1], [0], 2**31), ValueError, "num_segments is 2147483648"),
        (lambda: scatter.segment_max([1], [0], axis=1), ValueError, "segment_max: axis is 1"),
        (lambda: scatter.segment_sum([1j], [0]), TypeError, "data has dtype complex64"),
        (lambda: scatter.segment_mean([1], [0]), TypeError, "segment_mean: data has dtype int32"),
        (lambda: scatter.segment_std([1.0], [0], ddof=-1), ValueError, "segment_std: ddof is -1"),
        (lambda: scatter.segment_sum([1], [0], 1, "yes"), TypeError, "indices_are_sorted is 'yes'"),
    ],
)
def test_bad_arguments_are_named(call, exception, pattern):
    with pytest.raises(exception, match=pattern):
        call()


def test_a_folded_batch_must_fit_int32():
    mapped = jax.vmap(lambda x, ids: scatter.segment_sum(x, ids, 2**30))
    with pytest.raises(ValueError, match=r"fewer than 2\*\*31"):
        jax.eval_shape(mapped, jnp.ones((2, 3)), jnp.ones((2, 3), int))


@every_path
def test_extrema_of_booleans(implementation):
    args, options = ([True, False, False], [0, 0, 1], 3), dict(implementation=implementation)
    assert scatter.segment_max(*args, **options).dtype == bool
    assert scatter.segment_max(*args, **options).tolist() == [True, False, False]
    assert scatter.segment_min(*args, **options).tolist() == [False, False, True]
    assert scatter.segment_argmin(*args, **options).tolist() == [1, 2, -1]


@every_path
@pytest.mark.parametrize(("count", "value"), [(20_000_000, 1.0), (1_000_000, 0.1)])
def test_the_mean_of_one_long_segment(count, value, implementation):
    data, ids = jnp.full(count, value), jnp.zeros(count, int)
    found = scatter.segment_mean(data, ids, 1, implementation=implementation)
    assert found.item() == pytest.approx(value, rel=1e-5)


@pytest.mark.parametrize("implementation", [None, "jnp"])
def test_long_sums_keep_their_digits_under_vmap_and_grad(implementation):
    count, options = 50_000, dict(implementation=implementation)
    data, ids = np.full((2, count), 0.1, np.float32), np.zeros(count, np.int32)

    def sums(x):
        added = [scatter.spread_add(jnp.zeros(n), x, ids, **options)[0] for n in (1, 100 * count)]
        softmax = (
            jnp.exp(scatter.segment_logsumexp(jnp.log(x).at[0].set(0), ids, 1, **options)) - 0.9
        )
        return jnp.stack([scatter.segment_sum(x, ids, 1, **options)[0], *added, softmax[0]])

    with jax.default_device(jax.devices("cpu")[0]):
        found, pull = jax.vjp(jax.jit(jax.vmap(sums)), data)
        (gradient,) = pull(np.ones((2, 4), np.float32))
    assert_close(found, np.full((2, 4), count / 10))
    assert_close(gradient[:, 1:], np.full((2, count - 1), 4.0))
