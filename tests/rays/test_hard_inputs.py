"""Inputs that other libraries get wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_ext import rays
from jax_ext.rays import Packing
from tests.rays import oracles
from tests.rays.ops import OPS, packed_samples
from tests.support import assert_close, cuda_text, every_path, needs_kernels

f32 = lambda *values: np.array(values, np.float32)


@every_path
@pytest.mark.parametrize("counts", [[0, 0], [0, 2]])
def test_an_empty_ray_shows_the_background(counts, implementation):
    size, packing = sum(counts), Packing.from_counts(counts)

    def first_ray(sigmas, background):
        args = sigmas, np.ones((size, 3)), 1.0, np.arange(size), packing
        out = rays.render(*args, background=background, implementation=implementation)
        rest = jnp.stack([out.opacity[0], out.depth[0], out.distortion[0]])
        return out.color[0].sum() + rest.sum(), (out.color[0], rest)

    run = jax.jit(jax.grad(first_ray, (0, 1), has_aux=True))
    gradients, results = run(np.ones(size, np.float32), f32(0.25, 0.5, 1))
    assert_close(results, [f32(0.25, 0.5, 1), np.zeros(3)], 0)
    assert_close(gradients, [np.zeros(size), np.ones(3)], 0)


@every_path
def test_empty_space_has_a_gradient(implementation):
    render = lambda s: rays.render(
        s, np.ones((2, 3)), 1.0, f32(1, 2), implementation=implementation
    )
    out = render(f32(0, 0))
    assert out.weights.tolist() == [0, 0] and out.depth == 0
    assert jax.grad(lambda s: render(s).opacity)(f32(0, 0)).tolist() == [1, 1]


@every_path
@pytest.mark.parametrize("packed", [False, True])
def test_distortion_far_from_the_origin(packed, implementation):
    packing = Packing.from_counts([4]) if packed else None
    args = f32(0.1, 0.2, 0.3, 0.4), 1 / 1024, 16000 + np.arange(4) / 1024, packing
    loss = rays.distortion_loss(*args, implementation=implementation)
    assert loss.item() == pytest.approx(0.00115234, rel=1e-5)


@every_path
def test_gradient_behind_an_opaque_sample(implementation):
    second = lambda alphas: rays.weights_from_alpha(alphas, implementation=implementation)[0][1]
    assert jax.grad(second)(f32(1, 0.5)).tolist() == [-0.5, 0]


@every_path
def test_cumprod_gradient_at_zeros(implementation):
    total = lambda x: rays.cumprod(x, implementation=implementation).sum()
    assert jax.grad(total)(f32(2, 0, 3, 0)).tolist() == [1, 8, 0, 0]


@every_path
@pytest.mark.parametrize("packing", [None, [2]])
def test_an_endless_last_interval(packing, implementation):
    packing = packing and Packing.from_counts(packing)

    @jax.jit
    def run(sigmas, deltas, ts):
        colors = np.tile(f32(1, 0.5)[:, None], 3)
        render = lambda s, d: rays.render(s, colors, d, ts, packing, implementation=implementation)
        out, pull = jax.vjp(render, sigmas, deltas)
        # Zeros that are real arrays, as when another loss term has weight 0.
        zeros = jax.tree.map(jnp.zeros_like, out)
        return out.weights, pull(zeros._replace(color=zeros.color.at[..., 0].set(1)))

    for last, t in (1e10, 2), (np.inf, 2), (1e10, 5e9), (np.inf, np.inf):
        found = run(f32(1, 1), f32(1, last), f32(1, t))
        assert_close(found, [f32(0.632121, 0.367879), f32(0.183940, 0), f32(0.183940, 0)])
    weights, gradients = run(f32(1, 0), f32(1, np.inf), f32(1, 2))
    assert_close(weights, f32(0.632121, 0))
    assert np.isfinite(gradients).all()


@every_path
@pytest.mark.parametrize("name", ["render", "render_alpha", "distortion_loss", "cumprod"])
def test_nan_stays_in_its_ray(name, implementation):
    op, starts, counts = OPS[name], [0, 3, 6], [3, 3, 3]
    clean = packed_samples(np.random.default_rng(0), starts, counts, 9)
    dirty = {n: np.concatenate([x[:3], x[3:6] * np.nan, x[6:]]) for n, x in clean.items()}
    run = jax.jit(op.with_gradients, static_argnums=2)
    found, expected = (run(x, Packing.from_counts(counts), implementation) for x in (dirty, clean))
    others = lambda x: np.asarray(x).reshape(3, -1)[::2]
    assert_close(jax.tree.map(others, found), jax.tree.map(others, expected), 0)
    assert np.isnan(found[0][0].reshape(3, -1)[1]).any()


@every_path
def test_half_precision_sums_in_float32(implementation):
    ones = jnp.ones(4096, jnp.bfloat16)
    assert rays.accumulate(ones, implementation=implementation) == 4096
    assert rays.cumsum(ones, implementation=implementation)[-1] == 4096


@every_path
def test_a_long_product_of_thin_samples_does_not_drift(implementation):
    alphas = np.full(1 << 15, 1e-5, np.float32)
    found = rays.weights_from_alpha(alphas, implementation=implementation)
    assert_close(found, oracles.weights(alphas.astype(np.float64)))


def test_mixed_dtypes_promote():
    loss = rays.distortion_loss(jnp.ones(2, jnp.bfloat16), 0.5, jnp.arange(2, dtype=jnp.float32))
    assert loss.dtype == jnp.float32
    assert rays.distortion_loss(jnp.ones(2, jnp.float16), 0.5, jnp.arange(2)).dtype == jnp.float16


@pytest.mark.parametrize(
    ("options", "exception", "message"),
    [
        (dict(background=np.ones(2)), ValueError, r"background has shape \(2,\).*\(3,\)"),
        (dict(min_transmittance=2), ValueError, "min_transmittance is 2.0"),
        (dict(min_transmittance=None), TypeError, "must be a static number"),
    ],
)
def test_bad_options(options, exception, message):
    with pytest.raises(exception, match=message):
        rays.render(np.ones(4), np.ones((4, 3)), 1.0, np.arange(4), **options)


@needs_kernels
def test_what_nobody_reads_is_not_written():
    color = lambda sigmas: rays.render(sigmas, np.ones((4, 3)), 1.0, np.arange(4)).color.sum()
    text = cuda_text(jax.value_and_grad(color), np.ones(4, np.float32))
    assert 'outputs = "color"' in text and 'outputs = "d_field"' in text


@every_path
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("odd", [np.nan, np.inf])
def test_a_zero_weight_hides_no_value_but_a_zero_cotangent_does(odd, packed, implementation):
    weights = np.float32([[0, 2], [0, 2]])
    values = np.float32([[[odd, 1], [3, 1]]] * 2)
    packing = rays.Packing.from_counts([2, 2]) if packed else None

    @jax.jit
    def run(weights, values):
        def totals(w, v):
            w, v = (w.reshape(4), v.reshape(4, 2)) if packed else (w, v)
            return rays.accumulate(w, v, packing, implementation=implementation)

        found, pull = jax.vjp(totals, weights, values)
        return found, *pull(np.float32([[1, 1], [0, 1]]))

    by_value = [[[0, 0], [2, 2]], [[0, 0], [0, 2]]]
    expected = [[np.nan, 2], [np.nan, 2]], [[odd, 4], [1, 1]], by_value
    assert_close(run(weights, values), [np.float64(x) for x in expected])
