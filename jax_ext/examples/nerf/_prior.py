"""A fixed term of the log density, which keeps the space round each camera thin.

Matter tends to stay where training first puts it. Near a camera it explains that one photograph
perfectly, as a floater, and at infinity likewise. So the field starts as a fog that stops most of a
ray within the scene, with a hollow round every camera. Photographs that agree can still fill one.
"""

import jax
import numpy as np
from jax import Array

from jax_ext import fields
from jax_ext.examples._common.capture import Stage

RESOLUTION = 48  # across the contracted space
SHAPE = (1, (RESOLUTION + 1) ** 3, 1)  # as a dense table of `hash_encode`
INSIDE, OUTSIDE = -3.5, 0.5  # of a hollow
CORE = 0.6  # the share of a hollow's radius within which the term is flat


def _radii(stage: Stage) -> np.ndarray:
    """How far each camera stands from the nearest surface, as well as that is known."""
    nearest = 2 * stage.cameras.near_planes(stage.points)
    if len(stage.points):
        return nearest
    from_centre = np.linalg.norm(stage.cameras.positions, axis=1)
    return np.maximum(nearest, 0.6 * from_centre).clip(0.3)


def table(stage: Stage) -> np.ndarray:
    z, y, x = np.meshgrid(
        *[np.linspace(-1, 1, RESOLUTION + 1, dtype=np.float32)] * 3, indexing="ij"
    )
    contracted = np.stack([x, y, z]).reshape(3, -1)
    reach = np.abs(contracted).max(0).clip(0.5, 0.999)
    vertices = contracted / (2 * reach * (1 - reach))  # which undoes `fields.contract`
    nearest = np.full(SHAPE[1], np.inf, np.float32)
    for eye, radius in zip(stage.cameras.positions, _radii(stage), strict=True):
        nearest = np.minimum(nearest, np.linalg.norm(vertices - eye[:, None], axis=0) / radius)
    return np.interp(nearest, [CORE, 1], [INSIDE, OUTSIDE]).astype(np.float32).reshape(SHAPE)


def read(prior: Array, positions: Array) -> Array:
    prior, positions = jax.lax.stop_gradient((prior, positions))
    x = fields.contract(positions) / 2 + 0.5
    return fields.hash_encode(prior, x, [RESOLUTION], coherent=True)[..., 0]
