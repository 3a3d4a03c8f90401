"""Kernels against the reference, on random scenes, image sizes and options."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_ext import splats
from tests.splats import scenes
from tests.support import assert_paths_agree

pytestmark = pytest.mark.gpu


def draw_sizes(rng):
    """The number of Gaussians, the image's sides, and a Gaussian's width in pixels."""
    count, width, height = np.exp(rng.uniform(0, np.log([1500, 150, 150]))).astype(int).tolist()
    return count, width, height, rng.choice([0.5, 3, 20])


def test_images_and_gradients(seed):
    rng = np.random.default_rng(seed)
    count, width, height, size = draw_sizes(rng)
    degree, cameras = [None, 3, 0, None, 1, 2, 4][seed % 7], rng.integers(1, 4)
    shape = (rng.integers(1, 40),) if degree is None else ((degree + 1) ** 2 + seed % 2, 3)
    options = dict(width=width, height=height, sh_degree=degree, background=0.3)
    options |= dict(antialiased=rng.random() < 0.5, deterministic=rng.random() < 0.3)
    options["capacity"] = count * -(-width // 16) * -(-height // 16)

    def with_gradients(x, shifts, implementation):
        def score(x):
            moved = lambda shift: x | dict(viewmat=x["viewmat"].at[:3, 3].add(shift))
            one = lambda s: splats.rasterize(**moved(s), **options, implementation=implementation)
            found = jax.vmap(one)(shifts)
            return jnp.sin(found.color).sum() + found.depth.sum(), found[:3]

        return jax.grad(score, has_aux=True)(x)

    def draw():
        x = scenes.draw32(rng, count, width, height, shape, size)
        return x, np.float32(rng.normal(0, 0.1, (cameras, 3)))

    # The paths round differently, so a pixel's alpha can fall on either side of 1 / 255.
    assert_paths_agree(with_gradients, draw, 3e-3, 1.0)


def test_an_overflow_drops_the_same_pairs(seed):
    rng = np.random.default_rng(seed)
    count, width, height, size = draw_sizes(rng)
    options = dict(width=width, height=height, capacity=int(rng.integers(count + 1)))

    def images(x, implementation):
        return splats.rasterize(**x, **options, implementation=implementation)[:3]

    assert_paths_agree(images, lambda: [scenes.draw32(rng, count, width, height, size=size)], 1e-3)
