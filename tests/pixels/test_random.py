"""Kernels against the reference, on random shapes, dtypes and options."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_ext import pixels
from tests.pixels import inputs, oracles
from tests.support import CASES, FLOATS, TOLERANCE, assert_paths_agree, precision_of

pytestmark = pytest.mark.gpu


def draw_size(rng, most=400):
    """Sides from 1 up, evenly in their logarithm. Half the widths suit vector loads."""
    height, width = np.exp(rng.uniform(0, np.log(most), 2)).astype(int)
    return int(height), int(width * rng.choice([1, 4]))


def test_arithmetic(seed):
    rng = np.random.default_rng(seed)
    size = draw_size(rng)
    options = dict(formats=rng.choice(["rgba", "rgb210"], 3).tolist(), clamp=rng.random() < 0.5)
    both = lambda *x, **path: [op(*x, **options, **path) for op in (pixels.add, pixels.subtract)]
    assert_paths_agree(both, lambda: inputs.words(rng, (2, *size)))


def test_laplacian_pyramid(seed):
    rng = np.random.default_rng(seed)
    shape, levels = (rng.integers(1, 4), *draw_size(rng)), rng.integers(1, 5)
    split = lambda x, **path: jax.vmap(lambda x: pixels.laplacian_pyramid(x, levels, **path))(x)
    assert_paths_agree(split, lambda: [inputs.packed_images(rng, shape)])


def test_collapse(seed):
    rng = np.random.default_rng(seed)
    frames, size, levels = rng.integers(1, 4), np.array(draw_size(rng)), rng.integers(1, 5)
    shapes = [(frames, *-(-size // 2**level)) for level in range(levels + 1)]
    merge = lambda *x, **path: jax.vmap(lambda x: pixels.collapse(x, **path))(x)
    assert_paths_agree(merge, lambda: [inputs.words(rng, shape) for shape in shapes])


def test_packed_blend(seed):
    rng = np.random.default_rng(seed)
    shape = (rng.integers(1, 4), rng.integers(1, 6), *draw_size(rng, 200))
    options = dict(levels=rng.integers(0, 6), wrap=rng.random() < 0.5)
    shared = rng.random() < 0.5

    def video(implementation):
        blend = lambda *x: pixels.blend(*x, **options, implementation=implementation)
        return jax.jit(jax.vmap(blend, (0, None if shared else 0)))

    paths = video("cuda"), video("jnp")
    for _ in range(CASES):  # not assert_paths_agree, since these paths may differ by one level
        images, masks = inputs.packed_scene(rng, shape).values()
        ours, theirs = (oracles.to_bytes(fn(images, masks[0] if shared else masks)) for fn in paths)
        assert np.abs(ours - theirs).max() <= 1


def test_float_blend(seed):
    rng = np.random.default_rng(seed)
    shape, dtype = (rng.integers(1, 5), *draw_size(rng, 100)), FLOATS[seed % len(FLOATS)]
    options = dict(levels=rng.integers(0, 4), wrap=rng.random() < 0.5)

    def with_gradients(images, masks, cotangent, implementation):
        blend = lambda *x: pixels.blend(*x, **options, implementation=implementation)
        blended, pull = jax.vjp(blend, images, masks)
        return blended, pull(cotangent)

    def draw():
        arrays = [*inputs.float_scene(rng, shape).values(), rng.standard_normal((*shape[1:], 4))]
        return [jnp.asarray(x, dtype) for x in arrays]

    with precision_of(dtype):
        # With one image the masks' gradient cancels to nothing, so it is measured against a floor.
        assert_paths_agree(with_gradients, draw, 2 * TOLERANCE[dtype], np.prod(shape) ** 0.5)


def test_ssim(seed):
    rng = np.random.default_rng(seed)
    padding = ["same", "valid"][seed % 2]
    size = np.add(draw_size(rng, 100), 10 * (padding == "valid"))
    shape = (rng.integers(1, 3), *size, rng.integers(1, 7))

    def with_gradients(a, b, implementation):
        total = lambda *x: pixels.ssim(*x, padding=padding, implementation=implementation).sum()
        return jax.value_and_grad(total, (0, 1))(a, b)

    draw = lambda: [a := rng.random(shape, np.float32), a + 0.2 * rng.random(shape, np.float32)]
    assert_paths_agree(with_gradients, draw, 1e-4)
