"""SSIM against scikit-image in float64."""

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

from jax_ext import pixels
from tests.pixels.oracles import ssim as oracle
from tests.support import TOLERANCE, both_paths, cuda_text, precision_of

paddings = pytest.mark.parametrize("padding", ["valid", "same"])
IMAGE = np.zeros((12, 12, 3), np.float32)


def pair(seed, shape, noise=0.2):
    rng = np.random.default_rng(seed)
    a = rng.random(shape)
    return a, a + noise * rng.normal(size=shape)


@both_paths
@hypothesis.given(
    shape=st.tuples(st.integers(11, 40), st.integers(11, 40), st.integers(1, 4)),
    noise=st.sampled_from([0.003, 0.1, 2.0]),
    padding=st.sampled_from(["valid", "same"]),
    data_range=st.sampled_from([1.0, 255.0]),
)
def test_it_equals_scikit_image(shape, noise, padding, data_range, implementation):
    a, b = (np.float32(x * data_range) for x in pair(0, shape, noise))
    score = pixels.ssim(a, b, padding=padding, data_range=data_range, implementation=implementation)
    assert score == pytest.approx(oracle(a, b, padding, data_range), abs=2e-6)


@both_paths
def test_faint_noise_on_white_survives_float32(implementation):
    a, b = np.float32(1 - 0.01 * np.random.default_rng(0).random((2, 32, 32, 3)))
    assert pixels.ssim(a, b, implementation=implementation) == pytest.approx(oracle(a, b), abs=2e-6)
    assert pixels.ssim(a, a, implementation=implementation) == 1


def test_the_reference_has_nothing_that_a_gpu_would_run_in_tf32():
    text = cuda_text(jax.grad(lambda *x: pixels.ssim(*x, implementation="jnp")), IMAGE, IMAGE)
    assert "convolution" not in text and "dot_general" not in text


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_batches_under_strict_promotion(dtype):
    with precision_of(dtype), jax.numpy_rank_promotion("raise"):
        a, b = (jnp.asarray(x, dtype) for x in pair(1, (2, 3, 7, 2)))
        with jax.numpy_dtype_promotion("strict"):
            scores = pixels.ssim(a, b, padding="same")
        assert scores.dtype == dtype
        wanted = [oracle(*images, "same") for images in zip(a, b, strict=True)]
        np.testing.assert_allclose(np.float64(scores), wanted, atol=TOLERANCE[dtype])


@both_paths
@paddings
@pytest.mark.hostile
def test_gradients_equal_finite_differences(padding, implementation):
    a, b = pair(2, (57, 45, 5))
    da, db = 1e-6 * np.random.default_rng(3).normal(size=(2, *a.shape))
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        ga, gb = jax.grad(pixels.ssim, (0, 1))(a, b, padding=padding, implementation=implementation)
    change = (oracle(a + da, b + db, padding) - oracle(a - da, b - db, padding)) / 2
    assert np.vdot(ga, da) + np.vdot(gb, db) == pytest.approx(change, rel=1e-3)


@both_paths
def test_nan_stays_in_its_own_image(implementation):
    a, b = pair(4, (2, 11, 11, 1))
    a[0, 3, 3] = np.nan
    scores = pixels.ssim(a, b, implementation=implementation)
    np.testing.assert_allclose(scores, [np.nan, oracle(a[1], b[1])], 1e-5)


@pytest.mark.parametrize(
    ("a", "b", "options", "message"),
    [
        (IMAGE[..., 0], IMAGE[..., 0], {}, r"a has shape \(12, 12\)"),
        (IMAGE, IMAGE[1:], {}, r"b has shape \(11, 12, 3\)"),
        (IMAGE[2:], IMAGE[2:], {}, "at least 11 x 11"),
        (IMAGE, IMAGE.astype(np.uint8), {}, "b has dtype uint8"),
        (IMAGE, IMAGE, dict(padding="full"), "padding is 'full'"),
        (IMAGE, IMAGE, dict(data_range=0), "data_range is 0"),
    ],
)
def test_bad_arguments_are_named(a, b, options, message):
    with pytest.raises((TypeError, ValueError), match=f"ssim: .*{message}"):
        pixels.ssim(a, b, **options)
