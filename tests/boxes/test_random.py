"""Kernels against the reference, on random shapes, dtypes and options."""

import jax
import numpy as np
import pytest

from jax_ext import boxes
from tests.boxes import oracles
from tests.support import TOLERANCE, assert_paths_agree, cast, precision_of, start

pytestmark = pytest.mark.gpu


def test_iou(seed):
    rng, dtype = start(seed)
    (n, m), volume = rng.integers(1, 300, 2), bool(rng.integers(2))
    draw = lambda: cast(dtype, *(oracles.draw(rng, count, rng.uniform(1, 30)) for count in (n, m)))
    with precision_of(dtype):
        run = lambda a, b, **path: boxes.iou(a, b, volume=volume, **path)
        assert_paths_agree(run, draw, TOLERANCE[dtype], floor=1)


def test_aligned_iou(seed):
    rng, dtype = start(seed)
    count, volume = rng.integers(1, 300), bool(rng.integers(2))

    def run(a, b, **path):
        found, pull = jax.vjp(lambda a, b: boxes.aligned_iou(a, b, volume=volume, **path), a, b)
        return found, pull(found)

    draw = lambda: cast(dtype, oracles.draw(rng, count), oracles.draw(rng, count))
    with precision_of(dtype):
        assert_paths_agree(run, draw, 10 * TOLERANCE[dtype], floor=1)


def test_nms(seed):
    rng, dtype = start(seed)
    count, by_class = int(2 ** rng.uniform(0, 11)), rng.integers(2)

    def draw():
        given = cast(dtype, oracles.draw(rng, count, rng.uniform(3, 40)), rng.random(count))
        return *given, np.float32(rng.random()), rng.integers(0, 3, count) if by_class else None

    with precision_of(dtype):
        assert_paths_agree(lambda *x, **path: boxes.nms(*x[:3], classes=x[3], **path), draw)


def test_points_in_boxes(seed):
    rng, dtype = start(seed)
    count, box_count = rng.integers(1, [1000, 300])
    draw = lambda: cast(
        dtype, rng.normal(size=(count, 3)) * (9, 9, 1), oracles.draw(rng, box_count, 20)
    )
    with precision_of(dtype):
        assert_paths_agree(boxes.points_in_boxes, draw)
