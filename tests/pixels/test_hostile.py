"""Every kernel on ragged sizes and arbitrary bits, against NumPy. Small enough for sanitizers."""

import itertools

import jax
import numpy as np
import pytest

from jax_ext import pixels
from tests.pixels import inputs, oracles
from tests.support import TOLERANCE, assert_close, precision_of

pytestmark = [pytest.mark.gpu, pytest.mark.hostile]

# One pixel, thin ones, either side of a warp's strip, and widths that do and do not align.
SIZES = [(1, 1), (2, 3), (37, 1), (1, 124), (9, 119), (6, 121), (19, 132), (8, 250)]


@pytest.mark.parametrize("op", ["add", "subtract"])
def test_arithmetic(op):
    a, b = inputs.words(np.random.default_rng(0), (2, 1027))
    for *formats, clamp in itertools.product(*[["rgba", "rgb210"]] * 3, [True, False]):
        found = getattr(pixels, op)(a, b, formats=formats, clamp=clamp, implementation="cuda")
        assert_close(found, getattr(oracles, op)(a, b, formats, clamp))


@pytest.mark.parametrize("size", SIZES, ids=str)
def test_pyramids(size):
    rng = np.random.default_rng(0)
    image = inputs.packed_images(rng, size)
    pyramid = pixels.laplacian_pyramid(image, 3, implementation="cuda")
    assert_close(pyramid, oracles.laplacian_pyramid(image, 3))
    garbage = [inputs.words(rng, level.shape) for level in pyramid]
    assert_close(pixels.collapse(garbage, implementation="cuda"), oracles.collapse(garbage))


@pytest.mark.parametrize("wrap", [False, True])
@pytest.mark.parametrize("size", SIZES, ids=str)
def test_packed_blend(size, wrap):
    scene = inputs.packed_scene(np.random.default_rng(0), (3, *size))
    blended = pixels.blend(**scene, levels=8, wrap=wrap, implementation="cuda")
    inputs.assert_blend_rounds_right(blended, **scene, levels=8, wrap=wrap)


@pytest.mark.parametrize("wrap", [False, True])
@pytest.mark.parametrize(
    ("size", "dtype"),
    [
        ((1, 1), "float32"),
        ((9, 1), "float64"),
        ((11, 67), "float64"),
        ((6, 62), "float32"),
        ((53, 29), "float64"),
        ((5, 7), "float16"),
        ((4, 10), "bfloat16"),
    ],
    ids=str,
)
def test_float_blend_and_gradients(size, dtype, wrap):
    rng = np.random.default_rng(1)
    images, masks = (x.astype(dtype) for x in inputs.float_scene(rng, (3, *size)).values())
    hidden = images[..., 3] < 0
    images[hidden], masks[hidden] = np.nan, np.inf
    cotangent = rng.random((*size, 4)).astype(dtype)
    with precision_of(dtype):
        blend = lambda *x: pixels.blend(*x, levels=7, wrap=wrap, implementation="cuda")
        blended, pull = jax.vjp(blend, images, masks)
        gradients = [np.asarray(g, float) for g in pull(cotangent)]

    exact = [images.astype(float), masks.astype(float)]
    assert_close(blended, oracles.blend_float(*exact, 7, wrap), TOLERANCE[dtype])
    for which, gradient in enumerate(gradients):
        direction = rng.standard_normal(gradient.shape)

        def score(step, which=which, direction=direction):
            moved = [x + step * direction if i == which else x for i, x in enumerate(exact)]
            return (oracles.blend_float(*moved, 7, wrap) * cotangent.astype(float)).sum()

        error = np.vdot(gradient, direction) - (score(1e-6) - score(-1e-6)) / 2e-6
        assert abs(error) <= max(4 * TOLERANCE[dtype], 1e-6) * max(np.linalg.norm(gradient), 0.1)
