"""Keeping kernels local to each device under shard_map, explicit and automatic sharding."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.interpreters import mlir
from jax.sharding import AxisType, NamedSharding, PartitionSpec


def explicit_mesh(avals: Sequence[Any]) -> Any:
    """The mesh of the first of `avals` that has explicit axes, or None."""
    meshes = (aval.sharding.mesh for aval in avals)
    return next((m for m in meshes if AxisType.Explicit in m.axis_types), None)


def leading_spec(avals: Sequence[Any], leading: Sequence[int]) -> tuple[Any, ...]:
    """How the leading axes are sharded: each as the first operand that shards it does."""
    spec: list[Any] = [None] * max(leading)
    used: set[Any] = set()
    for aval, count in zip(avals, leading, strict=True):
        for axis, entry in enumerate(tuple(aval.sharding.spec)[:count]):
            names = set(entry) if isinstance(entry, tuple) else {entry}
            if entry is not None and spec[axis] is None and not names & used:
                spec[axis] = entry
                used |= names
    return tuple(spec)


def sharded_as(mesh: Any, spec: Sequence[Any], ndim: int) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(*spec, *[None] * (ndim - len(spec))))


def _vary(x: Array, axes: frozenset) -> Array:
    missing = axes - jax.typeof(x).manual_axis_type.varying
    return jax.lax.pcast(x, tuple(sorted(missing)), to="varying") if missing else x


def vary_like(x: Array, other: Any) -> Array:
    """Inside shard_map, `x` varying over the axes that `other`, an array or its type, does.

    A constant needs this to be the first carry of a loop whose body mixes data in.
    """
    aval = other if hasattr(other, "manual_axis_type") else jax.typeof(other)
    return _vary(x, aval.manual_axis_type.varying)


def align(arrays: Sequence[Array], leading: Sequence[int]) -> list[Array]:
    """Give the operands one sharding of their leading axes, and the same varying axes.

    This runs outside any `custom_vjp`, so that JAX's transposes of these casts sum the gradient of
    a replicated operand over devices.
    """
    avals = [jax.typeof(x) for x in arrays]
    varying = frozenset().union(*(a.manual_axis_type.varying for a in avals))
    mesh = explicit_mesh(avals)
    spec = leading_spec(avals, leading) if mesh else ()
    aligned = []
    for x, aval, count in zip(arrays, avals, leading, strict=True):
        x = _vary(x, varying)
        if mesh and aval.sharding != (wanted := sharded_as(mesh, spec[:count], aval.ndim)):
            x = jax.sharding.reshard(x, wanted)
        aligned.append(x)
    return aligned


def automatically(fn: Callable[..., Any], results: Sequence[Any]) -> Callable[..., Any]:
    """`fn` with explicit sharding left to the compiler, as gathers and scatters need it to be.

    `results` are the abstract values that `fn` must return.
    """
    mesh = explicit_mesh(results)
    if mesh is None:
        return fn

    def wrapped(*arrays: Array) -> Any:
        specs = [aval.sharding.spec for aval in results]
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.sharding.auto_axes(fn, axes=mesh.explicit_axes, out_sharding=specs)(*arrays)

    return wrapped


def partitions(ctx: mlir.LoweringRuleContext) -> int:
    """Into how many pieces the compiler may still cut the operation being lowered."""
    axes: Any = ctx.module_context.axis_context
    if hasattr(axes, "manual_axes"):  # inside shard_map
        count = axes.mesh.size
        for name in axes.manual_axes:
            count //= axes.mesh.shape[name]
        return count
    return getattr(axes, "num_devices", 1)


def batch_attributes(batch_ndim: int, inputs: Sequence[Any], outputs: Sequence[Any]) -> dict:
    """The attributes that let XLA cut a custom call along its batch axes, and only those."""
    sizes = list(inputs[0].shape[:batch_ndim])

    def factor(k: int) -> str:
        return chr(ord("i") + k) if k < 18 else f"z_{k - 17}"

    def factors(aval: Any) -> str:
        own = range(len(sizes), len(sizes) + aval.ndim - batch_ndim)
        sizes.extend(aval.shape[batch_ndim:])
        return "[" + ", ".join(map(factor, [*range(batch_ndim), *own])) + "]"

    lhs, rhs = (", ".join([factors(a) for a in avals]) for avals in (inputs, outputs))
    extents = ", ".join(f"{factor(k)}={size}" for k, size in enumerate(sizes))
    whole = ", ".join(map(factor, range(batch_ndim, len(sizes))))
    replicated = f" need_replication={{{whole}}}" if whole else ""
    rule = f"#sdy.op_sharding_rule<({lhs})->({rhs}) {{{extents}}}{replicated}, custom>"
    return {
        "sdy.sharding_rule": mlir.ir.Attribute.parse(rule),
        "mhlo.frontend_attributes": mlir.ir_attribute({"num_batch_dims": str(batch_ndim)}),
    }
