"""A call outside `jit` is one cached program, and means the same as the op's body."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify
from jax.sharding import AxisType, Mesh
from jax.sharding import PartitionSpec as P

import jax_ext
from jax_ext import rays, scatter, sparse
from jax_ext._core import checks, faults
from jax_ext._core.operation import operation


@operation("x")
def root(x):
    faults.refuse_if(x < 0, "x is negative")
    return jnp.sqrt(x)


def test_every_public_op_is_an_operation():
    families = [m for m in map(vars(jax_ext).get, jax_ext.__all__) if inspect.ismodule(m)]
    ops = [m for m in families if m is not jax_ext.scenes]  # which reads files
    functions = [f for m in ops for f in vars(m).values() if inspect.isfunction(f)]
    assert len(functions) > 50
    on_the_host = {"hash_rows", "adam", "read_ply", "write_ply"}
    on_training_state = {"densify", "reset_opacities", "perturb", "relocate"}
    plain = {f.__name__ for f in functions if not hasattr(f, "__wrapped__")}
    assert plain == on_the_host | on_training_state


def test_only_new_shapes_and_options_trace_the_body_again():
    traces = []

    @operation("x", "scale")
    def op(x, scale, *, sizes=(1,)):
        traces.append(sizes)
        return x * scale * sum(checks.static_int("op", "sizes", size) for size in sizes)

    assert op(jnp.ones(2), 2.0, sizes=(1, 2)).tolist() == [6, 6]
    assert op(np.ones(2), 3.0, sizes=[1, 2]).tolist() == [9, 9]
    assert op([1.0, 2.0], scale=0.5, sizes=(1, 2)).tolist() == [1.5, 3]
    assert traces == [(1, 2)]
    with pytest.raises(TypeError, match=r"sizes is 2\.0"):
        op(jnp.ones(2), 2.0, sizes=(1, 2.0))


def test_wide_indices_are_dropped_rather_than_wrapped():
    source = jnp.array([1.0, 2.0])
    for indices in ([1, 2**32], np.array([1, 2**32]), np.array([1, 2**32], np.uint64)):
        assert scatter.gather(source, indices).tolist() == [2, 0]


def test_errors_speak_of_the_callers_own_arguments():
    with pytest.raises(TypeError, match="x is a str"):
        rays.cumsum("ones")
    with pytest.raises(TypeError, match="multiple values for argument 'x'"):
        rays.cumsum(jnp.ones(2), x=jnp.ones(2))
    with pytest.raises(TypeError, match="positional arguments"):
        rays.cumsum(jnp.ones(2), None, True)


def test_a_cached_program_reports_each_calls_own_faults():
    for count in (3, 4):
        dense = (np.arange(5) < count).reshape(1, 1, 1, 5, 1)
        with pytest.warns(RuntimeWarning, match=f"capacity={count} is needed") as caught:
            sparse.from_dense(dense, capacity=2)
        assert [warning.filename for warning in caught] == [__file__]
    assert rays.Packing.from_counts([1, 1]).num_rays == 2
    with pytest.raises(ValueError, match="negative"):
        rays.Packing.from_counts([1, -1])


def test_ops_work_with_jit_disabled():
    with jax.disable_jit(), pytest.warns(RuntimeWarning, match="capacity=2 is needed"):
        assert sparse.from_dense(jnp.ones((1, 1, 1, 2, 1)), capacity=1)[2] == 1


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_faults_of_sharded_arguments_are_reported(axis_type):
    mesh = Mesh(jax.devices("cpu")[:2], "x", axis_types=(axis_type,))
    with jax.set_mesh(mesh):
        x = jax.device_put(np.float32([1, 2, 3, -4]), P("x"))
        assert root(x * x).tolist() == [1, 2, 3, 4]
        with pytest.raises(ValueError, match="x is negative"):
            root(x)


def test_a_fault_in_constants_under_jit_is_left_to_checkify():
    program = lambda: root(np.float32([-1]))
    assert "device_put" not in str(jax.make_jaxpr(program)())
    assert "x is negative" in jax.jit(checkify.checkify(program))()[0].get()
