"""A footprint is a Gaussian as one camera sees it: 8 floats, as in cuda/splats/footprint.cuh."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

TILE = 16  # pixels on a side
LEAST_ALPHA = 1 / 255
LOG_LEAST_ALPHA = math.log(LEAST_ALPHA)
UNSEEN = -100.0  # the log opacity of a Gaussian that is not drawn
FLOATS = 8


class Footprints(NamedTuple):
    """At an offset from the centre, `log(alpha) = log_opacity - ((u dx + v dy)^2 + (w dy)^2) / 2`.

    So u, v and w are the Cholesky factor of the inverse covariance. Unlike the inverse itself, it
    does not cancel in float32 for a long, thin Gaussian.
    """

    x: Array
    y: Array
    u: Array
    v: Array
    w: Array
    log_opacity: Array
    depth: Array

    @classmethod
    def of(cls, packed: Array) -> "Footprints":
        return cls(*(packed[..., i] for i in range(len(cls._fields))))

    def packed(self) -> Array:
        return jnp.stack([*self, jnp.zeros_like(self.x)], -1)


def tile_grid(width: int, height: int) -> tuple[int, int]:
    """How many tiles there are across and down."""
    return -(-width // TILE), -(-height // TILE)
