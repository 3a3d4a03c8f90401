"""Clouds that are hard for a search.

Their coordinates are small whole numbers, so that float32 distances are exact, ties are common, and
indices must equal those of a float64 oracle.
"""

import numpy as np


def lattice(rng, count, dims=3, side=40):
    return np.float32(rng.integers(side, size=(count, dims)))


def _changed(rng, count, share, value):
    cloud = lattice(rng, count)
    cloud[rng.permutation(count)[: max(1, int(share * count))], 1] = value
    return cloud


HARD = {
    "lattice": lattice,
    "all equal": lambda rng, count: np.ones((count, 3), np.float32),
    "a few places": lambda rng, count: lattice(rng, count, side=2),
    "a line": lambda rng, count: lattice(rng, count, 1, 1000) * np.float32([1, -2, 3]),
    "two scales": lambda rng, count: lattice(rng, count, side=9) * lattice(rng, count, 1, 9) ** 2,
    "far from the origin": lambda rng, count: lattice(rng, count) + np.float32([5e5, 4.6e6, 0]),
    "mostly NaN": lambda rng, count: _changed(rng, count, 0.7, np.nan),
    "some inf": lambda rng, count: _changed(rng, count, 0.1, -np.inf),
    "only padding": lambda rng, count: _changed(rng, count, 1, np.nan),
}


def ragged_ids(rng, count):
    """Unordered and of very unequal counts. Some are padding, and some differ only in high bits."""
    ids = np.int32([-7, 0, 1, 5, 2**30, 2**31 - 1])
    return rng.choice(ids, count, p=[0.1, 0.6, 0.002, 0.098, 0.1, 0.1])
