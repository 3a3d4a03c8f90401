"""Flax NNX layers from one `SparseTensor` to another, which build and share their own maps."""

import math
from collections.abc import Callable
from typing import Annotated, Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from jax_ext import sparse
from jax_ext._core import checks
from jax_ext._core.checks import Implementation, OnOverflow, PerAxis
from jax_ext.nnx._capacities import Planned
from jax_ext.nnx._sparse import SparseConv, per_axis
from jax_ext.sparse import SparseTensor


def _check_tensor(layer: nnx.Module, x: Any, name: str = "x") -> None:
    op = type(layer).__name__
    if not isinstance(x, SparseTensor):
        raise TypeError(f"{op}: {name} is a {type(x).__name__}, but must be a SparseTensor")
    checks.shape(op, f"{name}.valid", x.valid, ["N"], "(use vmap for stacked tensors)")


def _check_input(layer: SparseConv, x: Any) -> None:
    _check_tensor(layer, x)
    op, rank = type(layer).__name__, len(x.shape)
    if len(layer.kernel_size) != rank:
        raise ValueError(
            f"{op}: x is on a grid of {x.shape}, but kernel_size is {layer.kernel_size}; give the "
            f"layer a size for each axis, such as {(3,) * rank}"
        )
    checks.shape(op, "x.features", x.features, ["N", layer.in_features], "to match in_features")


