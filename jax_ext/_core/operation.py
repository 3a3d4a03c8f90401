"""The decorator on every public op, which makes a call outside `jit` cost about as much as one in.

Such a call runs as one cached, jitted program: its checks, casts and kernels are traced only once
for each set of shapes and options. A call on traced arguments just runs the op's body.
"""

import functools
import inspect
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar, cast

import jax
import numpy as np

from jax_ext._core import _jax, checks, faults
from jax_ext._core.checks import INT32_MAX

Function = TypeVar("Function", bound=Callable[..., Any])
_Outcome = tuple[Any, faults.Deferred | None]

_NUMBERS = (bool, int, float)
_SIMPLE_OPTIONS = frozenset({*_NUMBERS, str, type(None)})


class _NotJittable(Exception):
    """`jit` would not hand the body an argument as it is."""


def _leaf(x: Any) -> Any:
    if isinstance(x, _jax.Tracer):
        raise _NotJittable
    if isinstance(x, jax.Array | float):
        return x
    if isinstance(x, int) and abs(x) <= INT32_MAX:
        return x
    if isinstance(x, np.ndarray | np.generic):
        # While x64 is off, `jit` wraps 64-bit integers, where the ops saturate or refuse them.
        if x.dtype.kind not in "iu" or x.dtype == jax.dtypes.canonicalize_dtype(x.dtype):
            return x
        if x.dtype.kind == "i" and x.min(initial=0) >= -INT32_MAX and x.max(initial=0) <= INT32_MAX:
            return x
    raise _NotJittable


def _operand(value: Any) -> Any:
    """An array argument, or a pytree of them, in the form to pass through `jit`."""
    if isinstance(value, jax.Array):
        return _leaf(value)
    leaves = jax.tree.leaves(value)
    if type(value) in (list, tuple) and all(type(leaf) in _NUMBERS for leaf in leaves):
        return _leaf(np.asarray(value))
    for leaf in leaves:
        _leaf(leaf)
    return value


def _option(value: Any) -> tuple[Any, Any]:
    """A static argument in hashable form, and its types, which tell 2 from 2.0 in the cache."""
    if type(value) in _SIMPLE_OPTIONS:
        return value, type(value)
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim == 1):
        pairs = [_option(x) for x in value]
        return tuple(x for x, _ in pairs), tuple(kind for _, kind in pairs)
    if isinstance(value, jax.Array) or not isinstance(value, Hashable):
        raise _NotJittable
    return value, type(value)


def operation(
    *arrays: str, on_host: Callable[..., Mapping[str, Any]] | None = None
) -> Callable[[Function], Function]:
    """Decorates a public op. Its body also runs under JAX's standard promotion rules.

    Args:
      arrays: the parameters that take arrays, numbers that may be traced, or pytrees of them. All
        others are static: a new value compiles a new program.
      on_host: for what needs the caller's own values, which the body may see only as tracers. It
        gets the arguments that were given, as keywords, and returns replacements for some.
    """

    def decorate(body: Function) -> Function:
        op, parameters = body.__qualname__, inspect.signature(body).parameters
        if unknown := set(arrays) - set(parameters):
            raise ValueError(f"{op} has no parameter {', '.join(sorted(unknown))}")
        positional = [name for name, p in parameters.items() if p.kind == p.POSITIONAL_OR_KEYWORD]

        def run(arguments: dict[str, Any]) -> Any:
            with _jax.standard_promotion(), checks.explaining_symbolic_shapes(op, arguments):
                return body(**arguments)

        def program(options: Any, is_eager: bool, operands: dict[str, Any]) -> _Outcome:
            with faults.collecting() as collector:
                result = run(operands | {name: value for name, value, _ in options})
            return result, collector.deferred(to_host=is_eager)

        program.__name__ = body.__name__
        jitted = jax.jit(program, static_argnums=(0, 1))

        def run_jitted(arguments: dict[str, Any]) -> _Outcome:
            operands = {name: _operand(x) for name, x in arguments.items() if name in arrays}
            options = [(name, *_option(x)) for name, x in arguments.items() if name not in arrays]
            return jitted(tuple(options), _jax.is_eager(), operands)

        @functools.wraps(body)
        def call(*args: Any, **kwargs: Any) -> Any:
            arguments = dict(zip(positional, args, strict=False), **kwargs)
            if len(arguments) < len(args) + len(kwargs):
                return body(*args, **kwargs)  # for Python's own error
            if on_host is not None:
                arguments.update(on_host(**arguments))
            try:
                result, deferred = run_jitted(arguments)
            except (_NotJittable, TypeError, ValueError):
                # A bad argument fails again below, with a message about the caller's own value.
                pass
            else:
                if deferred is not None:
                    deferred.report()
                return result
            return run(arguments)

        return cast(Function, call)

    return decorate
