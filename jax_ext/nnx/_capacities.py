"""Choosing the capacities of a sparse network from examples, and noticing when they fall short."""

import functools
import math
import weakref
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import errors, nnx
from jax import Array

from jax_ext import sparse
from jax_ext._core import _jax, checks
from jax_ext._core.checks import OnOverflow

_GUESS = -1  # a capacity that tells a layer to estimate its own, in the first round of planning
_LEAST_GUESS = 2**14  # rows that cost little to count, and leave a small decoder room to grow

# Layers that ran where their state could not change, so that `overflow` cannot vouch for them.
_unrecorded: weakref.WeakSet["Planned"] = weakref.WeakSet()


class RowCount(nnx.Variable):
    """The most rows that a layer has needed, or dropped, in one call."""


@jax.custom_batching.custom_vmap
def _most_over_vmap(counts: Array) -> Array:
    """The samples of a `vmap` share a layer, so its record must not be mapped."""
    return counts


@_most_over_vmap.def_vmap
def _most_over_axis(size: int, mapped: Any, counts: Array) -> tuple[Array, bool]:
    return _most_over_vmap(counts.max(0, initial=0)), False


@jax.jit
def _update_record(needed: Array, dropped: Array, valid: Array, lost: Array) -> tuple[Array, Array]:
    """The running maxima `needed` and `dropped`, after a call that dropped `lost` rows."""
    rows = valid.sum(dtype=jnp.int32)
    counts = jnp.stack([rows + jnp.minimum(lost, checks.INT32_MAX - rows), lost])
    counts = _most_over_vmap(jax.lax.stop_gradient(counts))
    if devices := tuple(_jax.varying_axes(counts) - _jax.varying_axes(needed)):
        counts = jax.lax.pmax(counts, devices)
    return jnp.maximum(needed, counts[0]), jnp.maximum(dropped, counts[1])


class Planned(nnx.Module):
    """A layer that makes rows, and so has a `capacity` and a record of what it has needed."""

    def _start_record(self, capacity: int | None, on_overflow: OnOverflow) -> None:
        op = type(self).__name__
        checks.one_of(op, "on_overflow", on_overflow, ("warn", "ignore"))
        self.capacity = None if capacity is None else checks.static_int(op, "capacity", capacity)
        self.on_overflow = on_overflow
        self.rows_needed = RowCount(jnp.zeros((), jnp.int32))
        self.rows_dropped = RowCount(jnp.zeros((), jnp.int32))

    def _capacity_for(self, rows: int, fan_out: int = 1, first: bool = False) -> int:
        """The capacity for `rows` inputs that each create at most `fan_out` outputs.

        `first` says that no earlier layer has changed the rows, in which case the estimate allows
        for twice as many outputs as inputs.
        """
        if self.capacity == _GUESS:
            return min(rows * fan_out, max(rows * (2 if first else 1), _LEAST_GUESS))
        if self.capacity is None and fan_out > 1:
            raise ValueError(
                f"{type(self).__name__}: this layer may make more rows than it is given, and has "
                "no capacity yet. Call jax_ext.nnx.plan_capacities(model, [example, ...]) first, "
                "or give it capacity=."
            )
        return rows if self.capacity is None else self.capacity

    def _record(self, valid: Array, dropped: Array) -> None:
        needed, dropped = _update_record(
            self.rows_needed[...], self.rows_dropped[...], valid, dropped
        )
        try:
            self.rows_needed[...], self.rows_dropped[...] = needed, dropped
        except errors.TraceContextError:  # a transformed function has closed over the model
            _unrecorded.add(self)

    def _clear_record(self) -> None:
        for count in (self.rows_needed, self.rows_dropped):
            count[...] = jnp.zeros_like(count[...])
        _unrecorded.discard(self)


def _layers(model: nnx.Module) -> dict[str, Planned]:
    nodes = nnx.iter_graph(model)
    return {".".join(map(str, path)): node for path, node in nodes if isinstance(node, Planned)}


def _checked_layers(op: str, model: Any) -> dict[str, Planned]:
    if not isinstance(model, nnx.Module):
        raise TypeError(f"{op}: model is a {type(model).__name__}, but must be an nnx.Module")
    if _jax.is_traced(nnx.state(model)):
        raise TypeError(f"{op}: model is traced, but this must be called outside jit")
    return _layers(model)


def _as_arguments(samples: list[Any]) -> list[tuple[Any, ...]]:
    """Lone tensors are padded to one length, so that they share a compiled program."""
    fresh = lambda x: isinstance(x, sparse.SparseTensor) and not x._history and x.valid.ndim == 1
    if all(map(fresh, samples)):
        most = max(len(x.valid) for x in samples)
        grown = lambda a, fill: np.pad(a, [(0, most - len(a)), (0, 0)], constant_values=fill)
        samples = [
            sparse.SparseTensor(grown(x.features, 0), grown(x.coords, -1), x.shape)
            if len(x.valid) < most
            else x
            for x in samples
        ]
    return [sample if type(sample) is tuple else (sample,) for sample in samples]


