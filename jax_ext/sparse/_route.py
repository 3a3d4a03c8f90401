"""Neighbour tables, in the layout that the kernels read.

A *tap* is one offset of the convolution's kernel. A *route* is one direction of a kernel map: a
neighbour table, with the order of its rows and masks of the taps in use. The *back* route leads the
opposite way, for the gradient of the features and for inverse convolutions.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jax_ext._core.containers import container

GROUP_ROWS = 32  # kGroupRows in cuda/sparse/route.cuh
MASK_BITS = 32
BACK = "back_"  # prefixes the operands that hold the opposite direction


@container
class Route(NamedTuple):
    """For each row to be written, the row to read through each tap.

    The rows may be listed in any order, and a position in that order is called a *place*. The
    order does not affect results. The CUDA kernels choose one in which neighbouring places use the
    same taps, so that a convolution can skip the other taps.
    """

    table: Array  # int32 [taps, places]: the row to read, or -1
    order: Array  # int32 [places]: the row to write
    masks: Array  # uint32 [groups of places, words]: a bit for each tap that the group uses

    @classmethod
    def named(cls, arrays: dict[str, Any], prefix: str = "") -> "Route | None":
        """The route among a kernel's operands or results, if it is there."""
        present = arrays.get(prefix + "table") is not None
        return cls(*(arrays[prefix + name] for name in cls._fields)) if present else None

    @classmethod
    def in_row_order(cls, table: Array) -> "Route":
        taps, rows = table.shape
        groups, words = -(-rows // GROUP_ROWS), -(-taps // MASK_BITS)
        used = jnp.pad(table >= 0, [(0, words * MASK_BITS - taps), (0, groups * GROUP_ROWS - rows)])
        used = used.reshape(words, MASK_BITS, groups, GROUP_ROWS).any(3).astype(jnp.uint32)
        masks = (used << jnp.arange(MASK_BITS, dtype=jnp.uint32)[:, None]).sum(1, jnp.uint32)
        return cls(table, jnp.arange(rows, dtype=jnp.int32), masks.T)


BACK_OPERANDS = tuple(BACK + name for name in Route._fields)


def route_shapes(rows: int, taps: int, prefix: str = "") -> dict[str, Any]:
    return {
        prefix + "table": ((taps, rows), jnp.int32),
        prefix + "order": ((rows,), jnp.int32),
        prefix + "masks": ((-(-rows // GROUP_ROWS), -(-taps // MASK_BITS)), jnp.uint32),
    }


def route_operands(route: Route | None, back: Route | None) -> dict[str, Any]:
    """Both directions by name, or None. A submanifold map's `back` is `route`, taps reversed."""
    pairs = (("", route), (BACK, back))
    return {p + name: getattr(r, name, None) for p, r in pairs for name in Route._fields}


def to_row_order(x: Array, order: Array) -> Array:
    """From a value for each place to a value for each row."""
    return jnp.zeros_like(x).at[order].set(x, unique_indices=True)
