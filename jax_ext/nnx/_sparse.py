"""Flax NNX layers on the rows of a sparse network: convolution over a map, and batch norm."""

from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.lax import PrecisionLike
from jax.typing import ArrayLike, DTypeLike

from jax_ext import sparse
from jax_ext._core import _jax, checks
from jax_ext._core.checks import Implementation, PerAxis

_LECUN_NORMAL = nnx.initializers.lecun_normal()


def per_axis(op: str, name: str, value: Any, low: int, rank: int | None) -> Any:
    """A static int for each of `rank` axes. While the rank is not known, one int stays as it is."""
    if not isinstance(value, tuple | list) and np.ndim(value) == 0:
        number = checks.static_int(op, name, value, low)
        return number if rank is None else (number,) * rank
    if len(value) not in ((2, 3, 4) if rank is None else (rank,)):
        axes = rank or "2 to 4"
        raise ValueError(f"{op}: {name} is {value!r}, but must be an int, or one for {axes} axes")
    return tuple(checks.static_int(op, name, number, low) for number in value)


class SparseConv(nnx.Module):
    """`sparse.conv` with learned weights, called with features and a kernel map.

    The map sets the stride, padding and dilation. `SubmanifoldConv`, `StridedConv`,
    `TransposedConv` and `InverseConv` take a tensor instead, and build their own maps.

    Args:
      in_features: The input's channels.
      out_features: The output's channels.
      kernel_size: The size of the kernel on each axis. A single int is for a 3-D grid.
      use_bias: Whether to add a bias to the valid rows.
      feature_group_count: The number of groups of channels. `in_features` makes the layer
        depthwise.
      dtype: The dtype of the computation, by default the widest among the operands.
      param_dtype: The dtype of the parameters.
      precision: As for `sparse.conv`.
      kernel_init: The initialiser of `kernel`.
      bias_init: The initialiser of `bias`.
      implementation: `None` runs the CUDA kernels on an NVIDIA GPU and jnp elsewhere. `"cuda"` or
        `"jnp"` forces one of the two.
      rngs: The random state for the initial parameters.

    Attributes:
      kernel: The weight, `[*kernel_size, in_features / feature_group_count,
        out_features]`, as in `nnx.Conv`.
      bias: The bias, `[out_features]`, or `None` without `use_bias`.

    Raises:
      TypeError: If an argument has the wrong type or dtype.
      ValueError: If an argument has the wrong shape or value.

    Examples:
      >>> kernel_map = sparse.submanifold_map([[0, 0, 0, 0], [0, 0, 0, 1]], (1, 1, 2), 3)
      >>> SparseConv(4, 8, 3, rngs=nnx.Rngs(0))(jnp.ones((2, 4)), kernel_map).shape
      (2, 8)
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: PerAxis = 3,
        *,
        use_bias: bool = True,
        feature_group_count: int = 1,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: PrecisionLike = None,
        kernel_init: nnx.Initializer = _LECUN_NORMAL,
        bias_init: nnx.Initializer = nnx.initializers.zeros,
        implementation: Implementation = None,
        rngs: nnx.Rngs,
    ):
        op = type(self).__name__
        checks.implementation(op, implementation)
        self.in_features = checks.static_int(op, "in_features", in_features, 1)
        self.out_features = checks.static_int(op, "out_features", out_features, 1)
        size = per_axis(op, "kernel_size", kernel_size, 1, None)
        self.kernel_size: tuple[int, ...] = size if isinstance(size, tuple) else (size,) * 3
        groups = checks.static_int(op, "feature_group_count", feature_group_count, 1)
        if self.in_features % groups or self.out_features % groups:
            raise ValueError(
                f"{op}: feature_group_count is {groups}, but must divide in_features, "
                f"{in_features}, and out_features, {out_features}"
            )
        self.feature_group_count = groups
        self.dtype, self.precision, self.implementation = dtype, precision, implementation
        shape = (*self.kernel_size, in_features // groups, out_features)
        self.kernel = nnx.Param(kernel_init(rngs.params(), shape, param_dtype))
        self.bias: nnx.Param | None = nnx.data(
            nnx.Param(bias_init(rngs.params(), shape[-1:], param_dtype)) if use_bias else None
        )

    def __call__(
        self, features: Annotated[ArrayLike, "rows in_features"], kernel_map: sparse.KernelMap
    ) -> Annotated[Array, "out_rows out_features"]:
        """Convolves features over a kernel map.

        Args:
          features: The features of the map's input rows.
          kernel_map: A map with this layer's `kernel_size`.

        Returns:
          The features of the map's output rows, with 0 for padding.

        Raises:
          ValueError: If the features or the map do not match the layer or each other.
        """
        cast = lambda x: x if self.dtype is None else jnp.asarray(x, self.dtype)
        return sparse.conv(
            cast(features),
            cast(self.kernel[...]),
            kernel_map,
            bias=None if self.bias is None else cast(self.bias[...]),
            feature_group_count=self.feature_group_count,
            precision=self.precision,
            implementation=self.implementation,
        )


class SparseBatchNorm(nnx.BatchNorm):
    """Batch normalisation over the valid rows of a sparse tensor.

    It takes the arguments of `nnx.BatchNorm`. Padding is left out of the statistics, even where it
    holds NaN, and comes out as 0. A batch with no valid row leaves the running averages unchanged.
    Statistics are computed in at least float32.

    Two of Flax's conventions differ from PyTorch's. `momentum` is the weight of the old average, so
    PyTorch's default of 0.1 is 0.9 here, where the default is 0.99. And the running variance
    averages the batch's biased variance, where PyTorch uses the unbiased one.

    Examples:
      >>> norm = SparseBatchNorm(1, epsilon=0.0, rngs=nnx.Rngs(0))
      >>> valid = jnp.array([True, True, False])
      >>> norm(jnp.array([[1.0], [3.0], [jnp.nan]]), valid).round(3).tolist()
      [[-1.0], [1.0], [0.0]]
    """

    @_jax.standard_promotion()
    def __call__(  # type: ignore[override]
        self,
        features: Annotated[ArrayLike, "rows num_features"] | sparse.SparseTensor,
        valid: Annotated[ArrayLike, "rows"] | sparse.KernelMap | None = None,
        *,
        use_running_average: bool | None = None,
    ) -> Annotated[Any, "rows num_features"]:
        """Normalises each channel, and in training updates the running averages.

        Args:
          features: A tensor, or an array of features.
          valid: For an array, a boolean that is false for each padding row, or the map that
            produced the array. Leave it out for a tensor.
          use_running_average: Whether to normalise by the running averages rather than by the
            batch's statistics. By default, the layer's own setting decides.

        Returns:
          The normalised features. If `features` is a `SparseTensor`, so is the result.

        Raises:
          TypeError: If `valid` is given with a tensor, or is not boolean for an array.
          ValueError: If a shape is wrong, or the layer's `axis` is not the last.
        """
        if isinstance(tensor := features, sparse.SparseTensor):
            if valid is not None:
                raise TypeError("SparseBatchNorm: a SparseTensor has its own valid; pass it alone")
            rows = tensor.features, tensor.valid
            mode: dict[str, Any] = dict(use_running_average=use_running_average)
            return tensor._with_features(SparseBatchNorm.__call__(self, *rows, **mode))
        features, valid = self._checked(features, valid)
        scale, bias = (None if p is None else p[...] for p in (self.scale, self.bias))
        dtype = self.dtype or jnp.result_type(
            *(x for x in (features, scale, bias) if x is not None)
        )
        x = jnp.where(valid, features, 0).astype(checks.accumulator(features.dtype))
        if self.use_running_average if use_running_average is None else use_running_average:
            mean, variance = self.mean[...], self.var[...]
        else:
            mean, variance = self._observe(x, valid)
        gain = jax.lax.rsqrt(variance + self.epsilon) * (1 if scale is None else scale)
        y = (x - mean[None]) * gain[None] + (0 if bias is None else bias[None])
        return jnp.where(valid, y, 0).astype(dtype)

    def _checked(self, features: Any, valid: Any) -> tuple[Array, Array]:
        op = "SparseBatchNorm"
        if self.axis not in (-1, 1):
            raise ValueError(f"{op}: axis is {self.axis}, but must be -1")
        (features,) = checks.floats(op, features=features)
        valid = valid.valid if isinstance(valid, sparse.KernelMap) else valid
        valid = checks.array(op, "valid", valid)
        if valid.dtype != bool:
            raise TypeError(f"{op}: valid has dtype {valid.dtype}, but must be bool")
        checks.shape(op, "features", features, ["N", self.num_features])
        checks.shape(op, "valid", valid, [len(features)], "to match features")
        return features, valid[:, None]

    def _total(self, x: Array) -> Array:
        total = x.sum(0)
        if self.axis_name is None:
            return total
        return jax.lax.psum(total, self.axis_name, axis_index_groups=self.axis_index_groups)

    def _observe(self, x: Array, valid: Array) -> tuple[Array, Array]:
        """The batch's mean and variance, which also move the running averages."""
        rows = self._total(valid.astype(jnp.int32))
        count = jnp.maximum(rows, 1).astype(x.dtype)
        mean = self._total(x) / count
        if self.use_fast_variance:
            variance = jnp.maximum(self._total(x * x) / count - mean * mean, 0)
        else:
            variance = self._total(jnp.where(valid, x - mean[None], 0) ** 2) / count
        for running, new in ((self.mean, mean), (self.var, variance)):
            old = running[...]
            moved = self.momentum * old + (1 - self.momentum) * jax.lax.stop_gradient(new)
            running[...] = jnp.where(rows > 0, moved, old).astype(old.dtype)
        return mean, variance
