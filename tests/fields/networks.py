"""Random networks, and checking `mlp` on one against the oracle."""

import functools
import itertools

import jax
import numpy as np

from jax_ext import fields
from tests.fields import oracles
from tests.support import TOLERANCE, assert_close, cast


def draw_network(rng, widths, rows, dtype="float32", with_biases=True):
    """Weights, x, biases and a cotangent."""
    weights = [rng.normal(size=(a, b)) * np.sqrt(1.5 / a) for a, b in itertools.pairwise(widths)]
    biases = cast(dtype, *(rng.normal(size=width) / 2 for width in widths[1:]))
    x, cotangent = rng.normal(size=(rows, widths[0])), rng.normal(size=(rows, widths[-1])) / 8
    return cast(dtype, *weights), *cast(dtype, x), biases if with_biases else None, cotangent


@functools.partial(jax.jit, static_argnames=["activation", "dtype", "implementation"])
def with_gradients(weights, x, biases, cotangent, **options):
    y, pull = jax.vjp(lambda w, x, b: fields.mlp(w, x, biases=b, **options), weights, x, biases)
    return y, *pull(cotangent.astype(y.dtype))


def check(network, activation, dtype, implementation):
    weights, x, biases, cotangent = network
    (cotangent,) = cast(dtype, cotangent)
    options = dict(activation=activation, dtype=dtype, implementation=implementation)
    y, *gradients = jax.device_get(with_gradients(weights, x, biases, cotangent, **options))
    dtypes = lambda tree: jax.tree.map(lambda x: x.dtype, tree)
    assert y.dtype == dtype and dtypes(gradients) == dtypes([weights, x, biases])
    expected, d_weights, d_x, d_biases = oracles.mlp(
        weights, x, biases, activation, cotangent, dtype
    )
    assert_close(y, expected, TOLERANCE[dtype])
    if activation == "relu":
        # Within rounding of a kink either slope is right, which shows in a few rows of many.
        errors = np.abs(np.float64(gradients[1]) - d_x).max(1)
        kinked = errors > 4 * TOLERANCE[dtype] * np.abs(d_x).max()
        assert kinked.mean() < 0.02
        if kinked.any():
            cotangent[kinked] = 0
            return check((weights, x, biases, cotangent), activation, dtype, implementation)
    # A sum of terms with random signs may cancel, so it is measured against the size of its terms.
    floor = np.linalg.norm(np.float64(cotangent)) / 4
    assert_close(gradients[1], d_x, 4 * TOLERANCE[dtype])
    assert_close(gradients[::2], [d_weights, d_biases], 4 * TOLERANCE[dtype], floor)
