"""A cloud cut into compact tiles of equal size: the leaves of a balanced k-d tree, in jnp."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ext._core.checks import INT32_MAX
from jax_ext.points._clouds import then_by


class Boxes(NamedTuple):
    """What bounds each of some tiles."""

    low: Array  # [D, tiles]
    high: Array
    least_id: Array  # [tiles]
    greatest_id: Array
    least_index: Array


class Tiles(NamedTuple):
    """Padding has the index `INT32_MAX` and the id -1."""

    coordinates: Array  # [D, tiles, size]
    indices: Array  # [tiles, size], the rows in the cloud
    ids: Array  # [tiles, size]

    def boxes(self) -> Boxes:
        real = self.ids >= 0
        return Boxes(
            jnp.where(real, self.coordinates, np.inf).min(-1),
            jnp.where(real, self.coordinates, -np.inf).max(-1),
            jnp.where(real, self.ids, INT32_MAX).min(-1),
            self.ids.max(-1),
            self.indices.min(-1),
        )


def cut(cloud: Array, ids: Array, size: int) -> Tiles:
    """Tiles of roughly `size` points. Their number is a power of two."""
    order = _tree_order(cloud, ids, max(0, round(math.log2(len(cloud) / size))))
    own = ids.at[order].get(mode="fill", fill_value=-1)
    coordinates = jnp.where(own >= 0, cloud.T.at[:, order].get(mode="clip"), 0)
    return Tiles(coordinates, jnp.where(own >= 0, order, INT32_MAX), own)


def _tree_order(cloud: Array, ids: Array, levels: int) -> Array:
    """`[2**levels, size]` rows of the cloud, filled up with rows past its end.

    Each level halves every part: by id while it has several, and then along its longest axis.
    Splits at medians do not care where the cloud lies, or how far its outliers are. The rows are
    sorted along each axis once, and each level only partitions those lists (Brown, "Building a
    balanced k-d tree in O(kn log n) time", 2015).
    """
    size = -(-len(cloud) // 2**levels)
    total, real = size << levels, (ids >= 0).sum(dtype=np.int32)
    places = jnp.arange(total, dtype=np.int32)
    columns = jnp.pad(cloud.T, ((0, 0), (0, total - len(cloud))))
    ids = jnp.pad(ids, (0, total - len(cloud)), constant_values=-1).astype(np.uint32)
    lists = lax.map(lambda x: then_by(then_by(places, x), ids), columns)

    def halve(level: Array, lists: Array) -> Array:
        length = total >> level
        starts = jnp.arange(2**levels // 2, dtype=np.int32) % (1 << level) * length
        ends = jnp.clip(real - 1, starts, starts + length - 1)  # padding stays at the very end
        at = lambda places: jnp.take_along_axis(columns, lists[:, places], 1)
        part, within = lax.div(places, length), lax.rem(places, length)
        longest = abs(at(ends) - at(starts)).argmax(0).astype(np.int32)[part]
        goes_right = _placed(within >= length // 2, lists[longest, places])

        def partitioned(rows: Array) -> Array:
            right = goes_right[rows]
            rights = right.cumsum(dtype=np.int32) - part * (length // 2)
            return _placed(
                rows, jnp.where(right, part * length + length // 2 + rights - 1, places - rights)
            )

        return jax.vmap(partitioned)(lists)

    if levels:
        lists = lax.fori_loop(np.int32(0), np.int32(levels), halve, lists)
    return lists[0].reshape(-1, size)


def _placed(values: Array, permutation: Array) -> Array:
    options = dict(unique_indices=True, mode="promise_in_bounds")
    return jnp.zeros_like(values).at[permutation].set(values, **options)  # type: ignore[arg-type]
