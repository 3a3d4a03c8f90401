"""Products, standard deviations and log-softmax where the obvious formulas fail."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from jax_ext import scatter
from tests.support import assert_close, both_paths, every_path

IDS = np.array([0, 1, 0, 2, 0, 1, -1, 0])
both_strategies = pytest.mark.parametrize("deterministic", [False, True])


@functools.cache
def derivatives_of_products(implementation):
    total = lambda x: scatter.segment_prod(x, IDS, 4, implementation=implementation).sum()
    return jax.jit(lambda x: (jax.grad(total)(x), jax.hessian(total)(x)))


@every_path
@given(data=arrays(np.float32, 8, elements=st.sampled_from([0, 0, -2, 0.5, 3]), fill=st.nothing()))
def test_derivatives_of_a_product_at_zeros(implementation, data):
    def without(*rows):
        shared = len(set(rows)) == len(rows) and all(IDS[i] == IDS[rows[0]] >= 0 for i in rows)
        return shared * np.prod(np.delete(np.where(IDS[rows[0]] == IDS, data, 1), rows))

    first = np.array([without(i) for i in range(8)])
    second = np.array([[without(i, j) for i in range(8)] for j in range(8)])
    assert_close(derivatives_of_products(implementation)(data), [first, second], floor=1)


@both_paths
def test_a_product_is_rounded_once(implementation):
    data = np.float16([1000, 1000, 0.001])
    found = scatter.segment_prod(data, [0, 0, 0], implementation=implementation)
    assert found.tolist() == [np.float16(np.prod(np.float64(data)))]


@both_paths
@both_strategies
def test_a_large_mean_costs_no_digits(implementation, deterministic):
    rng = np.random.default_rng(0)
    data, ids = np.float32(1e6 + rng.normal(size=3000)), rng.integers(0, 3, 3000)
    found = scatter.segment_std(
        data, ids, ddof=1, deterministic=deterministic, implementation=implementation
    )
    assert_close(found, np.array([np.float64(data[ids == k]).std(ddof=1) for k in range(3)]))


@both_paths
@both_strategies
def test_equal_values_and_too_few_give_zero(implementation, deterministic):
    ids = np.repeat(np.arange(40), np.arange(40))  # segment k has k rows
    data = np.float32(np.random.default_rng(0).normal(size=40))[ids]
    data[ids == 2] = 1, 2
    options = dict(ddof=2, deterministic=deterministic, implementation=implementation)
    found, pull = jax.vjp(jax.jit(lambda x: scatter.segment_std(x, ids, **options)), data)
    assert not found.any()
    assert not pull(jnp.ones(40))[0].any()


@both_paths
def test_log_softmax_of_large_and_masked_values(implementation):
    data, ids = jnp.array([1e6, 1e6 + 1, -np.inf, -np.inf, 0, -200]), [0, 0, 0, 1, 2, 2]
    logs = lambda x: scatter.segment_log_softmax(x, ids, implementation=implementation)
    found, pull = jax.vjp(jax.jit(logs), data)
    low = 1 / (1 + np.e)
    assert_close(found[:4], np.array([np.log(low), np.log(1 - low), -np.inf, -np.inf]))
    assert found[4:].tolist() == [0, -200]
    assert_close(
        pull(jnp.array([1.0, 0, 0, 0, 0, 1]))[0], np.array([1 - low, low - 1, 0, 0, -1, 1])
    )
