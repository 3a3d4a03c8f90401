"""The sweep's cases for the box ops, and for deformable attention."""

import math
from functools import partial

import jax.numpy as jnp
import numpy as np

from benchmarks.bev import attention
from benchmarks.boxes import plain_jax
from benchmarks.sweep_cases import (
    Case,
    Contest,
    any_precision,
    any_width,
    between,
    bits,
    in_float32,
    noise,
    pick,
)
from jax_ext import bev, boxes


def _proposals(seed, count, objects):
    """Car-sized boxes, each near one of so many objects, which lie about 10 m apart."""
    places = noise(0, objects, 7) * np.float32([10 * objects**0.5] * 2 + [0, 0, 0, 0, 6])
    jitter = (noise(seed, count, 7) - 0.5) * np.float32([1.5, 1.5, 0.4, 1, 0.4, 0.4, 0.5])
    return (
        places[bits(seed + 1, count) % objects] + jitter + np.float32([0, 0, 0, 4.4, 1.9, 1.6, 0])
    )


def _contest(op, inputs, differentiated=1, **options):
    ours, plain = (partial(getattr(module, op), **options) for module in (boxes, plain_jax))
    return Contest(ours, [plain], inputs, differentiated=differentiated)


def iou(rows, columns, objects, volume):
    inputs = lambda: (_proposals(1, rows, objects), _proposals(3, columns, objects))
    return _contest("iou", inputs, volume=volume)


def aligned_iou(rows, volume):
    inputs = lambda: (_proposals(1, rows, 1), _proposals(3, rows, 1))
    return _contest("aligned_iou", inputs, differentiated=2, volume=volume)


def nms(rows, objects, threshold):
    inputs = lambda: (_proposals(1, rows, objects), noise(3, rows))
    return _contest("nms", inputs, threshold=threshold)


def points_in_boxes(rows, objects):
    reach = np.float32([10 * objects**0.5] * 2 + [1])
    return _contest(
        "points_in_boxes", lambda: (noise(3, rows, 3) * reach, _proposals(1, objects, objects))
    )


def deformable_attention(batch, queries, side, levels, heads, points, width, order, dtype):
    """Queries look near the cells of a grid, row by row, or else anywhere."""
    shapes = tuple((-(-side // 2**level),) * 2 for level in range(levels))
    samples = (batch, queries, heads, levels, points)

    def inputs():
        across = math.isqrt(queries - 1) + 1
        cells = (jnp.stack(jnp.divmod(jnp.arange(queries), across)[::-1], -1) + 0.5) / across
        centres = cells if order == "grid" else noise(0, queries, 2)
        offsets = (noise(1, *samples, 2) - 0.5) * np.float32(attention.WINDOW / np.array(shapes))[
            :, None
        ]
        value = noise(2, batch, sum(map(math.prod, shapes)), heads, width, dtype=dtype)
        return value, centres[:, None, None, None] + offsets, noise(3, *samples, dtype=dtype)

    ours = lambda value, *rest: bev.deformable_attention(value, shapes, *rest)
    forms = [partial(attention.plain, split=split, levels=shapes) for split in (False, True)]
    return Contest(ours, [in_float32(form) for form in forms], inputs, differentiated=3)


SMALL = dict(
    rows=50, columns=20, objects=5, batch=2, queries=9, side=12, heads=2, points=2, width=3
)
_DETR = dict(batch=2, queries=900, side=100, levels=4, heads=8, points=4, width=32, order="any")
_TEMPORAL = dict(batch=2, queries=40_000, side=200, levels=1, heads=8, points=4, order="grid")
KNOWN = [
    Case(iou, rows=4096, columns=4096, objects=1, volume=True),
    Case(iou, rows=200_000, columns=3, objects=100, volume=False),
    Case(iou, rows=100, columns=100, objects=1, volume=False),
    Case(aligned_iou, rows=1_000_000, volume=True, grad=True),
    Case(nms, rows=100, objects=10, threshold=0.1),
    Case(nms, rows=9000, objects=1, threshold=0.8),
    Case(points_in_boxes, rows=1000, objects=5000),
    Case(deformable_attention, **_DETR, dtype="float32", grad=True),
    Case(deformable_attention, **_TEMPORAL, width=32, dtype="bfloat16", grad=True),
    Case(deformable_attention, **_TEMPORAL, width=3, dtype="float32", grad=False),
]


def draw(rng):
    either = lambda: pick(rng, [False, True])
    rows, objects = between(rng, 10, 2e5), between(rng, 1, 500)
    yield Case(
        iou,
        rows=rows,
        columns=between(rng, 1, min(2e4, 2e8 / rows)),
        objects=objects,
        volume=either(),
    )
    yield Case(aligned_iou, rows=between(rng, 10, 2e6), volume=either(), grad=either())
    yield Case(
        nms, rows=between(rng, 10, 2e4), objects=objects, threshold=pick(rng, [0.01, 0.1, 0.7])
    )
    yield Case(points_in_boxes, rows=between(rng, 1e3, 2e6), objects=objects)
    yield Case(
        deformable_attention,
        batch=between(rng, 1, 6),
        queries=between(rng, 100, 1e4),
        side=between(rng, 16, 200),
        levels=between(rng, 1, 4),
        heads=pick(rng, [1, 4, 8]),
        points=between(rng, 1, 8),
        width=any_width(rng, 128),
        order=pick(rng, ["grid", "any"]),
        **any_precision(rng),
    )
