"""Scoring detections against the truth."""

from typing import Annotated

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_ext._core import checks, faults
from jax_ext._core.checks import Implementation
from jax_ext._core.operation import operation
from jax_ext.boxes import _geometry
from jax_ext.boxes._iou import iou

_SCENES_AT_ONCE = 64


def _match(overlaps: Array, scores: Array, wanted: Array, threshold: Array) -> Array:
    """In one scene: which detections claim a box of `wanted`, the best scores choosing first."""

    def claim(free: Array, row: Array) -> tuple[Array, Array]:
        open_to_it = free & (row >= threshold)
        claimed = open_to_it & (jnp.arange(len(row)) == jnp.where(open_to_it, row, -1).argmax())
        return free & ~claimed, claimed.any()

    order = jnp.argsort(0 - scores, stable=True)
    _, hits = jax.lax.scan(claim, wanted, overlaps[order])
    return hits[jnp.argsort(order)]


def _area_under_curve(scores: Array, hits: Array, counted: Array) -> Array:
    """The sum, over the hits, of the best precision at that recall or a higher one."""
    order = jnp.argsort(0 - scores, stable=True)
    hits, counted = hits[order], counted[order]
    precision = hits.cumsum().astype(scores.dtype) / jnp.maximum(counted.cumsum(), 1)
    return jnp.where(hits, jax.lax.cummax(precision, reverse=True), 0).sum()


@operation("boxes", "scores", "truth", "threshold", "ignored")
def average_precision(
    boxes: Annotated[ArrayLike, "scenes detections 7"],
    scores: Annotated[ArrayLike, "scenes detections"],
    truth: Annotated[ArrayLike, "scenes labels 7"],
    threshold: Annotated[ArrayLike, ""],
    *,
    ignored: Annotated[ArrayLike, "scenes labels"] | None = None,
    volume: bool = False,
    implementation: Implementation = None,
) -> Annotated[Array, ""]:
    """The average precision of one class's detections over several scenes.

    From the highest score down, a detection is matched to the unmatched true box of its scene that
    it overlaps most, if that IoU is at least `threshold`. Otherwise it is a false positive. Equal
    scores are ordered by scene and then by index. The result is the area under the curve of
    precision against recall, where each precision is raised to the best at any higher recall.

    Args:
      boxes: The detections. Each is `(x, y, z, dx, dy, dz, yaw)`. Padding is left out.
      scores: Their scores. A detection whose score is NaN is left out.
      truth: The true boxes, with padding where a scene has fewer.
      threshold: A number above 0 and at most 1, which may be traced.
      ignored: Booleans that mark the true boxes that need not be found, such as hidden ones. An
        unmatched detection that reaches `threshold` with one of these is left out.
      volume: Whether to compare volumes rather than the outlines seen from above.
      implementation: That of the IoU. `"cuda"` runs the CUDA kernels and `"jnp"` runs plain jnp.
        `None` runs the kernels where it can.

    Returns:
      A scalar from 0 to 1, or NaN if there is no true box to find.

    Raises:
      ValueError: If a shape is wrong, or `threshold` is out of range.
      TypeError: If `ignored` is not booleans.

    Examples:
      >>> cubes = lambda *xs: [[[x, 0, 0, 1, 1, 1, 0] for x in xs]]
      >>> float(average_precision(cubes(0.1, 9.0), [[0.9, 0.8]], cubes(0.0, 5.0), 0.5))
      0.5
    """
    op = "average_precision"
    given = checks.floats(op, boxes=boxes, scores=scores, truth=truth)
    boxes, scores, truth = (jax.lax.stop_gradient(_geometry.widened(x)) for x in given)
    _geometry.check_shape(op, "boxes", boxes, "S", "N")
    checks.shape(op, "scores", scores, boxes.shape[:2], "to match boxes")
    _geometry.check_shape(op, "truth", truth, len(boxes), "M")
    limit = checks.array(op, "threshold", threshold).astype(boxes.dtype)
    checks.shape(op, "threshold", limit, [], "(one number)")
    faults.refuse_if(
        ~((limit > 0) & (limit <= 1)), f"{op}: threshold must be above 0 and at most 1"
    )
    ignored = checks.array(
        op, "ignored", np.zeros(truth.shape[:2], bool) if ignored is None else ignored
    )
    checks.shape(op, "ignored", ignored, truth.shape[:2], "to match truth")
    if ignored.dtype != bool:
        raise TypeError(f"{op}: ignored has dtype {ignored.dtype}, but must be booleans")
    volume = checks.static_bool(op, "volume", volume)
    checks.implementation(op, implementation)

    def judge(scene: tuple[Array, ...]) -> tuple[Array, Array]:
        boxes, scores, truth, ignored = scene
        real = _geometry.is_real(boxes) & ~jnp.isnan(scores)
        overlaps = iou(boxes, truth, volume=volume, implementation=implementation) * real[:, None]
        hits = _match(overlaps, scores, ~ignored, limit)
        excused = ((overlaps >= limit) & ignored[None]).any(1)
        return hits, hits | (real & ~excused)

    wanted = (_geometry.is_real(truth) & ~ignored).sum()
    if boxes.size == 0 or truth.size == 0:
        return jnp.zeros((), boxes.dtype) / wanted
    hits, counted = jax.lax.map(judge, (boxes, scores, truth, ignored), batch_size=_SCENES_AT_ONCE)
    return _area_under_curve(scores.ravel(), hits.ravel(), counted.ravel()) / wanted
