"""Scans and sums along rays in plain jnp, from which the references are built."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_ext._core import checks

_CHUNK = 1024  # samples that a sum adds one after another


@jax.custom_jvp
def times(a: Array, b: Array) -> Array:
    """`a * b`, where 0 * inf is 0, for a zero cotangent too."""
    product = a * b
    return jnp.where(jnp.isnan(product) & ~jnp.isnan(a) & ~jnp.isnan(b), 0, product)


def _finite(x: Array) -> Array:
    return jnp.where(jnp.isinf(x), jnp.sign(x) * jnp.finfo(x.dtype).max, x)


times.defjvps(lambda da, _, a, b: da * _finite(b), lambda db, _, a, b: db * _finite(a))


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

    def scan(self, combine: Callable, elements: Any, reverse: bool = False) -> Any:
        """An inclusive scan of a pytree of `[N]` arrays."""
        return jax.lax.associative_scan(combine, elements, reverse)

    def cumsum(self, x: Array, reverse: bool = False) -> Array:
        return jax.lax.cumsum(x, reverse=reverse)

    def total(self, x: Array) -> Array:
        return x.sum(0)

    def _firsts(self, size: int, reverse: bool) -> Array:
        return jnp.arange(size) == (size - 1 if reverse else 0)


class Packed(Dense):
    """Rays that own runs of `size` samples."""

    def __init__(self, starts: Array, counts: Array, size: int):
        self.num_rays = len(starts)
        starts = starts.clip(0, size)
        ends = starts + counts.clip(0, size - starts)
        # Each ray adds its number where it starts, and takes it away where it ends.
        numbers = jnp.arange(1, self.num_rays + 1, dtype=jnp.int32)
        places, changes = jnp.concatenate([starts, ends]), jnp.concatenate([numbers, -numbers])
        self.owners = jnp.cumsum(jax.ops.segment_sum(changes, places, size)) - 1

    def mask(self, x: Array) -> Array:
        return jnp.where(jnp.expand_dims(self.owners >= 0, range(1, x.ndim)), x, 0)

    def scan(self, combine: Callable, elements: Any, reverse: bool = False) -> Any:
        def restarting(a: Any, b: Any) -> Any:
            # Cleaning what is not used keeps a NaN out of the gradients of the next ray.
            clean = jax.tree.map(lambda x: jnp.where(b[1], 0, x), a[0])
            chosen = jax.tree.map(lambda x, y: jnp.where(b[1], x, y), b[0], combine(clean, b[0]))
            return chosen, a[1] | b[1]

        firsts = self._firsts(len(self.owners), reverse)
        return jax.lax.associative_scan(restarting, (elements, firsts), reverse)[0]

    def cumsum(self, x: Array, reverse: bool = False) -> Array:
        restarting = lambda a, b: (jnp.where(b[1], 0, a[0]) + b[0], a[1] | b[1])
        return jax.lax.associative_scan(restarting, (x, self._firsts(len(x), reverse)), reverse)[0]

    def total(self, x: Array) -> Array:
        # Adding a long ray's samples one by one would lose digits. So the ray that enters each chunk
        # is summed there first, in a bin of the chunk's own.
        entering, chunks = self.owners[::_CHUNK], jnp.arange(len(x)) // _CHUNK
        shares_chunk = self.owners == jnp.repeat(entering, _CHUNK)[: len(x)]
        bins = jnp.where(shares_chunk, self.num_rays + chunks, self.owners)
        sums = jax.ops.segment_sum(x, bins, self.num_rays + len(entering))
        rest = jax.ops.segment_sum(sums[self.num_rays :], entering, self.num_rays)
        return sums[: self.num_rays] + rest

    def _firsts(self, size: int, reverse: bool) -> Array:
        around = jnp.pad(self.owners, 1, constant_values=-1)
        return self.owners != (around[2:] if reverse else around[:-2])
