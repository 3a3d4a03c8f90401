"""Kernel maps: which input row feeds which output row through each tap of a convolution."""

import dataclasses
from collections.abc import Sequence
from typing import Annotated, Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_ext._core import checks, faults
from jax_ext._core.checks import Implementation, OnOverflow, PerAxis
from jax_ext._core.containers import STATIC, container
from jax_ext._core.kernel import Arrays
from jax_ext._core.operation import operation
from jax_ext.sparse import _geometry, _ranks
from jax_ext.sparse._cells_reference import inside
from jax_ext.sparse._geometry import Geometry, Ints
from jax_ext.sparse._route import BACK, Route, route_operands


@container
@dataclasses.dataclass(frozen=True, eq=False)
class _Input:
    """The input rows of a map that is not submanifold, and the route from its output to them."""

    coords: Array
    valid: Array
    route: Route
    shape: Ints = dataclasses.field(metadata=STATIC)


@container
@dataclasses.dataclass(frozen=True, eq=False)
class KernelMap:
    """Which input row feeds which output row through each tap of a sparse convolution.

    spconv calls this the indice pairs, or rulebook. Make one with `submanifold_map`, `conv_map` or
    `transposed_map`, and share it among all the layers of that geometry. It is a pytree.

    Attributes:
      coords: The int32 cell of each output row.
      valid: False for the output rows that are padding.
      shape: The static size of the output's grid, such as `(Z, Y, X)`.
      dropped: The number of output rows that did not fit the capacity.
      duplicates: The number of input rows that repeated a cell, and became padding.
      kernel_size: The static size of the kernel on each axis.
    """

    coords: Annotated[Array, "out_rows 1+rank"]
    valid: Annotated[Array, "out_rows"]
    dropped: Annotated[Array, ""]
    duplicates: Annotated[Array, ""]
    _route: Route = dataclasses.field(repr=False)
    _input: _Input | None = dataclasses.field(repr=False)  # None for a submanifold map
    shape: Ints = dataclasses.field(metadata=STATIC)
    kernel_size: Ints = dataclasses.field(metadata=STATIC)
    # Whether the route lists the taps from last to first, as in an inverted submanifold map.
    _mirrored: bool = dataclasses.field(metadata=STATIC)

    def inverse(self) -> "KernelMap":
        """Reverses the map, as the decoder of a U-Net needs.

        Returns:
          The map from this one's output rows back to its input rows, with the same tap numbers. It
          reuses this map's arrays.

        Examples:
          >>> down = conv_map([[0, 0, 0, 0], [0, 1, 1, 1]], (4, 4, 4), 2, stride=2, capacity=1)
          >>> down.inverse().coords.tolist(), down.inverse().shape
          ([[0, 0, 0, 0], [0, 1, 1, 1]], (4, 4, 4))
        """
        if (far := self._input) is None:
            return dataclasses.replace(self, _mirrored=not self._mirrored)
        near = _Input(self.coords, self.valid, self._route, self.shape)
        return dataclasses.replace(
            self, coords=far.coords, valid=far.valid, shape=far.shape, _route=far.route, _input=near
        )

    def _operands(self) -> dict[str, Any]:
        return route_operands(self._route, self._input.route if self._input else None)


def check_map(op: str, kernel_map: Any, features: Array) -> None:
    """Require a map, and features for its input."""
    if not isinstance(kernel_map, KernelMap):
        raise TypeError(
            f"{op}: kernel_map is a {type(kernel_map).__name__}, but must be a KernelMap"
        )
    checks.shape(op, "kernel_map.valid", kernel_map.valid, ["M"], "(use vmap for stacked maps)")
    rows = len((kernel_map._input or kernel_map).valid)
    checks.shape(op, "features", features, [rows, "C"], "to match the input of kernel_map")


def report_duplicates(op: str, duplicates: Array, on_overflow: OnOverflow) -> None:
    message = (
        "{count} duplicate rows of coords repeat a cell and were ignored; voxelize merges them"
    )
    faults.warn_if(op, duplicates, on_overflow, message)


