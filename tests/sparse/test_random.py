"""The kernels against the reference, on shapes, dtypes and geometries drawn from a seed."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_ext import sparse
from tests.sparse import oracles
from tests.sparse.checks import STRATEGIES, use_strategy
from tests.support import FLOATS, TOLERANCE, assert_paths_agree, precision_of, start

pytestmark = pytest.mark.gpu

KINDS = ["submanifold", "conv", "transposed"]
CHANNELS = [1, 3, 8, 16, 23, 32, 48, 64, 100, 128, 200]


def normal(rng, dtype, *shape):
    return rng.normal(size=shape).astype(jnp.dtype(dtype))


def with_gradients(fn, *args):
    out, pull = jax.vjp(fn, *args)
    return out, pull(jnp.sin(jnp.arange(out.size)).reshape(out.shape).astype(out.dtype))


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("kind", KINDS)
def test_conv(kind, strategy, seed, monkeypatch):
    use_strategy(monkeypatch, strategy)
    rng = np.random.default_rng([seed, KINDS.index(kind), STRATEGIES.index(strategy)])
    layer, rows = oracles.random_layer(rng, kind, rng.choice([3, 5])), rng.integers(1, 700)
    dtype, precision = rng.choice(FLOATS), rng.choice([None, "highest"])
    (inputs, outputs), inverse = rng.choice(CHANNELS, 2), rng.random() < 0.3
    sources = layer.capacity if inverse and kind != "submanifold" else rows

    def run(coords, features, weight, bias, implementation):
        kernel_map = layer.ours(coords, implementation)
        kernel_map = kernel_map.inverse() if inverse else kernel_map
        exact = precision if implementation == "cuda" else "highest"
        options = dict(precision=exact, implementation=implementation)
        conv = lambda x, w, b: sparse.conv(x, w, kernel_map, bias=b, **options)
        return oracles.public(kernel_map), with_gradients(conv, features, weight, bias)

    def draw():
        shapes = (sources, inputs), (*layer.kernel, inputs, outputs), (outputs,)
        return oracles.random_coords(rng, rows, layer.shape), *(
            normal(rng, dtype, *s) for s in shapes
        )

    tf32 = dtype == "float32" and precision is None
    with precision_of(dtype):
        assert_paths_agree(run, draw, 2e-3 if tf32 else TOLERANCE[dtype], floor=1)


def test_conv_from_few_channels_to_many(seed):
    """With enough results for conv_im2col.cu, which leaves small layers to other kernels."""
    rng, dtype = np.random.default_rng(seed), ("float16", "bfloat16", "float32")[seed % 3]
    kernel = tuple(rng.choice([1, 3, 5], 3, p=[0.2, 0.6, 0.2]).tolist())
    layer = oracles.Layer("submanifold", tuple(rng.integers(8, 30, 3).tolist()), kernel)
    inputs, outputs = rng.integers(1, 3 if dtype == "float32" else 5), rng.integers(65, 400)
    rows = rng.integers(1_100_000, 1_500_000) // outputs

    def run(coords, features, weight, implementation):
        precision = None if implementation == "cuda" else "highest"
        options = dict(precision=precision, implementation=implementation)
        return sparse.conv(features, weight, layer.ours(coords, implementation), **options)

    def draw():
        features, weight = (
            normal(rng, dtype, rows, inputs),
            normal(rng, dtype, *kernel, inputs, outputs),
        )
        return oracles.random_coords(rng, rows, layer.shape), features, weight

    assert_paths_agree(run, draw, 2e-3 if dtype == "float32" else TOLERANCE[dtype], floor=1)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_conv_under_vmap(strategy, seed, monkeypatch):
    use_strategy(monkeypatch, strategy)
    rng = np.random.default_rng([seed, STRATEGIES.index(strategy)])
    layer, dtype = oracles.random_layer(rng, rng.choice(KINDS)), rng.choice(FLOATS[:2])
    rows, samples, (inputs, outputs) = (
        rng.integers(1, 300),
        rng.integers(2, 6),
        rng.choice(CHANNELS, 2),
    )

    def run(coords, features, weights, implementation):
        def one(coords, features, weight):
            kernel_map = layer.ours(coords, implementation)
            return sparse.conv(features, weight, kernel_map, implementation=implementation)

        every = jax.vmap(jax.vmap(one, (0, 0, None)), (None, 0, 0))
        return with_gradients(lambda *x: every(coords, *x), features, weights)

    def draw():
        coords = np.stack([oracles.random_coords(rng, rows, layer.shape) for _ in range(samples)])
        shapes = (2, samples, rows, inputs), (2, *layer.kernel, inputs, outputs)
        return coords, *(normal(rng, dtype, *s) for s in shapes)

    assert_paths_agree(run, draw, TOLERANCE[dtype], floor=1)


def test_grouped_conv_of_any_rank_under_vmap(seed):
    rng, dtype = start(seed)
    layer = oracles.random_layer(rng, rng.choice(KINDS), rank=2 + seed % 3)
    rows, groups = rng.integers(1, 700), rng.choice(CHANNELS[1:])
    inputs, outputs = [(1, 1), (2, 2), (4, 4), rng.integers(1, 4, 2)][seed % 4] * np.array(groups)

    def run(coords, features, weights, implementation):
        def one(coords, features, weight):
            options = dict(feature_group_count=groups, precision="highest")
            kernel_map = layer.ours(coords, implementation)
            return sparse.conv(
                features, weight, kernel_map, **options, implementation=implementation
            )

        every = jax.vmap(jax.vmap(one, (0, 0, None)), (None, 0, 0))
        return with_gradients(lambda *x: every(coords, *x), features, weights)

    def draw():
        coords = np.stack([oracles.random_coords(rng, rows, layer.shape) for _ in range(3)])
        shapes = (2, 3, rows, inputs), (2, *layer.kernel, inputs // groups, outputs)
        return coords, *(normal(rng, dtype, *s) for s in shapes)

    with precision_of(dtype):
        assert_paths_agree(run, draw, TOLERANCE[dtype], floor=1)


def test_prune_union_and_interpolate(seed):
    rng, dtype = start(seed)
    shape, channels = tuple(rng.integers(1, 9, 2 + seed % 3)), rng.choice(CHANNELS)
    rows, kept, joined = rng.integers(1, 700, 3)

    def run(coords, keep, features, positions, implementation):
        path = dict(implementation=implementation)

        def sampled(features, positions):
            a, b = (sparse.SparseTensor(features, cells, shape, **path) for cells in coords)
            x = sparse.union(
                sparse.prune(a, keep, capacity=kept, **path), b, capacity=joined, **path
            )
            return sparse.interpolate(x, positions, **path)

        return with_gradients(sampled, features, positions)

    def draw():
        coords = [oracles.random_coords(rng, rows, shape) for _ in range(2)]
        positions = rng.uniform(-1, (2, *shape), (300, 1 + len(shape))).astype(np.float32)
        return coords, rng.random(rows) < 0.6, normal(rng, dtype, rows, channels), positions

    with precision_of(dtype):
        assert_paths_agree(run, draw, max(TOLERANCE[dtype], TOLERANCE["float32"]), floor=1)


def test_pools(seed):
    rng = np.random.default_rng(seed)
    layer, rows = oracles.random_layer(rng, rng.choice(KINDS), 4), rng.integers(1, 700)
    dtype, channels = rng.choice(FLOATS), rng.choice(CHANNELS)
    pool = (sparse.max_pool, sparse.avg_pool)[seed % 2]

    def run(coords, features, implementation):
        kernel_map = layer.ours(coords, implementation)
        return with_gradients(
            lambda x: pool(x, kernel_map, implementation=implementation), features
        )

    draw = lambda: (
        oracles.random_coords(rng, rows, layer.shape),
        normal(rng, dtype, rows, channels),
    )
    with precision_of(dtype):
        assert_paths_agree(run, draw, TOLERANCE[dtype])


def test_voxelize_to_dense_and_back(seed):
    rng = np.random.default_rng(seed)
    count, capacity = rng.integers(1, 3000), rng.integers(1, 900)
    shape, dtype, channels = tuple(rng.integers(1, 12, 3)), rng.choice(FLOATS), rng.choice(CHANNELS)
    grid = dict(
        lower=-4, voxel_size=(1, 0.5, 2), shape=shape, reduce=rng.choice(["mean", "sum", "max"])
    )

    grid["max_points"] = (None, 1, 5)[seed % 3]

    def run(points, features, batch, implementation):
        path = dict(implementation=implementation)

        def densely(features):
            voxels = sparse.voxelize(
                points, features, batch=batch, capacity=capacity, **grid, **path
            )
            return sparse.to_dense(voxels.features, voxels.coords, shape, 3, **path)

        dense, gradients = with_gradients(densely, features)
        return dense, gradients, sparse.from_dense(dense, capacity=capacity, **path)

    def draw():
        points = 3 * normal(rng, "float32", count, 3)
        return points, normal(rng, dtype, count, channels), rng.integers(-1, 3, count)

    with precision_of(dtype):
        assert_paths_agree(run, draw, TOLERANCE[dtype])
