"""Boxes and points: which box holds a point, and where a box's corners are."""

from typing import Annotated

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_ext._core import checks
from jax_ext._core.checks import Implementation
from jax_ext._core.kernel import Arrays, Kernel
from jax_ext._core.operation import operation
from jax_ext.boxes import _geometry

_CORNERS = [(x, y, z) for z in (-1, 1) for x, y in ((-1, -1), (1, -1), (1, 1), (-1, 1))]


def _reference(points: Array, boxes: Array) -> Arrays:
    box, count = _geometry.Box.of(boxes[None]), len(boxes)

    def holders(rows: Array) -> Array:
        x, y = box.local(rows[:, :1], rows[:, 1:2])
        inside = (abs(x) <= box.half_x) & (abs(y) <= box.half_y)
        inside &= box.real & (abs(rows[:, 2:] - box.z) <= box.half_z)
        first = jnp.where(inside, np.arange(count, dtype=np.int32)[None], count).min(
            1, initial=count
        )
        return jnp.where(first < count, first, -1)

    return dict(holders=_geometry.by_rows(holders, points, count))


_points_in_boxes = Kernel(
    "points_in_boxes",
    lambda points, **_: {"holders": (points.shape[:1], np.int32)},
    _reference,
    indexed=lambda boxes, **_: boxes.shape[0],
)


@operation("points", "boxes")
def points_in_boxes(
    points: Annotated[ArrayLike, "points 3"],
    boxes: Annotated[ArrayLike, "boxes 7"],
    *,
    implementation: Implementation = None,
) -> Annotated[Array, "points"]:
    """The first box that holds each point.

    A box holds the points on its faces, up to rounding. Padding holds none, and a point with NaN or
    inf is in no box.

    Args:
      points: Positions, as `(x, y, z)`.
      boxes: Boxes. Each is `(x, y, z, dx, dy, dz, yaw)`.
      implementation: `"cuda"` runs the CUDA kernels and `"jnp"` runs plain jnp. `None` runs the
        kernels where it can.

    Returns:
      The int32 index of each point's box, or -1 for a point that is in none.

    Raises:
      ValueError: If a shape is wrong.

    Examples:
      >>> nested = [[0.0, 0, 0, 1, 1, 1, 0], [0, 0, 0, 4, 4, 4, 0]]
      >>> points_in_boxes([[0.0, 0, 0], [1, 0, 0], [3, 0, 0]], nested).tolist()
      [0, 1, -1]
    """
    op = "points_in_boxes"
    points, boxes = map(_geometry.widened, checks.floats(op, points=points, boxes=boxes))
    checks.shape(op, "points", points, ["P", 3])
    _geometry.check_shape(op, "boxes", boxes, "N")
    operands = jax.lax.stop_gradient(dict(points=points, boxes=boxes))
    return _points_in_boxes(operands, implementation=implementation)["holders"]


@operation("boxes")
def corners(boxes: Annotated[ArrayLike, "*boxes 7"]) -> Annotated[Array, "*boxes 8 3"]:
    """The corners of each box, in the order of PyTorch3D's `box3d_overlap`.

    The bottom four come first, anticlockwise from above, starting at the box's own (-x, -y). The
    top four follow in the same order. Padding gives zeros. This is plain jnp, and differentiable.

    Args:
      boxes: Boxes. Each is `(x, y, z, dx, dy, dz, yaw)`.

    Returns:
      The `(x, y, z)` of each corner, in the boxes' dtype.

    Raises:
      ValueError: If the shape does not end in 7.

    Examples:
      >>> corners([0.0, 0, 1, 4, 2, 2, 0])[:3].tolist()
      [[-2.0, -1.0, 0.0], [2.0, -1.0, 0.0], [2.0, 1.0, 0.0]]
    """
    (boxes,) = checks.floats("corners", boxes=boxes)
    _geometry.check_shape("corners", "boxes", boxes, ...)
    box = _geometry.Box.of(_geometry.widened(boxes)[..., None, :])
    signs = np.array(_CORNERS, box.x.dtype).T.reshape(3, *[1] * (boxes.ndim - 1), 8)
    u, v, w = box.half_x * signs[0], box.half_y * signs[1], box.half_z * signs[2]
    found = box.x + (box.cos * u - box.sin * v), box.y + (box.sin * u + box.cos * v), box.z + w
    return jnp.where(box.real[..., None], jnp.stack(found, -1), 0).astype(boxes.dtype)