def _build(
    op: str,
    coords: ArrayLike,
    geometry: Geometry,
    capacity: int | None,
    on_overflow: OnOverflow,
    implementation: Implementation,
    expand: bool = True,
) -> KernelMap:
    """A map onto `capacity` new rows, or onto the same rows if that is None."""
    checks.implementation(op, implementation)
    coords = _geometry.coordinates(op, coords, geometry.shape)
    if capacity is None:
        return link(op, coords, {}, geometry, on_overflow, implementation)
    if expand:
        new = _ranks.outputs(coords, geometry, capacity, implementation)
    else:
        geometry = geometry.without_expansion()
        cells = coords // np.array([1, *geometry.stride], np.int32)
        cells = jnp.where(inside(coords, geometry.shape)[:, None], cells, -1)
        new = _ranks.distinct(cells, geometry.out_shape, capacity, implementation)
    faults.overflow(op, "output rows", new["dropped"], capacity, on_overflow)
    return link(op, coords, new, geometry, on_overflow, implementation)


def link(
    op: str,
    coords: Array,
    new: Arrays,
    geometry: Geometry,
    on_overflow: OnOverflow,
    implementation: Implementation,
) -> KernelMap:
    """A map onto the distinct rows in `new`: `out_coords`, `valid` and `dropped`, or nothing."""
    links = _ranks.link(coords, new.get("out_coords"), geometry, implementation)
    report_duplicates(op, links["duplicates"], on_overflow)
    back = Route.named(links, BACK)
    return KernelMap(
        coords=new.get("out_coords", coords),
        valid=new.get("valid", links["valid"]),
        dropped=new["dropped"] if new else jnp.zeros_like(links["duplicates"]),
        duplicates=links["duplicates"],
        _route=Route(*(links[name] for name in Route._fields)),
        _input=None if back is None else _Input(coords, links["valid"], back, geometry.shape),
        shape=geometry.out_shape,
        kernel_size=geometry.kernel_size,
        _mirrored=False,
    )


@operation("coords")
def submanifold_map(
    coords: Annotated[ArrayLike, "rows 1+rank"],
    shape: Sequence[int],
    kernel_size: PerAxis,
    *,
    dilation: PerAxis = 1,
    on_overflow: OnOverflow = "warn",
    implementation: Implementation = None,
) -> KernelMap:
    """Builds the map of a submanifold convolution, whose output rows are its input rows.

    This is the convolution of Graham and van der Maaten, "Submanifold Sparse Convolutional
    Networks" (2017). The kernel is centred on each occupied cell, so no new cell becomes occupied.

    Args:
      coords: The integer cell of each row, such as `(batch, z, y, x)`, in any order. A row with a
        coordinate that is negative or outside `shape` is padding, and so is a row that repeats an
        earlier one.
      shape: The size of the grid: two to four static ints, such as `(Z, Y, X)`.
      kernel_size: An odd int, or one for each axis.
      dilation: The distance between taps. An int, or one for each axis.
      on_overflow: `"warn"` reports repeated rows with a warning outside `jit` and an error under
        `checkify`. `"ignore"` does not.
      implementation: `None` runs the CUDA kernels on an NVIDIA GPU and jnp elsewhere. `"cuda"` or
        `"jnp"` forces one of the two.

    Returns:
      A map onto the same rows, in the same order.

    Raises:
      TypeError: If an argument has the wrong type or dtype.
      ValueError: If an argument has the wrong shape or value.

    Examples:
      >>> coords = [[0, 0, 0, 0], [0, 0, 0, 1], [-1, -1, -1, -1]]
      >>> submanifold_map(coords, (1, 1, 2), 3).valid.tolist()
      [True, True, False]
    """
    op = "submanifold_map"
    geometry = _geometry.submanifold(op, shape, kernel_size, dilation)
    return _build(op, coords, geometry, None, on_overflow, implementation)


