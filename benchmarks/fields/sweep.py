"""The sweep's cases for the hash encoding and the fused network."""

import itertools
from functools import partial

import jax.numpy as jnp

from benchmarks.fields import plain_jax
from benchmarks.sweep_cases import (
    Case,
    Contest,
    any_precision,
    any_width,
    between,
    noise,
    pick,
)
from jax_ext import fields

SPREADS = ("uniform", "rays", "crowded")


def _points(spread, rows):
    if spread == "rays":  # 64 samples in a row, a thousandth apart
        count = -(-rows // 64)
        steps = jnp.arange(64)[:, None] * noise(2, count, 1, 3, low=-1e-3, high=1e-3)
        return (noise(1, count, 1, 3, low=0.1, high=0.9) + steps).reshape(-1, 3)[:rows]
    return (
        noise(1, rows, 3)
        if spread == "uniform"
        else 0.5 + noise(1, rows, 3, low=-0.8, high=0.8) ** 5
    )


def hash_encode(rows, levels, features, table_rows, finest, spread, dtype):
    growth = (finest / 16) ** (1 / max(levels - 1, 1))
    options = dict(resolutions=tuple(round(finest / growth**k) for k in reversed(range(levels))))
    widened = lambda form: lambda table, points: form(table.astype("float32"), points, **options)
    return Contest(
        partial(fields.hash_encode, **options),
        [widened(form) for form in plain_jax.HASH_FORMS],
        lambda: (
            noise(0, levels, table_rows, features, dtype=dtype, low=-1),
            _points(spread, rows),
        ),
    )


def mlp(rows, inputs, width, depth, outputs, dtype):
    def arrays():
        shapes = itertools.pairwise([inputs, *[width] * depth, outputs])
        weights = [noise(k, a, b, low=-2, high=2) / a**0.5 for k, (a, b) in enumerate(shapes)]
        return [w.astype(dtype) for w in weights], noise(99, rows, inputs, dtype=dtype, low=-1)

    return Contest(fields.mlp, [plain_jax.mlp], arrays, differentiated=2)


SMALL = dict(rows=100, levels=2, table_rows=64, finest=32, width=20, depth=2)


def _grid(rows, levels, finest, grad, features=2):
    sizes = dict(rows=rows, levels=levels, features=features, table_rows=2**19, finest=finest)
    return Case(hash_encode, **sizes, spread="uniform", dtype="float32", grad=grad)


KNOWN = [
    _grid(2**21, 1, 512, False),
    _grid(2**21, 1, 512, True),
    _grid(2**18, 1, 64, True, features=8),
    _grid(2**18, 4, 256, False, features=1),
    Case(mlp, rows=2**18, inputs=35, width=65, depth=2, outputs=3, dtype="bfloat16", grad=True),
    Case(mlp, rows=2000, inputs=32, width=64, depth=6, outputs=16, dtype="bfloat16", grad=True),
]


def draw(rng):
    levels, features = between(rng, 1, 16), pick(rng, (1, 2, 2, 3, 4, 8))
    yield Case(
        hash_encode,
        rows=between(rng, 1e3, min(1e7, 2**27 / (levels * features))),
        levels=levels,
        features=features,
        table_rows=2 ** pick(rng, (14, 17, 19, 21)),
        finest=between(rng, 32, 4096),
        spread=pick(rng, SPREADS),
        **any_precision(rng),
    )
    # Only half precision up to 128 wide has a kernel.
    widths = dict(
        inputs=any_width(rng, 128), width=between(rng, 16, 128), outputs=any_width(rng, 128)
    )
    options = any_precision(rng) | dict(dtype="bfloat16")
    yield Case(mlp, rows=between(rng, 1e3, 4e6), **widths, depth=between(rng, 1, 6), **options)
