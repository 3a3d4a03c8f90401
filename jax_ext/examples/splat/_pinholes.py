"""Resampling photographs as a pinhole would have taken them, which splats are drawn through."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ext.examples._common.capture import Source
from jax_ext.scenes import BadScene, Cameras, Scene, Views


@jax.jit
def _resample(lens: Cameras, pinhole: Cameras, image: Array, mask: Array) -> tuple[Array, Array]:
    """The image in bytes, and which of its pixels the photograph covers and keeps."""
    height, width = mask.shape
    origins, directions = pinhole.rays(0, jnp.dstack(jnp.mgrid[:height, :width][::-1]) + 0.5)
    x, y = jnp.unstack(lens.project(0, origins + directions), axis=-1)
    at = jnp.nan_to_num(jnp.stack([y, x])) - 0.5
    read = lambda plane: jax.scipy.ndimage.map_coordinates(plane, list(at), order=1, mode="nearest")
    covered = (x >= 0) & (x <= width) & (y >= 0) & (y <= height)
    pixels = (255 * jax.vmap(read, 2, 2)(image)).round().astype(np.uint8)
    return pixels, covered & (read(mask.astype(np.float32)) > 0.99)


def _views(views: Views) -> Views:
    lenses = views.cameras
    if lenses.models == ("pinhole",):
        return views
    pinholes = Cameras.create(lenses.viewmat, lenses.K, lenses.sizes)
    images, masks = [], []
    for view, size in enumerate(lenses.sizes):
        kept = np.ones(size, bool) if views.runs is None else views.mask(view)
        image, mask = jax.device_get(
            _resample(lenses[view], pinholes[view], views.image(view), kept)
        )
        images.append(image)
        masks.append(None if mask.all() else mask)
    return Views.create(pinholes, images, masks=masks, names=views.names)


def undistorted(scene: Scene, source: Source) -> Scene:
    """Each camera keeps its focal length and size. What its photograph does not cover is masked."""
    if "equirectangular" in scene.train.cameras.models + scene.test.cameras.models:
        raise BadScene(
            f"{source}: has equirectangular cameras, which splats cannot be drawn through; "
            "the nerf example takes them"
        )
    return dataclasses.replace(scene, train=_views(scene.train), test=_views(scene.test))
