"""Other libraries' weights in this one's layout."""

import math

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_ext._core import checks
from jax_ext._core.checks import PerAxis
from jax_ext._core.operation import operation
from jax_ext.sparse._geometry import AXES, per_axis


@operation("weight")
def weight_from_spconv(weight: ArrayLike, *, stride: PerAxis = 1) -> Array:
    """An spconv 2 weight in this library's layout.

    Args:
      weight: `[Cout, kZ, kY, kX, Cin]`, or with two or four kernel axes.
      stride: the layer's own. spconv reads the weight of a 1 x 1 x 1 layer of stride 1 reshaped
        rather than transposed, and so does this.

    Returns:
      `[kZ, kY, kX, Cin, Cout]`.

    Raises:
      TypeError, ValueError: an argument has the wrong type, shape or value.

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
def weight_from_minkowski(kernel: ArrayLike, kernel_size: PerAxis) -> Array:
    """A MinkowskiEngine 0.5 `kernel` as `[*kernel_size, Cin, Cout]`, for coords in its order.

    Args:
      kernel: `[taps, Cin, Cout]` of a convolution or a transposed one, `[Cin, Cout]` of one with a
        single tap, or `[taps, C]` of a channelwise one with several, which becomes depthwise.
      kernel_size: the layer's own, two to four ints. One int stands for three.

    Returns:
      `[*kernel_size, Cin, Cout]`, with `Cin` of 1 for a channelwise kernel.

    Raises:
      TypeError, ValueError: an argument has the wrong type, shape or value.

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
