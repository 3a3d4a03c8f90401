"""Scans and sums along rays in plain jnp, from which the references are built."""

import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_ext._core import _jax, checks

_BLOCK = 4  # samples that a scan takes at once
_CHUNK = 1024  # samples that a sum adds one after another


@functools.partial(jax.jit, static_argnums=(0, 1, 4))
def _scan_in_pairs(combine: Callable, unit: Any, elements: Any, keys: Array, reverse: bool) -> Any:
    """An inclusive scan over runs of equal keys."""

    def join(earlier: Any, later: Any) -> Any:
        kept = jax.tree.map(lambda x, u: jnp.where(later[1], u, x), earlier[0], unit)
        return combine(kept, later[0]), earlier[1] | later[1]

    firsts = keys != jnp.roll(keys, -1 if reverse else 1)
    return jax.lax.associative_scan(join, (elements, firsts), reverse)[0]


@functools.partial(jax.jit, static_argnums=(0, 1, 4))
def _scan_in_blocks(combine: Callable, unit: Any, elements: Any, keys: Array, reverse: bool) -> Any:
    """The same scan: within short blocks, then over the blocks.

    On a CPU this runs faster than `associative_scan`, and compiles in half the time. The barriers
    stop XLA from fusing each level into the next, and computing it many times over.
    """
    size, each = len(keys), jax.tree.map
    columns = lambda x, fill: (
        jnp.pad(x, (0, -size % _BLOCK), constant_values=fill).reshape(-1, _BLOCK).T
    )
    elements = jax.lax.optimization_barrier(each(columns, elements, unit))
    keys = jax.lax.optimization_barrier(columns(keys, -1))

    def extend(earlier: Any, joined: Array, later: Any) -> Any:
        return combine(each(lambda x, u: jnp.where(joined, x, u), earlier, unit), later)

    order = range(_BLOCK)[:: -1 if reverse else 1]
    scanned = {order[0]: each(operator.itemgetter(order[0]), elements)}
    for i, j in itertools.pairwise(order):
        scanned[j] = extend(scanned[i], keys[i] == keys[j], each(operator.itemgetter(j), elements))
    result = each(lambda *xs: jnp.stack(xs), *(scanned[j] for j in range(_BLOCK)))
    if size > _BLOCK:
        shift = lambda x, fill: jnp.pad(
            x[1:] if reverse else x[:-1], (0, 1) if reverse else (1, 0), constant_values=fill
        )
        carried = _scan_in_blocks(combine, unit, scanned[order[-1]], keys[order[-1]], reverse)
        carried = jax.lax.optimization_barrier(each(shift, carried, unit))
        result = extend(carried, keys == shift(keys[order[-1]], -1), result)
    return jax.lax.optimization_barrier(each(lambda x: x.T.ravel()[:size], result))


_scan_by_key = _scan_in_blocks if _jax.CPU_KEEPS_BARRIERS else _scan_in_pairs


def _cumsum(x: Array, keys: Array, reverse: bool) -> Array:
    return _scan_by_key(jnp.add, 0, x, keys, reverse)


# The same scan run backwards is much quicker than the transpose that JAX would derive.
_cumsum_with_vjp = jax.custom_vjp(_cumsum, nondiff_argnums=(2,))
_cumsum_with_vjp.defvjp(
    lambda x, keys, reverse: (_cumsum(x, keys, reverse), keys),
    lambda reverse, keys, g: (_cumsum(g, keys, not reverse), None),
)


class Dense:
    """One ray that owns every sample."""

    def read(self, x: Array) -> Array:
        """`x` in the dtype to compute in, with padding zeroed."""
        return self.mask(x.astype(checks.accumulator(x.dtype)))

    def mask(self, x: Array) -> Array:
        return x

    def previous(self, x: Array, fill: Any, reverse: bool = False) -> Array:
        """The value of the sample before, or `fill` for the first of a ray."""
        edge = jnp.full_like(x[:1], 0)
        shifted = jnp.concatenate([x[1:], edge] if reverse else [edge, x[:-1]])
        return jnp.where(self._firsts(len(x), reverse), fill, shifted)

    def scan(self, combine: Callable, unit: Any, elements: Any, reverse: bool = False) -> Any:
        """An inclusive scan of a pytree of `[N]` arrays. `unit` is what `combine` ignores."""
        return jax.lax.associative_scan(combine, elements, reverse)

    def cumsum(self, x: Array, reverse: bool = False) -> Array:
        return jax.lax.cumsum(x, reverse=reverse)

    def total(self, x: Array) -> Array:
        return x.sum(0)

    def _firsts(self, size: int, reverse: bool) -> Array:
        return jnp.arange(size) == (size - 1 if reverse else 0)


class Packed(Dense):
    """Rays that own runs of `size` samples. `reverse_mode` gives up JVPs for faster gradients."""

    def __init__(self, starts: Array, counts: Array, size: int, reverse_mode: bool = False):
        self.num_rays, self._cumsum = len(starts), _cumsum_with_vjp if reverse_mode else _cumsum
        starts = starts.clip(0, size)
        ends = starts + counts.clip(0, size - starts)
        # Each ray adds its number where it starts, and takes it away where it ends.
        numbers = jnp.arange(1, self.num_rays + 1, dtype=jnp.int32)
        places, changes = jnp.concatenate([starts, ends]), jnp.concatenate([numbers, -numbers])
        owners = jnp.cumsum(jax.ops.segment_sum(changes, places, size)) - 1
        self.owners = jax.lax.optimization_barrier(owners)

    def mask(self, x: Array) -> Array:
        return jnp.where(jnp.expand_dims(self.owners >= 0, range(1, x.ndim)), x, 0)

    def scan(self, combine: Callable, unit: Any, elements: Any, reverse: bool = False) -> Any:
        return _scan_by_key(combine, unit, elements, self.owners, reverse)

    def cumsum(self, x: Array, reverse: bool = False) -> Array:
        return self._cumsum(x, self.owners, reverse)

    def total(self, x: Array) -> Array:
        # Adding a long ray's samples one by one would lose digits. So the ray that enters each
        # chunk is summed there first, in a bin of the chunk's own.
        entering, chunks = self.owners[::_CHUNK], jnp.arange(len(x)) // _CHUNK
        shares_chunk = self.owners == jnp.repeat(entering, _CHUNK)[: len(x)]
        bins = jnp.where(shares_chunk, self.num_rays + chunks, self.owners)
        sums = jax.ops.segment_sum(x, bins, self.num_rays + len(entering))
        rest = jax.ops.segment_sum(sums[self.num_rays :], entering, self.num_rays)
        return sums[: self.num_rays] + rest

    def _firsts(self, size: int, reverse: bool) -> Array:
        around = jnp.pad(self.owners, 1, constant_values=-1)
        return self.owners != (around[2:] if reverse else around[:-2])
