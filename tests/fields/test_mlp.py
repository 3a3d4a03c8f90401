"""`mlp`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jax_ext import fields
from tests.fields import oracles
from tests.fields.networks import check, draw_network, with_gradients
from tests.support import TOLERANCE, assert_close, both_paths, cuda_text, every_path, needs_kernels


@every_path
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("activation", oracles.ACTIVATIONS)
def test_float32_weights_in_half_precision(activation, dtype, implementation):
    network = draw_network(np.random.default_rng(0), (32, 64, 64, 16), 777)
    check(network, activation, dtype, implementation)


@both_paths
@given(widths=st.lists(st.integers(1, 128), min_size=2, max_size=9), rows=st.integers(1, 600))
def test_any_widths_and_depth(widths, rows, implementation):
    check(draw_network(np.random.default_rng(0), widths, rows), "silu", "float16", implementation)


@pytest.mark.gpu
@pytest.mark.hostile
@pytest.mark.parametrize(
    ("widths", "rows", "stored", "activation"),
    [
        ((32, 64, 64, 16), 40_001, "float16", "relu"),  # some blocks make two passes
        ((3, 17, 1), 1, "float32", "sine"),
        ((128, 5), 300, "float16", "relu"),
        ((35, 64, 64, 64, 64, 33), 17_000, "float32", "softplus"),
        ((47, 127, 128, 3), 17_000, "float16", "silu"),
        ((128,) * 9, 1031, "float32", "silu"),  # its stash does not fit shared memory
    ],
)
def test_ragged_networks(widths, rows, stored, activation):
    network = draw_network(np.random.default_rng(1), widths, rows, stored, stored == "float32")
    check(network, activation, "float16", "cuda")


@both_paths
def test_weight_gradients_are_summed_in_float32(implementation):
    rows = 70_001  # whose sum float16 cannot hold
    run = functools.partial(fields.mlp, dtype="float16", implementation=implementation)
    total = lambda w, b: run([w], jnp.ones((rows, 2)), biases=[b]).sum(dtype=np.float32)
    gradients = jax.jit(jax.grad(total, (0, 1)))(jnp.ones((2, 1)), jnp.ones(1))
    assert np.concatenate(gradients, None).tolist() == [rows] * 3


@pytest.mark.gpu
@pytest.mark.parametrize("widths", [(32, 64, 64, 16), (128,) * 6])
def test_every_run_gives_the_same_bits(widths):
    network = draw_network(np.random.default_rng(2), widths, 150_000)
    options = dict(activation="silu", dtype="bfloat16", implementation="cuda")
    first, *others = (jax.device_get(with_gradients(*network, **options)) for _ in range(3))
    for other in others:
        jax.tree.map(np.testing.assert_array_equal, other, first)
    check(network, **options)


@every_path
@pytest.mark.parametrize("activation", ["softplus", "sine"])
def test_an_eikonal_loss_of_vmapped_normals(activation, implementation):
    weights, x, biases, _ = draw_network(np.random.default_rng(3), (3, 32, 32, 1), 50)
    options = dict(activation=activation, dtype="float16", implementation=implementation)

    def loss(weights):
        distance = lambda p: fields.mlp(weights, p, biases=biases, **options)[0].astype(np.float32)
        return ((jnp.linalg.norm(jax.vmap(jax.grad(distance))(x), axis=1) - 1) ** 2).sum()

    def exact(step):
        moved = [w + step * g for w, g in zip(weights, gradients, strict=True)]
        normals = oracles.mlp(moved, x, biases, activation, np.ones((50, 1)))[2]
        return ((np.linalg.norm(normals, axis=1) - 1) ** 2).sum()

    gradients = [np.float64(g) for g in jax.jit(jax.grad(loss))(weights)]
    slope = (exact(1e-7) - exact(-1e-7)) / 2e-7
    assert sum(np.vdot(g, g) for g in gradients) == pytest.approx(slope, rel=5e-3)


@every_path
def test_forward_mode(implementation):
    weights, x, _, _ = draw_network(np.random.default_rng(4), (5, 20, 3), 9)
    options = dict(activation="silu", dtype="float16", implementation=implementation)
    _, found = jax.jvp(lambda w, x: fields.mlp(w, x, **options), (weights, x), (weights, x))
    at = lambda s: oracles.mlp(
        [s * np.float64(w) for w in weights], s * np.float64(x), None, "silu"
    )
    assert_close(found, (at(1 + 1e-6) - at(1 - 1e-6)) / 2e-6, TOLERANCE["float16"])


@both_paths
def test_each_network_of_an_ensemble_gets_its_own_gradients(implementation):
    networks = [draw_network(np.random.default_rng(k), (9, 40, 2), 700) for k in range(3)]
    options = dict(activation="silu", dtype="float16", implementation=implementation)
    stacked = jax.tree.map(lambda *x: np.stack(x), *networks)
    found = jax.vmap(functools.partial(with_gradients, **options))(*stacked)
    each = [oracles.mlp(w, x, b, "silu", g) for w, x, b, g in networks]
    assert_close(found, jax.tree.map(lambda *x: np.stack(x), *each), 2 * TOLERANCE["float16"])


@both_paths
def test_a_nan_row_spoils_no_other(implementation):
    weights, x, _, _ = draw_network(np.random.default_rng(5), (6, 20, 20, 3), 40)
    x[7, 2] = np.nan
    y = np.asarray(fields.mlp(weights, x, dtype="float16", implementation=implementation))
    assert np.isnan(y[7]).all() and np.isfinite(np.delete(y, 7, 0)).all()


@needs_kernels
@pytest.mark.parametrize(
    ("widths", "dtype", "reason"),
    [
        ((4, 8, 2), "float32", "dtype is float32"),
        ((4, 129, 2), "float16", "129 wide"),
        ((4,) * 10, "float16", "9 layers"),
    ],
)
def test_anything_else_runs_as_matmuls(widths, dtype, reason):
    weights, x, biases, _ = draw_network(np.random.default_rng(6), widths, 5)
    run = functools.partial(fields.mlp, biases=biases, dtype=dtype)
    assert "jax_ext_" not in cuda_text(run, weights, x)
    with jax.default_matmul_precision("highest"):
        assert_close(run(weights, x), oracles.mlp(weights, x, biases), 2 * TOLERANCE[dtype])
    with pytest.raises(ValueError, match=reason):
        run(weights, x, implementation="cuda")


@needs_kernels
@pytest.mark.parametrize(
    ("widths", "rows", "forward", "backward"),
    [
        ((32, 64, 16), 2**14, True, True),
        ((32, 64, 16), 2**13, False, False),
        ((32, 16), 2**14, False, False),
        ((128, 64, 128), 2**14, True, False),
        ((32, 128, 128, 128, 16), 2**14, True, True),
        ((32, 128, 128, 128, 128, 16), 2**14, True, False),
    ],
)
def test_shapes_on_which_xla_is_faster_are_left_to_it(widths, rows, forward, backward):
    network = draw_network(np.random.default_rng(6), widths, rows)
    run = lambda weights, x: jax.vmap(lambda row: fields.mlp(weights, row, dtype="float16"))(x)
    assert ("jax_ext_mlp" in cuda_text(run, *network[:2])) == forward
    both = jax.value_and_grad(lambda *args: run(*args).sum())
    assert cuda_text(both, *network[:2]).count("custom_call @jax_ext_mlp") == 2 * backward


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (dict(weights=np.ones((2, 2))), TypeError, "weights must be a list"),
        (dict(weights=[]), TypeError, "one or more"),
        (dict(biases=[]), ValueError, "biases must be a list of 1"),
        (dict(activation="gelu"), ValueError, "activation is 'gelu'"),
        (dict(dtype="int32"), TypeError, "dtype is int32"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        fields.mlp(**dict(weights=[np.ones((2, 2))], x=np.ones(2)) | options)


@pytest.mark.gpu
@pytest.mark.large
def test_rows_past_2_to_the_31_elements():
    weights, last, _, cotangent = draw_network(np.random.default_rng(7), (64, 64, 64), 5)

    @jax.jit
    def run(weights, last, cotangent):
        x, g = (jnp.pad(a.astype("float16"), ((2**25, 0), (0, 0))) for a in (last, cotangent))
        options = dict(activation="silu", dtype="float16", implementation="cuda")
        y, d_weights, d_x, _ = with_gradients(weights, x, None, g, **options)
        return y[-5:], d_weights, d_x[-5:]

    expected = oracles.mlp(weights, last, None, "silu", cotangent)
    assert_close(run(weights, last, cotangent), expected, 2 * TOLERANCE["float16"])
