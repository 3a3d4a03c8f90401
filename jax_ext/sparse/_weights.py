"""Other libraries' weights in this one's layout."""

import math
from typing import Annotated

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_ext._core import checks
from jax_ext._core.checks import PerAxis
from jax_ext._core.operation import operation
from jax_ext.sparse._geometry import AXES, per_axis


@operation("weight")
def weight_from_spconv(
    weight: Annotated[ArrayLike, "out_channels *kernel_size in_channels"], *, stride: PerAxis = 1
) -> Annotated[Array, "*kernel_size in_channels out_channels"]:
    """Converts the weight of an spconv 2 convolution to this library's layout.

    Args:
      weight: The layer's `weight`, with two to four kernel axes.
      stride: The layer's stride. spconv reshapes the weight of a 1 x 1 x 1 layer of stride 1,
        rather than transposing it, and so does this function.

    Returns:
      The weight for `conv`, or the `kernel` of a layer.

    Raises:
      TypeError: If an argument has the wrong type or dtype.
      ValueError: If an argument has the wrong shape or value.

    Examples:
      >>> weight_from_spconv(jnp.zeros((32, 3, 3, 3, 16))).shape
      (3, 3, 3, 16, 32)
    """
    op = "weight_from_spconv"
    weight = checks.array(op, "weight", weight)
    if weight.ndim - 2 not in AXES:
        checks.shape(op, "weight", weight, ["Cout", "kZ", "kY", "kX", "Cin"])
    outputs, *size, inputs = weight.shape
    if set(per_axis(op, "stride", stride, 1, len(size))) == set(size) == {1}:
        return weight.reshape(*size, inputs, outputs)
    return jnp.moveaxis(weight, 0, -1)


@operation("kernel")
def weight_from_minkowski(
    kernel: Annotated[ArrayLike, "*taps_and_channels"], kernel_size: PerAxis
) -> Annotated[Array, "*kernel_size in_channels out_channels"]:
    """Converts the `kernel` of a MinkowskiEngine 0.5 convolution to this library's layout.

    The result is for coords whose columns are in the order that the layer was trained with.

    Args:
      kernel: `[taps, in_channels, out_channels]` for an ordinary or a transposed convolution,
        `[in_channels, out_channels]` for one with a single tap, or `[taps, channels]` for a
        channelwise one with several taps.
      kernel_size: The layer's kernel size, as two to four ints. A single int is for a 3-D grid.

    Returns:
      The weight for `conv`, or the `kernel` of a layer. A channelwise kernel becomes a depthwise
      one, whose `in_channels` is 1.

    Raises:
      TypeError: If an argument has the wrong type or dtype.
      ValueError: If an argument has the wrong shape or value.

    Examples:
      >>> weight_from_minkowski(jnp.arange(6.0).reshape(6, 1, 1), (2, 3))[..., 0, 0].tolist()
      [[0.0, 2.0, 4.0], [1.0, 3.0, 5.0]]
    """
    op = "weight_from_minkowski"
    kernel = checks.array(op, "kernel", kernel)
    listed = isinstance(kernel_size, tuple | list) and len(kernel_size) in AXES
    size = per_axis(op, "kernel_size", kernel_size, 1, len(kernel_size) if listed else 3)  # type: ignore[arg-type]
    taps, rank = math.prod(size), len(size)
    if kernel.ndim == 2:
        kernel = kernel[None] if taps == 1 else kernel[:, None]
    checks.shape(op, "kernel", kernel, [taps, "Cin", "Cout"], f"for a kernel_size of {size}")
    # MinkowskiEngine numbers its taps with the first axis running fastest.
    weight = kernel.reshape(*size[::-1], *kernel.shape[1:])
    return weight.transpose(*reversed(range(rank)), rank, rank + 1)
