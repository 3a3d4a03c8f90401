"""Flax NNX layers for neural fields."""

import itertools
from collections.abc import Sequence
from typing import Annotated, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jax_ext import fields
from jax_ext._core import checks
from jax_ext._core.checks import Implementation

_GLOROT_UNIFORM = nnx.initializers.glorot_uniform()


def _near_zero(key: Array, shape: Sequence[int], dtype: DTypeLike = jnp.float32) -> Array:
    return jax.random.uniform(key, shape, dtype, -1e-4, 1e-4)


class HashGrid(nnx.Module):
    """A layer that applies `fields.hash_encode` with a learned table.

    The defaults are those of Instant-NGP (Müller et al., 2022).

    Args:
      dimensions: the number of coordinates of a position: 2, 3 or 4.
      levels: the number of grids. Their resolutions grow by a constant factor.
      features: the number of features of each level.
      min_resolution: the number of cells along each axis of the first level.
      max_resolution: that of the last level.
      max_rows: the most rows of one level. A level with more vertices than this is hashed.
      interpolation: "linear", or "smoothstep", which replaces the fractional position `f` in a cell
        with `3 f**2 - 2 f**3`. That makes the gradient with respect to the positions continuous.
      param_dtype: the dtype of the table.
      table_init: the table's initialiser. By default it is uniform from -1e-4 to 1e-4.
      coherent: a hint that consecutive positions lie close together, as samples along rays do. The
        kernels then use them in the order given, and do not sort them. It affects only speed and
        the order of sums.
      deterministic: makes the kernels give the same bits for the table's gradient on every run, at
        some cost in time and memory.
      implementation: "cuda" for the kernels, "jnp" for plain JAX, or None to choose by platform.
      rngs: the random streams, of which `params` initialises the table.

    Attributes:
      table: the packed parameters,
        `[fields.hash_rows(resolutions, max_rows, dimensions), features]`.
      resolutions: the resolution of each level.
      out_features: the width of the result, `levels * features`.

    Raises:
      TypeError: if a size is not an integer.
      ValueError: if a size is out of range, or `max_resolution` is below `min_resolution`.

    Examples:
      >>> grid = HashGrid(levels=3, max_resolution=64, max_rows=2**12, rngs=nnx.Rngs(0))
      >>> grid.resolutions, grid(jnp.full((5, 3), 0.5)).shape
      ((16, 32, 64), (5, 6))
    """

    def __init__(
        self,
        dimensions: int = 3,
        *,
        levels: int = 16,
        features: int = 2,
        min_resolution: int = 16,
        max_resolution: int = 2048,
        max_rows: int = 2**19,
        interpolation: Literal["linear", "smoothstep"] = "linear",
        param_dtype: DTypeLike = jnp.float32,
        table_init: nnx.Initializer = _near_zero,
        coherent: bool = False,
        deterministic: bool = False,
        implementation: Implementation = None,
        rngs: nnx.Rngs,
    ):
        op = "HashGrid"
        levels = checks.static_int(op, "levels", levels, 1, 256)
        features = checks.static_int(op, "features", features, 1)
        low = checks.static_int(op, "min_resolution", min_resolution, 1)
        high = checks.static_int(op, "max_resolution", max_resolution, low)
        shares = (level / max(levels - 1, 1) for level in range(levels))
        self.resolutions = tuple(round(low * (high / low) ** share) for share in shares)
        self.dimensions, self.out_features = dimensions, levels * features
        self.max_rows, self.interpolation, self.coherent = max_rows, interpolation, coherent
        # Not named `deterministic`, which `Module.train` and `Module.eval` would overwrite.
        self.repeatable, self.implementation = deterministic, implementation
        shape = fields.hash_rows(self.resolutions, max_rows, dimensions), features
        self.table = nnx.Param(table_init(rngs.params(), shape, param_dtype))

    def __call__(
        self, positions: Annotated[ArrayLike, "*batch dimensions"]
    ) -> Annotated[Array, "*batch out_features"]:
        """Encodes positions.

        Args:
          positions: points whose coordinates run from 0 to 1. Others are clipped.

        Returns:
          The features of each level in turn.

        Raises:
          ValueError: if the last axis is not `dimensions` long.
        """
        positions = checks.array("HashGrid", "positions", positions)
        checks.shape("HashGrid", "positions", positions, [..., self.dimensions])
        return fields.hash_encode(
            self.table[...],
            positions,
            self.resolutions,
            max_rows=self.max_rows,
            interpolation=self.interpolation,
            coherent=self.coherent,
            deterministic=self.repeatable,
            implementation=self.implementation,
        )


class MLP(nnx.Module):
    """A layer that applies `fields.mlp` with learned weights and biases.

    Pass a half-precision `dtype` to use the fused kernels.

    Args:
      in_features: the width of the input.
      out_features: the width of the result.
      hidden: the width of each hidden layer.
      activation: "relu", "softplus", "silu" or "sine". It follows every layer but the last.
      use_bias: whether each layer adds a bias.
      dtype: the dtype of the arithmetic and of the result. By default it is the promoted dtype of
        the input and the parameters.
      param_dtype: the dtype in which the parameters are stored.
      kernel_init: the weights' initialiser; Glorot uniform by default.
      bias_init: the biases' initialiser; zeros by default.
      implementation: "cuda" for the kernels, "jnp" for plain JAX, or None to choose by platform.
      rngs: the random streams, of which `params` initialises the parameters.

    Attributes:
      kernels: the `[in, out]` matrix of each layer.
      biases: the bias of each layer, or an empty list without `use_bias`.

    Raises:
      TypeError: if `hidden` is not a sequence, or a width is not an integer.
      ValueError: if a width is below 1.

    Examples:
      >>> MLP(32, 4, hidden=(64, 64), dtype=jnp.bfloat16, rngs=nnx.Rngs(0))(jnp.ones((5, 32))).shape
      (5, 4)
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        hidden: Sequence[int] = (64, 64),
        *,
        activation: Literal["relu", "softplus", "silu", "sine"] = "relu",
        use_bias: bool = True,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: nnx.Initializer = _GLOROT_UNIFORM,
        bias_init: nnx.Initializer = nnx.initializers.zeros,
        implementation: Implementation = None,
        rngs: nnx.Rngs,
    ):
        if not isinstance(hidden, Sequence):
            raise TypeError(f"MLP: hidden is {hidden!r}, but must list widths, such as (64, 64)")
        widths = [
            checks.static_int("MLP", "a width", x, 1) for x in (in_features, *hidden, out_features)
        ]
        self.in_features, self.out_features = widths[0], widths[-1]
        self.activation, self.dtype, self.implementation = activation, dtype, implementation
        param = lambda init, *shape: nnx.Param(init(rngs.params(), shape, param_dtype))
        self.kernels = nnx.List([param(kernel_init, *x) for x in itertools.pairwise(widths)])
        self.biases = nnx.List([param(bias_init, x) for x in widths[1:] if use_bias])

    def __call__(
        self, x: Annotated[ArrayLike, "*batch in_features"]
    ) -> Annotated[Array, "*batch out_features"]:
        """Applies the network.

        Args:
          x: the inputs of the first layer.

        Returns:
          The outputs of the last layer, with no activation.

        Raises:
          ValueError: if the last axis is not `in_features` long.
        """
        return fields.mlp(
            [kernel[...] for kernel in self.kernels],
            x,
            biases=[bias[...] for bias in self.biases] or None,
            activation=self.activation,
            dtype=self.dtype,
            implementation=self.implementation,
        )
