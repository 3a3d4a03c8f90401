"""Average precision."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jax_ext import boxes
from tests.boxes import oracles
from tests.support import both_paths


def cubes(*xs):
    return np.float32([[x, 0, 0, 1, 1, 1, 0] for x in xs]).reshape(1, -1, 7)


def test_a_curve_worked_by_hand():
    # A hit, a duplicate, a miss and two hits, of four: precisions 1, 2/4 and 3/5, raised to 3/5.
    found = boxes.average_precision(cubes(0, 0, 9, 2, 4), [[5, 4, 3, 2, 1]], cubes(0, 2, 4, 6), 0.5)
    assert found == pytest.approx((1 + 3 / 5 + 3 / 5) / 4)


@both_paths
@given(st.integers(0, 2**32), st.sampled_from([0.1, 0.5, 0.7]))
def test_against_the_loop(implementation, case, threshold):
    rng = np.random.default_rng(case)
    truth = np.float32(oracles.draw(rng, 15, 3)).reshape(3, 5, 7)
    found = np.float32(truth[:, rng.integers(5, size=9)] + rng.normal(0, 0.1, (3, 9, 7)))
    scores, ignored = np.float32(rng.choice([1, 2, 3, 4, np.nan], (3, 9))), rng.random((3, 5)) < 0.2
    truth[0, 0] = found[1, 2] = 0
    arguments, options = (found, scores, truth, threshold), dict(ignored=ignored, volume=True)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        ours = boxes.average_precision(*arguments, **options, implementation=implementation)
    assert ours == pytest.approx(oracles.average_precision(*arguments, **options), rel=1e-5)


def test_many_scenes_and_several_thresholds():
    truth = np.tile(cubes(0), (70, 1, 1))
    found = np.concatenate([truth[:35], np.tile(cubes(0.25), (35, 1, 1))])
    score = lambda t: boxes.average_precision(found, np.ones((70, 1), "f4"), truth, t)
    assert jax.jit(jax.vmap(score))(np.float32([0.5, 0.7])).tolist() == pytest.approx([1, 0.5])


def test_nothing_found_and_nothing_to_find():
    assert boxes.average_precision(cubes(), np.zeros((1, 0)), cubes(0), 0.5) == 0
    assert np.isnan(boxes.average_precision(cubes(0), [[1]], cubes(), 0.5))
    assert np.isnan(boxes.average_precision(cubes(0), [[1]], 0 * cubes(0), 0.5))


@pytest.mark.parametrize(
    ("changes", "error", "pattern"),
    [
        (dict(boxes=cubes(0)[0]), ValueError, r"boxes has shape \(1, 7\), but must be \[S, N, 7\]"),
        (dict(scores=[1]), ValueError, "scores has shape"),
        (dict(truth=np.zeros((2, 1, 7))), ValueError, "truth has shape"),
        (dict(threshold=0), ValueError, "threshold must be above 0"),
        (dict(ignored=[[1]]), TypeError, "ignored has dtype int32"),
    ],
)
def test_bad_arguments_are_named(changes, error, pattern):
    arguments = dict(boxes=cubes(0), scores=[[1]], truth=cubes(0), threshold=0.5)
    with pytest.raises(error, match=f"average_precision: {pattern}"):
        boxes.average_precision(**arguments | changes)