@operation("coords")
def conv_map(
    coords: Annotated[ArrayLike, "rows 1+rank"],
    shape: Sequence[int],
    kernel_size: PerAxis,
    *,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    expand: bool = True,
    capacity: int,
    on_overflow: OnOverflow = "warn",
    implementation: Implementation = None,
) -> KernelMap:
    """Builds the map of an ordinary convolution, with a row for each cell that an input reaches.

    Input `i` feeds output `o` through tap `t` where `i = o * stride - padding + t * dilation`.

    Args:
      coords: The integer cell of each row, such as `(batch, z, y, x)`, in any order. A row with a
        coordinate that is negative or outside `shape` is padding, and so is a row that repeats an
        earlier one.
      shape: The size of the grid: two to four static ints, such as `(Z, Y, X)`.
      kernel_size: An int, or one for each axis.
      stride: The step between windows. An int, or one for each axis.
      padding: The cells added at both ends of each axis. An int, or one for each axis.
      dilation: The distance between taps. An int, or one for each axis.
      expand: If false, the outputs are only the cells `coords // stride`, whatever the kernel
        reaches, on a grid of `ceil(shape / stride)`. MinkowskiEngine's layers stride in this way.
      capacity: The static number of output rows. With 0, the map only counts them, in `dropped`.
      on_overflow: `"warn"` reports dropped and repeated rows with a warning outside `jit` and an
        error under `checkify`. `"ignore"` does not.
      implementation: `None` runs the CUDA kernels on an NVIDIA GPU and jnp elsewhere. `"cuda"` or
        `"jnp"` forces one of the two.

    Returns:
      A `KernelMap` whose rows ascend by their coords, with padding (-1) last. Those that do not fit
      are counted in `dropped`.

    Raises:
      TypeError: If an argument has the wrong type or dtype.
      ValueError: If an argument has the wrong shape or value.

    Examples:
      >>> coords = [[0, 0, 0, 5], [0, 0, 0, 0], [0, 1, 1, 1]]
      >>> down = conv_map(coords, (2, 2, 6), 2, stride=2, capacity=3)
      >>> down.coords.tolist(), down.shape
      ([[0, 0, 0, 0], [0, 0, 0, 2], [-1, -1, -1, -1]], (1, 1, 3))
    """
    op = "conv_map"
    geometry = _geometry.strided(op, shape, kernel_size, stride, padding, dilation)
    capacity = checks.static_int(op, "capacity", capacity)
    expand = checks.static_bool(op, "expand", expand)
    return _build(op, coords, geometry, capacity, on_overflow, implementation, expand)


@operation("coords")
def transposed_map(
    coords: Annotated[ArrayLike, "rows 1+rank"],
    shape: Sequence[int],
    kernel_size: PerAxis,
    *,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    output_padding: PerAxis = 0,
    capacity: int,
    on_overflow: OnOverflow = "warn",
    implementation: Implementation = None,
) -> KernelMap:
    """Builds the map of a transposed convolution, which creates rows on a finer grid.

    Input `i` feeds output `o = i * stride - padding + t * dilation` through tap `t`. With
    `span = dilation * (kernel_size - 1) + 1`, an axis of `n` cells grows to `(n - 1) * stride - 2 *
    padding + span + output_padding`. To return to rows that already exist, use `KernelMap.inverse`
    instead.

    Args:
      coords: The integer cell of each row, such as `(batch, z, y, x)`, in any order. A row with a
        coordinate that is negative or outside `shape` is padding, and so is a row that repeats an
        earlier one.
      shape: The size of the grid: two to four static ints, such as `(Z, Y, X)`.
      kernel_size: An int, or one for each axis.
      stride: The step between windows. An int, or one for each axis.
      padding: The cells cut from both ends of each axis. An int, or one for each axis.
      dilation: The distance between taps. An int, or one for each axis.
      output_padding: The cells added at the far end of each axis. An int, or one for each axis.
      capacity: The static number of output rows. With 0, the map only counts them, in `dropped`.
      on_overflow: `"warn"` reports dropped and repeated rows with a warning outside `jit` and an
        error under `checkify`. `"ignore"` does not.
      implementation: `None` runs the CUDA kernels on an NVIDIA GPU and jnp elsewhere. `"cuda"` or
        `"jnp"` forces one of the two.

    Returns:
      A `KernelMap` whose rows ascend by their coords, with padding (-1) last. Those that do not fit
      are counted in `dropped`.

    Raises:
      TypeError: If an argument has the wrong type or dtype.
      ValueError: If an argument has the wrong shape or value.

    Examples:
      >>> up = transposed_map([[0, 0, 0, 1]], (1, 1, 2), (1, 1, 2), stride=(1, 1, 2), capacity=2)
      >>> up.coords.tolist(), up.shape
      ([[0, 0, 0, 2], [0, 0, 0, 3]], (1, 1, 4))
    """
    op = "transposed_map"
    shape = _geometry.grid_shape(op, shape)
    extra = _geometry.per_axis(op, "output_padding", output_padding, 0, len(shape))
    geometry = _geometry.strided(op, shape, kernel_size, stride, padding, dilation, extra)
    capacity = checks.static_int(op, "capacity", capacity)
    return _build(op, coords, geometry, capacity, on_overflow, implementation)
