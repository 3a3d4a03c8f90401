"""Whole frames of rays in pixel order, most of which are empty."""

import functools

import jax
import numpy as np

from benchmarks.sweep_cases import data
from jax_ext import rays, scenes

RESOLUTION = 128


def disc(height, width, share, samples):
    """Each ray's count, where those on a disc that covers `share` of the frame have `samples`."""
    v, u = np.mgrid[:height, :width]
    on_disc = np.hypot(v - height / 2, u - width / 2) ** 2 < share * height * width / np.pi
    return (on_disc * samples).astype(np.int32).ravel()


@functools.cache
def _skull():
    """A real camera, and a grid whose occupied cells hold a point of the COLMAP model."""
    scene = scenes.read(data("skull"), downscale=8)
    counts, _ = np.histogramdd(scene.points, RESOLUTION, [(-1, 1)] * 3)
    return scene.train.cameras[0], rays.OccupancyGrid.from_mask(counts > 0, -1.0, 1.0)


@functools.cache
def view(height):
    """The origins and directions of a 16:9 frame of the skull, and its grid."""
    (camera, grid), width = _skull(), height * 16 // 9
    pixels = np.float32(np.mgrid[:width, :height].T.reshape(-1, 2) + 0.5)
    return *jax.jit(lambda c, p: c.rays(0, p))(camera.resized((height, width)), pixels), grid


@functools.partial(jax.jit, static_argnames="capacity")
def _march(origins, directions, grid, step_size, capacity):
    samples = rays.march(origins, directions, grid, step_size=step_size, capacity=capacity)
    return samples.packing.counts, samples.valid.sum() + samples.dropped


@functools.cache
def samples_needed(height, step_size):
    return int(_march(*view(height), step_size, 1)[1])


def marched(height, capacity):
    """Each ray's count from `march`, with steps that fill about four fifths of the capacity."""
    step_size = samples_needed(height, 1 / RESOLUTION) / (0.8 * capacity * RESOLUTION)
    return _march(*view(height), step_size, capacity)[0]
