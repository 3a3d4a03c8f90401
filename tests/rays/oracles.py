"""The ray ops by their definitions, one ray at a time, in float64 NumPy."""

import numpy as np


def product(a, b):
    with np.errstate(invalid="ignore"):
        return np.where((a == 0) | (b == 0), 0.0, a * b)


def cumulative(ufunc, x, exclusive=False, reverse=False):
    x = x[::-1] if reverse else x
    y = ufunc.accumulate(np.append(ufunc.identity, x))
    y = y[:-1] if exclusive else y[1:]
    return y[::-1] if reverse else y


def distortion(weights, deltas, ts):
    if len(ts) <= 256:
        pairs = weights @ np.abs(ts[:, None] - ts) @ weights
    else:  # the same without the square matrix; float64 has the digits for it
        ts = ts - ts[0]
        pairs = 2 * weights @ (ts * np.cumsum(weights) - np.cumsum(weights * ts))
    return pairs + product(weights**2, deltas).sum() / 3


def alphas_of(sigmas, deltas):
    return -np.expm1(-product(sigmas, deltas))


def weights(alphas):
    light = cumulative(np.multiply, 1 - alphas, exclusive=True)
    return light * alphas, light


def render(alphas, colors, deltas, ts, background=0.0, min_transmittance=0.0):
    w, light = weights(alphas)
    w = np.where(light < min_transmittance, 0, w)
    color = w @ colors + (1 - w.sum()) * background
    return color, w.sum(), w @ ts, distortion(w, deltas, ts), w


def over_rays(fn, arrays, starts, counts, kinds):
    """`fn` on each ray's slices. `kinds` has an "r" for a per-ray result, an "s" for per-sample."""
    arrays = [np.asarray(x, np.float64) for x in arrays]
    as_list = lambda y: y if len(kinds) > 1 else [y]
    nothing = as_list(fn(*(x[:0] for x in arrays)))
    results = [
        np.zeros((len(starts), *np.shape(y)) if kind == "r" else len(arrays[0]))
        for kind, y in zip(kinds, nothing, strict=True)
    ]
    for ray, (start, count) in enumerate(zip(starts, counts, strict=True)):
        run = slice(start, start + count)
        for kind, result, y in zip(
            kinds, results, as_list(fn(*(x[run] for x in arrays))), strict=True
        ):
            result[ray if kind == "r" else run] = y
    return results


def over_dense_rays(fn, arrays, kinds):
    """`over_rays` for arrays that start with the axes [R, S]."""
    rays, size = arrays[0].shape
    flat = [x.reshape(rays * size, *x.shape[2:]) for x in arrays]
    results = over_rays(fn, flat, np.arange(rays) * size, [size] * rays, kinds)
    return [y if k == "r" else y.reshape(rays, size) for k, y in zip(kinds, results, strict=True)]
