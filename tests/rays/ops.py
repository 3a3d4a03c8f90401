"""Each ray op beside its oracle, in one form, and inputs to run them on."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import numpy as np

from jax_ext import rays
from tests.rays import oracles


@dataclasses.dataclass
class Op:
    call: Callable  # (*arrays, packing, implementation)
    oracle: Callable  # (*one ray's arrays)
    arrays: tuple
    kinds: str  # see oracles.over_rays

    def __call__(self, samples, packing, implementation):
        arrays = [samples[name] for name in self.arrays]
        return jax.tree.leaves(self.call(*arrays, packing=packing, implementation=implementation))

    def expected(self, samples, starts=None, counts=None):
        arrays = [samples[name] for name in self.arrays]
        if starts is None:
            return oracles.over_dense_rays(self.oracle, arrays, self.kinds)
        return oracles.over_rays(self.oracle, arrays, starts, counts, self.kinds)

    def with_gradients(self, samples, packing, implementation, wrt=None):
        """The results, and the gradient of half their sum of squares."""
        moving = {name: samples[name] for name in wrt or self.arrays}
        results, pull = jax.vjp(lambda m: self(samples | m, packing, implementation), moving)
        return results, pull(results)[0]


def _scan(fn, ufunc, array, **flags):
    oracle = functools.partial(oracles.cumulative, ufunc, **flags)
    return Op(functools.partial(fn, **flags), oracle, (array,), "s")


def _render(sigmas, colors, deltas, ts):
    return oracles.render(oracles.alphas_of(sigmas, deltas), colors, deltas, ts)


_OPTIONS = dict(background=0.25, min_transmittance=0.2)
OPS = {
    "distortion_loss": Op(
        rays.distortion_loss, oracles.distortion, ("weights", "deltas", "ts"), "r"
    ),
    "render": Op(rays.render, _render, ("sigmas", "colors", "deltas", "ts"), "rrrrs"),
    "render_alpha": Op(
        functools.partial(rays.render_alpha, **_OPTIONS),
        functools.partial(oracles.render, **_OPTIONS),
        ("alphas", "features", "deltas", "ts"),
        "rrrrs",
    ),
    "weights_from_density": Op(
        rays.weights_from_density,
        lambda *x: oracles.weights(oracles.alphas_of(*x)),
        ("sigmas", "deltas"),
        "ss",
    ),
    "weights_from_alpha": Op(rays.weights_from_alpha, oracles.weights, ("alphas",), "ss"),
    "accumulate": Op(rays.accumulate, np.matmul, ("weights", "features"), "r"),
    "accumulate_weights": Op(rays.accumulate, np.sum, ("weights",), "r"),
    "cumsum": _scan(rays.cumsum, np.add, "weights"),
    "cumsum_backwards": _scan(rays.cumsum, np.add, "weights", exclusive=True, reverse=True),
    "cumprod": _scan(rays.cumprod, np.multiply, "factors", exclusive=True),
    "cumprod_backwards": _scan(rays.cumprod, np.multiply, "factors", reverse=True),
}


def samples_for(rng, lengths, channels=5):
    """Float64 inputs for every op. `lengths` holds, for each sample, that of its ray."""
    shape, step = np.shape(lengths), 1 / np.maximum(lengths, 2)
    deltas = rng.uniform(0.5, 1.5, shape) * step
    return dict(
        deltas=deltas,
        ts=1 + np.cumsum(deltas, -1),
        sigmas=rng.uniform(0, 4, shape),
        alphas=rng.uniform(0.1, 1.8, shape) * step,
        weights=rng.random(shape) * step,
        factors=1 + rng.uniform(-1, 1, shape) * step**0.5 / 2,
        colors=rng.random((*shape, 3)),
        features=rng.random((*shape, channels)),
    )


def packed_samples(rng, starts, counts, size, dtype="float32", channels=5):
    """Inputs whose padding is NaN."""
    lengths = np.zeros(size)
    for start, count in zip(starts, counts, strict=True):
        lengths[start : start + count] = count
    samples = samples_for(rng, lengths, channels)
    for x in samples.values():
        x[lengths == 0] = np.nan
    return {name: x.astype(jax.numpy.dtype(dtype)) for name, x in samples.items()}


def scattered_runs(rng, counts, gap=3):
    """Starts that put the rays in a random order, with padding between some."""
    order, starts = rng.permutation(len(counts)), np.zeros(len(counts), int)
    gaps = rng.integers(0, gap + 1, len(counts)) * (rng.random(len(counts)) < 0.4)
    starts[order] = np.cumsum(counts[order] + gaps) - counts[order]
    return starts
