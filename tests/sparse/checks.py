"""A layer's map, values and gradients against the oracle's, with NaN in its padding."""

import jax
import jax.numpy as jnp
import numpy as np

from jax_ext import sparse
from tests.sparse import oracles
from tests.support import TOLERANCE, assert_close, precision_of


def check_conv(layer, coords, inputs, outputs, dtype, precision=None, implementation="cuda"):
    rng, expected = np.random.default_rng(0), layer.oracle(coords)
    shapes = (len(coords), inputs), (*layer.kernel, inputs, outputs), (len(expected.valid), outputs)
    features, weight, cotangent = (rng.normal(size=s).astype(jnp.dtype(dtype)) for s in shapes)
    features[~expected.in_valid] = cotangent[~expected.valid] = np.nan

    @jax.jit
    def run(coords, features, weight, cotangent):
        kernel_map = layer.ours(coords, implementation)
        options = dict(precision=precision, implementation=implementation)
        conv = lambda *x: sparse.conv(*x, kernel_map, **options)
        out, pull = jax.vjp(conv, features, weight)
        return oracles.public(kernel_map), out, pull(cotangent)

    with precision_of(dtype):
        found = run(coords, features, weight, cotangent)
    gradients = oracles.conv_gradients(features, weight, expected, cotangent)
    wanted = oracles.public(expected), oracles.conv(features, weight, expected), gradients
    assert_close(
        found, wanted, 1e-3 if (dtype, precision) == ("float32", None) else TOLERANCE[dtype]
    )
