"""Gather and spread: inputs that broke other libraries, edge cases and properties."""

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
from tests.support import assert_close, both_paths, every_path

spreads = pytest.mark.parametrize("op", [scatter.spread, scatter.spread_add])
indices = st.one_of(st.integers(-3, 9), st.sampled_from([-(2**31), 2**31 - 2, 2**31 - 1]))


@every_path
def test_gradient_of_one_row_gathered_many_times(implementation):
    read = lambda x: scatter.gather(x, np.zeros(12500, int), implementation=implementation)
    rows, pull = jax.vjp(read, jnp.ones((2, 1), jnp.float16))
    assert pull(jnp.full_like(rows, 0.01))[0].tolist() == [[125], [0]]


@both_paths
def test_niutensor_cases(implementation):
    source, collection = [[0, 0, 2], [2, 1, 3], [2, 2, 4]], [[0, -1], [2, 1], [2, 0]]
    options = dict(implementation=implementation)
    added = scatter.spread_add(source, collection, [0, 2], [1, 0], axis=1, **options)
    assert added.tolist() == [[-1, 0, 2], [3, 1, 5], [2, 2, 6]]
    written = scatter.spread(jnp.zeros(4), [0, -1, 2], [0, 2], [0, 1], run_length=2, **options)
    assert written.tolist() == [0, -1, -1, 2]


@functools.partial(jax.jit, static_argnums=0)
def copy_all(implementation, source, collection, targets, origins):
    options = dict(axis=1, implementation=implementation)
    return scatter.gather(source, targets, **options), [
        op(source, collection, targets, picks, run_length=3, **options)
        for op in (scatter.spread, scatter.spread_add)
        for picks in (origins, None)
    ]


@both_paths
@given(arrays(np.int32, (2, 3), elements=indices), arrays(np.int32, (2, 3), elements=indices))
def test_overlapping_runs_and_bad_indices(implementation, targets, origins):
    source, collection = np.arange(48).reshape(2, 8, 3), -np.arange(108).reshape(2, 18, 3)
    expected = [
        oracles.spread(source, collection, targets, picks, 1, 3, add)
        for add in (False, True)
        for picks in (origins, None)
    ]
    found = copy_all(implementation, source, collection, targets, origins)
    assert_close(found, (oracles.gather(source, targets, 1), expected))


@both_paths
def test_spread_add_undoes_the_shape_of_gather(implementation):
    ids, source = np.array([[0, 2], [2, 5]]), np.arange(6.0).reshape(3, 2)
    rows = scatter.gather(source, ids, implementation=implementation)
    found = scatter.spread_add(source, rows, ids, implementation=implementation)
    assert_close(found, source * [[2], [1], [3]])


@every_path
def test_spread_add_rounds_half_precision_once(implementation):
    source, ones = jnp.array([1, 1024], jnp.bfloat16), jnp.ones(1024, jnp.bfloat16)
    found = scatter.spread_add(source, ones, np.ones(1024, int), implementation=implementation)
    assert found.tolist() == [1, 2048]


@both_paths
def test_booleans_scalar_indices_and_promotion(implementation):
    options = dict(implementation=implementation)
    assert scatter.gather([False, True], 1, **options).tolist() is True
    assert scatter.spread([False, False], True, 1, **options).tolist() == [False, True]
    assert scatter.spread([1, 2], [0.5], [0], **options).tolist() == [0.5, 2]


@both_paths
@spreads
def test_gradient_of_either_array_alone(implementation, op):
    weigh = lambda *x: op(*x, [1, 1, 5], implementation=implementation) @ jnp.array([2.0, 3.0])
    d_source, d_rows = (jax.jit(jax.grad(weigh, k))(jnp.ones(2), jnp.ones(3)) for k in (0, 1))
    adds = op is scatter.spread_add
    assert (d_source.tolist(), d_rows.tolist()) == ([2, 3 * adds], [3 * adds, 3, 0])


@both_paths
@spreads
def test_a_donated_source_is_updated_in_place(implementation, op):
    table, rows = jax.ShapeDtypeStruct((2**16, 64), "f4"), jnp.ones((3, 64))
    update = jax.jit(functools.partial(op, implementation=implementation), donate_argnums=0)
    memory = update.lower(table, rows, jnp.arange(3)).compile().memory_analysis()
    assert memory.alias_size_in_bytes == 2**24
    assert memory.temp_size_in_bytes < 2**18


def test_a_short_collection_is_refused():
    with pytest.raises(ValueError, match=r"spread: collection has shape \(3,\).*need 4 elements"):
        scatter.spread(jnp.zeros(5), jnp.ones(3), [0, 2], run_length=2)


@pytest.mark.parametrize("op", [scatter.spread, scatter.spread_add])
def test_a_huge_run_length_allocates_nothing(op):
    source, collection, starts = jnp.zeros(4), jnp.arange(1.0, 4.0), jnp.arange(2**10) + 2
    with pytest.raises(ValueError, match=f"run_length need {2**40} elements"):
        op(source, collection, starts, run_length=2**30)
    assert op(source, collection, starts, starts - 2, run_length=2**30)[2] == 1


@both_paths
def test_a_promise_of_unique_indices_changes_no_result(implementation):
    source, rows, ids = np.arange(12.0).reshape(6, 2), -np.arange(8.0).reshape(4, 2), [5, -1, 0, 6]
    options = dict(unique_indices=True, implementation=implementation)
    found, pull = jax.vjp(lambda *x: scatter.spread(*x, ids, **options), source, rows)
    assert_close(found, oracles.spread(source, rows, ids), 0)
    d_source, d_rows = pull(jnp.ones((6, 2)))
    assert d_source[:, 0].tolist() == [0, 1, 1, 1, 1, 0]
    assert d_rows[:, 0].tolist() == [1, 0, 1, 0]
