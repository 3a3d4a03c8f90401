"""The sweep's cases for the rasteriser and SSIM.

No hand-written JAX rasteriser follows the same rules, so the plain form is this library's own jnp.
"""

from functools import partial

import jax.numpy as jnp

from benchmarks.pixels import plain_jax
from benchmarks.sweep_cases import Case, Contest, any_precision, any_width, between, noise, pick
from jax_ext import pixels, splats


def rasterize(rows, width, side, spread, dtype):
    """`rows` Gaussians of `width` channels, whose standard deviations reach `spread` pixels."""
    K = jnp.array([[side, 0, side / 2], [0, side, side / 2], [0, 0, 1]])
    capacity = int(rows * (1 + spread / 4) ** 2)

    def draw(*gaussians, **path):
        return splats.rasterize(*gaussians, jnp.eye(4), K, side, side, capacity=capacity, **path)[
            :2
        ]

    def inputs():
        depths = noise(0, rows, 1, low=1, high=9)
        means = depths * noise(1, rows, 3, low=-0.6, high=0.6).at[:, 2].set(1)
        quats, scales = noise(2, rows, 4, low=-1), depths * noise(3, rows, 3, high=spread / side)
        arrays = means, quats, scales, noise(4, rows), noise(5, rows, width)
        return tuple(x.astype(dtype) for x in arrays)

    plain = partial(draw, implementation="jnp")
    return Contest(draw, [plain], inputs, differentiated=5, tolerance=1e-3)


def ssim(count, side, channels, dtype):
    ours = lambda a, b: 0.8 * jnp.abs(a - b).mean() + 0.2 * (1 - score(a, b).mean())
    score = partial(pixels.ssim, padding="same")
    planes = lambda x: jnp.moveaxis(x, 3, 1).reshape(-1, side, side).astype("float32")
    plain = lambda a, b: plain_jax.ssim_loss(planes(a), planes(b)).astype(dtype)
    inputs = lambda: tuple(noise(i, count, side, side, channels, dtype=dtype) for i in range(2))
    return Contest(ours, [plain], inputs)


SMALL = dict(rows=20, width=3, side=12, count=1)
KNOWN = [
    Case(rasterize, rows=1000, width=3, side=1080, spread=300, dtype="float32", grad=True),
    Case(rasterize, rows=10**6, width=26, side=64, spread=1, dtype="float32", grad=True),
    Case(ssim, count=64, side=32, channels=1, dtype="float32", grad=True),
]


def draw(rng):
    spread, width = between(rng, 1, 30), any_width(rng, 128)
    rows = between(rng, 1e3, 4e6 / (1 + spread / 4) ** 2 / (1 + width / 16))
    sizes = dict(rows=rows, width=width, side=between(rng, 64, 2000), spread=spread)
    yield Case(rasterize, **sizes, **any_precision(rng))
    side, channels = between(rng, 32, 2000), pick(rng, [1, 3, 3, 4, 9])
    count = between(rng, 1, 2**23 / side**2)
    yield Case(ssim, count=count, side=side, channels=channels, **any_precision(rng))
