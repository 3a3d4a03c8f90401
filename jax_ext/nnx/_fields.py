"""Flax NNX layers for neural fields."""

import itertools
from collections.abc import Sequence
from typing import Literal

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
    """`fields.hash_encode` with a learned, packed `table`. The defaults are Instant-NGP's.

    Args:
      dimensions: of the positions; 2, 3 or 4.
      levels: how many grids there are. Their `resolutions` grow by equal factors.
      features: of each level. The result has `out_features = levels * features`.
      min_resolution, max_resolution: of the first level and of the last.
      max_rows: the most rows of one level.
      interpolation, coherent, deterministic, implementation: as for `fields.hash_encode`.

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

    def __call__(self, positions: ArrayLike) -> Array:
        """`[..., dimensions]` from 0 to 1, to `[..., out_features]`."""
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
    """`fields.mlp` with learned `kernels` and `biases`. A half-precision `dtype` makes it fused.

    Args:
      in_features, out_features: the widths of the input and of the result.
      hidden: the width of each hidden layer.
      activation, dtype, implementation: as for `fields.mlp`.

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

    def __call__(self, x: ArrayLike) -> Array:
        """`[..., in_features]` to `[..., out_features]`."""
        return fields.mlp(
            [kernel[...] for kernel in self.kernels],
            x,
            biases=[bias[...] for bias in self.biases] or None,
            activation=self.activation,
            dtype=self.dtype,
            implementation=self.implementation,
        )
