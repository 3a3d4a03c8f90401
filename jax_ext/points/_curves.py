"""The order of cells along a space-filling curve."""

from typing import Annotated, Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jax_ext._core import checks, faults
from jax_ext._core.checks import Implementation
from jax_ext._core.kernel import Arrays, Kernel
from jax_ext._core.operation import operation
from jax_ext.points import _clouds

_MOST_BITS = 21


def _hilbert_axes(cells: Array, bits: int) -> list[Array]:
    """Axes whose interleaved bits are the place along the Hilbert curve.

    This is J. Skilling's "Programming the Hilbert curve" (2004).
    """

    def turn(x: list[Array], bit: Array) -> tuple[list[Array], None]:
        x, below = list(x), (np.uint32(1) << bit) - 1
        for axis in range(len(x)):
            reflect = (x[axis] >> bit & 1) == 1
            swap = jnp.where(reflect, 0, (x[0] ^ x[axis]) & below)
            x[axis] ^= swap
            x[0] ^= jnp.where(reflect, below, swap)
        return x, None

    from_the_top = jnp.arange(1, bits, dtype=np.uint32)[::-1]
    # Unrolled much further, XLA's CPU fusions recompute the early steps over and over.
    x, _ = lax.scan(turn, list(cells.T), from_the_top, unroll=2)
    for axis in range(1, len(x)):
        x[axis] ^= x[axis - 1]
    flip = x[-1] >> 1
    for shift in (1, 2, 4, 8, 16):
        flip ^= flip >> shift
    return [axis ^ flip for axis in x]


def _reference(cells: Array, curve: str, bits: int) -> Arrays:
    cells, dims = cells.astype(np.uint32), cells.shape[1]
    padding = (cells >> bits != 0).any(1)
    axes = _hilbert_axes(cells, bits) if curve == "hilbert" else list(cells.T)
    # A code has up to 63 bits and a flag for padding. JAX has no uint64 by default.
    words = [jnp.zeros(len(cells), np.uint32)] * (dims * bits // 32 + 1)
    for place in range(dims * bits):
        bit = axes[dims - 1 - place % dims] >> place // dims & 1
        words[place // 32] |= bit << place % 32
    order = jnp.arange(len(cells), dtype=np.int32)
    for word in words:
        order = _clouds.then_by(order, jnp.where(padding, np.uint32(2**32 - 1), word))
    return {"order": order}


_curve_order = Kernel(
    "curve_order",
    lambda cells, **_: {"order": (cells.shape[:1], np.int32)},
    _reference,
    indexed=lambda cells, **_: cells.shape[0],
)


@operation("cells", "batch")
def curve_order(
    cells: Annotated[ArrayLike, "cells dims"],
    *,
    curve: Literal["hilbert", "morton"] = "hilbert",
    bits: int = _MOST_BITS,
    batch: Annotated[ArrayLike, "cells"] | None = None,
    implementation: Implementation = None,
) -> Annotated[Array, "cells"]:
    """The order of cells along a space-filling curve, as point transformers serialise a cloud.

    Args:
      cells: Integer cells with two or three columns. A row with a negative entry is padding.
      curve: "hilbert", by Skilling's algorithm, or "morton", whose first axis is the most
        significant.
      bits: The number of bits on each axis, up to 21. Fewer bits make a shorter sort, and may
        orient the Hilbert curve differently. A cell that needs more is an error outside `jit`, and
        padding within it.
      batch: The integer id of each cell's cloud. The order is by id first, and a negative id marks
        padding.
      implementation: `"cuda"` runs the CUDA kernels and `"jnp"` runs plain jnp. `None` runs the
        kernels where it can.

    Returns:
      The indices for which `cells[order]` follows the curve. Equal cells keep their order, and
      padding comes last.

    Raises:
      ValueError: For a wrong shape or option, or outside `jit` for a cell that needs more bits.
      TypeError: If the cells or the ids are not integers.

    Examples:
      >>> curve_order([[1, 0], [-1, 0], [0, 0], [1, 1], [0, 1]]).tolist()
      [2, 4, 3, 0, 1]
    """
    op = "curve_order"
    cells = checks.indices(op, "cells", cells)
    if cells.ndim != 2 or cells.shape[1] not in (2, 3):
        raise ValueError(f"{op}: cells has shape {cells.shape}, but must be [N, 2] or [N, 3]")
    checks.one_of(op, "curve", curve, ("hilbert", "morton"))
    bits = checks.static_int(op, "bits", bits, 1, _MOST_BITS)
    if (ids := _clouds.ids(op, "batch", batch, cells)) is not None:
        cells = jnp.where(ids[:, None] < 0, -1, cells)
    too_large, real = (cells >= 2**bits).any(1), (cells >= 0).all(1)
    faults.refuse_if(too_large & real, f"{op}: cells must be below 2**{bits}")
    options: dict[str, Any] = dict(curve=curve, bits=bits)
    order = _curve_order({"cells": cells}, implementation=implementation, **options)["order"]
    if ids is None:
        return order
    return _clouds.then_by(order, jnp.where(real & ~too_large, ids, -1).astype(np.uint32))
