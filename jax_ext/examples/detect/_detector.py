"""A detector after CenterPoint (Yin et al. 2021).

A sparse backbone turns voxels into a map seen from above. Each cell of that map scores whether an
object is centred in it, and proposes a box. A box is found up to a half turn: front and back are
not told apart.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jax_ext import boxes, sparse
from jax_ext.examples.detect._scene import Scene
from jax_ext.nnx import Pointwise, SparseBatchNorm, StridedConv, SubmanifoldConv

CELL = 0.8  # of the map, in metres
FLOOR, LAYERS = -1.0, 6  # voxels fill so many cells' heights above the floor
FEATURES = 4  # a voxel's mean point: its place in the voxel, and its height
TYPICAL_SIZE = np.array([4.4, 1.9, 1.6], np.float32)
PROPOSALS, NMS_IOU = 512, 0.1


@dataclasses.dataclass(frozen=True)
class Grid:
    """The voxels of a square about the origin."""

    reach: float  # half its side, in metres
    strides: int  # how often the backbone halves the resolution
    capacity: int = 0  # of voxels, in a batch; 0 for one for each point

    @property
    def voxel_size(self) -> float:
        return CELL / 2**self.strides

    def voxelize(self, points: Array) -> tuple[sparse.SparseTensor, Array]:
        """Scenes `[B, P, 3]` as one tensor, and the count of voxels that did not fit."""
        side = round(2 * self.reach / CELL)
        shape = [cells * 2**self.strides for cells in (LAYERS, side, side)]
        lower, xyz = np.array([-self.reach, -self.reach, FLOOR], np.float32), points.reshape(-1, 3)
        voxels = sparse.voxelize(
            xyz,
            jnp.column_stack([(xyz - lower) / self.voxel_size % 1 - 0.5, xyz[:, 2]]),
            lower=lower,
            voxel_size=self.voxel_size,
            shape=shape,
            capacity=self.capacity or len(xyz),
            batch=jnp.repeat(jnp.arange(len(points)), points.shape[1]),
        )
        return sparse.SparseTensor(voxels.features, voxels.coords, shape), voxels.dropped


class Detector(nnx.Module):
    """`widths` are the channels at each level of the backbone. The last is the map's too."""

    def __init__(self, widths: Sequence[int], *, dtype: Any, rngs: nnx.Rngs):
        options: dict[str, Any] = dict(dtype=dtype, rngs=rngs)

        def sparse_unit(
            layer: Any, inputs: int, outputs: int, *size: Any, **window: Any
        ) -> list[Any]:
            conv = layer(inputs, outputs, *size, **window, use_bias=False, **options)
            return [conv, SparseBatchNorm(outputs, momentum=0.9, **options), Pointwise(nnx.relu)]

        def dense_unit() -> nnx.Sequential:
            conv = nnx.Conv(width, width, (3, 3), use_bias=False, **options)
            return nnx.Sequential(conv, nnx.BatchNorm(width, momentum=0.9, **options), nnx.relu)

        layers, width = sparse_unit(SubmanifoldConv, FEATURES, widths[0]), widths[-1]
        for fine, coarse in itertools.pairwise(widths):
            layers += sparse_unit(StridedConv, fine, coarse, 2, stride=2)
            layers += sparse_unit(SubmanifoldConv, coarse, coarse)
        layers += sparse_unit(StridedConv, width, width, (LAYERS, 1, 1))  # a column to one cell
        self.backbone = nnx.Sequential(*layers)
        self.neck = nnx.List(dense_unit() for _ in range(4))
        self.head = nnx.Linear(width, 9, kernel_init=nnx.initializers.normal(0.01), rngs=rngs)

    def __call__(self, voxels: sparse.SparseTensor, batch_size: int) -> tuple[Array, Array]:
        """For each cell of the map: a logit, `[B, Y, X]`, and the code of a box, `[B, Y, X, 8]`."""
        x = self.backbone(voxels).to_dense(batch_size)[:, 0]
        for unit in self.neck:
            x = x + unit(x)
        out = self.head(x.astype(jnp.float32))
        return out[..., 0] - math.log(99), out[..., 1:]  # scores start at 0.01


def _centres(side: int) -> Array:
    """Of the map's cells, `[Y, X, (x, y)]`."""
    return jnp.stack(jnp.meshgrid(*[(jnp.arange(side) + 0.5 - side / 2) * CELL] * 2), -1)


def encode(box: Array, centre: Array) -> Array:
    """A box as seen from a cell: offsets, height, log sizes, and twice the yaw as a direction."""
    sizes, yaw = jnp.log(box[..., 3:6] / TYPICAL_SIZE), 2 * box[..., 6:]
    offset = (box[..., :2] - centre) / CELL
    return jnp.concatenate([offset, box[..., 2:3] - 0.8, sizes, jnp.sin(yaw), jnp.cos(yaw)], -1)


def decode(code: Array, centre: Array) -> Array:
    sizes = jnp.exp(code[..., 3:6].clip(-4, 4)) * TYPICAL_SIZE
    yaw = jnp.arctan2(code[..., 6:7], code[..., 7:] + 1e-6) / 2
    return jnp.concatenate([centre + code[..., :2] * CELL, code[..., 2:3] + 0.8, sizes, yaw], -1)


def losses(logits: Array, codes: Array, scene: Scene) -> tuple[Array, Array]:
    """One scene's loss, summed over its objects, and the count of those."""
    side, centres = len(logits), _centres(len(logits))
    own = jnp.floor(jnp.nan_to_num(scene.truth[:, :2]) / CELL + side / 2).astype(int)
    wanted = ~scene.ignored & ((own >= 0) & (own < side)).all(1)
    truth = jnp.where(wanted[:, None], scene.truth, 1)

    # A focal loss, against a Gaussian peak on each object's cell.
    along_x, along_y = jnp.exp(-((jnp.arange(side) - own.T[..., None]) ** 2) / 2)
    peaks = (wanted[:, None, None] * along_y[:, :, None] * along_x[:, None]).max(0)
    score = nnx.sigmoid(logits)
    missed = (1 - score) ** 2 * nnx.softplus(-logits)
    invented = (1 - peaks) ** 4 * score**2 * nnx.softplus(logits)
    heat = jnp.where(peaks > 0.99, missed, invented).sum()

    # The 3 x 3 cells round each centre all learn its box, since any of them may score highest.
    x, y = (own[:, None] + np.array(list(np.ndindex(3, 3))) - 1).clip(0, side - 1).T
    found, targets = codes[y, x], jnp.broadcast_to(truth, (9, *truth.shape))
    distance = abs(found - encode(targets, centres[y, x])).sum(-1)
    overlap = boxes.aligned_iou(decode(found, centres[y, x]), targets, volume=True)
    return heat + jnp.where(wanted, distance / 2 + 1 - overlap, 0).sum() / 9, wanted.sum()


def detections(logits: Array, codes: Array) -> tuple[Array, Array]:
    """One scene's boxes and their scores. Those that are suppressed are NaN."""
    best, cells = jax.lax.top_k(logits.ravel(), min(PROPOSALS, logits.size))
    found = decode(codes, _centres(len(logits))).reshape(-1, 7)[cells]
    keep = boxes.nms(found, best, NMS_IOU)
    return jnp.where(keep[:, None], found, jnp.nan), jnp.where(keep, nnx.sigmoid(best), jnp.nan)
