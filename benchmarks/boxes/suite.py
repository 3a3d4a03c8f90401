"""IoU, NMS and points in boxes, on proposals scattered round the labels of a lidar sweep."""

from functools import partial

import jax
import numpy as np

from benchmarks.boxes import plain_jax
from benchmarks.data import DATA
from benchmarks.timing import Jax, with_grad
from jax_ext import boxes

THRESHOLD = 0.1


def proposals(labels, count, seed=0):
    rng = np.random.default_rng(seed)
    found = labels[rng.integers(len(labels), size=count)]
    found = found + rng.normal(size=found.shape) * (0.4, 0.4, 0.1, 0, 0, 0, 0.15)
    found[:, 3:6] *= rng.lognormal(0, 0.1, (count, 3))
    return np.float32(found), rng.random(count, np.float32)


def run(report, count=4096):
    if not (path := DATA / "pandaset_001_00.npz").exists():
        print(f"boxes: not run, since there is no {path}")
        return
    with np.load(path) as sweep:
        labels, points = sweep["boxes"], sweep["xyz"]

    def compare(name, op, *arrays, wrap=lambda fn: fn, peers=True, floor=0, **options):
        timed = lambda fn: Jax(wrap(partial(fn, **options)), *arrays)
        others = {"plain JAX": timed(getattr(plain_jax, op))} if peers else {}
        report.compare(name, timed(getattr(boxes, op)), others, floor)

    (few, scores), (many, more_scores) = proposals(labels, count), proposals(labels, 10 * count)
    pile, _ = proposals(labels[:1], count)
    name, matrix = f"rotated IoU, {count:,} x {count:,}", 4 * count**2
    compare(name, "iou", few, few, floor=matrix)
    compare(f"{name}, volumes", "iou", few, few, volume=True, floor=matrix)
    compare(f"{name}, on one object", "iou", pile, pile, floor=matrix)
    compare(f"{name} x10", "iou", many, few, peers=False, floor=10 * matrix)

    name, both = f"aligned IoU with gradients, {count:,}", partial(with_grad, differentiated=2)
    compare(name, "aligned_iou", pile, pile[::-1], wrap=both, volume=True)

    name, nms = f"NMS, {count:,}", partial(compare, threshold=THRESHOLD)
    nms(name, "nms", few, scores)
    nms(f"{name}, on one object", "nms", pile, scores)
    nms(f"NMS, {10 * count:,}", "nms", many, more_scores, peers=False)
    # The pairs of one scene grow as the square, so ten times the work is ten scenes.
    scenes = many.reshape(10, count, 7), more_scores.reshape(10, count)
    nms(f"{name} x10", "nms", *scenes, wrap=jax.vmap, peers=False)

    name = f"points in boxes, 169k x {len(labels)}"
    compare(name, "points_in_boxes", points, labels, floor=16 * len(points))
    compare(f"{name} x10", "points_in_boxes", np.tile(points, (10, 1)), labels, peers=False)