class _Strided(Planned):
    """A layer whose rows are those of a `conv_map`."""

    kernel_size: Any
    implementation: Implementation

    def _set_window(
        self, stride: PerAxis, padding: PerAxis, dilation: PerAxis, expand: bool, rank: int | None
    ) -> None:
        op = type(self).__name__
        self.stride = per_axis(op, "stride", stride, 1, rank)
        self.padding = per_axis(op, "padding", padding, 0, rank)
        self.dilation = per_axis(op, "dilation", dilation, 1, rank)
        self.expand = checks.static_bool(op, "expand", expand)

    def _stride(self, x: SparseTensor, run: Callable[..., Array]) -> SparseTensor:
        """`run(features, kernel_map)` on the new rows."""
        window = {
            name: per_axis(type(self).__name__, name, getattr(self, name), 0, len(x.shape))
            for name in ("kernel_size", "stride", "padding", "dilation")
        }
        size, stride, _, dilation = map(np.array, window.values())
        fan_out = math.prod((-(-size * np.gcd(stride, dilation) // stride)).tolist())
        capacity = self._capacity_for(len(x.valid), fan_out if self.expand else 1, not x._history)
        options: dict[str, Any] = dict(window, expand=self.expand, capacity=capacity)
        options |= dict(on_overflow=self.on_overflow, implementation=self.implementation)
        kernel_map = sparse.conv_map(x.coords, x.shape, **options)
        self._record(kernel_map.valid, kernel_map.dropped)
        # Layers that make the same rows take the same step, so that their outputs can be added.
        step = _step("strided", window if self.expand else dict(stride=window["stride"]))
        return x._through(step, kernel_map, run(x.features, kernel_map))


def _step(name: str, window: dict[str, Any]) -> str:
    return f"{name}({', '.join(f'{key}={value}' for key, value in window.items())})"


class SubmanifoldConv(SparseConv):
    """A submanifold convolution, which keeps the rows of its input.

    The kernel is centred on each occupied cell (Graham and van der Maaten, 2017). Layers with the
    same rows, kernel size and dilation share one kernel map.

    Args:
      in_features: The input's channels.
      out_features: The output's channels.
      kernel_size: The odd size of the kernel on each axis. A single int is for a 3-D grid.
      dilation: The distance between taps. An int, or one for each axis.
      **options: As for `SparseConv`, such as `use_bias`, `feature_group_count`, `dtype` and `rngs`,
        which is required.

    Raises:
      TypeError: If an argument has the wrong type or dtype.
      ValueError: If an argument has the wrong shape or value.

    Examples:
      >>> x = SparseTensor([[1.0], [2.0]], [[0, 0, 0, 0], [0, 0, 0, 1]], (1, 1, 2))
      >>> SubmanifoldConv(1, 8, 3, rngs=nnx.Rngs(0))(x).features.shape
      (2, 8)
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: PerAxis = 3,
        *,
        dilation: PerAxis = 1,
        **options: Any,
    ):
        super().__init__(in_features, out_features, kernel_size, **options)
        op = type(self).__name__
        if any(size % 2 == 0 for size in self.kernel_size):
            raise ValueError(
                f"{op}: kernel_size is {self.kernel_size}, but must be odd, so as to have a centre"
            )
        self.dilation = per_axis(op, "dilation", dilation, 1, len(self.kernel_size))

    def __call__(self, x: SparseTensor) -> SparseTensor:  # type: ignore[override]
        """Convolves `x`, and returns a tensor with the same rows that carries the kernel map.

        Args:
          x: A tensor with `in_features` channels.

        Raises:
          ValueError: If the channels or the rank of `x` do not match the layer.
        """
        _check_input(self, x)
        window = self.kernel_size, self.dilation
        x, kernel_map = x._with_submanifold_map(type(self).__name__, *window, self.implementation)
        return x._with_features(super().__call__(x.features, kernel_map))


class StridedConv(SparseConv, _Strided):
    """An ordinary convolution, with a row for every cell that an input reaches.

    Args:
      in_features: The input's channels.
      out_features: The output's channels.
      kernel_size: The size of the kernel on each axis. A single int is for a 3-D grid.
      stride: The step between windows. An int, or one for each axis.
      padding: The cells added at both ends of each axis. An int, or one for each axis.
      dilation: The distance between taps. An int, or one for each axis.
      expand: If false, the outputs are only the cells `coords // stride`, as in MinkowskiEngine.
      capacity: The number of output rows, which `plan_capacities` sets. Until it is set, a layer
        that cannot create more rows than it receives uses its input's number, and any other layer
        raises `ValueError` when called.
      on_overflow: `"warn"` reports dropped rows with a warning outside `jit` and an error under
        `checkify`. `"ignore"` does not.
      **options: As for `SparseConv`, such as `use_bias`, `feature_group_count`, `dtype` and `rngs`,
        which is required.

    Raises:
      TypeError: If an argument has the wrong type or dtype.
      ValueError: If an argument has the wrong shape or value.

    Examples:
      >>> x = SparseTensor([[1.0], [2.0]], [[0, 0, 0, 0], [0, 1, 1, 1]], (4, 4, 4))
      >>> y = StridedConv(1, 8, 2, stride=2, rngs=nnx.Rngs(0))(x)
      >>> y.shape, y.valid.tolist()
      ((2, 2, 2), [True, False])
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: PerAxis = 3,
        *,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        expand: bool = True,
        capacity: int | None = None,
        on_overflow: OnOverflow = "warn",
        **options: Any,
    ):
        super().__init__(in_features, out_features, kernel_size, **options)
        self._set_window(stride, padding, dilation, expand, len(self.kernel_size))
        self._start_record(capacity, on_overflow)

    def __call__(self, x: SparseTensor) -> SparseTensor:  # type: ignore[override]
        """Convolves `x`, and returns a tensor whose new rows ascend by their coords.

        Args:
          x: A tensor with `in_features` channels.

        Raises:
          ValueError: If `x` does not match the layer, or the layer needs a capacity and has none.
        """
        _check_input(self, x)
        return self._stride(x, super().__call__)


class TransposedConv(SparseConv, Planned):
    """A transposed convolution that creates rows, as a generative decoder does.

    Its rows are those of `sparse.transposed_map`. `InverseConv` returns to rows that exist.

    Args:
      in_features: The input's channels.
      out_features: The output's channels.
      kernel_size: The size of the kernel on each axis. A single int is for a 3-D grid.
      stride: The step between windows. An int, or one for each axis.
      padding: The cells cut from both ends of each axis. An int, or one for each axis.
      dilation: The distance between taps. An int, or one for each axis.
      output_padding: The cells added at the far end of each axis. An int, or one for each axis.
      capacity: The number of output rows, which `plan_capacities` sets. Until it is set, a layer
        that cannot create more rows than it receives uses its input's number, and any other layer
        raises `ValueError` when called.
      on_overflow: `"warn"` reports dropped rows with a warning outside `jit` and an error under
        `checkify`. `"ignore"` does not.
      **options: As for `SparseConv`, such as `use_bias`, `feature_group_count`, `dtype` and `rngs`,
        which is required.

    Raises:
      TypeError: If an argument has the wrong type or dtype.
      ValueError: If an argument has the wrong shape or value.

    Examples:
      >>> x = SparseTensor([[1.0]], [[0, 1, 1]], (2, 2))
      >>> TransposedConv(1, 8, (2, 2), stride=2, capacity=4, rngs=nnx.Rngs(0))(x).coords.tolist()
      [[0, 2, 2], [0, 2, 3], [0, 3, 2], [0, 3, 3]]
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: PerAxis = 3,
        *,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        output_padding: PerAxis = 0,
        capacity: int | None = None,
        on_overflow: OnOverflow = "warn",
        **options: Any,
    ):
        super().__init__(in_features, out_features, kernel_size, **options)
        op, rank = type(self).__name__, len(self.kernel_size)
        self.stride = per_axis(op, "stride", stride, 1, rank)
        self.padding = per_axis(op, "padding", padding, 0, rank)
        self.dilation = per_axis(op, "dilation", dilation, 1, rank)
        self.output_padding = per_axis(op, "output_padding", output_padding, 0, rank)
        self._start_record(capacity, on_overflow)

    def __call__(self, x: SparseTensor) -> SparseTensor:  # type: ignore[override]
        """Convolves `x`, and returns a tensor whose new rows ascend by their coords.

        Args:
          x: A tensor with `in_features` channels.

        Raises:
          ValueError: If `x` does not match the layer, or the layer needs a capacity and has none.
        """
        _check_input(self, x)
        names = "kernel_size", "stride", "padding", "dilation", "output_padding"
        window = {name: getattr(self, name) for name in names}
        capacity = self._capacity_for(len(x.valid), math.prod(self.kernel_size), not x._history)
        options: dict[str, Any] = dict(window, capacity=capacity, on_overflow=self.on_overflow)
        kernel_map = sparse.transposed_map(
            x.coords, x.shape, **options, implementation=self.implementation
        )
        self._record(kernel_map.valid, kernel_map.dropped)
        features = super().__call__(x.features, kernel_map)
        return x._through(_step("transposed", window), kernel_map, features)


class InverseConv(SparseConv):
    """A transposed convolution onto the rows of another tensor, as in the decoder of a U-Net.

    Without a `stride`, it reverses the kernel map of the strided layer or pool that led from `onto`
    to `x`, and must have that layer's `kernel_size`. With a `stride`, it builds its own map between
    any two tensors, as if a `StridedConv` with this `stride`, `padding` and `dilation` had led from
    `onto` to `x`.

    Args:
      in_features: The input's channels.
      out_features: The output's channels.
      kernel_size: The size of the kernel on each axis. A single int is for a 3-D grid.
      stride: `None` to reuse the strided layer's map, or else an int or one for each axis.
      padding: As for `StridedConv`. It needs a `stride`.
      dilation: As for `StridedConv`. It needs a `stride`.
      **options: As for `SparseConv`, such as `use_bias`, `feature_group_count`, `dtype` and `rngs`,
        which is required.

    Raises:
      ValueError: If an argument has the wrong value, or `padding` or `dilation` comes without a
        `stride`.
      TypeError: If an argument has the wrong type.

    Examples:
      >>> x = SparseTensor([[1.0], [2.0]], [[0, 0, 0, 0], [0, 1, 1, 1]], (4, 4, 4))
      >>> coarse = StridedConv(1, 8, 2, stride=2, rngs=nnx.Rngs(0))(x)
      >>> (x + InverseConv(8, 1, 2, rngs=nnx.Rngs(0))(coarse, x)).shape
      (4, 4, 4)
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: PerAxis = 3,
        *,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        **options: Any,
    ):
        super().__init__(in_features, out_features, kernel_size, **options)
        op, rank = type(self).__name__, len(self.kernel_size)
        self.stride = None if stride is None else per_axis(op, "stride", stride, 1, rank)
        self.padding = per_axis(op, "padding", padding, 0, rank)
        self.dilation = per_axis(op, "dilation", dilation, 1, rank)
        if stride is None and (any(self.padding) or set(self.dilation) != {1}):
            raise ValueError(f"{op}: padding and dilation need a stride too; or give none of them")

    def __call__(self, x: SparseTensor, onto: SparseTensor) -> SparseTensor:  # type: ignore[override]
        """Convolves `x` onto the rows of `onto`.

        Args:
          x: The coarse tensor, with `in_features` channels.
          onto: The fine tensor. Only its rows are used, not its features.

        Returns:
          A tensor with the rows of `onto`, which can be added to it or concatenated with it.

        Raises:
          ValueError: If the layer has no `stride` and `x` did not come from `onto` through exactly
            one strided layer of this kernel size, or if it has one and the two grids do not match
            it.
        """
        _check_input(self, x)
        _check_tensor(self, onto, "onto")
        window = {n: getattr(self, n) for n in ("kernel_size", "stride", "padding", "dilation")}
        return x._back_onto(
            type(self).__name__, onto, super().__call__, self.implementation, **window
        )


class _Pool(_Strided):
    def __init__(
        self,
        kernel_size: PerAxis,
        *,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        expand: bool = True,
        capacity: int | None = None,
        on_overflow: OnOverflow = "warn",
        implementation: Implementation = None,
    ):
        op = type(self).__name__
        checks.implementation(op, implementation)
        self.kernel_size = per_axis(op, "kernel_size", kernel_size, 1, None)
        self.implementation = implementation
        self._set_window(kernel_size if stride is None else stride, padding, dilation, expand, None)
        self._start_record(capacity, on_overflow)

    def _pool(self, pool: Callable[..., Array], x: SparseTensor) -> SparseTensor:
        _check_tensor(self, x)
        return self._stride(x, lambda *rows: pool(*rows, implementation=self.implementation))


class SparseMaxPool(_Pool):
    """Max pooling over the occupied cells of each window, on a grid of any rank.

    Args:
      kernel_size: An int, or one for each axis.
      stride: The step between windows; `kernel_size` by default.
      padding: The cells added at both ends of each axis. An int, or one for each axis.
      dilation: The distance between taps. An int, or one for each axis.
      expand: If false, the outputs are only the cells `coords // stride`, as in MinkowskiEngine.
      capacity: The number of output rows, which `plan_capacities` sets. Until it is set, a layer
        that cannot create more rows than it receives uses its input's number, and any other layer
        raises `ValueError` when called.
      on_overflow: `"warn"` reports dropped rows with a warning outside `jit` and an error under
        `checkify`. `"ignore"` does not.
      implementation: None for the kernels on a GPU and jnp elsewhere, "cuda" or "jnp".

    Raises:
      TypeError: If an argument has the wrong type or dtype.
      ValueError: If an argument has the wrong shape or value.

    Examples:
      >>> x = SparseTensor([[-3.0], [-1.0]], [[0, 0, 0], [0, 1, 1]], (2, 2))
      >>> SparseMaxPool(2)(x).features.tolist()
      [[-1.0], [0.0]]
    """

    def __call__(self, x: SparseTensor) -> SparseTensor:
        """Pools `x`, and returns a tensor whose new rows ascend by their coords.

        Args:
          x: The tensor to pool.

        Raises:
          ValueError: If the layer needs a capacity and has none.
        """
        return self._pool(sparse.max_pool, x)


class SparseAvgPool(_Pool):
    """Average pooling over the occupied cells of each window, on a grid of any rank.

    Empty cells do not count towards the divisor. The arguments are those of `SparseMaxPool`.
    """

    def __call__(self, x: SparseTensor) -> SparseTensor:
        """Pools `x`, and returns a tensor whose new rows ascend by their coords.

        Args:
          x: The tensor to pool.

        Raises:
          ValueError: If the layer needs a capacity and has none.
        """
        return self._pool(sparse.avg_pool, x)


class _RowChange(Planned):
    def __init__(
        self,
        *,
        capacity: int | None = None,
        on_overflow: OnOverflow = "warn",
        implementation: Implementation = None,
    ):
        checks.implementation(type(self).__name__, implementation)
        self.implementation = implementation
        self._start_record(capacity, on_overflow)

    def _options(self, rows: int) -> dict[str, Any]:
        options = dict(on_overflow=self.on_overflow, implementation=self.implementation)
        return dict(options, capacity=self._capacity_for(rows))


class Prune(_RowChange):
    """`sparse.prune` as a layer, so that `plan_capacities` can set its capacity.

    Args:
      capacity: The number of output rows, by default that of the input.
      on_overflow: `"warn"` reports dropped rows with a warning outside `jit` and an error under
        `checkify`. `"ignore"` does not.
      implementation: None for the kernels on a GPU and jnp elsewhere, "cuda" or "jnp".

    Raises:
      TypeError: If an argument has the wrong type or dtype.
      ValueError: If an argument has the wrong shape or value.
    """

    def __call__(self, x: SparseTensor, keep: Annotated[ArrayLike, "rows"]) -> SparseTensor:
        """Keeps the rows of `x` where `keep` is true.

        Args:
          x: The tensor to prune.
          keep: A boolean for each row. Padding is never kept.

        Returns:
          A tensor with the kept rows in their old order, and padding last.
        """
        _check_tensor(self, x)
        out = sparse.prune(x, keep, **self._options(len(x.valid)))
        self._record(out.valid, out.dropped - x.dropped)
        return out


class Union(_RowChange):
    """`sparse.union` as a layer, so that `plan_capacities` can set its capacity.

    Args:
      capacity: The number of output rows, by default that of both inputs together.
      on_overflow: `"warn"` reports dropped rows with a warning outside `jit` and an error under
        `checkify`. `"ignore"` does not.
      implementation: None for the kernels on a GPU and jnp elsewhere, "cuda" or "jnp".

    Raises:
      TypeError: If an argument has the wrong type or dtype.
      ValueError: If an argument has the wrong shape or value.
    """

    def __call__(self, a: SparseTensor, b: SparseTensor) -> SparseTensor:
        """Adds two tensors whose rows may differ.

        Args:
          a: A tensor.
          b: A tensor of the same `shape` and channels.

        Returns:
          A tensor with a row for each cell that either has, in ascending order.
        """
        _check_tensor(self, a, "a")
        _check_tensor(self, b, "b")
        out = sparse.union(a, b, **self._options(len(a.valid) + len(b.valid)))
        self._record(out.valid, out.dropped - jnp.maximum(a.dropped, b.dropped))
        return out


class Pointwise(nnx.Module):
    """`x.map(f)` as a layer, which puts an activation or a dense layer in an `nnx.Sequential`.

    Args:
      f: A function from features `[rows, channels]` to floats with as many rows. If it is a module,
        its parameters belong to this layer.

    Raises:
      TypeError: If `f` is not callable.

    Examples:
      >>> Pointwise(nnx.relu)(SparseTensor([[-1.0, 2.0]], [[0, 0, 0]], (1, 1))).features.tolist()
      [[0.0, 2.0]]
    """

    def __init__(self, f: Callable[[Array], ArrayLike]):
        if not callable(f):
            raise TypeError(f"Pointwise: f is a {type(f).__name__}, but must be callable")
        self.f = f

    def __call__(self, x: SparseTensor) -> SparseTensor:
        """Applies `f` to the features of `x`.

        Args:
          x: A tensor.

        Returns:
          A tensor with the same rows, whose padding stays 0.
        """
        _check_tensor(self, x)
        return x.map(self.f)
