"""The geometry of one or two boxes, in jnp. Every function broadcasts over its boxes."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jax_ext._core import checks

FIELDS = 7
MOST_PAIRS = 2**22  # that a reference works on at once


def check_shape(op: str, name: str, boxes: Array, *leading: Any) -> None:
    checks.shape(op, name, boxes, [*leading, FIELDS], "for (x, y, z, dx, dy, dz, yaw)")


def widened(x: Array) -> Array:
    """Geometry is computed in at least float32."""
    return x.astype(checks.accumulator(x.dtype))


def is_real(boxes: Array) -> Array:
    """False for padding."""
    return jnp.isfinite(boxes).all(-1) & (boxes[..., 3:6] > 0).all(-1)


def by_rows(fn: Callable[[Array], Array], rows: Array, columns: int) -> Array:
    """`fn(rows)`, a few rows at a time, where it pairs each with `columns` others."""
    if len(rows) * columns <= MOST_PAIRS:
        return fn(rows)
    parts = -(-len(rows) // max(MOST_PAIRS // columns, 1))
    padded = jnp.pad(rows, ((0, -len(rows) % parts), (0, 0)))
    found = jax.lax.map(fn, padded.reshape(parts, -1, rows.shape[1]))
    return jax.lax.collapse(found, 0, 2)[: len(rows)]


class Box(NamedTuple):
    """Padding is made a unit box, so that no NaN reaches a derivative."""

    real: Array
    x: Array
    y: Array
    z: Array
    half_x: Array
    half_y: Array
    half_z: Array
    cos: Array
    sin: Array

    @classmethod
    def of(cls, boxes: Array) -> "Box":
        real = is_real(boxes)
        x, y, z, dx, dy, dz, yaw = (jnp.where(real, boxes[..., i], 1) for i in range(FIELDS))
        return cls(real, x, y, z, dx / 2, dy / 2, dz / 2, jnp.cos(yaw), jnp.sin(yaw))

    @property
    def area(self) -> Array:
        return 4 * self.half_x * self.half_y

    def local(self, x: Array, y: Array) -> tuple[Array, Array]:
        """A point in this box's frame."""
        x, y = x - self.x, y - self.y
        return self.cos * x + self.sin * y, self.cos * y - self.sin * x

    def pose_in(self, frame: "Box") -> tuple[Array, Array, Array, Array]:
        """This box's centre in the frame of another, and the cosine and sine of its yaw there."""
        cos = frame.cos * self.cos + frame.sin * self.sin
        sin = frame.cos * self.sin - frame.sin * self.cos
        parallel = (self.cos == frame.cos) & (self.sin == frame.sin)
        return (
            *frame.local(self.x, self.y),
            jnp.where(parallel, 1, cos),
            jnp.where(parallel, 0, sin),
        )


def _ratio(numerator: Array, denominator: Array) -> Array:
    """0 where the denominator is too small to matter."""
    matters = abs(denominator) > 1e-30
    return jnp.where(matters, numerator, 0) / jnp.where(matters, denominator, 1)


def _edge_integral(x0: Array, y0: Array, x1: Array, y1: Array, w: Array, h: Array) -> Array:
    """The integral of clip(x, -w, w) d clip(y, -h, h) along a straight edge."""
    ya, yb = jnp.clip(y0, -h, h), jnp.clip(y1, -h, h)
    slope = jnp.where(ya == yb, 0, _ratio(x1 - x0, y1 - y0))
    xa, xb = x0 + (ya - y0) * slope, x0 + (yb - y0) * slope
    pa, pb = jnp.clip(xa, -w, w), jnp.clip(xb, -w, w)
    left, right = jnp.minimum(xb, -w) - jnp.minimum(xa, -w), jnp.maximum(xb, w) - jnp.maximum(xa, w)
    middle, span = (pa + pb) / 2, left + (pb - pa) + right
    return (yb - ya) * (middle + _ratio(right * (w - middle) - left * (w + middle), span))


def _reaches(box: Box, frame: Box) -> Array:
    """Whether no side of `frame` has all of `box` beyond it."""
    x, y, cos, sin = map(abs, box.pose_in(frame))
    along_x = x < frame.half_x + cos * box.half_x + sin * box.half_y
    return along_x & (y < frame.half_y + sin * box.half_x + cos * box.half_y)


def _shared_area(a: Box, b: Box) -> Array:
    """The integral of clip(x) d clip(y) round b, in a's frame.

    It lists no vertices and is continuous, so equal or touching edges are no special case.
    """
    x, y, cos, sin = b.pose_in(a)
    halves = [(i * b.half_x, j * b.half_y) for i, j in ((1, 1), (-1, 1), (-1, -1), (1, -1))]
    ends = [(x + (cos * u - sin * v), y + (sin * u + cos * v)) for u, v in halves]
    area = sum(_edge_integral(*ends[i - 1], *ends[i], a.half_x, a.half_y) for i in range(4))
    meet = a.real & b.real & _reaches(a, b) & _reaches(b, a)
    return jnp.where(meet, jnp.maximum(area, 0), 0)


