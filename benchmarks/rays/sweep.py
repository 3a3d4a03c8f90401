"""The sweep's cases for compositing and scans along rays, marching and proposal sampling."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.rays import frames, plain_jax, plain_sampling
from benchmarks.sweep_cases import (
    Case,
    Contest,
    any_precision,
    any_table,
    between,
    in_float32,
    noise,
    pick,
)
from jax_ext import rays

LAYOUTS = ("dense", "equal", "geometric", "skewed", "marched")


class Dense:
    """Scans and sums along the last axis of the samples."""

    def before(self, x):
        return jnp.cumsum(x, 1) - x

    def total(self, x):
        return x.sum(1)

    def kept(self, x):
        return x

    def cumprod(self, x):
        return jnp.cumprod(x, 1)


class Packed:
    """The same for packed samples. The padding counts as one more ray, which is then left out."""

    def __init__(self, scan, starts, ids):
        self.scan, self.where = scan, (starts, ids)

    def before(self, x):
        return self.scan(x, *self.where)

    def total(self, x):
        return plain_jax.ray_total(self.scan, x, *self.where)[:-1]

    def kept(self, x):
        starts, ids = self.where
        return jnp.where(ids < len(starts) - 1, x, 0)

    def cumprod(self, x):
        """Only for positive factors, which costs less."""
        return self.kept(x * jnp.exp(self.before(jnp.log(x))))


def _from_density(along, sigmas, deltas):
    light = along.kept(jnp.exp(-along.before(sigmas * deltas)))
    return light * -jnp.expm1(-sigmas * deltas), light


def _from_alpha(along, alphas):
    light = along.kept(jnp.exp(along.before(jnp.log1p(-alphas))))
    return light * alphas, light


def _accumulate(along, weights, values):
    return along.total(weights[..., None] * values)


def _distortion(along, w, deltas, ts):
    return along.total(2 * w * (ts * along.before(w) - along.before(w * ts)) + w * w * deltas / 3)


def _render(along, sigmas, colors, deltas, ts):
    w = jnp.exp(-along.before(sigmas * deltas)) * -jnp.expm1(-sigmas * deltas)
    totals = _accumulate(along, w, colors), along.total(w), along.total(w * ts)
    return *totals, _distortion(along, w, deltas, ts)


# op: (its plain form, its arrays, how many of them get gradients)
OPS = {
    "render": (_render, ("sigmas", "values", "deltas", "ts"), 2),
    "accumulate": (_accumulate, ("weights", "values"), 2),
    "distortion_loss": (_distortion, ("weights", "deltas", "ts"), 1),
    "weights_from_density": (_from_density, ("sigmas", "deltas"), 1),
    "weights_from_alpha": (_from_alpha, ("weights",), 1),
    "cumsum": (lambda along, x: along.kept(along.before(x) + x), ("weights",), 1),
    "cumprod": (lambda along, x: along.cumprod(x), ("factors",), 1),
}


def _counts(layout, rows, length, height):
    """Of each ray, for a buffer of `rows` samples. All but "equal" leave some of it spare."""
    if layout == "marched":
        return frames.marched(height, rows)
    if layout == "disc":
        width = height * 16 // 9
        return frames.disc(height, width, 0.9 * rows / length / (height * width), length)
    count, rng = max(rows // length, 2), np.random.default_rng(0)
    if layout == "equal":
        return np.full(count, rows // count, np.int32)
    shares = rng.exponential(size=count) * (rng.random(count) > 0.3) + 1e-9
    if layout == "skewed":  # one ray holds a quarter
        shares[count // 2] = shares.sum() / 3
    return rng.multinomial(int(0.9 * rows), shares / shares.sum()).astype(np.int32)


def _samples(names, places, width, dtype):
    """`places` numbers the samples of each ray."""
    some = lambda seed, *tail, **span: noise(seed, *places.shape, *tail, **span)
    arrays = dict(
        sigmas=some(0, high=4),
        weights=some(1, high=0.1),
        factors=some(2, low=0.99, high=1.01),
        values=some(3, width),
        deltas=some(4, high=0.02),
        ts=1 + 0.02 * (places + some(5, high=0.5)),
    )
    return [arrays[name].astype(dtype) for name in names]


def along_rays(op, rows, layout, dtype, length=64, height=0, width=3):
    form, names, differentiated = OPS[op]
    own = (lambda *x: rays.render(*x)[:4]) if op == "render" else getattr(rays, op)
    if layout == "dense":
        places = lambda: jnp.broadcast_to(jnp.arange(length), (max(rows // length, 1), length))
        inputs = lambda: tuple(_samples(names, places(), width, dtype))
        return Contest(own, [in_float32(partial(form, Dense()))], inputs, (), differentiated)

    def inputs(counts):
        starts = jnp.cumulative_sum(counts, include_initial=True)
        ids = jnp.cumsum(jax.ops.segment_sum(jnp.ones_like(counts), starts[1:], rows, True))
        arrays = _samples(names, jnp.arange(rows) - starts[ids], width, dtype)
        return *arrays, rays.Packing(starts[:-1], counts), starts, ids

    def plain(scan, *args):
        return form(Packed(scan, *args[-2:]), *args[:-3])

    # Running sums of wide rows are never the faster form, and take long to compile.
    forms = [in_float32(partial(plain, scan)) for scan in plain_jax.SCANS[: 1 + (width <= 16)]]
    given = (jax.device_put(_counts(layout, rows, length, height)),)
    # The running sums over a whole batch lose digits.
    return Contest(lambda *x: own(*x[:-2]), forms, inputs, given, differentiated, tolerance=2e-3)


def march(height, steps):
    """`steps` cross the box's diagonal."""
    step_size = 2 * math.sqrt(3) / steps
    options = dict(
        step_size=step_size, capacity=frames.samples_needed(height, step_size) * 5 // 4 + 1
    )
    wanted = lambda found: (found.ts, found.deltas, found.positions, found.directions)
    real = lambda found: [jnp.where(found[1] > 0, x.T, 0) for x in found]
    ours = lambda *x: wanted(rays.march(*x, **options))
    plain = lambda *x: wanted(plain_sampling.march(*x, **options, most_steps=steps))
    return Contest(ours, [plain], lambda *x: x, frames.view(height), view=real, plain_view=real)


