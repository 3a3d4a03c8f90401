"""The sweep's cases for the searches, farthest points, Chamfer distance and the Hilbert order."""

from functools import partial

import jax
import jax.numpy as jnp

from benchmarks.points import plain_jax as plain
from benchmarks.sweep_cases import Case, Contest, any_width, between, bits, noise, pick
from jax_ext import points

LAYOUTS = ("cube", "sweep", "line")
MOST_PAIRS = 2**33  # so that the plain forms, which try them all, take well under a second


def cloud(seed, layout, batch, count):
    """A sweep is flat, and thins out with distance as a lidar's does."""
    x = noise(seed, batch, count, 3)
    if layout == "sweep":
        distance, angle = 0.01 * 100 ** x[..., 0], 2 * jnp.pi * x[..., 1]
        return jnp.stack([distance * jnp.cos(angle), distance * jnp.sin(angle), x[..., 2] / 50], -1)
    return x[..., :1] * jnp.array([[[1.0, 0.5, 0.25]]]) if layout == "line" else x


def _pair(layout, batch, queries, count):
    return lambda: (cloud(0, layout, batch, queries), cloud(1, layout, batch, count))


def _contest(ours, forms, inputs, **options):
    """For ops that take one cloud at a time."""
    ours, *forms = (jax.vmap(partial(fn, **options)) for fn in (ours, *forms))
    return Contest(ours, forms, inputs, differentiated=2)


def _on_small_clouds(count):
    return [plain.knn_small_tiles] if count <= 4096 else []


def knn(layout, batch, queries, count, k):
    forms = [plain.knn_brute, plain.knn_two_level, *_on_small_clouds(count)]
    return _contest(points.knn, forms, _pair(layout, batch, queries, count), k=k)


def knn_features(batch, count, width, k):
    inputs = lambda: (noise(0, batch, count, width), noise(1, batch, count, width))
    return _contest(points.knn, [plain.knn_brute, *_on_small_clouds(count)], inputs, k=k)


def ball_query(layout, batch, queries, count, k, radius):
    inputs = _pair(layout, batch, queries, count)
    return _contest(points.ball_query, [plain.ball_query], inputs, radius=radius, k=k)


def chamfer(layout, batch, queries, count):
    forms = [plain.chamfer, partial(plain.chamfer, knn=plain.knn_brute)]
    return _contest(points.chamfer, forms, _pair(layout, batch, queries, count))


def farthest_points(layout, batch, count, n):
    inputs = lambda: (cloud(0, layout, batch, count),)
    return _contest(points.farthest_points, [plain.farthest_points], inputs, n=n)


def curve_order(count):
    inputs = lambda: ((bits(0, count, 3) >> 16).astype(jnp.int32),)
    return Contest(partial(points.curve_order, bits=16), [plain.hilbert_order], inputs)


SMALL = dict(batch=2, queries=30, count=200, k=5, n=20, width=7)

# Building a tree is likeliest to be wasted on few queries or few points.
KNOWN = [
    Case(knn, layout="cube", batch=1, queries=10, count=10**6, k=8),
    Case(knn, layout="cube", batch=1, queries=10**6, count=64, k=3),
    Case(knn, layout="cube", batch=1, queries=256, count=256, k=8),
    Case(knn, layout="sweep", batch=1, queries=20_000, count=20_000, k=200),
    Case(knn_features, batch=32, count=1024, width=64, k=20),
    Case(ball_query, layout="cube", batch=32, queries=512, count=1024, k=128, radius=0.4),
    Case(chamfer, layout="cube", batch=32, queries=1024, count=1024, grad=True),
    Case(farthest_points, layout="cube", batch=1, count=10**6, n=64),
    Case(curve_order, count=2000),
]


def _sizes(rng):
    batch = pick(rng, [1, between(rng, 1, 64)])
    count = between(rng, 200, 10**6 / batch)
    queries = between(rng, 100, min(10**6, MOST_PAIRS / count) / batch)
    return dict(layout=pick(rng, LAYOUTS), batch=batch, queries=queries, count=count)


def draw(rng):
    yield Case(knn, **_sizes(rng), k=between(rng, 1, 64))
    rows = dict(batch=between(rng, 1, 32), count=between(rng, 200, 4096))
    yield Case(knn_features, **rows, width=max(4, any_width(rng, 256)), k=between(rng, 1, 40))
    yield Case(ball_query, **_sizes(rng), k=between(rng, 8, 128), radius=between(rng, 2, 50) / 100)
    yield Case(chamfer, **_sizes(rng), grad=pick(rng, [False, True]))
    sizes = _sizes(rng)
    del sizes["queries"]
    yield Case(farthest_points, **sizes, n=between(rng, 16, min(4096, sizes["count"] / 2)))
    yield Case(curve_order, count=between(rng, 1e3, 1e7))
