"""`importance_sample` and `interlevel_loss`."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jax_ext import rays
from tests.rays import sampling_oracles as oracles
from tests.rays.sampling_cases import histogram
from tests.support import assert_close, both_paths

sample = jax.jit(rays.importance_sample, static_argnames=["num_samples", "implementation"])
loss = jax.jit(rays.interlevel_loss, static_argnames="implementation")
seeds = st.integers(0, 2**32 - 1)


@both_paths
@given(seed=seeds)
def test_sampling_skips_empty_bins(seed, implementation):
    rng = np.random.default_rng(seed)
    edges, weights = map(np.float32, histogram(rng, (4, 70)))
    weights *= rng.choice([0, 0, 1, -1], weights.shape)
    weights[0], weights[1] = 0, weights[1] * 1e-20
    found = sample(edges, weights, 33, implementation=implementation)
    assert_close(found, oracles.importance_sample(edges, weights, 33))
    assert (np.diff(found) >= 0).all()


@both_paths
def test_nan_stays_in_its_ray(implementation):
    edges, weights = map(np.float32, histogram(np.random.default_rng(0), (4, 70)))
    weights[2, 5] = np.nan
    found = sample(edges, weights, 33, implementation=implementation)
    assert np.isnan(found).any(1).tolist() == np.isnan(found).all(1).tolist() == [0, 0, 1, 0]
    found = loss(edges, weights, edges, weights, implementation=implementation)
    assert np.isnan(found).tolist() == [0, 0, 1, 0]


@both_paths
def test_one_interval_is_the_whole_range(implementation):
    assert sample(np.arange(4.0), np.eye(3)[1], 1, implementation=implementation).tolist() == [0, 3]


@both_paths
def test_a_key_draws_one_offset_for_each_ray(implementation):
    edges, weights = np.tile([0.0, 8], (100, 1)), np.ones((100, 1))
    found = np.asarray(
        sample(edges, weights, 8, key=jax.random.key(0), implementation=implementation)
    )
    offsets = found[:, 1] - 0.5
    assert 0 <= offsets.min() < 0.1 and 0.9 < offsets.max() < 1
    assert_close(found, (offsets[:, None] + np.arange(9) - 0.5).clip(0, 8))


@both_paths
@given(seed=seeds)
def test_loss_with_shared_and_repeated_edges(seed, implementation):
    rng = np.random.default_rng(seed)
    edges, proposal_edges = (np.sort(rng.integers(0, 30, (3, n + 1))) / 8 for n in (40, 35))
    args = (edges, rng.random((3, 40)), proposal_edges, rng.random((3, 35)) / 4)
    assert_close(loss(*args, implementation=implementation), oracles.interlevel_loss(*args))


@both_paths
def test_only_the_proposal_weights_get_a_gradient(implementation):
    def total(*args):
        drawn = rays.importance_sample(*args[:2], 2, implementation=implementation)
        return rays.interlevel_loss(*args, implementation=implementation) + drawn.sum()

    args = map(np.float32, ([0, 1, 2], [0.5, 0], [0, 1.5, 2], [0.25, 0]))
    *others, gradient = jax.jit(jax.grad(total, (0, 1, 2, 3)))(*args)
    assert not any(g.any() for g in others)
    assert_close(gradient, np.array([-1.0, 0]))


def test_memory_is_not_quadratic():
    edges, weights = np.ones(8193, np.float32), np.ones(8192, np.float32)
    for lowered in sample.lower(edges, weights, 8192), loss.lower(edges, weights, edges, weights):
        assert lowered.compile().memory_analysis().temp_size_in_bytes < 200 * weights.nbytes


@pytest.mark.parametrize(
    ("bins", "num_samples", "pattern"),
    [(2, 0, "num_samples is 0"), (0, 2, "the number of weights of a ray is 0")],
)
def test_sampling_needs_something_to_do(bins, num_samples, pattern):
    with pytest.raises(ValueError, match=f"importance_sample: {pattern}"):
        rays.importance_sample(np.ones(bins + 1), np.ones(bins), num_samples)
