"""Laplacian pyramids."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra.numpy import arrays

from jax_ext import pixels
from tests.pixels import inputs, oracles
from tests.support import assert_close, both_paths

IMAGE = np.zeros((4, 4), np.uint32)


def opaque(image):
    return np.where(image >> 24, image | 0xFF000000, 0)


@both_paths
@pytest.mark.parametrize("size", [(1, 1), (1, 6), (7, 2), (16, 16), (21, 35)], ids=str)
def test_any_size_matches_the_model_and_is_lossless(size, implementation):
    image = inputs.packed_images(np.random.default_rng(0), size)
    pyramid = pixels.laplacian_pyramid(image, 3, implementation=implementation)
    assert_close(pyramid, oracles.laplacian_pyramid(image, 3))
    assert_close(pixels.collapse(tuple(pyramid), implementation=implementation), opaque(image))


@both_paths
@given(arrays(np.uint32, (7, 2)))
def test_any_bits_are_lossless(implementation, image):
    pyramid = pixels.laplacian_pyramid(image, 3, implementation=implementation)
    assert_close(pixels.collapse(pyramid, implementation=implementation), opaque(image))


@both_paths
def test_holes_and_edges_leave_no_trace_in_a_flat_image(implementation):
    image = inputs.packed_images(np.random.default_rng(1), (21, 35))
    image = np.where(image >> 24, np.uint32(0x01C8C8C8), image)
    *bands, top = pixels.laplacian_pyramid(image, 3, implementation=implementation)
    assert set(np.concatenate([np.ravel(band) for band in bands]).tolist()) == {0, 1 << 31}
    assert set(np.ravel(top).tolist()) - {0} == {0xFFC8C8C8}


def test_no_levels():
    (top,) = pixels.laplacian_pyramid(IMAGE + 5, 0)
    assert_close(pixels.collapse([top]), IMAGE + 5)


@pytest.mark.parametrize(
    ("call", "exception", "pattern"),
    [
        (lambda: pixels.laplacian_pyramid(IMAGE, -1), ValueError, "levels is -1"),
        (lambda: pixels.laplacian_pyramid(IMAGE, 1.5), TypeError, "static integer"),
        (lambda: jax.jit(pixels.laplacian_pyramid)(IMAGE, 1), TypeError, "levels is traced"),
        (lambda: pixels.laplacian_pyramid(IMAGE / 2, 1), TypeError, "must be uint32"),
        (lambda: pixels.collapse(IMAGE), TypeError, "must be a list"),
        (lambda: pixels.collapse([]), ValueError, "pyramid is empty"),
        (lambda: pixels.collapse([IMAGE[:2, :2], IMAGE]), ValueError, r"must be \[1, 1\]"),
    ],
)
def test_bad_arguments(call, exception, pattern):
    with pytest.raises(exception, match=pattern):
        call()


@pytest.mark.parametrize(
    ("shape", "pattern"), [((1, 1, 2**26 + 1), r"at most 2\*\*26"), ((2**11, 2**20, 1), r"2\*\*31")]
)
def test_sizes_beyond_the_kernels_are_refused(shape, pattern):
    split = jax.vmap(lambda image: pixels.laplacian_pyramid(image, 1))
    with pytest.raises(ValueError, match=pattern):
        jax.eval_shape(split, jax.ShapeDtypeStruct(shape, np.uint32))