def _count(model: nnx.Module, samples: list[tuple[Any, ...]]) -> dict[str, np.ndarray]:
    """The most rows that each layer needs and drops. XLA leaves out whatever those do not need."""
    structure, state = nnx.split(model)

    @functools.partial(jax.jit, static_argnums=(2, 3))
    def run(state: Any, arrays: list[Any], others: tuple[Any, ...], tree: Any) -> dict[str, Array]:
        copy = nnx.merge(structure, state)
        leaves = [other if x is None else x for x, other in zip(arrays, others, strict=True)]
        copy(*jax.tree.unflatten(tree, leaves))
        return {
            path: jnp.stack([layer.rows_needed[...].max(), layer.rows_dropped[...].max()])
            for path, layer in _layers(copy).items()
        }

    counts = []
    for sample in samples:
        leaves, tree = jax.tree.flatten(sample)
        arrays = [x if isinstance(x, Array | np.ndarray) else None for x in leaves]
        others = tuple(None if isinstance(x, Array | np.ndarray) else x for x in leaves)
        counts.append(run(state, arrays, others, tree))
    return {path: np.max([count[path] for count in counts], 0) for path in counts[0]}


def plan_capacities(
    model: nnx.Module, samples: Iterable[Any], *, margin: float = 1.25
) -> dict[str, int]:
    """Sets the `capacity` of each layer of a model, in place, from example inputs.

    A layer gets the most rows that any sample needs there, times `margin`. A layer that gets no row
    from any sample keeps its capacity. The record that `overflow` reads is cleared, and nothing
    else changes, including batch statistics and random state.

    Capacities are static. So a checkpoint's arrays do not hold them, and a jitted step that was
    made from `nnx.split(model)` must be made again after planning.

    Args:
      model: The model. A copy of it is called with each sample, in its current training or
        evaluation mode.
      samples: Typical inputs, at the batch size in use. A tuple stands for several arguments.
      margin: The factor, at least 1, by which each count is multiplied.

    Returns:
      `{layer's path: capacity}` for the layers that were set.

    Raises:
      TypeError: If `model` is not a module or is traced, or `samples` is not a list.
      ValueError: If `samples` is empty, or `margin` is below 1.

    Examples:
      >>> from jax_ext.nnx import StridedConv
      >>> model = nnx.Sequential(StridedConv(1, 4, 3, stride=2, padding=1, rngs=nnx.Rngs(0)))
      >>> plan_capacities(model, [sparse.SparseTensor([[1.0]], [[0, 3, 3, 3]], (8, 8, 8))])
      {'layers.0': 10}
    """
    op = "plan_capacities"
    layers, margin = _checked_layers(op, model), checks.static_float(op, "margin", margin)
    if not 1 <= margin < math.inf:
        raise ValueError(f"{op}: margin is {margin}, but must be a factor of at least 1")
    if isinstance(samples, Array | np.ndarray | tuple) or not isinstance(samples, Iterable):
        raise TypeError(
            f"{op}: samples is a {type(samples).__name__}, but must be a list of example inputs"
        )
    if not (samples := list(samples)):
        raise ValueError(f"{op}: samples is empty, but must hold at least one example input")
    samples, draft = _as_arguments(samples), nnx.clone(model)
    drafts = _layers(draft)
    for layer in drafts.values():
        layer.capacity = _GUESS
        layer._clear_record()

    # A layer that overflows hides rows from those after it, so count again until none does.
    counts = _count(draft, samples)
    while any(dropped for _, dropped in counts.values()):
        for path, (needed, _) in counts.items():
            drafts[path].capacity = max(2 * int(needed), drafts[path].capacity or 0, _LEAST_GUESS)
        counts = _count(draft, samples)

    planned = {path: math.ceil(margin * int(n)) for path, (n, _) in counts.items() if n > 0}
    for path, layer in layers.items():
        layer.capacity = planned.get(path, layer.capacity)
        layer._clear_record()
    return {path: planned[path] for path in layers if path in planned}


def overflow(model: nnx.Module) -> dict[str, tuple[int, int]]:
    """Reports the layers of a model that have dropped rows because their capacity was too small.

    Each layer keeps, as NNX state, the most rows that it has needed since it was built or planned.
    So this sees calls under `nnx.jit`, and calls under `jax.jit` whose state was passed back to
    `nnx.update`. It waits for the device.

    Args:
      model: Any module; its layers are found at any depth.

    Returns:
      `{layer's path: (rows needed, capacity)}`, which is empty if no layer has dropped a row.

    Raises:
      TypeError: If `model` is not a module, or is traced.

    Examples:
      >>> from jax_ext.nnx import StridedConv
      >>> model = nnx.Sequential(StridedConv(1, 4, 3, padding=1, capacity=20, rngs=nnx.Rngs(0)))
      >>> x = sparse.SparseTensor([[1.0]], [[0, 3, 3, 3]], (8, 8, 8))
      >>> _ = nnx.jit(lambda model, x: model(x))(model, x)
      >>> overflow(model)
      {'layers.0': (27, 20)}
    """
    layers = _checked_layers("overflow", model)
    if blind := [path for path, layer in layers.items() if layer in _unrecorded]:
        checks.warn(
            f"overflow: {blind[0] or 'the model'} ran in a transformed function that closed over "
            "it, where it could not record its rows. Pass the model as an argument of nnx.jit, or "
            "read the dropped of its result."
        )
    needs = jax.device_get({path: layer.rows_needed[...] for path, layer in layers.items()})
    return {
        path: (int(needs[path].max()), layer.capacity)
        for path, layer in layers.items()
        if layer.capacity is not None and needs[path].max() > layer.capacity
    }
