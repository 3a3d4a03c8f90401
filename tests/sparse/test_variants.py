"""Grids of two and four axes, grouped convolution, and voxels of a limited number of points."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_ext import sparse
from jax_ext.sparse import _strategy
from tests.sparse import oracles
from tests.sparse.checks import STRATEGIES, check_conv, use_strategy
from tests.sparse.oracles import Layer
from tests.support import assert_close, both_paths, cuda_text, needs_kernels

LAYERS = [
    Layer("submanifold", (9, 14), (3, 5), dilation=(2, 1)),
    Layer("transposed", (9, 8), (2, 3), (2, 1), (0, 1), extra=(1, 0), capacity=199),
    Layer("submanifold", (4, 3, 4, 5), (3, 3, 3, 3), dilation=(2, 1, 1, 1)),
    Layer("conv", (5, 3, 4, 5), (3, 2, 1, 3), (2, 1, 1, 2), (1, 0, 0, 1), capacity=99),
    Layer("transposed", (2, 3, 4, 5), (2, 3, 1, 1), (2, 2, 1, 1), (0, 1, 0, 0), capacity=600),
]


@both_paths
@pytest.mark.parametrize("layer", LAYERS, ids=lambda layer: f"{layer.kind}{len(layer.shape)}")
def test_maps_of_other_ranks(layer, implementation):
    coords = oracles.random_coords(np.random.default_rng(0), 150, layer.shape)
    assert len(layer.oracle(coords).links) > 100
    check_conv(layer, coords, 3, 2, "float32", "highest", implementation)


@both_paths
@pytest.mark.parametrize(
    ("inputs", "outputs", "groups"), [(4, 4, 4), (3, 6, 3), (6, 6, 3), (6, 9, 3)]
)
def test_groups_and_ranks_are_laid_out_as_in_lax(inputs, outputs, groups, implementation):
    rng, shape = np.random.default_rng(0), (5, 7)
    dense = rng.normal(size=(2, *shape, inputs)) * (rng.random((2, *shape, 1)) < 0.4)
    weight = rng.normal(size=(3, 2, inputs // groups, outputs))
    options = dict(feature_group_count=groups, precision="highest")

    def ours(dense, weight):
        path = dict(implementation=implementation)
        features, coords, _ = sparse.from_dense(dense, capacity=70, **path)
        down = sparse.conv_map(coords, shape, (3, 2), stride=(2, 1), capacity=70, **path)
        out = sparse.conv(features, weight, down, **options, **path)
        return sparse.to_dense(out, down.coords, down.shape, 2, **path)

    def theirs(dense, weight):
        layout = dict(dimension_numbers=("NHWC", "HWIO", "NHWC"))
        active = jnp.where(dense != 0, dense, 0)
        return jax.lax.conv_general_dilated(active, weight, (2, 1), "VALID", **layout, **options)

    def scored(conv):
        score = lambda *x: jnp.sin(conv(*x)).sum()
        return jax.jit(lambda *x: (conv(*x), jax.grad(score, (0, 1))(*x)))(dense, weight)

    assert_close(scored(ours), scored(theirs))


@both_paths
@pytest.mark.parametrize("groups", [2, 4])
def test_a_nan_stays_within_its_group(groups, implementation):
    kernel_map = sparse.submanifold_map([[0, 0, 0]], (1, 1), 1)
    options = dict(feature_group_count=groups, implementation=implementation)
    out = sparse.conv([[np.nan, 1, 1, 1]], np.ones((1, 1, 4 // groups, 4)), kernel_map, **options)
    assert np.isnan(out).sum() == 4 // groups


@needs_kernels
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("groups", [1, 16, 64])
def test_the_strategy_reaches_every_handler(groups, strategy, monkeypatch):
    allowed = use_strategy(monkeypatch, strategy)

    def gradients(coords, *arrays):
        kernel_map = sparse.submanifold_map(coords, (4, 4), 3)
        conv = lambda *x: sparse.conv(*x, kernel_map, feature_group_count=groups).sum()
        return jax.grad(conv, (0, 1))(*arrays)

    arrays = np.ones((9, 64), "f2"), np.ones((3, 3, 64 // groups, 64), "f2")
    text = cuda_text(gradients, np.zeros((9, 3), np.int32), *arrays)
    assert set(re.findall(r'strategy = "([^"]*)"', text)) == {" ".join(allowed)}
    assert ("jax_ext_sparse_depthwise" in text) == (groups > 1)


def test_the_environment_can_leave_out_wgmma(monkeypatch):
    monkeypatch.setenv("JAX_EXT_WGMMA", "0")
    assert _strategy.strategy() == "plain fitted patches"


def test_groups_must_divide_the_channels():
    kernel_map = sparse.submanifold_map([[0, 0, 0]], (1, 1), 1)
    with pytest.raises(ValueError, match="conv: feature_group_count is 2, but must divide"):
        sparse.conv(np.ones((1, 4)), np.ones((1, 1, 2, 3)), kernel_map, feature_group_count=2)
    with pytest.raises(ValueError, match=r"conv: weight .* \[1, 1, 2, Cout\] .* in 2 groups"):
        sparse.conv(np.ones((1, 4)), np.ones((1, 1, 4, 4)), kernel_map, feature_group_count=2)


@both_paths
@pytest.mark.parametrize(("shape", "most"), [((3, 4), 1), ((2, 3, 2), 3), ((2, 2, 3, 2), 999)])
def test_voxels_of_any_rank_merge_their_first_points(shape, most, implementation):
    rng, rank = np.random.default_rng(0), len(shape)
    lower = 5e6 + np.arange(rank)  # where float32 has steps of half a cell
    points = lower + rng.uniform(-0.5, 4, (200, rank))
    features, batch = np.float32(rng.normal(size=(200, 2))), rng.integers(-1, 2, 200)
    grid = dict(lower=lower, voxel_size=1, shape=shape, capacity=50, batch=batch)
    found = sparse.voxelize(
        points, features, **grid, max_points=most, implementation=implementation
    )
    assert_close(found, oracles.voxelize(points, features, batch, lower, 1, shape, 50, most=most))


@both_paths
def test_4d_cells_at_the_ends_of_an_axis_are_not_neighbours(implementation):
    layer = Layer("submanifold", (2**15, 2**16 - 1, 1, 2**31 - 1), (3, 3, 1, 1))
    ends = [(t, z) for t in (0, 1, 2**15 - 1, 2**15) for z in (-1, 0, 2**16 - 2, 2**16 - 1)]
    coords = np.int32([(3, t, z, 0, 2**31 - 2) for t, z in ends])
    check_conv(layer, coords, 1, 1, "float32", "highest", implementation)
