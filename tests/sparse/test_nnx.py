"""The Flax layers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jax_ext import sparse
from jax_ext.nnx import SparseBatchNorm, SparseConv
from tests.sparse import oracles
from tests.support import assert_close, both_paths

LAYER = oracles.Layer("submanifold", (2, 3, 3), (1, 3, 3))
VALID = np.arange(12) % 4 != 1
FEATURES = np.random.default_rng(0).normal(2, 3, (12, 3)).astype("f")
POISONED = np.where(VALID[:, None], FEATURES, np.float32("nan"))


@both_paths
def test_conv_computes_in_dtype_and_learns_in_param_dtype(implementation):
    coords = oracles.random_coords(np.random.default_rng(0), 12, LAYER.shape)
    options = dict(
        dtype=jnp.float16, bias_init=nnx.initializers.ones, implementation=implementation
    )
    layer = SparseConv(3, 5, LAYER.kernel, **options, rngs=nnx.Rngs(0))

    def total(layer):
        out = layer(FEATURES, LAYER.ours(coords, implementation))
        return out.sum(), out

    gradients, out = nnx.jit(nnx.grad(total, has_aux=True))(layer)
    expected, kernel = LAYER.oracle(coords), np.asarray(layer.kernel[...])
    assert (out.dtype, gradients["kernel"][...].dtype) == (jnp.float16, jnp.float32)
    assert_close(out, oracles.conv(FEATURES, kernel, expected, 1), 2e-3)
    wanted = oracles.conv_gradients(FEATURES, kernel, expected, np.ones((12, 5)))[1]
    assert_close(gradients["kernel"][...], wanted, 2e-3)
    assert gradients["bias"][...].tolist() == [expected.valid.sum()] * 5


@pytest.mark.parametrize("fast", [True, False])
def test_batch_norm_equals_flax_on_the_valid_rows(fast):
    options = dict(momentum=0.5, use_fast_variance=fast, rngs=nnx.Rngs(0))
    ours, theirs = SparseBatchNorm(3, **options), nnx.BatchNorm(3, **options)

    @nnx.jit
    def run(norm, x, *valid):
        def score(norm, x):
            out = norm(x, *valid)
            return jnp.sin(out).sum(), out

        return nnx.grad(score, argnums=(0, 1), has_aux=True)(norm, x)

    for mode in ("train", "eval"):
        getattr(ours, mode)(), getattr(theirs, mode)()
        (d_norm, d_x), out = run(ours, POISONED, VALID)
        assert_close(((d_norm, d_x[VALID]), out[VALID]), run(theirs, FEATURES[VALID]), 1e-4)
        assert_close(nnx.state(ours), nnx.state(theirs))
        assert not out[~VALID].any() and not d_x[~VALID].any()


def test_batch_norm_learns_nothing_from_padding_alone():
    norm = SparseBatchNorm(3, rngs=nnx.Rngs(0))
    assert not nnx.jit(SparseBatchNorm.__call__)(norm, POISONED, VALID & False).any()
    assert (norm.mean[...].tolist(), norm.var[...].tolist()) == ([0] * 3, [1] * 3)


def test_batch_norm_across_shards_weighs_each_row_alike():
    def normalise(features, valid):
        return SparseBatchNorm(3, axis_name="shards", rngs=nnx.Rngs(0))(features, valid)

    sharded = jax.jit(jax.vmap(normalise, axis_name="shards"))
    out = sharded(POISONED.reshape(2, 6, 3), VALID.reshape(2, 6)).reshape(12, 3)
    rows = FEATURES[VALID]
    assert_close(out[VALID], (rows - rows.mean(0)) / rows.std(0))


def test_bad_arguments_are_named():
    norm = SparseBatchNorm(3, rngs=nnx.Rngs(0))
    with pytest.raises(TypeError, match="SparseBatchNorm: valid has dtype int32"):
        norm(FEATURES, np.int32(VALID))
    with pytest.raises(ValueError, match=r"SparseBatchNorm: features has shape \(12, 2\)"):
        norm(FEATURES[:, :2], VALID)
    with pytest.raises(ValueError, match=r"SparseConv: kernel_size is \(3,\)"):
        SparseConv(3, 3, (3,), rngs=nnx.Rngs(0))


def test_layers_under_strict_promotion():
    kernel_map = sparse.submanifold_map([[0, 0, 0, 0], [0, 0, 0, 1]], (1, 1, 2), 1)
    conv, norm = SparseConv(1, 2, 1, rngs=nnx.Rngs(0)), SparseBatchNorm(2, rngs=nnx.Rngs(0))
    features = jnp.array([[1], [3]], jnp.bfloat16)
    expected = norm(conv(features, kernel_map), kernel_map)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        assert_close(norm(conv(features, kernel_map), kernel_map), expected)