def _histogram(seed, count, bins):
    edges = (jnp.arange(bins + 1) + noise(seed, count, bins + 1, high=0.9)) / (bins + 1)
    return noise(seed + 1, count, bins) ** 4 * 5 / bins, edges


def importance_sample(count, coarse, fine):
    ours = lambda weights, edges: rays.importance_sample(edges, weights, fine)
    plain = lambda weights, edges: plain_sampling.importance_sample(fine, edges, weights)
    return Contest(ours, [plain], lambda: _histogram(0, count, coarse))


def interlevel_loss(count, coarse, fine):
    ours = lambda *x: rays.interlevel_loss(*x[::-1])
    inputs = lambda: (*_histogram(0, count, coarse), *_histogram(2, count, fine))
    return Contest(ours, [plain_sampling.interlevel_loss], inputs, tolerance=2e-3)


SMALL = dict(rows=300, length=20, height=9, width=9, steps=64, count=5, coarse=12, fine=7)


def _known(op, rows, layout, dtype="float32", grad=False, **sizes):
    return Case(along_rays, op=op, rows=rows, layout=layout, **sizes, dtype=dtype, grad=grad)


KNOWN = [
    _known("accumulate", 2**21, "equal", width=32, grad=True),
    _known("accumulate", 2**20, "equal", "bfloat16", width=128),
    _known("accumulate", 2**18, "equal", width=512),
    _known("accumulate", 2**20, "geometric", "bfloat16", True, width=81),
    _known("accumulate", 2**20, "dense", width=64),
    _known("render", 2**21, "geometric", width=64, grad=True),
    _known("render", 2**20, "dense", "bfloat16", True, width=33),
    _known("render", 2**20, "disc", grad=True, height=1080, length=24),
    _known("render", 2**20, "marched", grad=True, height=1080, width=16),
    _known("accumulate", 2**22, "dense", length=8, width=5),
    _known("accumulate", 2**13, "geometric", grad=True, width=48),
    *(_known("cumsum", 10**7, "dense", "bfloat16", length=length) for length in (4, 8, 16)),
]


def draw(rng):
    for op in OPS:
        sizes, layout = any_table(rng), pick(rng, LAYOUTS)
        if op not in ("render", "accumulate"):
            sizes = dict(rows=between(rng, 1e3, 1e7), **any_precision(rng))
        if layout == "marched":
            sizes |= dict(
                height=pick(rng, [h for h in (90, 360, 1080) if h**2 < 10 * sizes["rows"]])
            )
        else:
            sizes |= dict(length=between(rng, 4, 1024))
        yield Case(along_rays, op=op, layout=layout, **sizes)
    yield Case(march, height=pick(rng, (90, 360)), steps=pick(rng, (128, 512, 1024)))
    proposal = lambda: dict(
        count=between(rng, 1e3, 2e5), coarse=between(rng, 16, 512), fine=between(rng, 16, 256)
    )
    yield Case(importance_sample, **proposal())
    yield Case(interlevel_loss, **proposal(), grad=pick(rng, [False, True]))
