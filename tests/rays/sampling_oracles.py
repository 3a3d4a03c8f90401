"""Marching and proposal sampling in obvious float64 NumPy, one ray at a time."""

import itertools

import numpy as np

from tests.rays import oracles


def _crossing(origin, direction, lower, upper):
    """The range of t on the whole line, or None."""
    if not np.isfinite([origin, direction]).all() or not direction.any():
        return None
    enters, leaves = -np.inf, np.inf
    for o, d, low, high in zip(origin, direction, lower, upper, strict=True):
        if d != 0:
            first, last = sorted([(low - o) / d, (high - o) / d])
            enters, leaves = max(enters, first), min(leaves, last)
        elif not low <= o <= high:
            return None
    return (enters, leaves) if enters <= leaves else None


def intersect_box(origins, directions, lower, upper):
    near, far, hit = np.zeros(len(origins)), np.zeros(len(origins)), np.zeros(len(origins), bool)
    for ray, (origin, direction) in enumerate(zip(origins, directions, strict=True)):
        span = _crossing(origin, direction, lower, upper)
        if span and span[1] >= 0:
            near[ray], far[ray], hit[ray] = max(span[0], 0), span[1], True
    return near, far, hit


def occupied(mask, lower, upper, point):
    """The mask `[levels, X, Y, Z]` at a point within its outermost box."""
    relative = (point - (lower + upper) / 2) / (upper - lower)
    inside = (level for level in range(len(mask)) if np.abs(relative).max() <= 2**level / 2)
    level, size = next(inside, len(mask) - 1), np.array(mask.shape[1:])
    cell = np.floor((relative / 2**level + 0.5) * size).clip(0, size - 1).astype(int)
    return mask[level, *cell]


def _pack(rows, ray_count, capacity, spare, complete):
    """The fields of `Samples` from (t, delta, ray, position, direction) for each sample."""
    wanted = np.bincount([row[2] for row in rows], minlength=ray_count).astype(int)
    kept = rows[:capacity]
    counts = np.bincount([row[2] for row in kept], minlength=ray_count).astype(int)
    padded = kept + [(0.0, 0.0, -1, *(rows[0][3:] if rows else spare))] * (capacity - len(kept))
    ts, deltas, ids, positions, directions = (
        np.array([row[k] for row in padded]) for k in range(5)
    )
    return dict(
        ts=ts,
        deltas=deltas,
        ray_ids=ids.astype(int),
        valid=ids >= 0,
        positions=positions.reshape(-1, 3),
        directions=directions.reshape(-1, 3),
        starts=np.cumsum(counts) - counts,
        counts=counts,
        complete=complete & (counts == wanted),
        dropped=np.array(len(rows) - len(kept)),
    )


def march(
    origins, directions, mask, lower, upper, *, step_size, capacity,
    near=0.0, far=np.inf, cone_angle=0.0, max_steps=65536,
):  # fmt: skip
    origins, directions = np.float64(origins), np.float64(directions)
    mask = mask.reshape(-1, *mask.shape[-3:])
    lower, upper = np.full(3, lower, float), np.full(3, upper, float)
    near, far = np.full(len(origins), near, float), np.full(len(origins), far, float)
    centre, half = (lower + upper) / 2, (upper - lower) / 2 * 2 ** (len(mask) - 1)
    rows, complete = [], np.ones(len(origins), bool)
    for ray, (origin, direction) in enumerate(zip(origins, directions, strict=True)):
        span = _crossing(origin, direction, centre - half, centre + half)
        if span is None or not near[ray] <= far[ray]:
            continue
        t, end = max(near[ray], span[0]), min(far[ray], span[1])
        for index in itertools.count():
            width = max(step_size, t * cone_angle)
            if not t + width / 2 <= end:
                break
            if index == max_steps:
                complete[ray] = False
                break
            point = origin + (t + width / 2) * direction
            if occupied(mask, lower, upper, point):
                rows.append((t + width / 2, width, ray, point, direction))
            t += width
    return _pack(rows, len(origins), capacity, (centre, [0.0, 0, 1]), complete)


def smoke(positions, directions, xp=np):
    """A field for `trace`, in NumPy or jnp."""
    return 3 * xp.sin(3 * positions.sum(-1)) ** 2, xp.cos(positions + directions)


def trace(origins, directions, mask, *, capacity, min_transmittance, **steps):
    s = march(origins, directions, mask, -1, 1, capacity=2**15, **steps)
    assert s["dropped"] == 0
    sigmas, colors = smoke(s["positions"], s["directions"])
    arrays = oracles.alphas_of(sigmas, s["deltas"]), colors, s["deltas"], s["ts"]
    render = lambda *ray: oracles.render(*ray, min_transmittance=min_transmittance)[:3]
    return oracles.over_rays(render, arrays, s["starts"], s["counts"], "rrr")


def compact(samples, keep, capacity):
    fields = [samples[name] for name in ("ts", "deltas", "ray_ids", "positions", "directions")]
    rows = [
        row for row, k in zip(zip(*fields, strict=True), keep, strict=True) if k and row[2] >= 0
    ]
    spare = (fields[3][0], fields[4][0]) if len(keep) else (np.ones(3), np.ones(3))
    return _pack(rows, len(samples["counts"]), capacity, spare, samples["complete"])


def importance_sample(edges, weights, num_samples, offset=0.5):
    result = np.zeros((*weights.shape[:-1], num_samples + 1))
    for ray in np.ndindex(weights.shape[:-1]):
        t, w = np.float64(edges[ray]), np.float64(weights[ray]).clip(0)
        cdf = np.append(0, np.cumsum(w if w.any() else np.ones_like(w)))
        q = np.interp((np.arange(num_samples) + offset) / num_samples, cdf / cdf[-1], t)
        middles = (q[1:] + q[:-1]) / 2
        ends = (2 * q[0] - middles[0], 2 * q[-1] - middles[-1]) if len(middles) else t[[0, -1]]
        result[ray] = [max(ends[0], t[0]), *middles, min(ends[1], t[-1])]
    return result


def interlevel_loss(edges, weights, proposal_edges, proposal_weights):
    overlap = (proposal_edges[..., None, :-1] <= edges[..., 1:, None]) & (
        proposal_edges[..., None, 1:] > edges[..., :-1, None]
    )
    weights, bound = (
        np.float64(weights),
        (overlap * np.float64(proposal_weights)[..., None, :]).sum(-1),
    )
    return ((weights - bound).clip(0) ** 2 / (weights + 2.0**-23)).sum(-1)
