"""Kernels against the reference, on random shapes, dtypes and options."""

import jax
import numpy as np
import pytest

from jax_ext import points
from tests.points.clouds import HARD, lattice, ragged_ids
from tests.support import TOLERANCE, assert_paths_agree, cast, precision_of, start

pytestmark = pytest.mark.gpu
with_and_without_ids = pytest.mark.parametrize("ragged", [False, True])


def size(rng, most):
    return int(most ** rng.random())


def clouds(rng, dtype, batch, count, dims):
    """Distances of two or three columns have the same bits on both paths. Others must be exact."""
    if dims not in (2, 3):
        return cast(dtype, lattice(rng, batch * count, dims, 5).reshape(batch, count, dims))[0]
    kinds = [*HARD.values(), *[lambda rng, count: rng.normal(size=(count, 3)) ** 3] * 5]
    drawn = np.stack([kinds[i](rng, count) for i in rng.integers(len(kinds), size=batch)])
    with np.errstate(over="ignore"):
        return cast(dtype, drawn[..., :dims])[0]


@with_and_without_ids
@pytest.mark.parametrize("op", ["knn", "features", "ball_query"])
def test_searches(seed, op, ragged):
    rng, dtype = np.random.default_rng([seed, len(op), ragged]), start(seed)[1]
    dims = int(rng.choice([1, 4, 16, 67] if op == "features" else [2, 3, 3]))
    batch, k, exclude_self = size(rng, 5), size(rng, 80), bool(rng.integers(2))
    counts = size(rng, 2000), size(rng, 3000 if op == "features" else 50_000)

    def draw():
        ids = [ragged_ids(rng, (batch, count)) if ragged else None for count in counts]
        radius = np.float32(rng.lognormal(size=(batch, counts[0])))
        return *(clouds(rng, dtype, batch, count, dims) for count in counts), radius, *ids

    def run(*arrays, implementation):
        def one(queries, cloud, radius, query_batch, ids):
            options = dict(query_batch=query_batch, batch=ids, exclude_self=exclude_self)
            search, more = (points.ball_query, [radius]) if op == "ball_query" else (points.knn, [])
            return search(queries, cloud, *more, k, **options, implementation=implementation)

        return jax.vmap(one)(*arrays)

    with precision_of(dtype):
        assert_paths_agree(run, draw, 0)


def test_chamfer(seed):
    rng, dtype = start(seed)
    counts, deterministic = (size(rng, 5000), size(rng, 5000)), bool(seed % 2)

    def run(a, b, implementation):
        options = dict(deterministic=deterministic, implementation=implementation)
        return jax.value_and_grad(lambda *x: points.chamfer(*x, **options), (0, 1))(a, b)

    draw = lambda: cast(dtype, *(rng.normal(size=(count, 3)) for count in counts))
    with precision_of(dtype):
        assert_paths_agree(run, draw, TOLERANCE[dtype])


@pytest.mark.parametrize("mode", ["one cloud", "shared picks", "by id"])
def test_farthest_points(seed, mode):
    rng, dtype = np.random.default_rng([seed, len(mode)]), start(seed)[1]
    batch, count, n, dims = size(rng, 5), size(rng, 80_000), size(rng, 400), int(rng.integers(2, 4))
    options = dict(batch_size=size(rng, 9)) if mode == "by id" else {}

    def draw():
        ids = None if mode == "one cloud" else ragged_ids(rng, (batch, count))
        return clouds(rng, dtype, batch, count, dims), rng.integers(-1, count + 1, batch), ids

    def run(*arrays, implementation):
        one = lambda cloud, first, ids: points.farthest_points(
            cloud, n, start=first, batch=ids, **options, implementation=implementation
        )
        return jax.vmap(one)(*arrays)

    with precision_of(dtype):
        assert_paths_agree(run, draw)


@pytest.mark.parametrize("curve", ["hilbert", "morton"])
def test_curve_order(seed, curve):
    rng = np.random.default_rng([seed, len(curve)])
    shape, bits = (size(rng, 9), size(rng, 50_000), rng.integers(2, 4)), int(rng.integers(1, 22))

    def run(cells, implementation):
        options = dict(curve=curve, bits=bits, implementation=implementation)
        return jax.vmap(lambda x: points.curve_order(x, **options))(cells)

    assert_paths_agree(run, lambda: [rng.integers(-1, 2 ** rng.integers(bits + 2), shape)])
