"""Voxel pooling and lift-splat, from cells and with a plan; then deformable attention."""

import itertools
import math
from functools import partial

import jax
import jax.numpy as jnp

from benchmarks.bev import attention, plain
from benchmarks.bev.workloads import CHANNELS, RIGS, inputs
from benchmarks.timing import Jax, with_grad
from jax_ext import bev

OPS = POOL, FORWARD, BOTH = (
    "voxel_pool with gradient",
    "lift_splat forward",
    "lift_splat with gradients",
)
SOURCES = FROM_CELLS, PLANNED = "from cells", "with a plan"


def our_ops(grid):
    pool, splat = partial(bev.voxel_pool, grid=grid), partial(bev.lift_splat, grid=grid)
    return {POOL: with_grad(pool, 1), FORWARD: splat, BOTH: with_grad(splat, 2)}


def plain_forms(grid):
    splats = [partial(form, grid=grid) for form in (plain.splat, plain.splat_stored)]
    return {
        POOL: [with_grad(partial(plain.pool, grid=grid), 1)],
        FORWARD: splats,
        BOTH: [partial(plain.splat_and_gradients, grid=grid), *(with_grad(f, 2) for f in splats)],
    }


def floor_bytes(op, floats, cells, grid):
    given = sum(x.nbytes for x in floats)
    pooled = len(cells) * math.prod(grid) * CHANNELS * floats[0].itemsize
    if op == FORWARD:
        return given + cells.nbytes + pooled
    kept = float(((cells >= 0) & (cells < jnp.array(grid))).all(-1).mean())
    return given * (1 + kept if op == POOL else 3) + 2 * cells.nbytes + 2 * pooled


def compare(report, case, depth, context, cells, grid, *, peers=True, suffix=""):
    for op, source in itertools.product(OPS, SOURCES):
        name = f"{op}, {case}, {source}{suffix}"
        if not report.wants(name):
            continue
        floats = [jax.jit(plain.lift)(depth, context)] if op == POOL else [depth, context]
        where = bev.plan(cells, grid) if source == PLANNED else cells
        ours = Jax(our_ops(grid)[op], *floats, where)
        forms = {"plain JAX": [Jax(form, *floats, cells) for form in plain_forms(grid)[op]]}
        others = forms if peers and source == FROM_CELLS else {}
        report.compare(name, ours, others, floor_bytes(op, floats, cells, grid))


def run(report):
    for model, rig in RIGS.items():
        depth, context, cells = jax.device_put(inputs(rig))
        for dtype in ("float32", "bfloat16"):
            floats = depth.astype(dtype), context.astype(dtype)
            compare(report, f"{model} {dtype}", *floats, cells, rig.grid)
        if model == "BEVDepth":
            crowded = jnp.zeros_like(cells)
            compare(report, "all in one cell", depth, context, crowded, rig.grid, peers=False)
            larger = (jnp.concatenate([x] * 10) for x in (depth, context, cells))
            compare(report, f"{model} float32", *larger, rig.grid, peers=False, suffix=" x10")
    attention.run(report)
