"""Random images with what makes pixels hard: holes, lone pixels and faint or empty masks."""

import numpy as np

from tests.pixels import oracles


def words(rng, shape):
    """Any bits, with a fair share that are not solid in either format."""
    pixels = rng.integers(0, 2**32, shape, dtype=np.uint32)
    return np.where(rng.random(shape) < 0.25, pixels & 0xFFFFFF, pixels)


def patches(rng, shape, share):
    """A mask of random rectangles that is true for about `share` of the pixels."""
    rows, columns = (np.arange(side) // rng.integers(1, side // 2 + 2) for side in shape[-2:])
    return (rng.random(shape) < share)[..., rows, :][..., columns]


def packed_images(rng, shape):
    """Noise with holes large and small, which hold colours that must not show."""
    pixels = rng.integers(2**24, 2**32, shape, dtype=np.uint32)
    solid = patches(rng, shape, 0.7) ^ (rng.random(shape) < rng.choice([0, 0.02]))
    return np.where(solid, pixels, pixels & 0xFFFFFF)


def packed_scene(rng, shape):
    masks = rng.integers(1, rng.choice([2, 256]), shape) * patches(rng, shape, 0.6)
    return dict(images=packed_images(rng, shape), masks=masks.astype(np.uint8))


def float_scene(rng, shape):
    """Alphas and masks keep clear of 0, where the blend has a step or a kink."""
    images = rng.uniform(0.1, 1, (*shape, 4))
    images[..., 3] *= np.where(patches(rng, shape, 0.75), 1, -1)
    masks = rng.uniform(0.1, 1, shape) * np.where(patches(rng, shape, 0.8), 1, -1)
    return dict(images=images, masks=masks)


def assert_blend_rounds_right(blended, images, masks, levels, wrap=False):
    """Colours may be rounded the other way only where the exact one is near a half."""
    exact = oracles.blend_unrounded(images, masks, levels, wrap)
    np.testing.assert_allclose(oracles.to_bytes(blended), exact, rtol=0, atol=0.65)
