"""The space round the cameras, which is probably empty.

A Gaussian between one camera and the subject is behind the subject for the cameras opposite, and
can serve them as background. It then veils new views. So Gaussians start outside a ball round each
camera, and pay for their opacity inside one. Photographs that agree can still fill a ball.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ext import splats
from jax_ext.examples._common.capture import Stage

MOST = 128  # cameras
OUTLIERS = 0.5  # the percentage of the sparse points that may lie inside a ball
CORE, RIM = 0.85, 0.95  # the shares of its radius between which a ball fades out
WEIGHT = 10.0  # of the mean opacity that lies inside


def of(stage: Stage) -> np.ndarray:
    """Centres and radii, `[H, 4]`. A ball reaches to the nearest sparse points in any direction."""
    if not len(stage.points):
        return np.zeros((0, 4), np.float32)
    eyes = stage.cameras.positions[:: -(-len(stage.cameras) // MOST)]
    distances = np.linalg.norm(stage.points - eyes[:, None], axis=-1)
    return np.c_[eyes, np.percentile(distances, OUTLIERS, 1).clip(1e-6)].astype(np.float32)


def emptiness(hollows: Array | np.ndarray, points: Array | np.ndarray) -> Array:
    """From 0 outside every ball to 1 in the core of any."""
    squares = sum((points[..., axis, None] - hollows[:, axis]) ** 2 for axis in range(3))
    nearest = jnp.sqrt(jnp.min(squares / hollows[:, 3] ** 2, -1, initial=1))
    return ((RIM - nearest) / (RIM - CORE)).clip(0, 1)


def penalty(hollows: Array, gaussians: splats.Gaussians) -> Array:
    inside = emptiness(hollows, jax.lax.stop_gradient(gaussians.means))
    return WEIGHT * (inside * gaussians.opacities).sum() / gaussians.alive.sum().clip(1)
