"""The static shape of a convolution, and the checks on the arguments that describe one."""

import math
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jax_ext._core import checks
from jax_ext._core.checks import PerAxis, Triple, triple

MAX_TAPS = 1024  # kMaxTaps in cuda/sparse/route.cuh


class Geometry(NamedTuple):
    """Input `i` feeds output `o` through tap `t` where `i = o * stride - padding + t * dilation`.

    If `transposed`, `i` and `o` swap. The fields are the attributes of the map kernels.
    """

    shape: Triple
    out_shape: Triple
    kernel_size: Triple = (1, 1, 1)
    stride: Triple = (1, 1, 1)
    padding: Triple = (0, 0, 0)
    dilation: Triple = (1, 1, 1)
    transposed: bool = False

    @property
    def taps(self) -> int:
        return math.prod(self.kernel_size)

    def tap_step(self, axis: int) -> int:
        """The distance between the taps through which one input reaches an output."""
        period = self.stride[axis] // math.gcd(self.stride[axis], self.dilation[axis])
        return 1 if self.transposed else min(period, self.kernel_size[axis])

    def reach(self, axis: int) -> int:
        """The most outputs that one input feeds along an axis."""
        return -(-self.kernel_size[axis] // self.tap_step(axis))


def grid_shape(op: str, shape: Any) -> Triple:
    return triple(op, "shape", shape, 0, scalar=False)


def coordinates(op: str, coords: Any) -> Array:
    coords = checks.indices(op, "coords", coords)
    checks.shape(op, "coords", coords, ["N", 4], "as (batch, z, y, x)")
    return coords


def _window(op: str, kernel_size: PerAxis, dilation: PerAxis) -> tuple[Triple, Triple, np.ndarray]:
    """The kernel's size, its dilation, and the distance from its first tap to its last."""
    size, gaps = triple(op, "kernel_size", kernel_size, 1), triple(op, "dilation", dilation, 1)
    if math.prod(size) > MAX_TAPS:
        raise ValueError(f"{op}: kernel_size is {size}, but must have at most {MAX_TAPS} taps")
    span = (np.array(size, np.int64) - 1) * gaps
    triple(op, "dilation * (kernel_size - 1)", span, 0)
    return size, gaps, span


def submanifold(op: str, shape: Any, kernel_size: PerAxis, dilation: PerAxis) -> Geometry:
    grid, (size, gaps, span) = grid_shape(op, shape), _window(op, kernel_size, dilation)
    if any(k % 2 == 0 for k in size):
        raise ValueError(f"{op}: kernel_size is {size}, but must be odd, so as to have a centre")
    return Geometry(grid, grid, size, padding=triple(op, "padding", span // 2, 0), dilation=gaps)


def strided(
    op: str,
    shape: Any,
    kernel_size: PerAxis,
    stride: PerAxis,
    padding: PerAxis,
    dilation: PerAxis,
    output_padding: PerAxis | None = None,
) -> Geometry:
    """A convolution, or a transposed one if there is an `output_padding`."""
    grid, (size, gaps, span) = grid_shape(op, shape), _window(op, kernel_size, dilation)
    steps, border = triple(op, "stride", stride, 1), triple(op, "padding", padding, 0)
    last, borders = np.array(grid, np.int64) - 1, 2 * np.array(border, np.int64)
    if output_padding is None:
        out = (last + borders - span) // steps + 1
    else:
        whole = last * steps + span + 1 + triple(op, "output_padding", output_padding, 0)
        triple(op, "the output's shape before padding is cut", np.maximum(whole, 0), 0)
        out = whole - borders
    # As in lax.conv_general_dilated, a kernel that fits nowhere leaves an empty grid.
    out_shape = triple(op, "the output's shape", np.maximum(out, 0), 0)
    return Geometry(grid, out_shape, size, steps, border, gaps, output_padding is not None)
