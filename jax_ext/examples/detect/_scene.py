"""A lidar sweep with its labels, in the form that the detector trains on."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jax_ext import boxes, scatter

FEWEST_POINTS = 5  # in a box that must be found


class Scene(NamedTuple):
    """In metres, with the ground near z = 0. A batch of scenes has one more leading axis."""

    points: Array  # [P, 3], with NaN for padding
    truth: Array  # [M, 7], with NaN for padding
    ignored: Array  # [M], true for a box that need not be found

    def ignoring_hidden(self) -> "Scene":
        holders = boxes.points_in_boxes(self.points, self.truth)
        counts = scatter.segment_sum(jnp.ones_like(holders), holders, len(self.truth))
        return self._replace(ignored=self.ignored | (counts < FEWEST_POINTS))

    def turned(self, yaw: Array) -> "Scene":
        """About the z axis."""
        truth = jnp.column_stack([turn(self.truth[:, :3], yaw), self.truth[:, 3:]])
        return self._replace(points=turn(self.points, yaw), truth=truth.at[:, 6].add(yaw))


def turn(xyz: Array, yaw: Array) -> Array:
    x, y, z = jnp.moveaxis(xyz, -1, 0)
    cos, sin = jnp.cos(yaw), jnp.sin(yaw)
    return jnp.stack(jnp.broadcast_arrays(cos * x - sin * y, sin * x + cos * y, z), -1)
