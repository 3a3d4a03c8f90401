"""Buffers past 4 GiB."""

import functools

import jax
import jax.numpy as jnp
import pytest

from jax_ext import pixels
from tests.support import assert_close

pytestmark = [pytest.mark.gpu, pytest.mark.large]

SIZE = (33_000, 32_768)  # 4.03 GiB of pixels


@functools.partial(jax.jit, static_argnums=0)
def noise(size):
    """Opaque pixels that depend on their place. Made inside a comparison, they take no memory."""
    rows, columns = jnp.indices(size, jnp.uint32, sparse=True)
    return (rows * 40_503 + columns) * jnp.uint32(2_654_435_761) >> 8 | jnp.uint32(0xFF000000)


is_noise = jax.jit(lambda image: (image == noise(image.shape)).all())


def test_subtract():
    image = noise(SIZE)
    black = pixels.subtract(image, image, formats=("rgba",) * 3, implementation="cuda")
    assert jax.jit(lambda x: (x == jnp.uint32(0xFF000000)).all())(black)


def test_pyramid_round_trip():
    pyramid = pixels.laplacian_pyramid(noise(SIZE), 4, implementation="cuda")
    assert is_noise(pixels.collapse(pyramid, implementation="cuda"))


def test_blend_reads_the_last_image():
    count, size = 8, (SIZE[0] // 8, SIZE[1])

    @jax.jit
    def scene():
        last = jnp.arange(count)[:, None, None] == count - 1
        images = jnp.where(last, noise(size), ~noise(size) | jnp.uint32(0xFF000000))
        return images, jnp.broadcast_to(last, images.shape).astype(jnp.uint8)

    assert is_noise(pixels.blend(*scene(), implementation="cuda"))


def test_ssim_reads_the_last_image():
    @jax.jit
    def scores_and_last_gradient():
        a = (noise((9 * 4096, 3 * 10_000)) % 256 / 255).reshape(9, 4096, 10_000, 3)
        score = lambda a: pixels.ssim(a, a**2, implementation="cuda")
        scores, pull = jax.vjp(score, a)
        alone = jax.value_and_grad(score)(a[-1])
        return (scores[-1], pull(jnp.ones(9))[0][-1, -20:]), (alone[0], alone[1][-20:])

    assert_close(*scores_and_last_gradient())
