"""The sweep's cases for voxel pooling and lift-splat, on the rigs of two published models."""

import dataclasses
import functools
from functools import partial

import jax
import numpy as np

from benchmarks.bev import plain, workloads
from benchmarks.sweep_cases import (
    MOST_BYTES,
    Case,
    Contest,
    any_precision,
    any_width,
    between,
    noise,
    pick,
)
from jax_ext import bev


@functools.cache
def _cells(rig, batch, depths):
    """At so many depths over the rig's range, and its grid."""
    model = workloads.RIGS[rig]
    planes = np.linspace(model.depths[0], model.depths[-1], depths)
    cells = workloads.inputs(dataclasses.replace(model, batch=batch, depths=planes))[2]
    return jax.device_put(cells), model.grid


def _flat(pooled):
    return pooled.reshape(-1, pooled.shape[-1])


def lift_splat(rig, batch, depths, width, dtype):
    cells, grid = _cells(rig, batch, depths)

    def inputs(cells):
        b, n, d, h, w, _ = cells.shape
        return noise(0, b, n, d, h, w, dtype=dtype), noise(1, b, n, h, w, width, dtype=dtype), cells

    def by_hand(*args):
        pooled, *gradients = plain.splat_and_gradients(*args, grid)
        return pooled, tuple(gradients)

    ours = lambda *args: _flat(bev.lift_splat(*args, grid))
    forms = [partial(form, grid=grid) for form in (plain.splat, plain.splat_stored)]
    return Contest(
        ours, forms, inputs, (cells,), differentiated=2, by_hand=[by_hand], autodiff=False
    )


def voxel_pool(rig, batch, depths, width, dtype):
    cells, grid = _cells(rig, batch, depths)
    inputs = lambda cells: (noise(0, *cells.shape[:-1], width, dtype=dtype), cells)
    ours = lambda *args: _flat(bev.voxel_pool(*args, grid))
    return Contest(ours, [partial(plain.pool, grid=grid)], inputs, (cells,))


SMALL = dict(batch=1, depths=2, width=3)
_BEVDEPTH = dict(rig="BEVDepth", batch=4, depths=112)
KNOWN = [
    Case(lift_splat, **_BEVDEPTH, width=81, dtype="float32", grad=True),
    Case(lift_splat, **_BEVDEPTH, width=100, dtype="bfloat16", grad=True),
    Case(lift_splat, **_BEVDEPTH, width=1, dtype="float32", grad=True),
    Case(voxel_pool, **_BEVDEPTH, width=81, dtype="bfloat16", grad=True),
]


def draw(rng):
    for build in (lift_splat, voxel_pool):
        rig, batch, depths = (
            pick(rng, list(workloads.RIGS)),
            pick(rng, (1, 2, 4)),
            between(rng, 8, 118),
        )
        points = batch * 6 * depths * np.prod(workloads.RIGS[rig].feature_size)
        width = any_width(rng, min(512, MOST_BYTES // 4 // points - 15))
        yield Case(build, rig=rig, batch=batch, depths=depths, width=width, **any_precision(rng))
