"""Reporting faults that depend on the data, such as an overflow or overlapping rays.

A fault is a warning or a `ValueError` outside `jit`, an error under `checkify`, and nothing under
plain `jit`. It must not be an effect in the jaxpr, as `checkify.debug_check` is: one effect turns
off JAX's fast dispatch for the user's whole program. So it is a primitive of our own, with no
results, that lowers to nothing.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import checkify

from jax_ext._core import _jax, checks
from jax_ext._core.checks import INT32_MAX, OnOverflow


@dataclasses.dataclass(frozen=True)
class _Fault:
    """`message` is formatted with the numbers named in `fields`, unless the first is 0."""

    message: str
    fields: tuple[str, ...]
    fatal: bool

    def announce(self, numbers: Sequence[int]) -> None:
        if numbers[0] == 0:
            return
        text = self.message.format(**dict(zip(self.fields, numbers, strict=True)))
        if self.fatal:
            raise ValueError(text)
        checks.warn(text)


def _announce(*numbers: Array, fault: _Fault) -> list[Array]:
    fault.announce([int(x.max(initial=0)) for x in numbers])
    return []


def _check(*numbers: Array, fault: _Fault) -> list[Array]:
    largest: dict[str, Any] = {
        name: x.max(initial=0) for name, x in zip(fault.fields, numbers, strict=True)
    }
    checkify.check(largest["count"] == 0, fault.message, **largest)
    return []


# Its operands may have any shape, since only their maxima count. So `vmap` just passes them on.
_fault = _jax.primitive("jax_ext_fault", _announce, lambda *_, fault: [])
_jax.define_lowering(_fault, lambda *_, fault: [])
_jax.define_batching(_fault, lambda _, xs, dims, fault: (_fault.bind(*xs, fault=fault), []))
_jax.define_jvp(_fault, lambda xs, _, fault: (_fault.bind(*xs, fault=fault), []))
_jax.never_prune(_fault)  # or `grad` would hide it from `checkify`
_jax.define_checkify(_fault, _check)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Deferred:
    """Faults on their way out of a jitted function. One array holds them, to be read at once."""

    numbers: Array
    faults: tuple[_Fault, ...] = dataclasses.field(metadata=dict(static=True))

    def report(self) -> None:
        traced = isinstance(self.numbers, _jax.Tracer)
        numbers: Any = iter(self.numbers if traced else np.asarray(self.numbers).tolist())
        for fault in self.faults:
            own = list(itertools.islice(numbers, len(fault.fields)))
            _report(fault, own) if traced else fault.announce(own)


class _Collector:
    def __init__(self) -> None:
        self.trace = _jax.current_trace()
        self.faults: list[_Fault] = []
        self.numbers: list[Array] = []

    def deferred(self, to_host: bool) -> Deferred | None:
        """With `to_host`, the program itself writes the numbers to pinned memory.

        Reading them from a GPU afterwards would take several times as long as the whole call.
        """
        if not self.faults:
            return None
        numbers = jnp.stack([x.max(initial=0).astype(np.int32) for x in self.numbers])
        if to_host:
            numbers = jax.device_put(numbers, jax.memory.Space.Host)
        return Deferred(numbers, tuple(self.faults))


_collector: ContextVar[_Collector | None] = ContextVar("collector", default=None)


@contextlib.contextmanager
def collecting() -> Iterator[_Collector]:
    """Hold back the faults of the function being traced, so that it can return them.

    Those within a nested `jit`, `vmap` or loop cannot leave it, and only `checkify` sees them.
    """
    collector = _Collector()
    token = _collector.set(collector)
    try:
        yield collector
    finally:
        _collector.reset(token)


def _report(fault: _Fault, numbers: Sequence[Array]) -> None:
    collector = _collector.get()
    if collector is not None and collector.trace == _jax.current_trace():
        collector.faults.append(fault)
        collector.numbers.extend(numbers)
    else:
        _fault.bind(*numbers, fault=fault)


def refuse_if(found: Array, message: str) -> None:
    """Bad data, if any of `found` is true: a ValueError outside `jit`."""
    _report(_Fault(message, ("count",), fatal=True), [found.astype(np.int32)])


def warn_if(op: str, count: Array, on_overflow: OnOverflow, message: str, **values: Array) -> None:
    """A loss of data: a warning outside `jit`.

    `message` is formatted with the integers `count` and `values`, each at its largest over any
    batch axes.
    """
    checks.one_of(op, "on_overflow", on_overflow, ("warn", "ignore"))
    if on_overflow == "warn":
        fields: dict[str, Any] = dict(count=count, **values)
        _report(_Fault(f"{op}: {message}", tuple(fields), fatal=False), list(fields.values()))


def overflow(op: str, what: str, dropped: Array, capacity: int, on_overflow: OnOverflow) -> None:
    """Report `dropped` things that did not fit `capacity`."""
    needed = jnp.minimum(dropped, INT32_MAX - capacity) + capacity
    message = f"{{count}} {what} did not fit capacity={capacity}; capacity={{needed}} is needed"
    warn_if(op, dropped, on_overflow, message, needed=needed)
