"""Sparse convolution over a kernel map."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.lax import DotAlgorithmPreset, Precision, PrecisionLike
from jax.typing import ArrayLike

from jax_ext._core import _jax, checks
from jax_ext._core.checks import Implementation, PerAxis
from jax_ext._core.operation import operation
from jax_ext.sparse._gemm import gather_gemm
from jax_ext.sparse._maps import KernelMap, check_map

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


@operation("features", "weight", "kernel_map", "bias")
def conv(
    features: ArrayLike,
    weight: ArrayLike,
    kernel_map: KernelMap,
    *,
    bias: ArrayLike | None = None,
    precision: PrecisionLike = None,
    implementation: Implementation = None,
) -> Array:
    """Convolve `features` `[N, Cin]` with `weight` `[kZ, kY, kX, Cin, Cout]`, giving `[M, Cout]`.

    Each valid row equals `lax.conv_general_dilated` on the dense grid, plus `bias` `[Cout]`.
    Padding rows are 0. Sums accumulate in at least float32, and have the same bits on every run.
    On a GPU, float32 is multiplied as TF32 unless `precision`, or else
    `jax.default_matmul_precision`, is "highest". Derivatives of any order work, in both modes.

    >>> from jax_ext.sparse import submanifold_map
    >>> kernel_map = submanifold_map([[0, 0, 0, 0], [0, 0, 0, 1], [0, 0, 0, 3]], (1, 1, 4), 3)
    >>> conv(jnp.array([[1.0], [10.0], [100.0]]), jnp.ones((3, 3, 3, 1, 1)), kernel_map).tolist()
    [[11.0], [11.0], [100.0]]
    """
    checks.implementation("conv", implementation)
    given = dict(features=features, weight=weight) | ({} if bias is None else dict(bias=bias))
    features, weight, *biases = checks.floats("conv", **given)
    check_map("conv", kernel_map, features)
    size, channels = kernel_map.kernel_size, features.shape[1]
    why = f"for a map of kernel_size {size} and features of {channels} channels"
    checks.shape("conv", "weight", weight, [*size, channels, "Cout"], why)
    exact = _is_exact(precision)

    matrices = weight.reshape(math.prod(size), *weight.shape[3:])
    if kernel_map._mirrored:
        matrices = jnp.flip(matrices, 0)
    operands = dict(features=features, weight=matrices, **kernel_map._operands())
    out = gather_gemm(operands, exact=exact, implementation=implementation)["out"]
    if not biases:
        return out
    checks.shape("conv", "bias", biases[0], out.shape[1:], "to match weight")
    # XLA fuses this into whatever comes next. The wide dtype is for the sum in the bias's gradient.
    wide = checks.accumulator(out.dtype)
    biased = out.astype(wide) + biases[0].astype(wide)[None]
    return jnp.where(kernel_map.valid[:, None], biased, 0).astype(out.dtype)


@operation("weight")
def weight_from_spconv(weight: ArrayLike, *, stride: PerAxis = 1) -> Array:
    """An spconv 2 weight `[Cout, kZ, kY, kX, Cin]` as `[kZ, kY, kX, Cin, Cout]`.

    Give the layer's `stride`: spconv reads the weight of a 1 x 1 x 1 layer of stride 1 reshaped
    rather than transposed, and so does this.

    >>> weight_from_spconv(jnp.zeros((32, 3, 3, 3, 16))).shape
    (3, 3, 3, 16, 32)
    """
    op = "weight_from_spconv"
    weight = checks.array(op, "weight", weight)
    checks.shape(op, "weight", weight, ["Cout", "kZ", "kY", "kX", "Cin"])
    if checks.triple(op, "stride", stride, 1) == weight.shape[1:4] == (1, 1, 1):
        return weight.reshape(1, 1, 1, weight.shape[4], weight.shape[0])
    return jnp.moveaxis(weight, 0, -1)
