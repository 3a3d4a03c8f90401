"""Deformable attention, at the sizes of BEVFormer-base's cross attention."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.data import DATA
from benchmarks.timing import Jax, with_grad
from jax_ext import bev

LEVELS = ((116, 200), (58, 100), (29, 50), (15, 25))
CAMERAS, HEADS, POINTS, CHANNELS = 6, 8, 8, 32
WINDOW = 16  # the pixels, at each level, over which a query's samples spread


def inputs(sweep, queries):
    """Queries sit where the lidar's points fall in two cameras, in the sensor's order."""
    rng, seen = np.random.default_rng(0), []
    for intrinsics, pose in zip(sweep["cam_K"], sweep["cam2world"], strict=True):
        pixel = (sweep["xyz"] - pose[:3, 3]) @ pose[:3, :3] @ intrinsics.T
        pixel = pixel[pixel[:, 2] > 1]
        uv = pixel[:, :2] / pixel[:, 2:] / (1920, 1080)
        seen.append(uv[((uv > 0) & (uv < 1)).all(1)])
    rows = lambda uv: uv[np.sort(rng.integers(len(uv), size=queries))]
    centres = np.float32([rows(seen[c % 2]) for c in range(CAMERAS)])[:, :, None, None, None]
    uniform = lambda *shape: rng.random(shape, np.float32)
    samples = (CAMERAS, queries, HEADS, len(LEVELS), POINTS)
    offsets = (uniform(*samples, 2) - 0.5) * np.float32(WINDOW / np.array(LEVELS)[:, None, ::-1])
    value = uniform(CAMERAS, sum(h * w for h, w in LEVELS), HEADS, CHANNELS) - 0.5
    return value, centres + offsets, uniform(*samples) / (len(LEVELS) * POINTS)


def plain(value, locations, weights, split, levels=LEVELS):
    """One gather for all the samples, or if `split`, one for each corner."""
    batch, cells, heads, width = value.shape
    h, w = np.int32(levels).T[:, :, None]
    start = np.cumsum(h * w, 0) - h * w + cells * np.arange(batch).reshape(-1, 1, 1, 1, 1)
    x, y = locations[..., 0] * w - 0.5, locations[..., 1] * h - 0.5
    x0, y0, taps = jnp.floor(x), jnp.floor(y), []
    for i, along_x in ((x0, 1 - (x - x0)), (x0 + 1, x - x0)):
        for j, along_y in ((y0, 1 - (y - y0)), (y0 + 1, y - y0)):
            inside = (i >= 0) & (i < w) & (j >= 0) & (j < h)
            cell = start + jnp.int32(jnp.clip(j, 0, h - 1)) * w + jnp.int32(jnp.clip(i, 0, w - 1))
            row = cell * heads + np.arange(heads)[:, None, None]
            taps.append((row, inside * weights * along_x * along_y))
    if not split:
        taps = [tuple(jnp.concatenate(part, -1) for part in zip(*taps, strict=True))]
    rows = lambda index: value.reshape(-1, width).at[index].get(mode="promise_in_bounds")
    return sum((rows(row) * gain[..., None]).sum((3, 4)) for row, gain in taps).astype(value.dtype)


def _half(value, locations, weights):
    return value.astype(jnp.bfloat16), locations, weights.astype(jnp.bfloat16)


def _shuffled(value, *samples):
    """Adjacent queries then look at unrelated places, which defeats the kernels' caching."""
    order = np.random.default_rng(0).permutation(samples[0].shape[1])
    return value, *(x[:, order] for x in samples)


# For each suffix of a name: how the inputs change, our options, and whether plain JAX runs.
CASES = {
    "": (lambda *x: x, {}, True),
    ", bfloat16": (_half, {}, True),
    ", shuffled queries": (_shuffled, {}, True),
    ", deterministic": (lambda *x: x, dict(deterministic=True), False),
    " x10": (lambda *xs: [jnp.concatenate([x] * 10) for x in xs], {}, False),
}
PASSES = {"forward": lambda fn: fn, "with gradients": partial(with_grad, differentiated=3)}


def run(report, queries=10_000):
    names = {(p, case): f"deformable attention {p}{case}" for case in CASES for p in PASSES}
    del names["forward", ", deterministic"]
    if not report.wants(*names.values()):
        return
    if not (path := DATA / "pandaset_001_00.npz").exists():
        print(f"deformable attention: not run, since there is no {path}")
        return
    with np.load(path) as sweep:
        given = jax.device_put(inputs(dict(sweep), queries))

    def ours(value, locations, weights, **options):
        return bev.deformable_attention(value, LEVELS, locations, weights, **options)

    for (direction, case), name in names.items():
        if not report.wants(name):
            continue
        (change, options, with_plain), wrap = CASES[case], PASSES[direction]
        arrays = change(*given)
        forms = [Jax(wrap(partial(plain, split=split)), *arrays) for split in (False, True)]
        moved = sum(x.nbytes for x in arrays) + arrays[2].nbytes // len(LEVELS) // POINTS * CHANNELS
        report.compare(
            name,
            Jax(wrap(partial(ours, **options)), *arrays),
            {"plain JAX": forms} if with_plain else {},
            moved * (1 if direction == "forward" else 3),
        )
