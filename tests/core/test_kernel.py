"""A `Kernel` refuses names and attributes that would otherwise go wrong in silence."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_ext._core.gradients import Differentiable, define_jvp
from jax_ext._core.kernel import Kernel


def double(**rules):
    shapes = lambda x, **_: {"y": (x.shape, x.dtype), "absent": None}
    return Kernel("double", shapes, lambda x, **_: {"y": 2 * x}, **rules)


def call(kernel, x=None, **keywords):
    operands = dict(x=jnp.ones(3) if x is None else x, left_out=None)
    return kernel(operands, implementation=None, **keywords)["y"]


def test_names_that_this_call_lacks_are_accepted():
    kernel = double(optional=["absent"], carried=["left_out"])
    op = Differentiable(kernel, wrt=["x", "left_out"], saved=["absent"])
    assert jax.grad(lambda x: call(op, x, sizes=(1, 2), scale=0.5, mode="a"))(jnp.ones(())) == 2


@pytest.mark.parametrize(
    ("make", "rule"),
    [
        (lambda: double(tables=["z"]), "tables"),
        (lambda: double(optional=["z"]), "optional"),
        (lambda: double(carried=["z"]), "carried"),
        (lambda: double(aliases={"z": "y"}), "aliases"),
        (lambda: double(aliases={"x": "z"}), "aliases"),
        (lambda: Differentiable(double(), wrt=["z"]), "wrt"),
        (lambda: Differentiable(double(), wrt=["x"], saved=["z"]), "saved"),
    ],
)
def test_a_misspelt_name_is_refused(make, rule):
    with pytest.raises(ValueError, match=f"double: {rule} names 'z'"):
        call(make())


def test_a_misspelt_result_is_refused():
    kernel = double()
    define_jvp(kernel)(lambda sig, operands, results, tangents: {"z": tangents["x"]})
    with pytest.raises(ValueError, match="outputs names 'z'"):
        call(kernel, outputs=["z"])
    with pytest.raises(ValueError, match="JVP rule names 'z'"):
        jax.jvp(lambda x: call(kernel, x), (jnp.ones(3),), (jnp.ones(3),))


def test_one_string_is_not_a_collection_of_names():
    with pytest.raises(TypeError, match="wrt is 'x'"):
        Differentiable(double(), wrt="x")
    with pytest.raises(TypeError, match="tables is 'x'"):
        double(tables="x")


@pytest.mark.parametrize("value", [(0.5, 1.0), [1, 2], ((1, 2),), np.float32(0.5), np.ones(2)])
def test_an_attribute_that_cannot_reach_the_handler_is_refused(value):
    with pytest.raises(TypeError, match="double: the attribute scale is"):
        call(double(), scale=value)


def test_an_attribute_cannot_shadow_another_name():
    with pytest.raises(ValueError, match="cannot be named 'inputs'"):
        call(double(), inputs=1)
