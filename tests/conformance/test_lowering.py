"""What every op lowers to for CUDA. None of this needs a GPU."""

import jax
import pytest

import jax_ext
from tests.conformance.entry import entries, stack
from tests.support import cuda_text, custom_calls, needs_kernels

with_kernels = entries(lambda entry: entry.kernels)


@needs_kernels
@with_kernels
def test_one_launch_however_deep_the_vmap(entry):
    fn = entry.function("cuda")
    _, inputs, axes = entry.draw_batch()
    plain = cuda_text(entry.with_gradients(fn), entry.draw())
    nested = jax.vmap(jax.vmap(fn, (axes,)))
    mapped = cuda_text(entry.with_gradients(nested), stack([inputs, inputs]))
    assert set(custom_calls(plain)) == set(entry.kernels)
    assert custom_calls(mapped) == custom_calls(plain)
    assert entry.loops or "stablehlo.while" not in plain + mapped


@with_kernels
def test_jnp_has_no_custom_call(entry):
    assert not custom_calls(cuda_text(entry.function("jnp"), entry.draw()))


@with_kernels
def test_cuda_never_falls_back(entry):
    traced = jax.jit(entry.function("cuda")).trace(entry.draw())
    with pytest.raises(ValueError, match="needs an NVIDIA GPU"):
        traced.lower(lowering_platforms=("cpu",))


@needs_kernels
@with_kernels
def test_export(entry):
    export = jax.export.export(
        jax.jit(entry.function("cuda")), platforms=["cuda"], disabled_checks=jax_ext.export_checks()
    )
    assert custom_calls(export(entry.draw()).mlir_module())
