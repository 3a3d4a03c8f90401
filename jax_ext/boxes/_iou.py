"""Intersection over union, of every pair or of given pairs."""

from typing import Annotated

from jax import Array
from jax.typing import ArrayLike

from jax_ext._core import checks
from jax_ext._core.checks import Implementation
from jax_ext._core.gradients import Differentiable
from jax_ext._core.kernel import Arrays, Kernel
from jax_ext._core.operation import operation
from jax_ext.boxes import _geometry


def _every_pair(a: Array, b: Array, volume: bool) -> Arrays:
    against_b = lambda rows: _geometry.iou(rows[:, None], b[None], volume)
    return dict(iou=_geometry.by_rows(against_b, a, len(b)))


_iou = Kernel(
    "box_iou",
    lambda a, b, **_: {"iou": ((a.shape[0], b.shape[0]), a.dtype)},
    _every_pair,
    indexed=lambda a, b, **_: max(a.shape[0], b.shape[0]),
)
_aligned_iou = Differentiable(
    Kernel(
        "aligned_iou",
        lambda a, **_: {"iou": (a.shape[:-1], a.dtype)},
        lambda a, b, volume: dict(iou=_geometry.iou(a, b, volume)),
    ),
    wrt=["a", "b"],
)


@operation("a", "b")
def iou(
    a: Annotated[ArrayLike, "n 7"],
    b: Annotated[ArrayLike, "m 7"],
    *,
    volume: bool = False,
    implementation: Implementation = None,
) -> Annotated[Array, "n m"]:
    """The intersection over union of every box of `a` with every box of `b`.

    It is exactly 0 for boxes that lie apart, and for padding: a box with NaN, inf or a size that is
    not positive. It is computed in at least float32. Derivatives run in jnp over every pair, so use
    `aligned_iou` in a loss.

    Args:
      a: Boxes, as `(x, y, z, dx, dy, dz, yaw)`: the centre, the full sizes, and radians from +x
        towards +y.
      b: The boxes to compare them with.
      volume: Whether to compare volumes rather than the outlines seen from above.
      implementation: `"cuda"` runs the CUDA kernels and `"jnp"` runs plain jnp. `None` runs the
        kernels where it can.

    Returns:
      The IoU of each pair, from 0 to 1, in the boxes' dtype.

    Raises:
      ValueError: If a shape is wrong.

    Examples:
      >>> iou([[0.0, 0, 0, 2, 1, 1, 0]], [[0.5, 0, 0, 1, 1, 1, 0], [9, 0, 0, 1, 1, 1, 0]]).tolist()
      [[0.5, 0.0]]
    """
    op = "iou"
    first, second = checks.floats(op, a=a, b=b)
    _geometry.check_shape(op, "a", first, "N")
    _geometry.check_shape(op, "b", second, "M")
    operands = dict(a=_geometry.widened(first), b=_geometry.widened(second))
    volume = checks.static_bool(op, "volume", volume)
    return _iou(operands, implementation=implementation, volume=volume)["iou"].astype(first.dtype)


@operation("a", "b")
def aligned_iou(
    a: Annotated[ArrayLike, "*pairs 7"],
    b: Annotated[ArrayLike, "*pairs 7"],
    *,
    volume: bool = False,
    implementation: Implementation = None,
) -> Annotated[Array, "*pairs"]:
    """The intersection over union of each box of `a` with the corresponding box of `b`.

    It is computed in at least float32, and gradients reach both arguments. They are 0 for boxes
    that lie apart and for padding. Where two faces coincide the IoU has a kink, and the gradient is
    the mean of the two slopes.

    Args:
      a: Boxes. Each is `(x, y, z, dx, dy, dz, yaw)`.
      b: The boxes to compare them with.
      volume: Whether to compare volumes rather than the outlines seen from above.
      implementation: `"cuda"` runs the CUDA kernels and `"jnp"` runs plain jnp. `None` runs the
        kernels where it can.

    Returns:
      The IoU of each pair, from 0 to 1, in the boxes' dtype.

    Raises:
      ValueError: If the shapes differ, or do not end in 7.

    Examples:
      >>> aligned_iou([[0.0, 0, 0, 1, 1, 4, 0]], [[0.0, 0, 1, 1, 1, 1, 0]], volume=True).tolist()
      [0.25]
    """
    op = "aligned_iou"
    first, second = checks.floats(op, a=a, b=b)
    _geometry.check_shape(op, "a", first, ...)
    checks.shape(op, "b", second, first.shape, "to match a")
    found = _aligned_iou(
        dict(a=_geometry.widened(first), b=_geometry.widened(second)),
        implementation=implementation,
        batch_ndim=first.ndim - 1,
        volume=checks.static_bool(op, "volume", volume),
    )
    return found["iou"].astype(first.dtype)
