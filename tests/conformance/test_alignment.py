"""Buffers that start anywhere: slices of operands, and results written into slices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_ext import rays, scatter
from tests.conformance.entry import all_entries, entries
from tests.conformance.offsets import at_offsets
from tests.conformance.test_values import assert_gradients
from tests.support import assert_close, both_paths, cuda_text, needs_kernels, precision_of


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("entry", "dtype"),
    [
        pytest.param(entry, dtype, id=f"{family}.{entry.name}-{dtype}")
        for family, entry in all_entries()
        for dtype in entry.dtypes
        if entry.kernels
    ],
)
def test_every_buffer_at_an_odd_offset(entry, dtype):
    inputs = entry.draw(1, dtype)
    with at_offsets(lambda place: 1 + place % 4 * 2), precision_of(dtype):
        results, gradients = jax.jit(entry.with_gradients(entry.function("cuda")))(inputs)
    assert_close(results, entry.expected(inputs), entry.tolerance(dtype))
    assert_gradients(entry, inputs, gradients, entry.tolerance(dtype))


@needs_kernels
@entries(lambda entry: entry.kernels)
def test_that_check_reroutes_every_custom_call(entry):
    with at_offsets():
        text = cuda_text(entry.with_gradients(entry.function("cuda")), entry.draw())
    assert text.count("custom_call @jax_ext_") == text.count("custom_call @jax_ext_at_offsets")
    assert all(f'target = "jax_ext_{kernel}"' in text for kernel in entry.kernels)


# XLA passes a slice in place if it holds a multiple of 256 bytes, as all of these do.
SIZE = 8192
IDS = np.arange(SIZE // 8) % 64


def rendered(e, **path):
    return rays.render(e, jnp.ones((SIZE, 3), e.dtype), 0.01, e, **path).weights


def summed(x, **path):
    return scatter.segment_sum(x.reshape(-1, 8), IDS, 64, deterministic=True, **path).ravel()


def encoded(table, **path):
    positions = jnp.linspace(0, 1, 3 * 64, dtype=jnp.float32).reshape(-1, 3)
    found = rays.hash_encode(table.reshape(2, -1, 2), positions, (4, 32), **path)
    return found.ravel().astype(table.dtype)


@both_paths
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("op", [rays.cumsum, rendered, summed, encoded])
def test_slices_as_xla_passes_them(op, dtype, implementation):
    x = np.random.default_rng(0).random(SIZE + 4).astype(jnp.dtype(dtype))
    run = lambda x: op(x, implementation=implementation)
    whole = jax.jit(run)

    @jax.jit
    def sliced(x, y):
        into_slice = lax.dynamic_update_slice(x, run(y), (3,))
        _, looped = lax.scan(
            lambda _, start: (None, run(lax.dynamic_slice(x, (start,), (SIZE,)))),
            None,
            jnp.arange(4),
        )
        return run(x[1 : SIZE + 1]), into_slice, looped

    expected = np.stack([whole(x[start : start + SIZE]) for start in range(4)])
    written = x.copy()
    written[3 : 3 + expected.shape[1]] = expected[0]
    tolerance = 1e-5 if dtype == "float32" else 1e-2
    assert_close(sliced(x, x[:SIZE]), (expected[1], written, expected), tolerance)
