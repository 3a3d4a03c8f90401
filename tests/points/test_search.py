"""knn, ball_query and chamfer against float64 loops and scipy's k-d tree."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import PartitionSpec as P
from scipy.spatial import KDTree

from jax_ext import points
from tests.points import oracles
from tests.points.clouds import HARD, lattice, ragged_ids
from tests.support import assert_close, both_paths, data_path, precision_of

# Enough pairs that the fallback goes through its tiles, and the kernels through their tree.
MANY_QUERIES, MANY_POINTS = 1100, 62_001
SOME = slice(None, None, 37)  # the queries that the oracle checks


@pytest.mark.hostile
@both_paths
@pytest.mark.parametrize(
    ("count", "dims", "k"), [(1, 3, 2), (33, 2, 40), (1030, 3, 1), (2049, 3, 33), (131, 17, 35)]
)
def test_knn_on_ragged_sizes(count, dims, k, implementation):
    rng = np.random.default_rng(count)
    queries, cloud = lattice(rng, 37, dims, 6), lattice(rng, count, dims, 6)
    queries[3], cloud[5::11] = np.nan, np.inf
    ids = dict(query_batch=ragged_ids(rng, 37), batch=ragged_ids(rng, count))
    for options in ({}, ids | dict(exclude_self=True)):
        found = points.knn(queries, cloud, k, **options, implementation=implementation)
        assert_close(found, oracles.knn(queries, cloud, k, **options), 0)


@pytest.mark.hostile
@both_paths
@pytest.mark.parametrize(("count", "dims", "k"), [(1, 3, 2), (65, 2, 70), (2100, 3, 33)])
def test_balls_on_ragged_sizes(count, dims, k, implementation):
    rng = np.random.default_rng(count)
    queries, cloud = lattice(rng, 37, dims, 9), lattice(rng, count, dims, 9)
    queries[3], cloud[5::11] = np.nan, np.inf
    radius = np.resize(np.float32([1, 2, 5, 0, -3, np.inf, np.nan]), 37)
    ids = dict(query_batch=ragged_ids(rng, 37), batch=ragged_ids(rng, count))
    for options in ({}, ids | dict(exclude_self=True)):
        arguments = queries, cloud, radius, k
        found = points.ball_query(*arguments, **options, implementation=implementation)
        assert_close(found, oracles.ball_query(*arguments, **options))


@pytest.mark.hostile
@pytest.mark.gpu
@pytest.mark.parametrize(
    ("queries", "count", "k"),
    [
        pytest.param(3, 70_001, 33, id="scan in parts"),
        pytest.param(130, 70_001, 33, id="a block for each ball"),
        pytest.param(4200, 2049, 33, id="tree"),
        pytest.param(4200, 33_001, 1, id="tree for one"),
        pytest.param(1100, 131, 1, id="scan for one"),
        pytest.param(37, 20_001, 1, id="scan for one in parts"),
    ],
)
def test_each_method_of_the_kernels(queries, count, k):
    rng, some = np.random.default_rng(count), slice(100)
    queries, cloud = lattice(rng, queries, 3, 9), lattice(rng, count, 3, 9)
    queries[1], cloud[5::11] = np.nan, np.inf
    query_batch, batch = ragged_ids(rng, len(queries)), ragged_ids(rng, count)
    for ids in (None, query_batch):
        options = {} if ids is None else dict(batch=batch, exclude_self=True)
        ours = dict(options, query_batch=ids, implementation="cuda")
        options["query_batch"] = None if ids is None else ids[some]
        found = [x[some] for x in points.knn(queries, cloud, k, **ours)]
        assert_close(found, oracles.knn(queries[some], cloud, k, **options), 0)
        found = points.ball_query(queries, cloud, 1.5, k, **ours)[some]
        assert_close(found, oracles.ball_query(queries[some], cloud, 1.5, k, **options))


@pytest.mark.hostile
@pytest.mark.gpu
@pytest.mark.parametrize(("width", "k"), [(5, 1), (21, 35)])
def test_enough_rows_of_features_for_a_warp_to_take_several(width, k):
    rng = np.random.default_rng(width)
    queries, cloud = lattice(rng, 6001, width, 6), lattice(rng, 517, width, 6)
    cloud[5::11] = np.nan
    found = [x[SOME] for x in points.knn(queries, cloud, k, implementation="cuda")]
    assert_close(found, oracles.knn(queries[SOME], cloud, k), 0)


@both_paths
@given(st.integers(0, 2**32), st.sampled_from(list(HARD)), st.floats(0, 60))
def test_small_searches_equal_the_oracle(implementation, number, kind, radius):
    rng, radius = np.random.default_rng(number), np.float32(round(4 * radius) / 4)
    queries, cloud = HARD[kind](rng, 20), HARD[kind](rng, 150)
    found = points.knn(queries, cloud, 7, implementation=implementation)
    assert_close(found, oracles.knn(queries, cloud, 7), 0)
    found = points.ball_query(queries, cloud, radius, 7, implementation=implementation)
    assert_close(found, oracles.ball_query(queries, cloud, radius, 7))


@both_paths
@pytest.mark.parametrize("kind", HARD)
def test_large_searches_equal_the_oracle(kind, implementation):
    rng = np.random.default_rng(0)
    queries, cloud = HARD[kind](rng, MANY_QUERIES), HARD[kind](rng, MANY_POINTS)
    found = points.knn(queries, cloud, 9, implementation=implementation)
    assert_close([x[SOME] for x in found], oracles.knn(queries[SOME], cloud, 9), 0)

    radius = rng.choice(np.float32([0, 1, 2, 30, np.inf]), MANY_QUERIES)
    query_batch, batch = ragged_ids(rng, MANY_QUERIES), ragged_ids(rng, MANY_POINTS)
    search = functools.partial(points.ball_query, batch=batch, implementation=implementation)
    expected = oracles.ball_query(
        queries[SOME], cloud, radius[SOME], 9, batch=batch, query_batch=query_batch[SOME]
    )
    assert_close(search(queries, cloud, radius, 9, query_batch=query_batch)[SOME], expected)


@both_paths
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_ties_go_to_the_lower_index_in_a_sharded_vmap(dtype, implementation):
    clouds = lattice(np.random.default_rng(0), 360, side=3).astype(dtype).reshape(2, 2, 90, 3)
    sharded = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:2], "x"), P("x"))
    graph = jax.vmap(jax.vmap(lambda x: points.knn(x, x, 30, implementation=implementation)[0]))
    with precision_of(dtype):
        found = jax.jit(graph, in_shardings=sharded)(clouds)
    assert_close(found, np.array([[oracles.knn(x, x, 30)[0] for x in row] for row in clouds]))


@both_paths
def test_large_ragged_batches_on_several_devices(implementation):
    rng, devices = np.random.default_rng(0), jax.devices()[:2]
    clouds = np.stack([lattice(rng, 4200, 2, 60) for _ in range(2)])
    ids = np.stack([ragged_ids(rng, 4200) for _ in range(2)])
    options = lambda own: dict(k=34, exclude_self=True, batch=own)
    graph = lambda x, own: points.knn(
        x, x, query_batch=own, **options(own), implementation=implementation
    )
    mesh = jax.sharding.Mesh(devices, "x")
    mapped = jax.shard_map(jax.vmap(graph), mesh=mesh, in_specs=P("x"), out_specs=P("x"))
    found = jax.device_get(jax.jit(mapped)(clouds, ids))
    for i, (cloud, own) in enumerate(zip(clouds, ids, strict=True)):
        expected = oracles.knn(cloud[:200], cloud, query_batch=own[:200], **options(own))
        assert_close([x[i, :200] for x in found], expected, 0)


@both_paths
@pytest.mark.parametrize("distance", [1e12, 3e38])
def test_one_far_outlier(distance, implementation):
    """At 3e38 the squares overflow. They saturate, so that the outlier still has neighbours."""
    rng = np.random.default_rng(0)
    queries, cloud = lattice(rng, MANY_QUERIES), lattice(rng, MANY_POINTS)
    queries[1], cloud[7] = distance, -distance
    indices, distances = points.knn(queries, cloud, 9, implementation=implementation)
    assert_close((indices[SOME], distances[SOME]), oracles.knn(queries[SOME], cloud, 9), 0)
    assert len(set(indices[1].tolist()) - {-1}) == 9
    assert_close(distances[1], np.full(9, min(3 * distance**2, float(np.finfo("f4").max))))


@both_paths
def test_knn_on_the_lidar_sweep_is_exact(implementation):
    """The usual matmul form finds half of these neighbours in TF32."""
    cloud = np.load(data_path("pandaset_001_00.npz"))["xyz"]
    queries = cloud[::20]
    indices, distances = points.knn(queries, cloud, 16, implementation=implementation)
    expected = KDTree(cloud).query(queries, 16)[0] ** 2
    measured = ((np.float64(queries)[:, None] - cloud[indices]) ** 2).sum(-1)
    np.testing.assert_allclose(distances, expected, rtol=1e-6)
    np.testing.assert_allclose(measured, expected, rtol=1e-6)
    assert np.diff(np.sort(indices)).all()


@both_paths
def test_balls_on_the_lidar_sweep(implementation):
    cloud = np.load(data_path("pandaset_001_00.npz"))["xyz"][::10]
    found = points.ball_query(cloud[::9], cloud, 0.8, 32, implementation=implementation)
    balls = KDTree(cloud).query_ball_point(cloud[::9], np.float32(0.8), return_sorted=True)
    assert found.tolist() == [(ball + [-1] * 32)[:32] for ball in balls]


@both_paths
def test_chamfer_and_its_gradients_on_a_real_scan(implementation):
    room = np.load(data_path("pcl_kinect_capture0001.npz"))["xyz"]
    a, b = room[::100], room[1::90] + np.float32([0.01, 0.02, 0.01])
    loss, gradients = 0, [np.zeros(a.shape), np.zeros(b.shape)]
    for own, (x, y) in enumerate([(a, b), (b, a)]):
        distances, nearest = KDTree(y).query(x)
        pull = 2 * (np.float64(x) - y[nearest]) / len(x)
        loss += np.mean(distances**2)
        gradients[own] += pull
        np.subtract.at(gradients[1 - own], nearest, pull)
    chamfer = functools.partial(points.chamfer, implementation=implementation)
    assert_close(jax.jit(jax.value_and_grad(chamfer, (0, 1)))(a, b), (loss, gradients))


@both_paths
def test_equal_points_have_others_as_neighbours(implementation):
    """torch_cluster 40 and 51."""
    cloud, options = np.ones((8, 3), np.float32), dict(implementation=implementation)
    indices, distances = points.knn(cloud, cloud, 5, exclude_self=True, **options)
    assert indices.tolist() == [[j for j in range(8) if j != i][:5] for i in range(8)]
    assert not distances.any()
    indices, distances = points.knn(cloud, cloud[:0], 5, **options)
    assert (indices == -1).all() and (distances == np.inf).all()


@both_paths
@pytest.mark.parametrize("rows", [0, 4])
def test_chamfer_with_an_empty_cloud(rows, implementation):
    """pytorch3d 1174."""
    a, b = np.ones((5, 3), np.float32), np.full((rows, 3), np.nan, np.float32)
    chamfer = functools.partial(points.chamfer, implementation=implementation)
    found = jax.jit(jax.value_and_grad(chamfer, (0, 1)))(a, b)
    assert_close(found, (0.0, np.zeros(a.shape), np.zeros(b.shape)), 0)


@both_paths
def test_map_coordinates_keep_their_precision(implementation):
    local = np.random.default_rng(0).random((50, 3))
    cloud, expected = local + np.array([500_000, 4_649_776, 10]), oracles.knn(local, local, 3)
    assert_close(points.knn(cloud, cloud, 3, implementation=implementation), expected)
    with precision_of("float64"):
        search = jax.jit(lambda x: points.knn(x, x, 3, implementation=implementation))
        assert_close(search(cloud), expected, 1e-7)


@pytest.mark.parametrize("dims", [3, 64])
def test_the_fallback_stores_no_matrix_of_distances(dims):
    cloud = jax.ShapeDtypeStruct((200_000, dims), jnp.float32)
    compiled = jax.jit(lambda x: points.knn(x, x, 4, implementation="jnp")).lower(cloud).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**30  # the matrix has 160 GB


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: points.knn(x, x, -1), ValueError, "knn: k is -1"),
        (lambda x: jax.jit(points.knn)(x, x, 2), TypeError, "knn: k is traced"),
        (lambda x: points.knn(x, x, 2, exclude_self=2), TypeError, "knn: exclude_self is 2"),
        (lambda x: points.chamfer(*[x.astype(int)] * 2), TypeError, "chamfer: a has dtype int32"),
        (lambda x: points.ball_query(x, x, None, 2), TypeError, "ball_query: radius is a NoneType"),
    ],
)
def test_bad_options_are_named(call, error, message):
    with pytest.raises(error, match=re.escape(message)):
        call(np.ones((4, 3), np.float32))
