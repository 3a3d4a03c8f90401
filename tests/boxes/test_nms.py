"""Non-maximum suppression against the greedy loop."""

import functools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jax_ext import boxes
from tests.boxes import oracles
from tests.support import assert_close, both_paths, precision_of


def row_of(count, step):
    return np.float32([[step * i, 0, 0, 2, 1, 1, 0] for i in range(count)])


@both_paths
@given(st.integers(0, 2**32), st.sampled_from([0, 0.1, 0.5, 1]), st.booleans())
def test_ties_and_padding(implementation, case, threshold, by_class):
    rng = np.random.default_rng(case)
    given = np.float32(oracles.draw(rng, 70, rng.uniform(0.5, 8)))
    given[rng.integers(70, size=5), rng.integers(7, size=5)] = np.nan
    scores = np.float32(rng.choice([-np.inf, -1, -0.0, 0, 0.5, np.inf, np.nan], 70))
    classes = rng.integers(-1, 2, 70) if by_class else None
    keep = boxes.nms(given, scores, threshold, classes=classes, implementation=implementation)
    assert_close(keep, oracles.nms(given, scores, threshold, classes))


@both_paths
def test_it_suppresses_only_above_the_threshold(implementation):
    pair = np.float32([[0, 0, 0, 2, 1, 1, 0], [0.5, 0, 9, 1, 1, 1, 0]])
    run = lambda threshold: boxes.nms(pair, [2, 1], threshold, implementation=implementation)
    assert jax.jit(jax.vmap(run))(np.float32([0.49, 0.5])).tolist() == [[True, False], [True, True]]


@pytest.mark.hostile
@both_paths
def test_a_chain_in_which_each_box_depends_on_the_last(implementation):
    keep = boxes.nms(row_of(1101, 1), np.zeros(1101), 0.2, implementation=implementation)
    assert_close(keep, np.arange(1101) % 2 == 0)


@pytest.mark.gpu
@pytest.mark.hostile
@pytest.mark.parametrize(
    ("count", "spread", "dtype"),
    [(1, 1, "f4"), (33, 1, "f8"), (300, 0.1, "f4"), (2049, 30, "f8"), (8300, 80, "f4")],
)
def test_ragged_chunks_and_stripes(count, spread, dtype):
    rng = np.random.default_rng(count)
    given = np.stack([oracles.draw(rng, count, spread) for _ in range(2)]).astype(dtype)
    scores, classes = rng.random((2, count)).round(3).astype(dtype), rng.integers(0, 2, count)
    run = functools.partial(boxes.nms, threshold=0.1, classes=classes, implementation="cuda")
    with precision_of(dtype):
        keep = jax.vmap(run)(given, scores)
    assert_close(keep, np.stack([oracles.nms(given[i], scores[i], 0.1, classes) for i in (0, 1)]))


def test_the_fallback_never_holds_all_the_pairs():
    shapes = (jax.ShapeDtypeStruct(shape, "float32") for shape in [(100_000, 7), (100_000,), ()])
    assert jax.jit(boxes.nms).lower(*shapes).compile().memory_analysis().temp_size_in_bytes < 2**28


@pytest.mark.parametrize("threshold", [-0.1, 50, np.nan])
def test_a_threshold_out_of_range_is_refused(threshold):
    with pytest.raises(ValueError, match="nms: threshold must be from 0 to 1"):
        boxes.nms(row_of(2, 1), [1, 2], threshold)


def test_it_may_stand_in_a_loss():
    loss = lambda scores: (scores * boxes.nms(row_of(3, 1), scores, 0.2)).sum()
    assert jax.grad(loss)(np.float32([1, 3, 2])).tolist() == [0, 1, 0]
