"""The box ops in the fastest plain JAX that is known. They do not handle padding."""

import jax.numpy as jnp
from jax import lax


def _local(x, y, box):
    cos, sin, x, y = jnp.cos(box[6]), jnp.sin(box[6]), x - box[0], y - box[1]
    return cos * x + sin * y, cos * y - sin * x


def _overlap(a, b):
    """The shared area: the integral of clip(x) d clip(y) round b, in a's frame."""
    (cx, cy), w, h = _local(b[0], b[1], a), a[3] / 2, a[4] / 2
    ca, sa, cb, sb = jnp.cos(a[6]), jnp.sin(a[6]), jnp.cos(b[6]), jnp.sin(b[6])
    cos, sin = ca * cb + sa * sb, ca * sb - sa * cb
    halves = [(i * b[3] / 2, j * b[4] / 2) for i, j in ((1, 1), (-1, 1), (-1, -1), (1, -1))]
    corners = [(cx + cos * u - sin * v, cy + sin * u + cos * v) for u, v in halves]
    area = 0
    for (x0, y0), (x1, y1) in zip(corners, corners[1:] + corners[:1], strict=True):
        ya, yb = jnp.clip(y0, -h, h), jnp.clip(y1, -h, h)
        slope = (x1 - x0) / jnp.where(ya == yb, 1, y1 - y0)
        xa, xb = x0 + (ya - y0) * slope, x0 + (yb - y0) * slope
        pa, pb = jnp.clip(xa, -w, w), jnp.clip(xb, -w, w)
        left = jnp.minimum(xb, -w) - jnp.minimum(xa, -w)
        right = jnp.maximum(xb, w) - jnp.maximum(xa, w)
        span = left + (pb - pa) + right
        mean = (w * (right - left) + (pb - pa) * (pa + pb) / 2) / jnp.where(span == 0, 1, span)
        area += (yb - ya) * jnp.where(span == 0, pa, mean)
    return jnp.maximum(area, 0)


def _iou(a, b, volume):
    shared, own = _overlap(a, b), [x[3] * x[4] for x in (a, b)]
    if volume:
        height = jnp.minimum((a[5] + b[5]) / 2 - abs(a[2] - b[2]), jnp.minimum(a[5], b[5]))
        shared, own = shared * jnp.maximum(height, 0), [own[0] * a[5], own[1] * b[5]]
    return jnp.minimum(shared / jnp.maximum(own[0] + own[1] - shared, 1e-30), 1)


def iou(a, b, volume=False):
    return _iou(a.T[:, :, None], b.T[:, None], volume)


def aligned_iou(a, b, volume=False):
    return _iou(a.T, b.T, volume)


def nms(boxes, scores, threshold):
    """Iterates all the boxes at once to the fixed point, four rounds between tests."""
    order, rank = jnp.argsort(-scores), jnp.arange(len(boxes))
    beaten_by = (iou(boxes[order], boxes[order]) > threshold) & (rank < rank[:, None])
    step = lambda keep: ~(beaten_by & keep).any(1)

    def rounds(state):
        keep = step(step(step(state[0])))
        return step(keep), keep

    everything = jnp.ones(len(boxes), bool)
    keep, _ = lax.while_loop(lambda s: (s[0] != s[1]).any(), rounds, (everything, ~everything))
    return everything.at[order].set(keep)


def points_in_boxes(points, boxes):
    (x, y, z), box = points.T[:, :, None], boxes.T
    u, v = _local(x, y, box)
    inside = (abs(u) <= box[3] / 2) & (abs(v) <= box[4] / 2) & (abs(z - box[2]) <= box[5] / 2)
    first = jnp.where(inside, jnp.arange(len(boxes)), len(boxes)).min(1)
    return jnp.where(first < len(boxes), first, -1)
