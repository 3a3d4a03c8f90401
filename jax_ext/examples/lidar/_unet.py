"""A sparse U-Net that labels each voxel."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jax_ext import sparse
from jax_ext.nnx import SparseBatchNorm, SparseConv

WIDTHS = (32, 64, 128, 128)  # channels at each level; a level halves the resolution
Shape = tuple[int, int, int]
Maps = tuple[list[sparse.KernelMap], list[sparse.KernelMap]]


def build_maps(coords: Array, shape: Shape, capacities: Sequence[int]) -> Maps:
    """The map within each level, and that from each level to the next, of `capacities` rows.

    Nothing warns: the caller reads `dropped` from the second list.
    """
    within, down = [sparse.submanifold_map(coords, shape, 3, on_overflow="ignore")], []
    for capacity in capacities:
        step = sparse.conv_map(coords, shape, 2, stride=2, capacity=capacity, on_overflow="ignore")
        coords, shape = step.coords, step.shape
        down.append(step)
        within.append(sparse.submanifold_map(coords, shape, 3, on_overflow="ignore"))
    return within, down


class Unit(nnx.Module):
    """Convolution, batch norm and ReLU."""

    def __init__(self, inputs: int, outputs: int, kernel_size: int, **options: Any):
        self.conv = SparseConv(inputs, outputs, kernel_size, use_bias=False, **options)
        self.norm = SparseBatchNorm(outputs, momentum=0.9, **options)

    def __call__(self, x: Array, kernel_map: sparse.KernelMap) -> Array:
        return jax.nn.relu(self.norm(self.conv(x, kernel_map), kernel_map.valid))


class Block(nnx.Module):
    """Two submanifold units, the second with a residual connection."""

    def __init__(self, inputs: int, outputs: int, **options: Any):
        self.first = Unit(inputs, outputs, 3, **options)
        self.second = Unit(outputs, outputs, 3, **options)

    def __call__(self, x: Array, kernel_map: sparse.KernelMap) -> Array:
        x = self.first(x, kernel_map)
        return x + self.second(x, kernel_map)


class Level(nnx.Module):
    """One step down the U, and the matching step back up."""

    def __init__(self, fine: int, coarse: int, **options: Any):
        self.down = Unit(fine, coarse, 2, **options)
        self.encode = Block(coarse, coarse, **options)
        self.up = Unit(coarse, fine, 2, **options)
        self.decode = Block(2 * fine, fine, **options)


class UNet(nnx.Module):
    def __init__(
        self, inputs: int, classes: int, widths: Sequence[int], *, dtype: Any, rngs: nnx.Rngs
    ):
        options: dict[str, Any] = dict(dtype=dtype, rngs=rngs)
        self.stem = Block(inputs, widths[0], **options)
        self.levels = nnx.List(Level(*widths[i : i + 2], **options) for i in range(len(widths) - 1))
        self.head = nnx.Linear(widths[0], classes, **options)

    def __call__(self, features: Array, maps: Maps) -> Array:
        """float32 logits for each row of `features`."""
        within, down = maps
        x, skips = self.stem(features, within[0]), []
        for i, level in enumerate(self.levels):
            skips.append(x)
            x = level.encode(level.down(x, down[i]), within[i + 1])
        for i, level in reversed(list(enumerate(self.levels))):
            x = jnp.concatenate([skips[i], level.up(x, down[i].inverse())], 1)
            x = level.decode(x, within[i])
        return self.head(x).astype(jnp.float32)
