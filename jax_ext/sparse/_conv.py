"""Sparse convolution over a kernel map."""

import math
from typing import Annotated, Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import DotAlgorithmPreset, Precision, PrecisionLike
from jax.typing import ArrayLike

from jax_ext._core import _jax, checks
from jax_ext._core.checks import Implementation
from jax_ext._core.operation import operation
from jax_ext.sparse._gemm import NARROW_WIDTHS, depthwise, gather_gemm
from jax_ext.sparse._maps import KernelMap, check_map
from jax_ext.sparse._tensor import SparseTensor, over_map

# Dot algorithms that keep more digits than TF32 does.
_FINER_THAN_TF32 = ("F32_F32_F32", "F64_F64_F64", "_X3", "_X6", "_X9")


def _is_exact(precision: Any) -> bool:
    """Whether `precision`, in any form that `jax.lax` takes, rules TF32 out."""
    if precision is None:
        precision = _jax.default_matmul_precision() or "default"
    if isinstance(precision, tuple | list) and len(precision) == 2:
        return _is_exact(precision[0]) | _is_exact(precision[1])
    name = precision.name if isinstance(precision, DotAlgorithmPreset) else precision
    if isinstance(name, str) and name in DotAlgorithmPreset.__members__:
        return name.endswith(_FINER_THAN_TF32)
    try:
        return Precision(precision) == Precision.HIGHEST
    except (TypeError, ValueError):
        raise ValueError(
            f"conv: precision is {precision!r}, but must be None, 'default', 'high', 'highest', "
            "a jax.lax.Precision or a jax.lax.DotAlgorithmPreset"
        ) from None


def _convolve(features: Array, matrices: Array, groups: int, routes: Any, **options: Any) -> Array:
    """`[N, Cin]` and `[taps, Cin / groups, Cout]` to `[M, Cout]`."""
    (rows, channels), (taps, width, outputs) = features.shape, matrices.shape
    stored: dict[str, Any] = dict(options, orientation="")
    dense = lambda x, w: gather_gemm(dict(features=x, weight=w, **routes), **stored)["out"]
    if groups == 1:
        return dense(features, matrices)
    if width == 1 or (width in NARROW_WIDTHS and outputs == channels):
        operands = dict(features=jnp.repeat(features, outputs // channels, 1), weight=matrices)
        path = options["implementation"]
        return depthwise(operands | routes, width=width, implementation=path)["out"]
    # The groups run as a batch. In one block-diagonal matrix, 0 * NaN would leak between groups.
    parts = features.reshape(rows, groups, width)
    out = jax.vmap(dense, (1, 2), 1)(
        parts, matrices.reshape(taps, width, groups, outputs // groups)
    )
    return out.reshape(len(out), outputs)


@operation("features", "weight", "kernel_map", "bias")
def conv(
    features: Annotated[ArrayLike, "rows in_channels"] | SparseTensor,
    weight: Annotated[ArrayLike, "*kernel_size in_channels_per_group out_channels"],
    kernel_map: KernelMap,
    *,
    bias: Annotated[ArrayLike, "out_channels"] | None = None,
    feature_group_count: int = 1,
    precision: PrecisionLike = None,
    implementation: Implementation = None,
) -> Annotated[Any, "out_rows out_channels"]:
    """Convolves sparse features over a kernel map.

    Each valid row equals `lax.conv_general_dilated` on the dense grid, plus `bias`. Sums accumulate
    in at least float32, and have the same bits on every run. On a GPU, float32 is multiplied as
    TF32 unless `precision`, or else `jax.default_matmul_precision`, is `"highest"`. Derivatives of
    any order work, in forward and reverse mode.

    Args:
      features: The float features of the input rows, or a tensor that holds them.
      weight: Laid out as in `lax.conv_general_dilated`, with one kernel axis for each axis of the
        grid.
      kernel_map: A map that was built for the rows of `features`.
      bias: Added to the valid rows.
      feature_group_count: The number of groups. Each takes consecutive input channels to
        consecutive output channels. With one group for each input channel, the convolution is
        depthwise.
      precision: As for `jax.lax.dot`.
      implementation: `None` runs the CUDA kernels on an NVIDIA GPU and jnp elsewhere. `"cuda"` or
        `"jnp"` forces one of the two.

    Returns:
      The features of the map's output rows, in the promoted dtype, with 0 for padding. If
      `features` is a `SparseTensor`, so is the result.

    Raises:
      ValueError: If a shape or option is wrong, or `kernel_map` was built for other rows than the
        tensor's.
      TypeError: If an argument has the wrong type or dtype.

    Examples:
      >>> from jax_ext.sparse import submanifold_map
      >>> kernel_map = submanifold_map([[0, 0, 0, 0], [0, 0, 0, 1], [0, 0, 0, 3]], (1, 1, 4), 3)
      >>> conv(jnp.array([[1.0], [10.0], [100.0]]), jnp.ones((3, 3, 3, 1, 1)), kernel_map).tolist()
      [[11.0], [11.0], [100.0]]
    """
    checks.implementation("conv", implementation)
    if isinstance(features, SparseTensor):
        options: dict[str, Any] = dict(
            bias=bias, precision=precision, implementation=implementation
        )
        run = lambda rows: conv(
            rows, weight, kernel_map, feature_group_count=feature_group_count, **options
        )
        return over_map("conv", features, kernel_map, run)
    given = dict(features=features, weight=weight) | ({} if bias is None else dict(bias=bias))
    features, weight, *biases = checks.floats("conv", **given)
    check_map("conv", kernel_map, features)
    size, channels = kernel_map.kernel_size, features.shape[1]
    groups = checks.static_int("conv", "feature_group_count", feature_group_count, 1)
    why = f"for a map of kernel_size {size} and features of {channels} channels"
    why += f" in {groups} groups" * (groups > 1)
    checks.shape("conv", "weight", weight, [*size, channels // groups, "Cout"], why)
    if channels % groups or weight.shape[-1] % groups:
        raise ValueError(
            f"conv: feature_group_count is {groups}, but must divide the {channels} channels of "
            f"features and the {weight.shape[-1]} of the result"
        )
    exact = _is_exact(precision)

    matrices = weight.reshape(math.prod(size), *weight.shape[-2:])
    if kernel_map._mirrored:
        matrices = jnp.flip(matrices, 0)
    routes = kernel_map._operands()
    out = _convolve(features, matrices, groups, routes, exact=exact, implementation=implementation)
    if not biases:
        return out
    checks.shape("conv", "bias", biases[0], out.shape[1:], "to match weight")
    # XLA fuses this into whatever comes next. The wide dtype is for the sum in the bias's gradient.
    wide = checks.accumulator(out.dtype)
    biased = out.astype(wide) + biases[0].astype(wide)[None]
    return jnp.where(kernel_map.valid[:, None], biased, 0).astype(out.dtype)
