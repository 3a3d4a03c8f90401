"""Patterns of ids, and a way to run a strategy on sizes that would not choose it."""

import contextlib
from unittest import mock

import jax
import numpy as np

from jax_ext.scatter import _strategy

PATTERNS = ("uniform", "zipf", "sorted", "one", "hostile")
OUT_OF_RANGE = (-1, -2, -(2**31), 2**31 - 1)


def draw_ids(rng, pattern, count, size):
    if pattern == "one":
        return np.full(count, size // 2, np.int32)
    ids = rng.zipf(1.3, count) % size if pattern == "zipf" else rng.integers(0, size, count)
    if pattern == "hostile":
        bad = rng.choice([size, size + 1, *OUT_OF_RANGE], count)
        ids = np.where(rng.random(count) < 0.4, bad, ids)
    return (np.sort(ids) if pattern == "sorted" else ids).astype(np.int32)


@contextlib.contextmanager
def as_if_large():
    """The strategies are those for many rows, so wide ones are sorted."""
    jax.clear_caches()
    limits = ["_FEW_VALUES", "_FEW_TERMS", "_FEW_IN_ORDER", "_ONE_PASS"]
    with mock.patch.multiple(_strategy, **dict.fromkeys(limits, 0)):
        yield
    jax.clear_caches()
