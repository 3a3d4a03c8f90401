"""Float32 against float64 on the benchmarks' own workloads."""

import jax
import numpy as np
import pytest

from benchmarks.rays import workloads
from jax_ext.rays import Packing
from tests.rays.ops import OPS
from tests.support import assert_close, both_paths, precision_of

WRT = {"distortion_loss": ("weights",), "render": ("sigmas", "colors")}


def assert_accurate(case, implementation):
    samples = workloads.dense_rays() if case == "dense" else workloads.rays(case)
    packing = None if case == "dense" else Packing.from_counts(samples["counts"])
    for name, wrt in WRT.items():
        run = jax.jit(OPS[name].with_gradients, static_argnums=(2, 3))
        inputs = {array: samples[array] for array in OPS[name].arrays}
        found = jax.device_get(run(inputs, packing, implementation, wrt))
        with precision_of("float64"):
            assert_close(found, run(jax.tree.map(np.float64, inputs), packing, "jnp", wrt), 1e-5)


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.parametrize("case", ["step", "large", "skewed", "dense"])
def test_workloads(case):
    assert_accurate(case, "cuda")


@both_paths
def test_one_ray_of_many_samples(implementation):
    counts, size = [3, 2**17], 2**17 + 3
    rng = np.random.default_rng(0)
    samples = dict(sigmas=rng.exponential(0.5, size), colors=rng.random((size, 3)))
    samples |= dict(deltas=np.full(size, 4 / size), ts=2 + np.arange(size) * 4 / size)
    samples = jax.tree.map(np.float32, samples)
    found = OPS["render"](samples, Packing.from_counts(counts), implementation)
    assert_close(found, OPS["render"].expected(samples, [0, 3], counts), 1e-5)
