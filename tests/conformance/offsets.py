"""Hands every kernel its operands and results at odd offsets in larger buffers.

From jax 0.11, XLA passes a slice to a custom call in place, and lets the call write straight into
one. It does so only for some sizes, and a user's slice reaches only some operands, so the tests
reroute each custom call through cuda/common/at_offsets.cc. `pytest --offsets` does it for them all.
"""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import mlir

MARGIN = 16  # elements after each view
FILLER = 1  # around each result; the kernel must leave it alone


def _call(target, types, offset_of, attrs, *operands):
    names = [f"input {name}" for name in attrs["inputs"].split(",")]
    names += [f"output {name}" for name in attrs["outputs"].split(",")]
    views, buffers = {}, []
    lead = (1,) * int(attrs["batch_ndim"] + attrs["row_ndim"])
    blanks = [jnp.full(t.shape, FILLER, t.dtype) for t in types]
    for place, (name, x) in enumerate(zip(names, [*operands, *blanks], strict=True)):
        offset = 0 if name == "output workspace" else offset_of(place)
        views[name] = np.array([offset, *x.shape], np.int64)
        padded = jnp.pad(x.ravel(), (offset, MARGIN), constant_values=x.dtype.type(FILLER))
        buffers.append(padded.reshape(*lead, -1))

    # The results' buffers are passed in too, after the operands, so that they start filled.
    first = len(operands)
    written = jax.ffi.ffi_call(
        "jax_ext_at_offsets",
        [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in buffers[first:]],
        input_output_aliases={first + k: k for k in range(len(types))},
    )(*buffers, target=target, **attrs, **views)

    results = []
    for name, buffer, t in zip(names[first:], written, types, strict=True):
        offset = int(views[name][0])
        before, found, after = jnp.split(buffer.ravel(), (offset, offset + t.size))
        around = jnp.concatenate([before, after])
        # A stray write spoils the result.
        intact = (around == t.dtype.type(FILLER)).all()
        results.append(jnp.where(intact, found, jnp.zeros_like(found)).reshape(t.shape))
    return results


@contextlib.contextmanager
def at_offsets(offset_of=lambda place: 1):
    """Offsets each buffer of a call by `offset_of(place)` elements. Operands come first."""

    def ffi_lowering(target, **_):
        def rule(ctx, *values, **attrs):
            call = lambda *operands: _call(target, ctx.avals_out, offset_of, attrs, *operands)
            return mlir.lower_fun(call)(ctx, *values)

        return rule

    jax.clear_caches()
    try:
        with mock.patch.object(jax.ffi, "ffi_lowering", ffi_lowering):
            yield
    finally:
        jax.clear_caches()
