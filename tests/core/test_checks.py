"""The rules that every op shares: indices, sizes and the report of lost data."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

from jax_ext import scatter
from jax_ext._core import checks


@pytest.mark.parametrize("dtype", ["int64", "uint64", "uint32"])
def test_wide_indices_saturate_instead_of_wrapping(dtype):
    values = np.array([5, np.iinfo(dtype).max, np.iinfo(dtype).max // 2 + 6], dtype)
    assert checks.indices("op", "ids", values).tolist() == [5, 2**31 - 1, 2**31 - 1]
    with jax.enable_x64():
        traced = jax.jit(lambda x: checks.indices("op", "ids", x))(values)
    assert traced.tolist() == [5, 2**31 - 1, 2**31 - 1]


def test_a_vmap_batch_counts_towards_the_longest_axis():
    tables = jax.ShapeDtypeStruct((4, 2**29), jnp.float32)
    ids = jax.ShapeDtypeStruct((4, 3), jnp.int32)
    with pytest.raises(ValueError, match=r"gather: .* 2147483648 elements, counting any batch"):
        jax.eval_shape(jax.vmap(scatter.gather), tables, ids)


def report(dropped, on_overflow="warn"):
    checks.overflow("op", "rows", jnp.asarray(dropped), 10, on_overflow)


def test_overflow_warns_at_the_caller_with_the_capacity_needed():
    with pytest.warns(RuntimeWarning, match="op: 3 rows .* capacity=13 is needed") as caught:
        report(3)
    assert caught[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        report(0)
        report(3, "ignore")


def test_overflow_is_an_error_under_checkify():
    checked = checkify.checkify(jax.jit(jax.vmap(report)))
    assert checked(jnp.array([0, 0]))[0].get() is None
    assert "capacity=13 is needed" in checked(jnp.array([0, 3]))[0].get()
