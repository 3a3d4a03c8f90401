"""`nnx.HashGrid` and `nnx.MLP`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from jax_ext.nnx import MLP, HashGrid
from tests.fields import oracles
from tests.support import TOLERANCE, assert_close, both_paths


@both_paths
def test_the_layers_compute_what_the_oracles_do(implementation):
    common = dict(implementation=implementation, rngs=nnx.Rngs(0))
    normal = nnx.initializers.normal(1)
    layout = dict(max_rows=300, interpolation="smoothstep")
    grid = HashGrid(
        2, levels=3, min_resolution=4, max_resolution=64, table_init=normal, **layout, **common
    )
    network = MLP(6, 2, (20,), activation="sine", dtype=jnp.float16, bias_init=normal, **common)
    x = np.random.default_rng(0).random((9, 2), np.float32)
    encoded = oracles.hash_encode(np.asarray(grid.table[...]), x, (4, 16, 64), **layout)
    assert_close(grid(x), encoded)
    weights, biases = ([np.asarray(p[...]) for p in ps] for ps in (network.kernels, network.biases))
    assert_close(
        network(grid(x)), oracles.mlp(weights, encoded, biases, "sine"), TOLERANCE["float16"]
    )


@both_paths
def test_a_field_learns_an_image(implementation):
    common = dict(implementation=implementation, rngs=nnx.Rngs(0))
    grid = HashGrid(2, levels=4, min_resolution=4, max_resolution=32, **common)
    model = nnx.Sequential(grid, MLP(grid.out_features, 1, dtype=jnp.bfloat16, **common))
    optimizer = nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.Param)
    x = jax.random.uniform(jax.random.key(0), (512, 2))

    @nnx.jit
    def step(model, optimizer):
        loss = lambda model: jnp.mean(
            (nnx.vmap(lambda m, p: m(p), in_axes=(None, 0))(model, x) - jnp.sin(9 * x[:, :1])) ** 2
        )
        value, gradients = nnx.value_and_grad(loss)(model)
        optimizer.update(model, gradients)
        return value

    losses = [float(step(model, optimizer)) for _ in range(60)]
    assert losses[-1] < losses[0] / 50


def test_bad_arguments():
    with pytest.raises(TypeError, match="hidden is 64"):
        MLP(3, 1, 64, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match=r"HashGrid: positions has shape \(5, 2\)"):
        HashGrid(max_rows=64, rngs=nnx.Rngs(0))(jnp.ones((5, 2)))
