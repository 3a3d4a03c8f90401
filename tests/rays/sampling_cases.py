"""Inputs that the tests of marching and proposal sampling share."""

import numpy as np


def fields(samples):
    """`Samples` as the oracles give them."""
    found = samples._asdict()
    packing = found.pop("packing")
    return found | dict(starts=packing.starts, counts=packing.counts)


def exact_rays(rng, count, reach=2):
    """Rays on which float32 is exact, if the step and the box are powers of two.

    Both paths and the oracle must then agree on every step, even one that falls on a cell's wall.
    """
    origins = rng.integers(-16 * reach, 16 * reach + 1, (count, 3)) / 16
    speeds = rng.choice([0, 0.125, 0.25, 0.5, 1], (count, 3), p=[0.1, 0.1, 0.2, 0.3, 0.3])
    return origins, speeds * np.where(rng.random((count, 3)) < 0.9, -1, 1) * np.sign(origins + 0.01)


def blobs(rng, shape, count=3):
    """A mask that is empty but for a few ragged boxes, so that there is space to skip."""
    mask = np.zeros(shape, bool)
    for _ in range(count):
        low = rng.integers(0, shape[-3:])
        box = (slice(k, k + 1 + size // 3) for k, size in zip(low, shape[-3:], strict=True))
        mask[..., *box] = True
    return mask & (rng.random(shape) < 0.7)


def histogram(rng, shape, low=0.0, high=1.0):
    """Ascending edges, and weights that sum to about 1."""
    widths = rng.uniform(0.2, 1, (*shape[:-1], shape[-1] + 1)).cumsum(-1)
    weights = rng.uniform(0.1, 1, shape) ** 2
    return low + (high - low) * widths / widths[..., -1:], weights * 2.7 / max(shape[-1], 1)
