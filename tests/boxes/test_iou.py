"""IoU and its gradient, on the inputs that break other libraries."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jax_ext import boxes
from jax_ext.boxes import _geometry
from tests.boxes import oracles
from tests.support import assert_close, both_paths, data_path, precision_of

seeds = st.integers(0, 2**32)


def flat(x, y, dx, dy, yaw):
    return [x, y, 0, dx, dy, 1, yaw]


LARGE = flat(0, 0, 180.6422271729, 136.3633728027, 0.9559648633)
TURNED = flat(-49.3915, 17.5002, 6.41644, 2.78625, 3.13511)
UNIT = flat(0, 0, 1, 1, 0)
KNOWN = [
    (LARGE, LARGE, 1),
    (TURNED, TURNED, 1),
    (flat(46.83, 44.03, 3.9, 1.63, 0), flat(46.83, 44.03, 1.63, 3.9, 1.45), 0.854834),
    (UNIT, [0] * 7, 0),
    (UNIT, flat(0.5, 0.5, 1, 1, 0), 1 / 7),
    (UNIT, flat(1, 0, 1, 1, 0), 0),
    (UNIT, flat(0, 0, 1, 1, np.pi / 4), 2**-0.5),
    (flat(3, 4, 5, 2, 0.3), flat(3, 4, 2, 5, 0.3 + np.pi / 2), 1),
    (flat(3, 4, 5, 2, 0.3), flat(3, 4, 5, 2, 0.3 - np.pi), 1),
    (flat(5e6, 4e6, 4, 2, 0), flat(5e6 + 1, 4e6, 4, 2, 0), 0.6),
    (flat(0, 0, 1e-4, 1e-4, 1), flat(0, 0, 2e-4, 1e-4, 1), 0.5),
    (flat(0, 0, 100, 0.01, 1), flat(0, 0, 100, 0.01, 1), 1),
    (UNIT, flat(0, 0, 1e30, 1e30, 1), 0),
    (flat(0, 0, -1, -1, 0), UNIT, 0),
    (UNIT, flat(0, 0, np.inf, 1, 0), 0),
    (UNIT, flat(0, 0, 1, 1, np.nan), 0),
]


@functools.partial(jax.jit, static_argnames=["volume", "implementation"])
def gradients(a, b, **options):
    return jax.grad(lambda a, b: boxes.aligned_iou(a, b, **options).sum(), (0, 1))(a, b)


@pytest.mark.hostile
@both_paths
@pytest.mark.parametrize("volume", [False, True])
def test_known_pairs(volume, implementation):
    a, b, expected = map(np.float32, zip(*KNOWN, strict=True))
    options = dict(volume=volume, implementation=implementation)
    for pair in ((a, b), (b, a)):
        for found in (boxes.aligned_iou(*pair, **options), boxes.iou(*pair, **options).diagonal()):
            np.testing.assert_allclose(found, expected, rtol=2e-6, atol=0)
            assert found.max() <= 1
        for gradient in gradients(*pair, **options):
            assert np.isfinite(gradient).all() and not gradient[expected == 0].any()


@both_paths
@given(seeds, st.sampled_from([0, 1e-7, 1e-5, 1e-2]))
def test_edges_that_nearly_coincide(implementation, case, noise):
    rng = np.random.default_rng(case)
    exact = rng.integers([-2, -2, -1, 1, 1, 1, -4], [3, 3, 2, 5, 5, 5, 5], (2, 40, 7))
    a, b = np.float32(
        exact * [0.5, 0.5, 0.5, 1, 1, 1, np.pi / 4] + rng.normal(size=exact.shape) * noise
    )
    found = boxes.iou(a, b, volume=True, implementation=implementation)
    np.testing.assert_allclose(found, oracles.iou(a, b, volume=True), atol=2e-6)


@both_paths
@given(seeds)
def test_boxes_that_lie_apart_give_exactly_0(implementation, case):
    a, b = np.float32(oracles.draw(np.random.default_rng(case), 80, 5)).reshape(2, 40, 7)
    found, expected = (
        boxes.iou(a, b, volume=True, implementation=implementation),
        oracles.iou(a, b, True),
    )
    assert not found[expected == 0].any()
    assert_close(found, expected)


@both_paths
@pytest.mark.parametrize("volume", [False, True])
def test_gradients_of_parallel_and_nested_boxes(volume, implementation):
    rng = np.random.default_rng(0)
    a, b = oracles.draw(rng, 40, 0.7), oracles.draw(rng, 40, 0.7)
    a[:10, 6] = 0
    b[:, 6] = a[:, 6] + np.resize([0, 0, np.pi / 2, np.pi], 40)
    b[::5, 3:6] *= 4
    options = dict(volume=volume, implementation=implementation)
    nudged = lambda h: oracles.aligned_iou(a + h[0], b + h[1], volume)
    slopes = [(nudged(h) - nudged(-h)) / 2e-6 for h in 1e-6 * np.eye(14).reshape(14, 2, 7)]
    expected = list(np.reshape(slopes, (2, 7, 40)).swapaxes(1, 2))
    assert_close(gradients(np.float32(a), np.float32(b), **options), expected, 1e-5)
    with precision_of("float64"):
        assert_close(gradients(a, b, **options), expected, 1e-6)


@both_paths
def test_a_box_on_its_target_gets_no_gradient(implementation):
    same = np.float32(oracles.draw(np.random.default_rng(1), 16, 50))
    found = gradients(same, same, volume=True, implementation=implementation)
    np.testing.assert_allclose(found, 0, atol=1e-6)


@both_paths
def test_the_matrix_has_the_gradients_of_its_pairs(implementation):
    a, b = np.float32(oracles.draw(np.random.default_rng(2), 8)).reshape(2, 4, 7)
    total = lambda a, b: boxes.iou(a, b, implementation=implementation).sum()
    d_a, d_b = gradients(*np.broadcast_arrays(a[:, None], b))
    assert_close(jax.jit(jax.grad(total, (0, 1)))(a, b), (d_a.sum(1), d_b.sum(0)))


@both_paths
def test_the_labels_of_a_real_sweep(implementation):
    sweep = np.load(data_path("pandaset_001_00.npz"))
    truth, points = sweep["boxes"], sweep["xyz"][::5]
    moved = truth + np.float32([0.3, -0.2, 0.1, 0, 0, 0, 0.1])
    assert_close(boxes.iou(truth, moved, implementation=implementation), oracles.iou(truth, moved))
    holders = boxes.points_in_boxes(points, truth, implementation=implementation)
    assert_close(holders, oracles.points_in_boxes(points, truth))
    cars = sweep["class_names"][sweep["label"][::5]] == "Car"
    assert (holders[cars] >= 0).mean() > 0.9


def test_the_fallback_takes_rows_in_parts(monkeypatch):
    monkeypatch.setattr(_geometry, "MOST_PAIRS", 50)
    rng = np.random.default_rng(3)
    a, b, points = map(
        np.float32, (oracles.draw(rng, 23), oracles.draw(rng, 11), rng.normal(size=(23, 3)))
    )
    assert_close(boxes.iou(a, b), oracles.iou(a, b))
    assert_close(boxes.points_in_boxes(points, b), oracles.points_in_boxes(points, b))


@pytest.mark.gpu
@pytest.mark.hostile
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_ragged_tiles(dtype):
    rng = np.random.default_rng(4)
    for (n, m), spread in itertools.product([(1, 1), (65, 129), (130, 132)], [0.1, 10]):
        a, b = (oracles.draw(rng, count, spread).astype(dtype) for count in (n, m))
        with precision_of(dtype):
            assert_close(boxes.iou(a, b, implementation="cuda"), oracles.iou(a, b))


@pytest.mark.gpu
@pytest.mark.hostile
@pytest.mark.parametrize("wanted", [0, 1])
def test_one_gradient_alone(wanted):
    a, b = np.float32(oracles.draw(np.random.default_rng(5), 262, 1)).reshape(2, 131, 7)
    total = lambda a, b: boxes.aligned_iou(a, b, implementation="cuda").sum()
    assert_close(jax.grad(total, wanted)(a, b), gradients(a, b, implementation="jnp")[wanted], 1e-4)


@pytest.mark.gpu
@pytest.mark.large
def test_a_matrix_of_more_than_2_to_the_31():
    row = jnp.tile(jnp.float32(UNIT), (47_000, 1)).at[:, 0].set(2.0 * jnp.arange(47_000))
    found = boxes.iou(row, row, implementation="cuda")
    assert found.size > 2**31 and found[-1, -1] == 1 and (found.sum(1) == 1).all()


@pytest.mark.gpu
@pytest.mark.large
def test_pairs_of_more_than_4_gib():
    a = jnp.tile(jnp.float32(UNIT), (160_000_000, 1))
    b = a.at[-1, 0].set(0.5)
    found = boxes.aligned_iou(a, b, implementation="cuda")
    assert a.nbytes > 2**32 and (found[:-1] == 1).all() and found[-1] == pytest.approx(1 / 3)
    assert gradients(a, b, implementation="cuda")[1][-1, 0] == pytest.approx(-8 / 9)
