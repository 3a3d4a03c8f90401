"""Kernels against the references, on random sizes, layouts and dtypes."""

import jax
import numpy as np
import pytest

from jax_ext.rays import Packing
from tests.rays.ops import OPS, packed_samples, samples_for, scattered_runs
from tests.support import FLOATS, TOLERANCE, assert_paths_agree, precision_of


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["render", "distortion", "weights", "accumulate", "cum"])
def test_paths_agree(family, seed):
    rng = np.random.default_rng([seed, *family.encode()])
    op = OPS[rng.choice([name for name in OPS if name.startswith(family)])]
    dtype, channels = rng.choice(FLOATS), rng.choice([1, 2, 3, 4, 7, 40])
    rays, length = rng.integers(1, 40), int(2 ** rng.uniform(0, 9))
    wrt = op.arrays[: rng.integers(1, len(op.arrays) + 1)]

    def dense():
        samples = samples_for(rng, np.full((rays, length), length), channels)
        return {name: x.astype(jax.numpy.dtype(dtype)) for name, x in samples.items()}, None

    def packed():
        counts = rng.multinomial(rays * length, rng.dirichlet(np.full(rays, 0.4)))
        starts = scattered_runs(rng, counts)
        samples = packed_samples(rng, starts, counts, rays * (length + 1), dtype, channels)
        return samples, Packing.from_packed_info(np.stack([starts, counts], 1))

    run = lambda *args, implementation: op.with_gradients(*args, implementation, wrt)
    with precision_of(dtype):
        assert_paths_agree(run, dense if seed % 3 == 2 else packed, 4 * TOLERANCE[dtype], 0.01)
