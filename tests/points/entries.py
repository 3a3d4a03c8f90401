"""The ops on clouds in the conformance suite."""

import numpy as np

from jax_ext import points as ops
from tests.conformance.entry import Entry
from tests.points import oracles

QUERIES, POINTS = 9, 70


def clouds(rng, dims=3):
    return dict(queries=rng.normal(size=(QUERIES, dims)), points=rng.normal(size=(POINTS, dims)))


def ragged(rng):
    """Id 2 has queries but no points, and -1 is padding."""
    ids = dict(query_batch=np.arange(QUERIES) % 4 - 1, batch=np.arange(POINTS) % 3 - 1)
    return clouds(rng) | {name: rng.permutation(x) for name, x in ids.items()}


def without(*names):
    return lambda x: {name: x[name][:0] for name in names if name in x}


def padding(x):
    pairs = (("queries", "query_batch"), ("points", "batch"))
    return {cloud: x[ids][:, None] < 0 for cloud, ids in pairs if cloud in x}


NO_ROWS = [without("queries", "query_batch"), without("points", "batch")]

ENTRIES = [
    Entry(
        "knn",
        ragged,
        lambda **x: ops.knn(**x, k=4, exclude_self=True),
        lambda **x: oracles.knn(**x, k=4, exclude_self=True),
        ["knn", "gather", "segment_sum"],
        wrt=["queries", "points"],
        shared=["points", "batch"],
        parameters=["points"],
        empty=NO_ROWS,
        padding=padding,
        errors=[
            (lambda x: dict(points=x["points"][None]), ValueError, "knn: points .* use vmap"),
            (lambda x: dict(points=x["points"][:, :2]), ValueError, r"\(70, 2\).*like queries"),
            (lambda x: dict(batch=x["batch"][1:]), ValueError, "knn: batch .* for each point"),
            (lambda x: dict(batch=None), ValueError, "must be given together"),
            (lambda x: dict(batch=x["points"][:, 0]), TypeError, "batch has dtype float32"),
        ],
    ),
    Entry(
        "knn_features",
        lambda rng: clouds(rng, 19),
        lambda **x: ops.knn(**x, k=3)[0],
        lambda **x: oracles.knn(**x, k=3)[0],
        ["knn_features"],
        shared=["queries"],
        empty=NO_ROWS,
    ),
    Entry(
        "ball_query",
        lambda rng: ragged(rng) | dict(radius=rng.uniform(0.5, 2.5, QUERIES)),
        lambda **x: ops.ball_query(**x, k=5),
        lambda **x: oracles.ball_query(**x, k=5),
        ["ball_query"],
        shared=["points", "batch"],
        empty=[without("queries", "query_batch", "radius"), without("points", "batch")],
        padding=padding,
        errors=[
            (lambda x: dict(radius=x["radius"][1:]), ValueError, "ball_query: radius has shape"),
            (lambda x: dict(queries=x["queries"][:, :1]), ValueError, r"\[N, 2\] or \[N, 3\]"),
        ],
    ),
    Entry(
        "farthest_points",
        lambda rng: dict(
            points=clouds(rng)["points"], batch=ragged(rng)["batch"], start=rng.integers(70, size=3)
        ),
        lambda **x: ops.farthest_points(**x, n=6, batch_size=3),
        lambda **x: oracles.farthest_points(**x, n=6, batch_size=3),
        ["farthest_points"],
        shared=["start"],
        empty=[without("points", "batch")],
        padding=padding,
        errors=[
            (lambda x: dict(start=x["start"][1:]), ValueError, "farthest_points: start has shape"),
            (lambda x: dict(batch=None), ValueError, "batch_size needs batch"),
        ],
    ),
    Entry(
        "chamfer",
        lambda rng: dict(zip("ab", clouds(rng, 2).values(), strict=True)),
        lambda **x: ops.chamfer(**x, deterministic=True),
        oracles.chamfer,
        ["knn", "gather", "segment_sum"],
        wrt=["a", "b"],
        shared=["b"],
        empty=[without("a")],
        errors=[(lambda x: dict(b=x["b"][0]), ValueError, "chamfer: b has shape")],
        dtypes=["bfloat16", "float32"],
    ),
    Entry(
        "curve_order",
        lambda rng: dict(cells=rng.integers(-1, 8, (40, 3))),
        lambda **x: ops.curve_order(**x, bits=3),
        lambda **x: oracles.curve_order(**x, bits=3),
        ["curve_order"],
        empty=[without("cells")],
        errors=[
            (lambda x: dict(cells=x["cells"][:, :1]), ValueError, "curve_order: cells has shape"),
            (lambda x: dict(cells=x["cells"] / 2), TypeError, "cells has dtype float"),
        ],
        dtypes=["float32"],
    ),
]
