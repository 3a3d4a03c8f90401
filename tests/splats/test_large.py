"""Ten million Gaussians at 4K, and buffers past 4 GiB."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_ext import splats
from tests.splats import scenes
from tests.support import assert_close

pytestmark = [pytest.mark.gpu, pytest.mark.large]

SIZE = dict(width=3840, height=2160)


def with_gradients(x, **options):
    def score(x):
        found = splats.rasterize(**x, **SIZE, **options, implementation="cuda")
        return jnp.sin(found.color).sum(), found

    return jax.grad(score, has_aux=True)(x)[::-1]


def test_ten_million_gaussians_draw_as_a_crop_does_in_jnp():
    x = scenes.draw32(np.random.default_rng(0), 10**7, **SIZE, size=1)
    found, gradients = jax.jit(lambda x: with_gradients(x, capacity=2**25))(x)
    assert found.dropped == 0 and all(jnp.isfinite(g).all() for g in gradients.values())
    # Offsets move the corner into view, and leave the Jacobian as it is in the whole image.
    corner = np.broadcast_to(np.float32([16 - 3840, 16 - 2160]), (10**7, 2))
    crop = splats.rasterize(**x, **SIZE, offsets=corner, capacity=2**22, implementation="jnp")
    assert crop.dropped == 0
    assert_close(found.color[-16:, -16:], crop.color[:16, :16], 1e-3)


@pytest.mark.parametrize(("color_shape", "degree"), [((16, 3), 3), ((140,), None)])
def test_the_last_gaussians_of_a_buffer_past_4_gib(color_shape, degree):
    """With 140 channels the image is past 4 GiB too."""
    few = scenes.draw32(np.random.default_rng(0), 100, **SIZE, color_shape=color_shape, size=20)
    run = lambda x: with_gradients(x, capacity=2**18, sh_degree=degree)
    dead = 2**30 // np.prod(color_shape) + 1

    @jax.jit
    def after_the_dead(x):
        pad = lambda y: jnp.pad(y, [(dead, 0)] + [(0, 0)] * (y.ndim - 1))
        found, gradients = run(x | {name: pad(x[name]) for name in scenes.GAUSSIANS})
        return found.color[-64:], {name: gradients[name][dead:] for name in scenes.GAUSSIANS}

    found, gradients = jax.jit(run)(few)
    wanted = found.color[-64:], {name: gradients[name] for name in scenes.GAUSSIANS}
    assert_close(after_the_dead(few), wanted, 1e-4)
