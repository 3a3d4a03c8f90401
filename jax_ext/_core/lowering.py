"""Lowering a kernel's primitive: to its custom call on CUDA, and to its reference elsewhere."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ext._core import _jax, checks, extension, sharding, workspace
from jax_ext._core.signature import Signature

if TYPE_CHECKING:
    from jax_ext._core.kernel import Kernel


def elsewhere(kernel: Kernel, ctx: Any, *values: Any, sig: Signature) -> Any:
    if sig.implementation == "cuda":
        platforms = ", ".join(_jax.platforms(ctx))
        raise ValueError(
            f'{kernel.name}: implementation="cuda" needs an NVIDIA GPU, but this computation is '
            f"for {platforms}. Pass implementation=None to fall back to jnp there."
        )
    return reference(kernel, ctx, *values, sig=sig)


def on_cuda(kernel: Kernel, ctx: Any, *values: Any, sig: Signature) -> Any:
    if obstacle := extension.obstacle(kernel.target):
        if sig.implementation == "cuda":
            raise RuntimeError(f'{kernel.name}: implementation="cuda" cannot run: {obstacle}')
        _warn_once(f"Running plain jnp on the GPU, which is slower: {obstacle}")
        return reference(kernel, ctx, *values, sig=sig)
    if found := checks.symbolic_shape(dict(zip(sig.inputs, ctx.avals_in, strict=True))):
        reason = f"{found}, but every size must be static for the CUDA kernel"
        if sig.implementation == "cuda":
            raise ValueError(f"{kernel.name}: {reason}")
        _warn_once(f"{kernel.name}: running plain jnp on the GPU, which is slower: {reason}")
        return reference(kernel, ctx, *values, sig=sig)
    if any(aval.size == 0 for aval in (*ctx.avals_in, *ctx.avals_out)):
        return reference(kernel, ctx, *values, sig=sig)
    sizes = kernel.element(sig, ctx.avals_in)
    sizes["batch"] = math.prod(ctx.avals_in[0].shape[: sig.batch_ndim])
    if sig.implementation is None and kernel.worthwhile and not kernel.worthwhile(**sizes):
        return reference(kernel, ctx, *values, sig=sig)
    if (parts := _row_parts(ctx, sig)) > 1:
        split = functools.partial(_in_parts, kernel, sig, parts)
        return _jax.lower_function(sharding.automatically(split, ctx.avals_out))(ctx, *values)
    if kernel.strategy:
        chosen = kernel.strategy(outputs=sig.outputs, **sizes)
        sig = sig.replace(attributes=(*sig.attributes, ("strategy", chosen)))
    if kernel.prelude:
        ctx, values, sig = _with_prelude(kernel.prelude, ctx, values, sig)
    return _custom_call(kernel, ctx, values, sig)


def _with_prelude(
    prelude: Any, ctx: Any, values: Any, sig: Signature
) -> tuple[Any, Any, Signature]:
    types: dict[str, Any] = {}

    def run(*arrays: Array) -> list[Array]:
        found = prelude(sig, dict(zip(sig.inputs, arrays, strict=True)))
        types.update({name: jax.typeof(x) for name, x in found.items()})
        return list(found.values())

    jax.make_jaxpr(run)(*ctx.avals_in)  # for the types
    extra = _jax.lower_function(run)(ctx.replace(avals_out=list(types.values())), *values)
    ctx = ctx.replace(avals_in=[*ctx.avals_in, *types.values()])
    return ctx, [*values, *extra], sig.replace(inputs=(*sig.inputs, *types))


@functools.cache
def _warn_once(message: str) -> None:
    checks.warn(message)


def reference(kernel: Kernel, ctx: Any, *values: Any, sig: Signature) -> Any:
    return _jax.lower_function(functools.partial(kernel.run_reference, sig=sig))(ctx, *values)


def _row_parts(ctx: Any, sig: Signature) -> int:
    """Into how many parts the first row axis may be sharded."""
    if sig.row_ndim == 0 or sig.in_parts:
        return 1
    first = ctx.avals_in[0]
    if sharding.explicit_mesh([first]):
        local = first.sharding.shard_shape(first.shape)
        return first.shape[sig.batch_ndim] // local[sig.batch_ndim]
    batch = math.prod(first.shape[: sig.batch_ndim])
    devices = _jax.partitions(ctx)
    return math.gcd(first.shape[sig.batch_ndim], devices // math.gcd(devices, batch))


def _in_parts(kernel: Kernel, sig: Signature, parts: int, *arrays: Array) -> list[Array]:
    """Turn sharded rows into a batch axis, the only kind along which XLA cuts a custom call.

    Each device gets one part of the rows and its own view of the tables. Summing a table result
    over the parts is then one all-reduce.
    """
    at = sig.batch_ndim

    def split(name: str, x: Array) -> Array:
        before, after = x.shape[:at], x.shape[at:]
        if name in kernel.tables:
            return jnp.broadcast_to(jnp.expand_dims(x, at), (*before, parts, *after))
        return x.reshape(*before, parts, after[0] // parts, *after[1:])

    def join(name: str, y: Array) -> Array:
        return (
            y.sum(at).astype(y.dtype) if name in kernel.tables else jax.lax.collapse(y, at, at + 2)
        )

    inner = sig.replace(batch_ndim=at + 1, in_parts=True)
    results = kernel.primitive.bind(*map(split, sig.inputs, arrays), sig=inner)
    return list(map(join, sig.outputs, results))


def _encode(value: Any) -> Any:
    if isinstance(value, str):
        return value
    if isinstance(value, tuple):
        return np.array(value, np.int64)
    return np.float64(value) if isinstance(value, float) else np.int64(value)


def _custom_call(kernel: Kernel, ctx: Any, values: Sequence[Any], sig: Signature) -> Any:
    read = [i for i, name in enumerate(sig.inputs) if name not in kernel.carried]
    values, ctx = [values[i] for i in read], ctx.replace(avals_in=[ctx.avals_in[i] for i in read])
    sig = sig.replace(inputs=tuple(sig.inputs[i] for i in read))
    attrs = dict(sig.attrs, batch_ndim=sig.batch_ndim, row_ndim=sig.row_ndim)
    encoded = {name: _encode(value) for name, value in attrs.items() if value is not None}
    operands = dict(zip(sig.inputs, ctx.avals_in, strict=True))
    outputs = dict(zip(sig.outputs, ctx.avals_out, strict=True))
    scratch = workspace.result_type(kernel.target, operands, outputs, encoded, _jax.partitions(ctx))
    if scratch is not None:
        outputs["workspace"] = scratch
    encoded |= dict(inputs=",".join(operands), outputs=",".join(outputs))
    types = list(outputs.values())
    aliases = {
        sig.inputs.index(operand): sig.outputs.index(result)
        for operand, result in kernel.aliases.items()
        if operand in sig.inputs and result in sig.outputs
    }
    rule = jax.ffi.ffi_lowering(
        kernel.target,
        operand_output_aliases=aliases,
        extra_attributes=sharding.batch_attributes(sig.batch_ndim, ctx.avals_in, types),
    )
    results: Any = rule(ctx.replace(avals_out=types), *values, **encoded)
    if _jax.partitions(ctx) > 1:
        # In jax 0.11.2, partitioning fails to compile where the result of a custom call with a
        # sharding rule goes straight into nested functions, as in `segment_max(...) // 2`.
        results = [_jax.barrier(y) for y in results]
    pairs = zip(results, ctx.avals_out, strict=False)
    return [_jax.constrain_sharding(ctx, y, aval) for y, aval in pairs]
