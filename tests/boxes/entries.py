"""The box ops in the conformance suite."""

import numpy as np

from jax_ext import boxes
from tests.boxes import oracles
from tests.conformance.entry import Entry


def draw(rng, count, spread=2.0):
    """The second box is padding."""
    found = oracles.draw(rng, count, spread)
    found[1, 3] = -1
    return found


def padding(*names):
    return lambda x: {name: ~oracles.is_real(x[name])[:, None] for name in names}


def nothing(*names):
    return lambda x: {name: x[name][:0] for name in names}


ENTRIES = [
    Entry(
        "iou",
        lambda rng: dict(a=draw(rng, 5), b=draw(rng, 7)),
        boxes.iou,
        oracles.iou,
        ["box_iou"],
        shared=["b"],
        empty=[nothing("a"), nothing("b")],
        padding=padding("a", "b"),
        errors=[
            (lambda x: dict(a=x["a"][:, :5]), ValueError, r"iou: a has shape \(5, 5\).*dz, yaw"),
            (lambda x: dict(b=x["b"][None]), ValueError, "iou: b has shape"),
        ],
    ),
    Entry(
        "aligned_iou",
        lambda rng: dict(a=draw(rng, 6, 1.0), b=oracles.draw(rng, 6, 1.0)),
        lambda **x: boxes.aligned_iou(**x, volume=True),
        lambda **x: oracles.aligned_iou(**x, volume=True),
        ["aligned_iou", "aligned_iou_backward"],
        wrt=["a", "b"],
        shared=["b"],
        empty=[nothing("a", "b")],
        padding=padding("a"),
        errors=[(lambda x: dict(b=x["b"][1:]), ValueError, r"b has shape \(5, 7\).*match a")],
    ),
    Entry(
        "nms",
        lambda rng: dict(
            boxes=draw(rng, 20), scores=rng.random(20), classes=rng.integers(0, 2, 20)
        ),
        lambda **x: boxes.nms(**x, threshold=0.2),
        lambda **x: oracles.nms(**x, threshold=0.2),
        ["nms"],
        shared=["classes"],
        empty=[nothing("boxes", "scores", "classes")],
        padding=padding("boxes"),
        errors=[
            (lambda x: dict(scores=x["scores"][1:]), ValueError, "nms: scores has shape"),
            (lambda x: dict(classes=x["classes"][1:]), ValueError, "nms: classes has shape"),
            (lambda x: dict(classes=x["scores"]), TypeError, "nms: classes has dtype float32"),
        ],
    ),
    Entry(
        "points_in_boxes",
        lambda rng: dict(points=rng.normal(size=(30, 3)) * (2, 2, 0.5), boxes=draw(rng, 5)),
        boxes.points_in_boxes,
        oracles.points_in_boxes,
        ["points_in_boxes"],
        shared=["points"],
        empty=[nothing("points"), nothing("boxes")],
        padding=padding("boxes"),
        errors=[(lambda x: dict(points=np.zeros((3, 4), "f4")), ValueError, "points has shape")],
    ),
]
