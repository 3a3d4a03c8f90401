"""The static shape of a convolution, and the checks on the arguments that describe one."""

import math
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jax_ext._core import checks
from jax_ext._core.checks import PerAxis

MAX_TAPS = 1024  # kMaxTaps in cuda/sparse/route.cuh
AXES = {2: "yx", 3: "zyx", 4: "tzyx"}  # by the rank of a grid
_WORDS = {2: "two", 3: "three", 4: "four"}

Ints = tuple[int, ...]  # one for each axis of a grid


class Geometry(NamedTuple):
    """Input `i` feeds output `o` through tap `t` where `i = o * stride - padding + t * dilation`.

    If `transposed`, `i` and `o` swap. The fields are the attributes of the map kernels.
    """

    shape: Ints
    out_shape: Ints
    kernel_size: Ints = (1, 1, 1)
    stride: Ints = (1, 1, 1)
    padding: Ints = (0, 0, 0)
    dilation: Ints = (1, 1, 1)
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

    def without_expansion(self) -> "Geometry":
        """The same taps, onto the grid that holds `coords // stride`."""
        sizes = zip(self.shape, self.stride, strict=True)
        return self._replace(out_shape=tuple(-(-size // stride) for size, stride in sizes))


def per_axis(op: str, name: str, value: Any, low: int, rank: int) -> Ints:
    """`rank` static ints of at least `low`. One int stands for all of them."""
    values = list(value) if isinstance(value, tuple | list) or np.ndim(value) else [value] * rank
    if len(values) != rank:
        raise ValueError(f"{op}: {name} is {value!r}, but must be an int or {_WORDS[rank]}")
    return tuple(checks.static_int(op, name, v, low) for v in values)


def grid_shape(op: str, shape: Any) -> Ints:
    if not (isinstance(shape, tuple | list) or np.ndim(shape)) or len(shape) not in AXES:
        raise ValueError(
            f"{op}: shape is {shape!r}, but must be three ints, (Z, Y, X), or two or four"
        )
    grid = per_axis(op, "shape", shape, 0, len(shape))
    if len(grid) == 4 and grid[0] * grid[1] > checks.INT32_MAX:
        raise ValueError(
            f"{op}: a grid has the shape {grid}, but the first two of four axes must have fewer "
            "than 2**31 cells between them"
        )
    return grid


def columns(rank: int) -> str:
    """What the columns of coords mean, for an error's message."""
    return f"as (batch, {', '.join(AXES[rank])})"


def coordinates(op: str, coords: Any, shape: Ints) -> Array:
    coords = checks.indices(op, "coords", coords)
    checks.shape(op, "coords", coords, ["N", 1 + len(shape)], columns(len(shape)))
    return coords


def _window(
    op: str, kernel_size: PerAxis, dilation: PerAxis, rank: int
) -> tuple[Ints, Ints, np.ndarray]:
    """The kernel's size, its dilation, and the distance from its first tap to its last."""
    size = per_axis(op, "kernel_size", kernel_size, 1, rank)
    gaps = per_axis(op, "dilation", dilation, 1, rank)
    if math.prod(size) > MAX_TAPS:
        raise ValueError(f"{op}: kernel_size is {size}, but must have at most {MAX_TAPS} taps")
    span = (np.array(size, np.int64) - 1) * gaps
    per_axis(op, "dilation * (kernel_size - 1)", span, 0, rank)
    return size, gaps, span


def submanifold(op: str, shape: Any, kernel_size: PerAxis, dilation: PerAxis) -> Geometry:
    grid = grid_shape(op, shape)
    size, gaps, span = _window(op, kernel_size, dilation, len(grid))
    if any(k % 2 == 0 for k in size):
        raise ValueError(f"{op}: kernel_size is {size}, but must be odd, so as to have a centre")
    return Geometry(grid, grid, size, (1,) * len(grid), tuple((span // 2).tolist()), gaps)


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
    grid = grid_shape(op, shape)
    ints = lambda name, value, low: per_axis(op, name, value, low, len(grid))
    size, gaps, span = _window(op, kernel_size, dilation, len(grid))
    steps, border = ints("stride", stride, 1), ints("padding", padding, 0)
    last, borders = np.array(grid, np.int64) - 1, 2 * np.array(border, np.int64)
    if output_padding is None:
        out = (last + borders - span) // steps + 1
    else:
        whole = last * steps + span + 1 + ints("output_padding", output_padding, 0)
        ints("the output's shape before padding is cut", np.maximum(whole, 0), 0)
        out = whole - borders
    # As in lax.conv_general_dilated, a kernel that fits nowhere leaves an empty grid.
    out_shape = grid_shape(op, ints("the output's shape", np.maximum(out, 0), 0))
    return Geometry(grid, out_shape, size, steps, border, gaps, output_padding is not None)
