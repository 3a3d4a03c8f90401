"""A sparse U-Net that labels each voxel."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array

from jax_ext import sparse
from jax_ext.nnx import InverseConv, SparseBatchNorm, StridedConv, SubmanifoldConv
from jax_ext.sparse import SparseTensor

WIDTHS = (32, 64, 128, 128)  # channels at each level; a level halves the resolution


class Unit(nnx.Module):
    """A convolution, then batch norm and ReLU."""

    def __init__(self, kind: type, *sizes: int, dtype: Any, rngs: nnx.Rngs, **window: Any):
        self.conv = kind(*sizes, **window, use_bias=False, dtype=dtype, rngs=rngs)
        self.norm = SparseBatchNorm(self.conv.out_features, momentum=0.9, dtype=dtype, rngs=rngs)

    def __call__(self, *tensors: SparseTensor) -> SparseTensor:
        return self.norm(self.conv(*tensors)).map(nnx.relu)


class Block(nnx.Module):
    """Two submanifold units, the second with a residual connection."""

    def __init__(self, inputs: int, outputs: int, **options: Any):
        self.first = Unit(SubmanifoldConv, inputs, outputs, 3, **options)
        self.second = Unit(SubmanifoldConv, outputs, outputs, 3, **options)

    def __call__(self, x: SparseTensor) -> SparseTensor:
        x = self.first(x)
        return x + self.second(x)


class Level(nnx.Module):
    """One step down the U, and the matching step back up."""

    def __init__(self, fine: int, coarse: int, **options: Any):
        self.down = Unit(StridedConv, fine, coarse, 2, stride=2, **options)
        self.encode = Block(coarse, coarse, **options)
        self.up = Unit(InverseConv, coarse, fine, 2, **options)
        self.decode = Block(2 * fine, fine, **options)


class UNet(nnx.Module):
    def __init__(
        self, inputs: int, classes: int, widths: Sequence[int], *, dtype: Any, rngs: nnx.Rngs
    ):
        options: dict[str, Any] = dict(dtype=dtype, rngs=rngs)
        self.stem = Block(inputs, widths[0], **options)
        self.levels = nnx.List(Level(*widths[i : i + 2], **options) for i in range(len(widths) - 1))
        self.head = nnx.Linear(widths[0], classes, **options)

    def __call__(self, x: SparseTensor) -> Array:
        """float32 logits for each row of `x`."""
        x, skips = self.stem(x), []
        for level in self.levels:
            skips.append(x)
            x = level.encode(level.down(x))
        for level, skip in reversed(list(zip(self.levels, skips, strict=True))):
            x = level.decode(sparse.concatenate([skip, level.up(x, skip)]))
        return self.head(x.features).astype(jnp.float32)
