"""One CUDA handler and its jnp reference, as a JAX primitive."""

import functools
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from jax_ext._core import _jax, checks, lowering, sharding
from jax_ext._core.checks import Implementation
from jax_ext._core.signature import Signature

Arrays = dict[str, Array]
Shapes = Mapping[str, tuple[Sequence[int], Any] | None]

_RESERVED = frozenset({"inputs", "outputs", "batch", "strategy", "workspace"})


def require_collection(kernel: str, rule: str, names: Any) -> None:
    if isinstance(names, str) or not all(isinstance(name, str) for name in names):
        raise TypeError(f"{kernel}: {rule} is {names!r}, but must be a collection of names")


def require_names(kernel: str, rule: str, names: Iterable[str], known: Collection[str]) -> None:
    """Refuse a misspelt name, which would otherwise be ignored in silence."""
    for name in names:
        if name not in known:
            options = ", ".join(sorted(known))
            raise ValueError(f"{kernel}: {rule} names {name!r}, but must name one of {options}")


class Kernel:
    """A primitive that lowers to the custom call `jax_ext_<name>` on CUDA, and to jnp elsewhere.

    The rules describe one batch element. Each takes the operands and the attributes as keywords:
    arrays for `reference`, and their shapes and dtypes for the rest. An operand that is None is
    not passed on.

    Every name given here is checked in each call. So a call passes None for an operand that it
    leaves out, and `shapes` gives None for a result that this call does not have.

    Args:
      shapes: returns `{result: (shape, dtype)}`.
      reference: returns `{result: array}`.
      tables: the operands and results that rows share, such as an embedding table or its gradient.
        The rules then see all other arrays with one leading axis of rows. A table among the results
        must be a sum over rows, since devices compute it in parts. `vmap` adds rows where it can,
        so a table is not broadcast.
      optional: the results that the handler can leave out. Unused ones are never written.
      carried: the operands that only derivatives read. The handler does not get them, so XLA need
        not compute them for a program that takes none.
      aliases: `{operand: result}` that share a buffer.
      indexed: returns the longest axis that the handler indexes in int32 with the batch folded in.
      worthwhile: returns False where the reference is faster on a GPU. It also takes `batch`, the
        number of batch elements.
      strategy: names the method that suits these sizes; also takes `batch` and the names of the
        `outputs` in use. The handler gets it as the attribute `strategy`.
      prelude: `(sig, operands) -> {name: array}`, more operands for the handler alone, given the
        strategy among `sig.attrs`. It runs at lowering, when the batch and the rows are final. XLA
        computes them once for all the calls that have the same prelude.
      has_handler: False for a primitive that always runs its reference, such as a tangent that
        exists to be transposed into a kernel.
    """

    def __init__(
        self,
        name: str,
        shapes: Callable[..., Shapes],
        reference: Callable[..., Arrays],
        *,
        tables: Collection[str] = (),
        optional: Collection[str] = (),
        carried: Collection[str] = (),
        aliases: Mapping[str, str] | None = None,
        indexed: Callable[..., int] | None = None,
        worthwhile: Callable[..., bool] | None = None,
        strategy: Callable[..., str] | None = None,
        prelude: Callable[[Signature, Arrays], Arrays] | None = None,
        has_handler: bool = True,
    ):
        for rule, names in dict(tables=tables, optional=optional, carried=carried).items():
            require_collection(name, rule, names)
        self.name, self.target = name, f"jax_ext_{name}"
        self.shapes, self.reference = shapes, reference
        self.tables, self.optional, self.aliases = frozenset(tables), optional, aliases or {}
        self.indexed, self.worthwhile = indexed, worthwhile
        self.carried, self.strategy, self.prelude = carried, strategy, prelude
        self._eager = functools.lru_cache(256)(lambda sig: jax.jit(self._binder(sig)))

        self.primitive = p = _jax.primitive(self.target, self._run_eagerly, self.result_types)
        if has_handler:
            _jax.define_lowering(p, functools.partial(lowering.elsewhere, self))
            _jax.define_lowering(p, functools.partial(lowering.on_cuda, self), platform="cuda")
        else:
            _jax.define_lowering(p, functools.partial(lowering.reference, self))
        _jax.define_batching(p, self._batch)
        _jax.define_jvp(p, self._jvp_of_reference)
        _jax.define_pruning(p, self._drop_unused)

    def __call__(
        self,
        operands: Mapping[str, Array | None],
        *,
        implementation: Implementation,
        batch_ndim: int = 0,
        row_ndim: int = 0,
        outputs: Collection[str] | None = None,
        **attrs: Any,
    ) -> Arrays:
        """Run on named operands. Attributes are ints, bools, floats, strings or tuples of ints.

        `outputs` picks the results to return; all by default.
        """
        sig, arrays = self.prepare(operands, implementation, batch_ndim, row_ndim, attrs)
        require_names(self.name, "outputs", outputs or (), self.result_names(sig, arrays))
        return self.apply(sig, arrays, outputs)

    def prepare(
        self,
        operands: Mapping[str, Array | None],
        implementation: Implementation,
        batch_ndim: int,
        row_ndim: int,
        attrs: Mapping[str, Any],
    ) -> tuple[Signature, list[Array]]:
        """The signature of a call, and its operands in order, sharded alike."""
        checks.implementation(self.name, implementation)
        self._check_attributes(attrs, operands)
        given = {name: x for name, x in operands.items() if x is not None}
        # The handler reads the leading axes off its first operand, so tables go last.
        inputs = tuple(sorted(given, key=lambda name: name in self.tables))
        attributes = tuple(sorted(attrs.items()))
        sig = Signature(inputs, (), batch_ndim, row_ndim, implementation, attributes)
        arrays = [given[name] for name in inputs]
        arrays = sharding.align(arrays, [self.leading(sig, name) for name in inputs])
        shapes = self.shapes(**self.element(sig, arrays))
        require_names(self.name, "tables", self.tables, {*operands, *shapes})
        require_names(self.name, "optional", self.optional, shapes)
        require_names(self.name, "carried", self.carried, operands)
        require_names(self.name, "aliases", self.aliases, operands)
        require_names(self.name, "aliases", self.aliases.values(), shapes)
        return sig.replace(outputs=tuple(name for name in shapes if shapes[name])), arrays

    def result_names(self, sig: Signature, arrays: Sequence[Array]) -> Collection[str]:
        """The results of a call, and those that `shapes` says it lacks."""
        return self.shapes(**self.element(sig, arrays)).keys()

    def _check_attributes(self, attrs: Mapping[str, Any], operands: Collection[str]) -> None:
        """Refuse what the custom call would not carry as it is, such as a tuple of floats."""
        if clashes := attrs.keys() & {*_RESERVED, *operands}:
            raise ValueError(f"{self.name}: an attribute cannot be named {min(clashes)!r}")
        for name, value in attrs.items():
            whole = isinstance(value, tuple) and all(isinstance(x, int) for x in value)
            whole |= jax.export.is_symbolic_dim(value)  # then only the reference can run
            if not whole and not isinstance(value, int | float | str | None):
                raise TypeError(
                    f"{self.name}: the attribute {name} is {value!r}, but must be a Python int, "
                    "bool, float or string, or a tuple of ints"
                )

    def apply(
        self, sig: Signature, arrays: Sequence[Array], outputs: Collection[str] | None = None
    ) -> Arrays:
        if outputs is not None:
            kept = (name for name in sig.outputs if name in outputs or name not in self.optional)
            sig = sig.replace(outputs=tuple(kept))
        run = self._eager(sig) if sig.implementation == "jnp" else self._binder(sig)
        results = zip(sig.outputs, run(*arrays), strict=True)
        return {name: y for name, y in results if outputs is None or name in outputs}

    def leading(self, sig: Signature, name: str) -> int:
        """How many batch and row axes the named array has."""
        return sig.batch_ndim + (0 if name in self.tables else sig.row_ndim)

    def element(self, sig: Signature, avals: Sequence[Any]) -> dict[str, Any]:
        """The keywords for a rule: one batch element of each operand, and the attributes."""
        keywords = sig.attrs
        for name, aval in zip(sig.inputs, avals, strict=True):
            shape = aval.shape[self.leading(sig, name) :]
            if self.tables and name not in self.tables:
                shape = (math.prod(aval.shape[sig.batch_ndim :][: sig.row_ndim]), *shape)
            keywords[name] = jax.ShapeDtypeStruct(shape, aval.dtype)
        return keywords

    def result_types(self, *avals: Any, sig: Signature) -> list[Any]:
        first, element = avals[0], self.element(sig, avals)
        if self.indexed and not checks.symbolic_shape(dict(zip(sig.inputs, avals, strict=True))):
            length = math.prod(first.shape[: sig.batch_ndim]) * self.indexed(**element)
            if length > checks.INT32_MAX:
                raise ValueError(
                    f"{self.name}: an indexed axis has {length} elements, counting any batch, "
                    "but must have fewer than 2**31"
                )
        mesh = sharding.explicit_mesh(avals) or first.sharding.mesh
        spec = sharding.leading_spec(avals, [self.leading(sig, name) for name in sig.inputs])
        shapes, results = self.shapes(**element), []
        for name in sig.outputs:
            own, dtype = shapes[name]  # type: ignore[misc]
            count = self.leading(sig, name)
            has_rows = bool(self.tables) and name not in self.tables
            shape = (*first.shape[:count], *(own[1:] if has_rows else own))
            placed = sharding.sharded_as(mesh, spec[:count], len(shape))
            results.append(
                first.update(shape=shape, dtype=np.dtype(dtype), weak_type=False, sharding=placed)
            )
        return results

    def run_reference(self, *arrays: Array, sig: Signature) -> list[Array]:
        """The reference, mapped over the batch axes."""
        types = self.result_types(*map(jax.typeof, arrays), sig=sig)
        if all(t.size == 0 for t in types):  # as under a vmap over nothing
            return [sharding.zeros_of(t) for t in types]

        def one(*xs: Array) -> list[Array]:
            named = dict(zip(sig.inputs, xs, strict=True))
            for name in named.keys() - self.tables if self.tables else ():
                named[name] = jax.lax.collapse(named[name][None], 0, sig.row_ndim + 1)
            results = self.reference(**named, **sig.attrs)
            return [
                results[name].astype(t.dtype).reshape(t.shape[sig.batch_ndim :])
                for name, t in zip(sig.outputs, types, strict=True)
            ]

        mapped = one
        for _ in range(sig.batch_ndim):
            mapped = jax.vmap(mapped)
        operands = dict(zip(sig.inputs, arrays, strict=True))
        with _jax.standard_promotion(), checks.explaining_symbolic_shapes(self.name, operands):
            results = sharding.automatically(mapped, types)(*arrays)
        return [sharding.vary_like(y, t) for y, t in zip(results, types, strict=True)]

    def _binder(self, sig: Signature) -> Callable[..., Sequence[Array]]:
        run = self.run_reference if sig.implementation == "jnp" else self.primitive.bind
        binder = lambda *arrays: run(*arrays, sig=sig)
        binder.__name__ = self.name
        return binder

    def _run_eagerly(self, *arrays: Array, sig: Signature) -> Sequence[Array]:
        with jax.disable_jit(False):
            return self._eager(sig)(*arrays)

    def _batch(self, axis: Any, arrays: Any, dims: Any, *, sig: Signature) -> tuple[Any, Any]:
        if all(dim is None for dim in dims):
            return self.primitive.bind(*arrays, sig=sig), [None] * len(sig.outputs)
        mapped = {name for name, dim in zip(sig.inputs, dims, strict=True) if dim is not None}
        as_rows = bool(self.tables) and self.tables.isdisjoint({*mapped, *sig.outputs})
        place = sig.batch_ndim if as_rows else 0
        moved = []
        for name, x, dim in zip(sig.inputs, arrays, dims, strict=True):
            if not (as_rows and name in self.tables):
                x = _jax.batch_first(x, dim, axis)
                x = jax.numpy.moveaxis(x, 0, place)
            moved.append(x)
        sig = sig.replace(
            batch_ndim=sig.batch_ndim + (not as_rows), row_ndim=sig.row_ndim + as_rows
        )
        return self.primitive.bind(*moved, sig=sig), [place] * len(sig.outputs)

    def _jvp_of_reference(self, arrays: Any, tangents: Any, *, sig: Signature) -> tuple[Any, Any]:
        # Under a custom_vjp only higher derivatives come here.
        moving = [i for i, t in enumerate(tangents) if not isinstance(t, _jax.Zero)]

        def of_moving(*xs: Array) -> list[Array]:
            moved = dict(zip(moving, xs, strict=True))
            return self.run_reference(*(moved.get(i, x) for i, x in enumerate(arrays)), sig=sig)

        _, changes = jax.jvp(of_moving, [arrays[i] for i in moving], [tangents[i] for i in moving])
        zero = lambda t: _jax.Zero(jax.typeof(t)) if t.dtype == jax.dtypes.float0 else t
        return self.primitive.bind(*arrays, sig=sig), [zero(t) for t in changes]

    def _drop_unused(self, used: list[bool], eqn: Any) -> Any:
        if not any(used):
            return None
        sig = eqn.params["sig"]
        kept = [i for i, name in enumerate(sig.outputs) if used[i] or name not in self.optional]
        sig = sig.replace(outputs=tuple(sig.outputs[i] for i in kept))
        return eqn.replace(outvars=[eqn.outvars[i] for i in kept], params=dict(sig=sig))
