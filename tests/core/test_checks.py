"""The rules that every op shares: indices, sizes and the report of lost data."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify
from jax.sharding import PartitionSpec as P

from jax_ext import rays, scatter
from jax_ext._core import checks, faults
from tests.support import TOLERANCE, assert_close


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
    faults.overflow("op", "rows", jnp.asarray(dropped), 10, on_overflow)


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


def overflowing(x):
    """Its result does not depend on the count, so dead code elimination must spare the report."""
    report((x > 0).astype(int).sum())
    return jnp.sin(x).sum()


def on_two_devices(fn):
    mesh = jax.make_mesh(
        (2,), ("x",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:2]
    )
    return jax.shard_map(lambda x: fn(x)[None], mesh=mesh, in_specs=P("x"), out_specs=P("x"))


@pytest.mark.parametrize(
    "program",
    [
        jax.grad(jax.jit(overflowing)),
        jax.grad(jax.checkpoint(overflowing)),
        jax.grad(lambda x: jax.lax.map(overflowing, x).sum()),
        jax.grad(lambda x: jax.lax.map(jax.jit(jax.checkpoint(overflowing)), x).sum()),
        jax.jacfwd(jax.jit(overflowing)),
        jax.grad(lambda x: jax.lax.cond(x[0] < 0, overflowing, jnp.sum, x)),
        lambda x: jax.lax.while_loop(lambda y: y < 9, lambda y: y + 9 + overflowing(x), 0.0),
        on_two_devices(overflowing),
    ],
)
def test_the_report_has_no_effect_yet_checkify_finds_it(program):
    fitting, too_many = np.float32([-1, -1]), np.float32([-1, 1])
    assert not jax.make_jaxpr(program)(too_many).effects
    checked = jax.jit(checkify.checkify(program))
    assert checked(fitting)[0].get() is None
    assert "capacity=11 is needed" in checked(too_many)[0].get()


@pytest.mark.parametrize("transform", [jax.vmap, jax.grad, lambda f: jax.vmap(jax.grad(f))])
def test_overflow_warns_under_transformations_outside_jit(transform):
    with pytest.warns(RuntimeWarning, match="capacity=11 is needed") as caught:
        transform(overflowing)(jnp.array([-1.0, 1.0]))
    assert [warning.filename for warning in caught] == [__file__]


def test_bad_data_is_refused_under_vmap_outside_jit():
    with pytest.raises(ValueError, match="a start or count is negative"):
        jax.vmap(rays.Packing.from_counts)(jnp.array([[1, 2], [1, -2]]))


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", False),
        ("--xla_gpu_deterministic_ops", True),
        ("--other=1 --xla_gpu_deterministic_ops=True", True),
        ("--xla_gpu_exclude_nondeterministic_ops=1", True),
        ("--xla_gpu_deterministic_ops=true --xla_gpu_deterministic_ops=false", False),
    ],
)
def test_xla_flags_turn_determinism_on(flags, expected, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", flags)
    assert checks.deterministic("op", False) is expected
    assert checks.deterministic("op", True)


def test_assert_close_notices_one_unwritten_row():
    expected = np.random.default_rng(0).normal(size=(100_000, 4))
    rounded = expected.astype(jnp.bfloat16)
    assert_close(rounded, expected, TOLERANCE["bfloat16"])
    rounded[77] = 0
    with pytest.raises(AssertionError, match="Mismatched elements"):
        assert_close(rounded, expected, TOLERANCE["bfloat16"])
