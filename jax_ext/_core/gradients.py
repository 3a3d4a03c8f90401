"""The two ways to differentiate a kernel: a backward kernel, or JVP and transpose rules."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jax_ext._core import _jax, sharding
from jax_ext._core.checks import Implementation
from jax_ext._core.kernel import Arrays, Kernel, Shapes, require_collection, require_names
from jax_ext._core.signature import Signature


class Differentiable:
    """`custom_vjp` around a forward kernel and a backward one. It is called like the forward.

    The backward kernel, `<name>_backward`, takes the forward's operands and attributes, the results
    named in `saved`, and `d_<result>` for each cotangent that is not zero. It returns `d_<operand>`
    for those of `wrt` that are asked for, so its handler must allow for absent buffers both ways.
    `reference` defaults to autodiff of the forward's; `rules` are as for `Kernel`.

    Under `grad(vmap(...))` this builds a gradient per mapped element, even of an unmapped operand.
    Ops on a shared table use `define_jvp` and `define_transpose` instead.
    """

    def __init__(
        self,
        forward: Kernel,
        wrt: Sequence[str],
        *,
        saved: Sequence[str] = (),
        reference: Callable[..., Arrays] | None = None,
        **rules: Any,
    ):
        require_collection(forward.name, "wrt", wrt)
        require_collection(forward.name, "saved", saved)
        self.forward, self.wrt, self.saved = forward, wrt, saved
        self.backward = Kernel(
            f"{forward.name}_backward",
            self._gradient_shapes,
            reference or self.autodiff,
            tables={*forward.tables, *(f"d_{name}" for name in forward.tables)},
            optional=[f"d_{name}" for name in wrt],
            **rules,
        )
        self._run = jax.custom_vjp(lambda sig, xs: forward.apply(sig, xs), nondiff_argnums=(0,))
        self._run.defvjp(self._push, self._pull, symbolic_zeros=True)

    def __call__(
        self,
        operands: Mapping[str, Array | None],
        *,
        implementation: Implementation,
        batch_ndim: int = 0,
        row_ndim: int = 0,
        **attrs: Any,
    ) -> Arrays:
        sig, arrays = self.forward.prepare(operands, implementation, batch_ndim, row_ndim, attrs)
        require_names(self.forward.name, "wrt", self.wrt, operands)
        require_names(
            self.forward.name, "saved", self.saved, self.forward.result_names(sig, arrays)
        )
        return (self.forward.apply if implementation == "jnp" else self._run)(sig, arrays)

    def _push(self, sig: Signature, primals: Sequence[Any]) -> tuple[Arrays, Any]:
        arrays = [p.value for p in primals]
        results = self.forward.apply(sig, arrays)
        kept = dict(zip(sig.inputs, arrays, strict=True))
        kept |= {name: results[name] for name in self.saved if name in results}
        # Keys carry the names of the wanted gradients, since residuals may hold only arrays.
        moving = (name for name, p in zip(sig.inputs, primals, strict=True) if p.perturbed)
        return results, (kept, {f"d_{name}": None for name in moving if name in self.wrt})

    def _pull(self, sig: Signature, residuals: Any, cotangents: Arrays) -> tuple[list[Any]]:
        kept, wanted = residuals
        given = {
            f"d_{name}": g
            for name, g in cotangents.items()
            if not isinstance(g, SymbolicZero) and g.dtype != jax.dtypes.float0
        }
        operands = {name: kept[name] for name in sig.inputs} | kept | given
        operands |= dict.fromkeys(self.backward.tables - operands.keys())
        found = self.backward(operands, outputs=wanted, **sig.options) if given and wanted else {}
        return ([found.get(f"d_{name}") for name in sig.inputs],)

    def _gradient_shapes(self, **keywords: Any) -> Shapes:
        like = lambda x: None if x is None else (x.shape, x.dtype)
        return {f"d_{name}": like(keywords.get(name)) for name in self.wrt}

    def autodiff(self, **keywords: Any) -> Arrays:
        """The default backward reference. Other keywords go on to the forward's."""
        cotangents = {name[2:]: g for name, g in keywords.items() if name.startswith("d_")}
        fixed = {n: x for n, x in keywords.items() if n not in self.saved and n[:2] != "d_"}

        def forward(moving: Arrays) -> Arrays:
            results = self.forward.reference(**(fixed | moving))
            return {
                name: sharding.vary_like(results[name].astype(g.dtype), g)
                for name, g in cotangents.items()
            }

        _, pull = jax.vjp(forward, {name: fixed[name] for name in self.wrt if name in fixed})
        return {f"d_{name}": g for name, g in pull(cotangents)[0].items()}


def define_jvp(kernel: Kernel) -> Callable[[Callable[..., Arrays]], None]:
    """Decorates `rule(sig, operands, results, tangents) -> {result: tangent}`.

    `tangents` holds only those that are not zero, and the rule may leave zero ones out too.
    """

    def register(rule: Callable[..., Arrays]) -> None:
        def jvp(arrays: Any, tangents: Any, *, sig: Signature) -> tuple[Any, Any]:
            operands = dict(zip(sig.inputs, arrays, strict=True))
            results = kernel.apply(sig, arrays)
            pairs = zip(sig.inputs, tangents, strict=True)
            moving = {name: t for name, t in pairs if not isinstance(t, _jax.Zero)}
            with _jax.standard_promotion():
                found = rule(sig, operands, results, moving)
            require_names(kernel.name, "its JVP rule", found, kernel.result_names(sig, arrays))
            changes = [found[n] if n in found else _jax.zero_tangent(y) for n, y in results.items()]
            return list(results.values()), changes

        _jax.define_jvp(kernel.primitive, jvp)

    return register


def define_transpose(kernel: Kernel) -> Callable[[Callable[..., Arrays]], None]:
    """Decorates `rule(sig, operands, linear, cotangents) -> {operand: cotangent}`.

    `operands` holds the known arrays, and `linear` the types of those to find cotangents for.
    The rule must give one for each of those.
    """

    def register(rule: Callable[..., Arrays]) -> None:
        def transpose(cotangents: Any, *arrays: Any, sig: Signature) -> list[Any]:
            named = dict(zip(sig.inputs, arrays, strict=True))
            linear = {name: x.aval for name, x in named.items() if _jax.is_linear_operand(x)}
            known = {name: x for name, x in named.items() if name not in linear}
            pairs = zip(sig.outputs, cotangents, strict=True)
            given = {name: g for name, g in pairs if not isinstance(g, _jax.Zero)}
            if not given:
                return [None] * len(arrays)
            with _jax.standard_promotion():
                found = rule(sig, known, linear, given)
            require_names(kernel.name, "its transposition", linear, found)
            return [found[name] if name in linear else None for name in sig.inputs]

        _jax.define_transpose(kernel.primitive, transpose)

    return register
