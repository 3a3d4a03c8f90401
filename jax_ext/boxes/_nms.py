"""Greedy non-maximum suppression of rotated boxes."""

import math
from typing import Annotated

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_ext._core import checks, faults
from jax_ext._core.checks import Implementation
from jax_ext._core.kernel import Arrays, Kernel
from jax_ext._core.operation import operation
from jax_ext.boxes import _geometry

_CHUNK = math.isqrt(_geometry.MOST_PAIRS) // 2


def _reference(
    boxes: Array, scores: Array, threshold: Array, classes: Array | None = None
) -> Arrays:
    """Decides a chunk of boxes at a time, from the best down."""
    count, real = len(boxes), _geometry.is_real(boxes) & ~jnp.isnan(scores)
    if count == 0:
        return dict(keep=real)
    order = jnp.argsort(0 - scores, stable=True)
    chunks = -(-count // _CHUNK)

    def ranked(x: Array) -> Array:
        padded = jnp.pad(x[order], [(0, -count % chunks)] + [(0, 0)] * (x.ndim - 1))
        return padded.reshape(chunks, -1, *x.shape[1:])

    boxes, labels = ranked(boxes), None if classes is None else ranked(classes)

    def overlaps(i: Array, j: Array) -> Array:
        found = _geometry.iou(boxes[i][:, None], boxes[j][None], False) > threshold
        return found if labels is None else found & (labels[i][:, None] == labels[j][None])

    def decide(i: Array, keep: Array) -> Array:
        after = lambda j, alive: alive & ~(overlaps(i, j) & keep[j][None]).any(1)
        alive, rivals = jax.lax.fori_loop(0, i, after, keep[i]), jnp.tril(overlaps(i, i), -1)
        # Rivals rank earlier, so "kept if no kept rival" has one solution, which is the greedy one.
        repeat = lambda state: (alive & ~(rivals & state[0][None]).any(1), state[0])
        kept, _ = jax.lax.while_loop(
            lambda state: (state[0] != state[1]).any(), repeat, (alive, ~alive)
        )
        return keep.at[i].set(kept)

    keep = jax.lax.fori_loop(0, chunks, decide, ranked(real))
    return dict(keep=real.at[order].set(keep.ravel()[:count], unique_indices=True))


_nms = Kernel(
    "nms",
    lambda scores, **_: {"keep": (scores.shape, bool)},
    _reference,
    indexed=lambda scores, **_: scores.size,
)


@operation("boxes", "scores", "threshold", "classes")
def nms(
    boxes: Annotated[ArrayLike, "boxes 7"],
    scores: Annotated[ArrayLike, "boxes"],
    threshold: Annotated[ArrayLike, ""],
    *,
    classes: Annotated[ArrayLike, "boxes"] | None = None,
    implementation: Implementation = None,
) -> Annotated[Array, "boxes"]:
    """The mask of the boxes that greedy non-maximum suppression keeps.

    From the highest score down, a box is kept unless its IoU with one already kept, seen from
    above, exceeds `threshold`. Among equal scores the lower index comes first. Padding, and a box
    whose score is NaN, is never kept and suppresses nothing. Memory grows with the number of boxes,
    and time with its square.

    Args:
      boxes: Boxes, in any order. Each is `(x, y, z, dx, dy, dz, yaw)`.
      scores: The score of each box.
      threshold: A number from 0 to 1, which may be traced.
      classes: The integer class of each box. If given, a box suppresses only those of its own
        class.
      implementation: `"cuda"` runs the CUDA kernels and `"jnp"` runs plain jnp. `None` runs the
        kernels where it can.

    Returns:
      Booleans in the order of `boxes`, true for those that are kept.

    Raises:
      ValueError: If a shape is wrong, or `threshold` is out of range. Under `jit` only `checkify`
        can report a traced threshold.
      TypeError: If `classes` are not integers.

    Examples:
      >>> row = [[x, 0, 0, 4, 2, 1, 0] for x in (0.0, 1.0, 2.0)]
      >>> nms(row, [0.9, 0.8, 0.7], 0.5).tolist()
      [True, False, True]
    """
    op = "nms"
    boxes, scores = map(_geometry.widened, checks.floats(op, boxes=boxes, scores=scores))
    limit = checks.array(op, "threshold", threshold).astype(boxes.dtype)
    _geometry.check_shape(op, "boxes", boxes, "N")
    checks.shape(op, "scores", scores, boxes.shape[:1], "to match boxes")
    checks.shape(op, "threshold", limit, [], "(one number)")
    faults.refuse_if(~((limit >= 0) & (limit <= 1)), f"{op}: threshold must be from 0 to 1")
    if classes is not None:
        classes = checks.indices(op, "classes", classes)
        checks.shape(op, "classes", classes, boxes.shape[:1], "to match boxes")
    operands = dict(boxes=boxes, scores=scores, threshold=jnp.maximum(limit, 0), classes=classes)
    return _nms(jax.lax.stop_gradient(operands), implementation=implementation)["keep"]