class _Overlap(NamedTuple):
    """Seen from above, every height is 1."""

    area: Array
    height: Array | int
    both: Array  # the sum of the two boxes' own volumes

    @classmethod
    def of(cls, a: Box, b: Box, volume: bool) -> "_Overlap":
        if not volume:
            return cls(_shared_area(a, b), 1, a.area + b.area)
        rise = b.z - a.z
        height = jnp.minimum(a.half_z, rise + b.half_z) - jnp.maximum(-a.half_z, rise - b.half_z)
        return cls(_shared_area(a, b), height, 2 * (a.area * a.half_z + b.area * b.half_z))

    def iou(self) -> Array:
        shared = self.area * self.height
        found = shared / (self.both - shared)
        return jnp.where(found > 0, jnp.minimum(found, 1), 0)


def _share(place: Array, limit: Array) -> Array:
    """How much of a face at `place` counts as short of `limit`. A tie is shared."""
    return (jnp.sign(limit - place) + 1) / 2


def _sides_within(box: Box, other: Box) -> tuple[Array, Array]:
    """For the sides that face +x, +y, -x and -y: the length that lies in `other`, `[4, ...]`, and
    the moment of that part about the side's middle."""
    x, y, cos, sin = box.pose_in(other)
    normal_x, normal_y = jnp.stack([cos, -sin, -cos, sin]), jnp.stack([sin, cos, -sin, -cos])
    out, end = jnp.stack([box.half_x, box.half_y] * 2), jnp.stack([box.half_y, box.half_x] * 2)
    start, weight = -end, jnp.ones_like(end)
    for middle, step, limit in (
        (x[None] + out * normal_x, -normal_y, other.half_x[None]),
        (y[None] + out * normal_y, normal_x, other.half_y[None]),
    ):
        parallel = abs(step) < 1e-12
        first, second = ((edge - middle) / jnp.where(parallel, 1, step) for edge in (-limit, limit))
        weight = jnp.where(parallel, weight * _share(abs(middle), limit), weight)
        start = jnp.where(parallel, start, jnp.maximum(start, jnp.minimum(first, second)))
        end = jnp.where(parallel, end, jnp.minimum(end, jnp.maximum(first, second)))
    length = jnp.where(end > start, weight * (end - start), 0)
    return length, length * (end + start) / 2


def _gradient(box: Box, other: Box, overlap: _Overlap, volume: bool) -> list[Array]:
    """Of the IoU by each field of `box`.

    As a side moves, the shared area grows by what its part within `other` sweeps. Autodiff of the
    area's integral would be wrong for parallel boxes, which take another branch of it.
    """
    lengths, moments = _sides_within(box, other)
    shared = overlap.area * overlap.height
    whole = overlap.both - shared
    by_shared, by_own = overlap.both / whole / whole, -shared / whole / whole
    by_area, by_height = by_shared * overlap.height, by_shared * overlap.area * int(volume)
    top, bottom = (_share(box.half_z + s * (box.z - other.z), other.half_z) for s in (1, -1))
    forward, left = lengths[0] - lengths[2], lengths[1] - lengths[3]
    height = 2 * box.half_z if volume else 1
    return [
        by_area * (box.cos * forward - box.sin * left),
        by_area * (box.sin * forward + box.cos * left),
        by_height * (top - bottom),
        by_area * (lengths[0] + lengths[2]) / 2 + by_own * 2 * box.half_y * height,
        by_area * (lengths[1] + lengths[3]) / 2 + by_own * 2 * box.half_x * height,
        by_height * (top + bottom) / 2 + by_own * box.area * int(volume),
        -by_area * moments.sum(0),
    ]


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def iou(a: Array, b: Array, volume: bool) -> Array:
    """Of boxes `[..., 7]` with equal ranks."""
    return _Overlap.of(Box.of(a), Box.of(b), volume).iou()


@iou.defjvp
def _iou_jvp(volume: bool, boxes: Any, tangents: Any) -> tuple[Array, Array]:
    found, (a, b) = iou(*boxes, volume), map(Box.of, boxes)
    overlap, meet = _Overlap.of(a, b, volume), found > 0
    change = jnp.zeros_like(found)
    for box, other, tangent in ((a, b, tangents[0]), (b, a, tangents[1])):
        for field, slope in enumerate(_gradient(box, other, overlap, volume)):
            change += jnp.where(meet, slope, 0) * tangent[..., field]
    return found, jnp.where(meet, change, 0)
