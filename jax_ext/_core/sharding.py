"""Keeping kernels local to each device under shard_map, explicit and automatic sharding."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jax_ext._core import _jax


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
    missing = axes - _jax.varying_axes(x)
    return jax.lax.pcast(x, tuple(sorted(missing)), to="varying") if missing else x


def vary_like(x: Array, other: Any) -> Array:
    """Inside shard_map, `x` varying over the axes that `other`, an array or its type, does.

    A constant needs this to be the first carry of a loop whose body mixes data in.
    """
    return _vary(x, _jax.varying_axes(other))


def zeros_of(aval: Any) -> Array:
    """Zeros of a type, with its sharding and its varying axes."""
    placed = aval.sharding if explicit_mesh([aval]) else None
    return vary_like(jax.numpy.zeros(aval.shape, aval.dtype, out_sharding=placed), aval)


def align(arrays: Sequence[Array], leading: Sequence[int]) -> list[Array]:
    """Give the operands one sharding of their leading axes, and the same varying axes.

    This runs outside any `custom_vjp`, so that JAX's transposes of these casts sum the gradient of
    a replicated operand over devices.
    """
    avals = [jax.typeof(x) for x in arrays]
    varying = frozenset().union(*map(_jax.varying_axes, avals))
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
        "sdy.sharding_rule": _jax.parse_attribute(rule),
        "mhlo.frontend_attributes": _jax.to_attribute({"num_batch_dims": str(batch_ndim)}),
    }
