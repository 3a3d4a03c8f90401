"""Kernels against the references, on random sizes, layouts and dtypes."""

import jax
import numpy as np
import pytest

from jax_ext import rays
from jax_ext.rays import Packing
from tests.rays.ops import OPS, packed_samples, samples_for, scattered_runs
from tests.rays.sampling_cases import blobs, exact_rays, histogram
from tests.support import FLOATS, TOLERANCE, assert_paths_agree, cast, precision_of, start

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("family", ["render", "distortion", "weights", "accumulate", "cum"])
def test_paths_agree(family, seed):
    rng = np.random.default_rng([seed, *family.encode()])
    op = OPS[rng.choice([name for name in OPS if name.startswith(family)])]
    dtype, channels = rng.choice(FLOATS), rng.choice([1, 2, 3, 4, 7, 40])
    count, length = rng.integers(1, 40), int(2 ** rng.uniform(0, 9))
    wrt = op.arrays[: rng.integers(1, len(op.arrays) + 1)]

    def dense():
        samples = samples_for(rng, np.full((count, length), length), channels)
        return {name: x.astype(jax.numpy.dtype(dtype)) for name, x in samples.items()}, None

    def packed():
        counts = rng.multinomial(count * length, rng.dirichlet(np.full(count, 0.4)))
        starts = scattered_runs(rng, counts)
        samples = packed_samples(rng, starts, counts, count * (length + 1), dtype, channels)
        return samples, Packing.from_packed_info(np.stack([starts, counts], 1))

    run = lambda *args, implementation: op.with_gradients(*args, implementation, wrt)
    with precision_of(dtype):
        assert_paths_agree(run, dense if seed % 3 == 2 else packed, 4 * TOLERANCE[dtype], 0.01)


def test_march(seed):
    rng, dtype = start(seed)
    count, shape = rng.integers(1, 1500), (rng.integers(1, 4), *rng.integers(1, 50, 3))
    options = dict(step_size=2.0 ** -rng.integers(2, 9), capacity=rng.integers(1, 30_000))
    options |= dict(max_steps=rng.choice([100, 4096]), on_overflow="ignore")

    def march(origins, directions, mask, far, implementation):
        grid = rays.OccupancyGrid.from_mask(mask, -1, 1)
        return rays.march(
            origins, directions, grid, far=far, **options, implementation=implementation
        )

    draw = lambda: (
        *cast(dtype, *exact_rays(rng, count)),
        blobs(rng, shape),
        rng.integers(0, 9, count),
    )
    with precision_of(dtype):
        assert_paths_agree(march, draw)


def test_march_with_a_cone_and_a_key(seed):
    """In float64, where no step comes close enough to a cell's wall for rounding to matter."""
    rng = np.random.default_rng(seed)
    count, shape = rng.integers(1, 300), (rng.integers(1, 6), *rng.integers(1, 40, 3))

    def march(origins, directions, mask, cone_angle, implementation):
        grid = rays.OccupancyGrid.from_mask(mask, [-1, -2, 0], [1.5, 1, 0.7])
        options = dict(step_size=0.01, capacity=20_000, cone_angle=cone_angle, on_overflow="ignore")
        return rays.march(
            origins,
            directions,
            grid,
            **options,
            key=jax.random.key(seed),
            implementation=implementation,
        )

    draw = lambda: (*rng.normal(size=(2, count, 3)), blobs(rng, shape), rng.uniform(0, 0.03))
    with precision_of("float64"):
        assert_paths_agree(march, draw, TOLERANCE["float64"])


def test_importance_sample(seed):
    rng, dtype = start(seed)
    shape = (*rng.integers(1, 12, rng.integers(3)), rng.choice([1, 31, 64, 257, 1500]))
    count, key = rng.integers(1, 200), jax.random.key(seed) if seed % 3 else None
    sample = lambda *x, implementation: rays.importance_sample(
        *x, count, key=key, implementation=implementation
    )
    with precision_of(dtype):
        assert_paths_agree(sample, lambda: cast(dtype, *histogram(rng, shape)), TOLERANCE[dtype])


def test_interlevel_loss(seed):
    rng, dtype = start(seed)
    batch, (bins, proposal_bins) = rng.integers(1, 12, rng.integers(3)), rng.integers(1, 150, 2)

    def loss(*args, implementation):
        fn = lambda w: rays.interlevel_loss(*args[:3], w / 4, implementation=implementation)
        value, pull = jax.vjp(fn, args[3])
        return value, pull(value)

    draw = lambda: cast(
        dtype, *histogram(rng, (*batch, bins)), *histogram(rng, (*batch, proposal_bins), 0.1)
    )
    with precision_of(dtype):
        assert_paths_agree(loss, draw, 2 * TOLERANCE[dtype], floor=0.1)
