"""The ops on clouds in plain float64 NumPy and Python."""

import numpy as np


def real(cloud, batch=None):
    return np.isfinite(cloud).all(1) & (True if batch is None else np.asarray(batch) >= 0)


def all_distances(queries, points, batch=None, query_batch=None, exclude_self=False):
    """`[Q, N]`, with inf for a pair that cannot be neighbours."""
    queries, points = np.float64(queries), np.float64(points)
    allowed = real(queries, query_batch)[:, None] & real(points, batch)
    if batch is not None:
        allowed &= np.equal.outer(query_batch, batch)
    if exclude_self:
        allowed &= ~np.eye(*allowed.shape, dtype=bool)
    with np.errstate(invalid="ignore"):
        squares = sum(
            np.subtract.outer(a, b) ** 2 for a, b in zip(queries.T, points.T, strict=True)
        )
    return np.where(allowed, squares, np.inf)


def least(scores, k):
    scores = np.pad(scores, ((0, 0), (0, k)), constant_values=np.inf)
    order = np.argsort(scores, axis=1, kind="stable")[:, :k]
    scores = np.take_along_axis(scores, order, 1)
    return np.where(scores < np.inf, order, -1), scores


def knn(queries, points, k, **options):
    return least(all_distances(queries, points, **options), k)


def ball_query(queries, points, radius, k, **options):
    inside = all_distances(queries, points, **options) < np.maximum(radius, 0).reshape(-1, 1) ** 2
    return least(np.where(inside, 0, np.inf), k)[0]


def chamfer(a, b):
    distances = all_distances(a, b)[real(a)][:, real(b)]
    return distances.min(0).mean() + distances.min(1).mean() if distances.size else np.float64(0)


def farthest_points(points, n, start=0, batch=None, batch_size=None):
    if batch_size is not None:
        starts = enumerate(np.broadcast_to(start, batch_size))
        return np.stack([farthest_points(points, n, s, (batch == i) - 1) for i, s in starts])
    batch = np.zeros(len(points), int) if batch is None else batch
    left, nearest, picks = real(points, batch), np.full(len(points), np.inf), []
    while len(picks) < n and left.any():
        given = not picks and 0 <= start < len(points) and left[start]
        pick = int(start) if given else np.where(left, nearest, -1).argmax()
        nearest = np.minimum(
            nearest, all_distances(points[[pick]], points, batch, batch[[pick]])[0]
        )
        left[pick] = False
        picks.append(pick)
    return np.array(picks + [-1] * (n - len(picks)), int)


def hilbert_place(cell, bits):
    """From the top bit down, tracking how the curve is reflected and its axes are exchanged."""
    axes, flips, place, parity = list(range(len(cell))), [0] * len(cell), 0, 0
    for bit in reversed(range(bits)):
        corner = [(cell[axis] >> bit & 1) ^ flips[axis] for axis in axes]
        for i, side in enumerate(corner):
            parity ^= side
            place = 2 * place + parity
            if side:
                flips[axes[0]] ^= 1
            else:
                axes[0], axes[i] = axes[i], axes[0]
    return place


def morton_place(cell, bits):
    return int("".join(map("".join, zip(*(f"{x:0{bits}b}" for x in cell), strict=True))), 2)


def curve_order(cells, curve="hilbert", bits=21, batch=None):
    def key(row):
        cell, own = cells[row].tolist(), 0 if batch is None else batch[row]
        if own < 0 or min(cell) < 0 or max(cell) >= 2**bits:
            return np.inf, 0
        return own, (hilbert_place if curve == "hilbert" else morton_place)(cell, bits)

    return np.array(sorted(range(len(cells)), key=key), int)
