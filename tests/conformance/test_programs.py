"""Every op inside a user's program: its effects, JAX's settings, export and empty batches.

These trace and lower, so a GPU would tell nothing more.
"""

import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import jax_ext
from tests.conformance.entry import BATCH, entries, one_by_one
from tests.support import assert_close, needs_kernels


def mapped(entry, implementation=None):
    """The op under vmap, and inputs for that."""
    _, inputs, axes = entry.draw_batch()
    return jax.vmap(entry.function(implementation), (axes,)), inputs


def with_symbolic_first_axis(inputs, names):
    (size,) = jax.export.symbolic_shape("b")
    shape = lambda name, x: (size, *x.shape[1:]) if name in names else x.shape
    dtype = lambda x: jax.dtypes.canonicalize_dtype(x.dtype)
    return {name: jax.ShapeDtypeStruct(shape(name, x), dtype(x)) for name, x in inputs.items()}


@entries()
def test_no_effect_turns_off_fast_dispatch(entry):
    assert not jax.make_jaxpr(entry.with_gradients(entry.function(None)))(entry.draw()).effects


@entries(lambda entry: entry.loses)
def test_lost_data_is_an_error_under_checkify(entry):
    fn, inputs = mapped(entry)
    error, _ = jax.jit(checkify.checkify(entry.with_gradients(jax.jit(fn))))(inputs)
    assert re.search(entry.loses, error.get())


@pytest.mark.sampled
@entries(lambda entry: entry.loses)
def test_lost_data_warns_under_vmap_and_grad_outside_jit(entry):
    fn, inputs = mapped(entry)
    with warnings.catch_warnings(record=True, action="always") as caught:
        entry.with_gradients(fn)(inputs)
    assert any(re.search(entry.loses, str(warning.message)) for warning in caught)


@pytest.mark.parametrize("implementation", [None, "jnp"])
@entries()
def test_strict_promotion(entry, implementation):
    _, inputs, axes = entry.draw_batch()
    # Under jit, the rules of derivatives are traced only after the op has returned.
    fn = jax.jit(jax.vmap(entry.function(implementation), (axes,)))

    def both(inputs):
        floats = lambda moving: [
            y for y in fn(inputs | moving) if jnp.issubdtype(y.dtype, np.floating)
        ]
        results, pull = jax.vjp(floats, {name: inputs[name] for name in entry.wrt})
        return fn(inputs), pull(results)

    narrowest = entry.cast(inputs, entry.dtypes[0])
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        lowered = jax.jit(both).lower(narrowest)
    shapes = [y.shape for y in lowered.out_info[0]]
    assert shapes == [(BATCH, *y.shape) for y in entry.expected(entry.draw())]


@entries(lambda entry: entry.kernels)
def test_xla_flag_makes_the_kernels_deterministic(entry, monkeypatch):
    inputs = entry.draw()
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_deterministic_ops=true")
    text = str(jax.make_jaxpr(entry.with_gradients(entry.function("cuda")))(inputs))
    assert "attributes=" in text
    assert "('deterministic', False)" not in text and "('by_columns', True)" not in text


@pytest.mark.sampled
@entries()
def test_vmap_over_nothing(entry):
    fn, inputs = mapped(entry)
    inputs = {name: x if name in entry.shared else x[:0] for name, x in inputs.items()}
    results, gradients = jax.jit(entry.with_gradients(fn))(inputs)
    assert [y.shape for y in results] == [(0, *y.shape) for y in entry.expected(entry.draw())]
    assert_close(gradients, {name: np.zeros_like(inputs[name]) for name in entry.wrt})


@entries(lambda entry: entry.parameters)
def test_a_vmap_builds_one_gradient_for_a_shared_parameter(entry):
    fn, inputs = mapped(entry)
    jaxpr = jax.make_jaxpr(entry.with_gradients(fn))(inputs)
    sizes = {
        np.prod(variable.aval.shape)
        for equation in jaxpr.eqns
        if equation.primitive.name.startswith("jax_ext_")
        for variable in (*equation.invars, *equation.outvars)
        if variable.aval.dtype == np.float32
    }
    for name in entry.parameters:
        assert inputs[name].size in sizes and BATCH * inputs[name].size not in sizes


@pytest.mark.sampled
@pytest.mark.filterwarnings("ignore:.*every size must be static")
@entries()
def test_export_with_a_symbolic_vmap_axis(entry):
    fn, inputs = mapped(entry)
    types = with_symbolic_first_axis(inputs, inputs.keys() - entry.shared)
    exported = jax.export.export(jax.jit(fn), disabled_checks=jax_ext.export_checks())(types)
    found = jax.export.deserialize(exported.serialize()).call(jax.device_put(inputs))
    assert_close(found, one_by_one(entry)[0], entry.tolerance())


@needs_kernels
@entries(lambda entry: entry.kernels)
def test_the_kernels_say_that_they_need_static_sizes(entry):
    fn, inputs = mapped(entry, "cuda")
    types = with_symbolic_first_axis(inputs, inputs.keys() - entry.shared)
    with pytest.raises(ValueError, match=r"symbolic shape .* must be static for the CUDA kernel"):
        jax.export.export(jax.jit(fn), platforms=["cuda"])(types)


@pytest.mark.sampled
@entries()
def test_a_symbolic_first_axis_works_or_is_named(entry):
    inputs = entry.draw()
    lengths = {name: len(x) for name, x in inputs.items()}
    first = next(length for name, length in lengths.items() if name not in entry.parameters)
    names = [n for n, length in lengths.items() if length == first and n not in entry.parameters]
    export = jax.export.export(jax.jit(entry.function(None)), platforms=["cpu"])
    try:
        exported = export(with_symbolic_first_axis(inputs, names))
    except (TypeError, ValueError) as error:
        # The op's own message: it needs a static size, or one that matches another argument.
        assert re.match(r"[\w.]+: .*(must be (a )?static|but must .*\bb\b|shape \(b,)", str(error))
    else:
        assert len(exported.out_avals) == len(entry.expected(inputs))
