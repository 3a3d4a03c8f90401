"""Deformable attention in float64 loops, and inputs for it."""

import itertools
import math

import numpy as np


def draw(rng, levels, batch, queries, heads, points, channels):
    """Some samples fall outside. All keep clear of pixel centres, where the gradient jumps."""
    sizes, shape = np.array(levels)[:, None, ::-1], (batch, queries, heads, len(levels), points)
    pixels = rng.integers(-2, sizes + 1, (*shape, 2)) + rng.uniform(0.02, 0.98, (*shape, 2))
    value = rng.normal(size=(batch, sum(map(math.prod, levels)), heads, channels))
    return value, (pixels + 0.5) / sizes, rng.normal(size=shape)


def _taps(levels, locations):
    """The sample, the index into `value`, the bilinear share and its slopes, of each tap."""
    for sample in np.ndindex(locations.shape[:-1]):
        b, _, head, level, _ = sample
        (height, width), start = levels[level], sum(map(math.prod, levels[:level]))
        x, y = (locations[sample].astype(np.float64) * (width, height) - 0.5).tolist()
        if not math.isfinite(x + y):
            continue
        for i, j in itertools.product(*((math.floor(t), math.floor(t) + 1) for t in (x, y))):
            if 0 <= i < width and 0 <= j < height:
                u, v = 1 - abs(x - i), 1 - abs(y - j)
                slopes = (width if i > x else -width) * v, (height if j > y else -height) * u
                yield sample, (b, start + j * width + i, head), u * v, np.array(slopes)


def attend(value, levels, locations, weights):
    value, weights = np.float64(value), np.float64(weights)
    out = np.zeros((*weights.shape[:3], value.shape[3]))
    for sample, pixel, share, _ in _taps(levels, locations):
        out[sample[:3]] += weights[sample] * share * value[pixel]
    return out


def gradients(value, levels, locations, weights, d_out):
    value, weights, d_out = map(np.float64, (value, weights, d_out))
    d_value, d_locations, d_weights = (np.zeros(x.shape) for x in (value, locations, weights))
    for sample, pixel, share, slopes in _taps(levels, locations):
        dot = value[pixel] @ d_out[sample[:3]]
        d_value[pixel] += weights[sample] * share * d_out[sample[:3]]
        d_locations[sample] += weights[sample] * dot * slopes
        d_weights[sample] += share * dot
    return d_value, d_locations, d_weights
