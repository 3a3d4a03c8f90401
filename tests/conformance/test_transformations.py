"""Every op under vmap, scan, checkpoint and higher derivatives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.conformance.entry import entries, one_by_one, score, stack
from tests.support import CUDA, THOROUGH_JNP, assert_close, both_paths, precision_of

RECORDED = "FUSION,CUBLAS,CUSTOM_CALL,WHILE"


@pytest.mark.sampled
@both_paths
@entries()
def test_nested_vmap(entry, implementation):
    examples = [entry.draw(seed) for seed in range(6)]
    inputs = jax.tree.map(
        lambda x: np.moveaxis(x.reshape(2, 3, *x.shape[1:]), 0, -1), stack(examples)
    )
    results = jax.jit(jax.vmap(jax.vmap(entry.function(implementation)), -1))(inputs)
    flat = [np.asarray(y).reshape(6, *y.shape[2:]) for y in results]
    assert_close(flat, stack([entry.expected(x) for x in examples]), entry.tolerance())


@pytest.mark.sampled
@pytest.mark.parametrize("implementation", [None, THOROUGH_JNP, CUDA])
@entries()
def test_grad_of_partly_unbatched_vmap(entry, implementation):
    _, inputs, axes = entry.draw_batch()
    mapped = jax.vmap(entry.function(implementation), (axes,))
    found = jax.jit(entry.with_gradients(mapped))(inputs)
    assert_close(found, one_by_one(entry), 2 * entry.tolerance())


@pytest.mark.sampled
@both_paths
@entries()
def test_scan_and_checkpoint(entry, implementation):
    _, inputs, _ = entry.draw_batch()
    step = jax.checkpoint(entry.function(implementation))

    def scanned(inputs):
        common = {name: inputs[name] for name in entry.shared}
        rest = {name: x for name, x in inputs.items() if name not in common}
        return jax.lax.scan(lambda _, x: (None, step(x | common)), None, rest)[1]

    # On a GPU, record even the shortest program as a CUDA graph; later runs replay it.
    graphs = {"xla_gpu_graph_min_graph_size": 1, "xla_gpu_enable_command_buffer": RECORDED}
    options = graphs if jax.default_backend() == "gpu" else None
    run = jax.jit(entry.with_gradients(scanned), compiler_options=options)
    expected = one_by_one(entry)
    for _ in range(3):
        assert_close(run(inputs), expected, 2 * entry.tolerance())


def _along(entry, inputs, direction, step):
    return inputs | {name: inputs[name] + step * direction[name] for name in entry.wrt}


def _direction(entry, inputs):
    rng = np.random.default_rng(5)
    return {name: rng.standard_normal(inputs[name].shape) for name in entry.wrt}


@pytest.mark.sampled
@both_paths
@entries(lambda entry: entry.wrt and "float64" in entry.dtypes)
def test_grad_of_grad(entry, implementation):
    inputs, fn = entry.draw(3, "float64"), entry.function(implementation)
    direction = _direction(entry, inputs)

    def slope(moving, inputs):
        # Squaring makes the cotangents depend on the inputs, even for a linear op.
        gradients = jax.grad(lambda m: score(fn(inputs | m), jnp) ** 2)(moving)
        return sum(jnp.vdot(gradients[name], direction[name]) for name in entry.wrt), gradients

    with precision_of("float64"):
        both = jax.jit(jax.grad(slope, has_aux=True))
        at = lambda x: jax.device_get(both({name: x[name] for name in entry.wrt}, x))
        curvature = at(inputs)[0]
        ahead, behind = (at(_along(entry, inputs, direction, h))[1] for h in (1e-7, -1e-7))
    assert_close(curvature, jax.tree.map(lambda a, b: (a - b) / 2e-7, ahead, behind), 1e-5, 1e-2)


@pytest.mark.sampled
@entries(lambda entry: entry.wrt and "float64" in entry.dtypes)
def test_forward_mode_on_the_jnp_path(entry):
    inputs, fn = entry.draw(3, "float64"), entry.function("jnp")
    direction = _direction(entry, inputs)
    scored = lambda step: score(fn(_along(entry, inputs, direction, step)), jnp)
    with precision_of("float64"):
        slope = float(jax.jit(lambda: jax.jvp(scored, (0.0,), (1.0,))[1])())
    ahead, behind = (
        score(entry.expected(_along(entry, inputs, direction, h))) for h in (1e-7, -1e-7)
    )
    assert slope == pytest.approx((ahead - behind) / 2e-7, rel=1e-5, abs=1e-6)
