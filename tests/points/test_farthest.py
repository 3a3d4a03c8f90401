"""farthest_points against a float64 loop."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jax_ext import points
from tests.points import oracles
from tests.points.clouds import HARD, lattice, ragged_ids
from tests.support import assert_close, both_paths, data_path, precision_of


def check(cloud, n, implementation, **options):
    found = points.farthest_points(cloud, n, **options, implementation=implementation)
    assert_close(found, oracles.farthest_points(cloud, n, **options))


@both_paths
def test_equal_points_are_not_picked_twice(implementation):
    """pytorch3d 1486."""
    cloud = np.float32([[0, 0, 0], [0, 0, 0], [1, 0, 0]])
    assert points.farthest_points(cloud, 3, implementation=implementation).tolist() == [0, 2, 1]


@both_paths
@pytest.mark.parametrize("kind", HARD)
def test_hard_clouds(kind, implementation):
    check(HARD[kind](np.random.default_rng(0), 700), 60, implementation, start=5)


@pytest.mark.hostile
@both_paths
@pytest.mark.parametrize(
    ("count", "dims", "n"), [(1, 3, 2), (5, 3, 0), (131, 2, 140), (2049, 3, 50), (140_001, 3, 20)]
)
def test_ragged_sizes(count, dims, n, implementation):
    rng = np.random.default_rng(count)
    cloud = lattice(rng, count, dims)
    cloud[3::17] = np.nan
    check(cloud, n, implementation, start=count - 1)
    check(cloud, n, implementation, start=count, batch=ragged_ids(rng, count))


@pytest.mark.hostile
@both_paths
@given(st.integers(0, 2**32), st.lists(st.integers(-2, 300), min_size=4, max_size=4))
def test_each_id_gets_its_own_picks(implementation, number, starts):
    rng = np.random.default_rng(number)
    batch = rng.choice(5, 299, p=rng.dirichlet([0.4] * 5)) - 1
    check(lattice(rng, 299), 25, implementation, start=np.array(starts), batch=batch, batch_size=4)


@pytest.mark.gpu
@pytest.mark.parametrize(("count", "side"), [(9000, 30), (50_000, 1000), (170_001, 1000)])
def test_rounds_of_several_picks_keep_the_sequential_order(count, side):
    """Whole coordinates make every distance exact. The small cube is full of ties."""
    rng = np.random.default_rng(count)
    cloud = rng.integers(side, size=(count, 3)).astype(np.float32)
    check(cloud, 600, "cuda")
    check(cloud, 200, "cuda", batch=ragged_ids(rng, count))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("clouds", "count", "dtype"), [(1, 1_200_001, "float32"), (7, 50_001, "float64")]
)
def test_few_picks_from_more_points_than_registers_hold(clouds, count, dtype):
    batch = np.random.default_rng(count).integers(1000, size=(clouds, count, 3)).astype(dtype)
    batch[:, 3::17] = np.nan
    with precision_of(dtype):
        found = jax.vmap(lambda x: points.farthest_points(x, 9, implementation="cuda"))(batch)
    assert_close(found, np.stack([oracles.farthest_points(cloud, 9) for cloud in batch]))


@both_paths
def test_the_lidar_sweep(implementation):
    check(np.load(data_path("pandaset_001_00.npz"))["xyz"][::8], 300, implementation)


def test_an_id_past_the_batch_size_is_an_error_and_under_jit_padding():
    pick = lambda ids: points.farthest_points(np.eye(3), 2, batch=ids, batch_size=1)
    with pytest.raises(ValueError, match="batch has an id of batch_size=1 or more"):
        pick(np.array([1, 0, 1]))
    assert jax.jit(pick)(np.array([1, 0, 1])).tolist() == [[1, -1]]
