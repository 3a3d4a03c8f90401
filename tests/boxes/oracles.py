"""The box ops by shapely and float64 loops, and boxes to try them on."""

import numpy as np
import shapely


def draw(rng, count, spread=2.0):
    centres = rng.uniform(-spread, spread, (count, 2))
    rest = rng.uniform([-0.5, 1, 1, 1, -4], [0.5, 4, 3, 2, 4], (count, 5))
    return np.concatenate([centres, rest], 1)


def is_real(boxes):
    boxes = np.asarray(boxes, np.float64)
    return np.isfinite(boxes).all(-1) & (boxes[..., 3:6] > 0).all(-1)


def _clean(boxes):
    return np.where(is_real(boxes)[..., None], np.asarray(boxes, np.float64), 1)


def outlines(boxes):
    x, y, _, dx, dy, _, yaw = np.moveaxis(_clean(boxes)[..., None], -2, 0)
    own = (dx * [-1, 1, 1, -1] + 1j * dy * [-1, -1, 1, 1]) / 2
    ring = x + 1j * y + own * np.exp(1j * yaw)
    return shapely.polygons(np.stack([ring.real, ring.imag], -1))


def aligned_iou(a, b, volume=False):
    real, first, second = is_real(a) & is_real(b), outlines(a), outlines(b)
    (za, ha), (zb, hb) = (
        (_clean(x)[..., 2], _clean(x)[..., 5]) if volume else (0, 1) for x in (a, b)
    )
    height = np.minimum(za + ha / 2, zb + hb / 2) - np.maximum(za - ha / 2, zb - hb / 2)
    shared = shapely.area(shapely.intersection(first, second)) * np.maximum(height, 0)
    return real * shared / (shapely.area(first) * ha + shapely.area(second) * hb - shared)


def iou(a, b, volume=False):
    found = np.zeros((len(a), len(b)))
    i, j = shapely.STRtree(outlines(b)).query(outlines(a))
    found[i, j] = aligned_iou(np.asarray(a)[i], np.asarray(b)[j], volume)
    return found


def nms(boxes, scores, threshold, classes=None):
    classes = np.zeros(len(boxes)) if classes is None else classes
    keep = np.zeros(len(boxes), bool)
    alive, tree = is_real(boxes) & ~np.isnan(scores), shapely.STRtree(outlines(boxes))
    for i in np.argsort(-np.float64(scores), kind="stable"):
        if alive[i]:
            keep[i], near = True, tree.query(tree.geometries[i])
            beaten = aligned_iou(boxes[i][None], boxes[near]) > threshold
            alive[near[beaten & (classes[near] == classes[i])]] = False
    return keep


def points_in_boxes(points, boxes):
    holders, (x, y, z) = np.full(len(points), -1), np.float64(points).T
    for index, (box, outline) in enumerate(zip(np.float64(boxes), outlines(boxes), strict=True)):
        if is_real(box):
            inside = shapely.intersects_xy(outline, x, y) & (abs(z - box[2]) <= box[5] / 2)
            holders[inside & (holders < 0)] = index
    return holders


def average_precision(boxes, scores, truth, threshold, ignored, volume=False):
    free, hits = is_real(truth) & ~ignored, []
    wanted = free.sum()
    present = [
        at for at in np.ndindex(scores.shape) if is_real(boxes[at]) and scores[at] == scores[at]
    ]
    for scene, index in sorted(present, key=lambda at: -scores[at]):
        overlaps = iou(boxes[scene, index][None], truth[scene], volume)[0]
        if (overlaps * free[scene]).max(initial=0) >= threshold:
            free[scene, (overlaps * free[scene]).argmax()] = False
            hits.append(True)
        elif (overlaps * ignored[scene]).max(initial=0) < threshold:
            hits.append(False)
    precisions = [np.mean(hits[: i + 1]) for i in range(len(hits))]
    return sum(max(precisions[i:]) for i, hit in enumerate(hits) if hit) / wanted
