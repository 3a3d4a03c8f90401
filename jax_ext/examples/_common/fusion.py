"""Fuses depth maps into a truncated signed distance grid, after Curless and Levoy (1996)."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ext.scenes import Cameras

TRUNCATION = 4  # cells: how far from a surface its signed distance is recorded
# A view's vote on a node weighs from 1 at its surface down to 0 behind it, and down to this in the
# free space before it. At 1, rays that only just miss a surface would cut terraces into it.
FREE_WEIGHT = 0.2


@dataclasses.dataclass(frozen=True)
class Volume:
    """Values at the nodes `lower + cell_size * (i, j, k)` of a grid."""

    lower: np.ndarray  # [3]
    cell_size: float
    distances: np.ndarray  # [X, Y, Z], from -1 inside to 1 outside; NaN where no view saw the node
    colors: np.ndarray  # [4, X, Y, Z]: weighted sums of red, green and blue, then of the weights


class _Sums(NamedTuple):
    distances: Array
    weights: Array
    colors: Array


def fuse(
    images: Sequence[np.ndarray],
    distances: Sequence[np.ndarray],
    cameras: Cameras,
    lower: np.ndarray,
    upper: np.ndarray,
    resolution: int,
) -> Volume:
    """The weighted mean over the views of each node's signed distance, on a grid of cubic cells.

    The arguments are those of `geometry.mesh`, already checked, with colours from 0 to 1.
    """
    cell_size = float((upper - lower).max() / (resolution - 1))
    shape = tuple(max(2, round(side / cell_size) + 1) for side in upper - lower)
    sums = _Sums(*(jnp.zeros(size, jnp.float32) for size in (shape, shape, (4, *shape))))
    on_device, corner = jax.device_put(cameras), lower.astype(np.float32)
    largest = np.max([depth.shape for depth in distances], axis=0)
    for index, (image, depth) in enumerate(zip(images, distances, strict=True)):
        view = np.zeros((4, *largest), np.float32)  # one size for all, so that this compiles once
        height, width = depth.shape
        view[:3, :height, :width] = np.moveaxis(image, -1, 0)
        view[3, :height, :width] = np.where(np.isnan(depth), np.inf, depth)
        size = np.array([width, height], np.int32)
        sums = _add_view(sums, on_device, np.int32(index), view, size, corner, cell_size)
    with np.errstate(invalid="ignore"):
        mean = np.asarray(sums.distances) / np.asarray(sums.weights)
    return Volume(lower, cell_size, mean, np.asarray(sums.colors))


@functools.partial(jax.jit, donate_argnums=0)
def _add_view(
    sums: _Sums,
    cameras: Cameras,
    index: Array,
    view: Array,
    size: Array,
    lower: Array,
    cell_size: Array,
) -> _Sums:
    """Add one view: `[4, H, W]` planes of colour and distance, of which `size` pixels are real."""
    steps = jnp.indices(sums.weights.shape, jnp.float32)
    nodes = [lower[axis] + cell_size * steps[axis] for axis in range(3)]
    pixels = cameras.project(index, jnp.stack(nodes, -1)).astype(jnp.float32)
    x, y, (width, height) = pixels[..., 0], pixels[..., 1], size.astype(jnp.float32)
    seen = (x >= 0) & (x <= width) & (y >= 0) & (y <= height)
    x, y = jnp.clip(x - 0.5, 0, width - 1), jnp.clip(y - 0.5, 0, height - 1)
    x, y = jnp.where(seen, x, 0), jnp.where(seen, y, 0)

    band = TRUNCATION * cell_size
    nearest = view[:, jnp.round(y).astype(jnp.int32), jnp.round(x).astype(jnp.int32)]
    # Interpolation smooths a surface, but across a silhouette it would invent one.
    smooth = jax.scipy.ndimage.map_coordinates(view[3], [y, x], order=1, mode="nearest")
    depth = jnp.where(abs(smooth - nearest[3]) < band / 2, smooth, nearest[3])

    eye = cameras.rays(index, jnp.stack([width, height]) / 2)[0].astype(jnp.float32)
    reach = jnp.sqrt(sum((nodes[axis] - eye[axis]) ** 2 for axis in range(3)))
    signed = jnp.clip((depth - reach) / band, -1, 1)  # 1 all along an empty ray, which carves
    closeness = jnp.where(seen, 1 - abs(signed), 0)
    weight = jnp.where(seen & (signed > 0), jnp.maximum(closeness, FREE_WEIGHT), closeness)
    return _Sums(
        sums.distances + weight * signed,
        sums.weights + weight,
        sums.colors + closeness[None] ** 2 * nearest.at[3].set(1),
    )
