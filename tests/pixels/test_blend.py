"""Multi-band blending."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from benchmarks.pixels import opencv
from jax_ext import pixels
from tests.pixels import inputs, oracles
from tests.support import assert_close, both_paths, cuda_text, data_path, needs_kernels

# Most tests share a size, so that they share compiled programs.
SHAPE = (2, 32, 32)
LEFT = np.broadcast_to(np.arange(32) < 16, SHAPE[1:])
HALVES = np.uint8([LEFT, ~LEFT]) * 255
seeds = st.integers(0, 2**32)


def grey(levels):
    return np.uint32(levels) * np.uint32(0x010101) | np.uint32(0xFF000000)


def as_floats(images, masks):
    return np.float32(oracles.to_bytes(images) / 255), np.float32(masks / 255)


@pytest.fixture
def blend(implementation):
    return functools.partial(pixels.blend, levels=3, implementation=implementation)


@both_paths
def test_one_image_comes_back_exactly(blend):
    """OpenCV, in its report 24073, loses the odd pixel."""
    image = np.full((1, 8, 8), 100)
    image[0, 3, 4] = 101
    assert_close(blend(grey(image), np.full((1, 8, 8), 255, np.uint8), levels=2), grey(image[0]))


@both_paths
def test_no_dark_halo_beside_pixels_that_are_not_solid(blend):
    """OpenCV, in its report 14992, blends the black behind them in."""
    images = np.stack([grey(200) * LEFT, np.full(SHAPE[1:], grey(200))])
    assert_close(blend(images, HALVES), images[1])
    assert_close(blend(*as_floats(images, HALVES)), oracles.to_bytes(images[1]) / 255)


@both_paths
@pytest.mark.parametrize("wrap", [False, True])
@given(state=seeds)
def test_packed_and_float_match_the_model(implementation, wrap, state):
    scene = inputs.packed_scene(np.random.default_rng(state), (3, 13, 21))
    options = dict(levels=3, wrap=wrap)
    blended = pixels.blend(**scene, **options, implementation=implementation)
    inputs.assert_blend_rounds_right(blended, **scene, **options)
    floats = as_floats(**scene)
    blended = pixels.blend(*floats, **options, implementation=implementation)
    assert_close(blended, oracles.blend_float(*(x.astype(float) for x in floats), **options))


@both_paths
@given(state=seeds)
def test_copies_of_one_image_come_back_exactly(blend, state):
    rng = np.random.default_rng(state)
    image, masks = inputs.packed_images(rng, SHAPE[1:]), inputs.packed_scene(rng, SHAPE)["masks"]
    covered = (image >> 24 > 0) & masks.any(0)
    assert_close(blend(np.stack([image, image]), masks), np.where(covered, image | 0xFF000000, 0))


@both_paths
@given(state=seeds)
def test_order_does_not_matter(blend, state):
    images, masks = inputs.packed_scene(np.random.default_rng(state), SHAPE).values()
    forward, backward = (oracles.to_bytes(blend(images[::d], masks[::d])) for d in (1, -1))
    assert np.abs(forward - backward).max() <= 1
    assert (forward != backward).mean() < 0.01


@both_paths
def test_a_mask_of_ones_is_as_good_as_a_full_one(blend):
    images = inputs.packed_images(np.random.default_rng(0), SHAPE)
    inputs.assert_blend_rounds_right(blend(images, HALVES // 255), images, HALVES, 3)


@both_paths
def test_wrap_has_no_edge(blend):
    images, masks = inputs.packed_scene(np.random.default_rng(0), SHAPE).values()
    turned = blend(np.roll(images, 8, -1), np.roll(masks, 8, -1), wrap=True)
    assert_close(turned, np.roll(blend(images, masks, wrap=True), 8, -1))


@both_paths
@pytest.mark.parametrize(("size", "levels"), [((1, 1), 5), ((2, 3), 40), ((5, 4), 0)], ids=str)
def test_more_levels_than_pixels_or_none(blend, size, levels):
    scene = inputs.packed_scene(np.random.default_rng(2), (3, *size))
    blended = blend(**scene, levels=levels, wrap=True)
    inputs.assert_blend_rounds_right(blended, **scene, levels=levels, wrap=True)


@both_paths
def test_nan_stays_near_its_pixel(blend):
    images, masks = np.full((*SHAPE, 4), 0.5, np.float32), np.ones(SHAPE, np.float32)
    images[0, 0, 0, 0] = masks[1, 0, 31] = np.nan
    blended = np.asarray(blend(images, masks, levels=1))
    assert np.isnan(blended[0, 0]).tolist() == [True, False, False, False]
    assert np.isnan(blended[0, 31, :3]).all()
    assert np.isfinite(blended[6:]).all() and np.isfinite(blended[:, 6:25]).all()


@both_paths
def test_gradients_at_empty_and_faint_masks(blend):
    """A mask of 0 can grow, and the masks' scale matters to neither the result nor its slope."""
    images = np.random.default_rng(0).uniform(0.1, 1, (2, 6, 8, 4))
    masks = np.zeros((2, 6, 8))
    masks[0, :, :4] = masks[1, :, 4:] = 1
    loss = lambda masks: (blend(np.float32(images), masks, levels=2) ** 2).sum()
    gradient = jax.jit(jax.grad(loss))
    found = gradient(np.float32(masks))
    assert_close(gradient(np.float32(masks * 1e-25)) * 1e-25, found)

    grown = masks + 1e-7 * (masks == 0)
    before, after = ((oracles.blend_float(images, m, 2) ** 2).sum() for m in (masks, grown))
    assert found[masks == 0].sum() == pytest.approx((after - before) / 1e-7, rel=1e-3)
    assert not gradient(np.zeros_like(found)).any()


@both_paths
def test_floats_promote(blend):
    blended = blend(jnp.ones((1, 1, 1, 4), jnp.bfloat16), np.ones((1, 1, 1), np.float32))
    assert blended.dtype == np.float32


@both_paths
def test_photographs_blend_as_in_opencv(blend):
    pytest.importorskip("cv2")
    paths = sorted(data_path("panorama").glob("*.jpg"))[:2]
    images = pixels.pack([np.asarray(Image.open(path).convert("RGBA")) for path in paths], "rgba")
    left = np.broadcast_to(np.arange(720) < 350, images.shape[1:])
    masks = np.uint8([left, ~left]) * 255
    ours = oracles.to_bytes(blend(images, masks, levels=5))[..., :3]
    assert np.abs(ours - opencv.prepare_blend(images, masks)().clip(0, 255)).mean() < 3


@needs_kernels
def test_video_frames_share_one_copy_of_the_masks():
    video = jax.vmap(functools.partial(pixels.blend, implementation="cuda"), (0, None))
    text = cuda_text(video, np.zeros((7, *SHAPE), np.uint32), HALVES)
    assert "7x2x32x32xui32" in text and "7x2x32x32xui8" not in text


@pytest.mark.parametrize(
    ("options", "exception", "pattern"),
    [
        (dict(levels=-1), ValueError, "blend: levels is -1"),
        (dict(wrap="yes"), TypeError, "blend: wrap is 'yes'"),
        (dict(masks=[HALVES[0], HALVES[1, 1:]]), ValueError, "blend: masks .* different shapes"),
    ],
)
def test_bad_options(options, exception, pattern):
    with pytest.raises(exception, match=pattern):
        pixels.blend(**dict(images=np.zeros(SHAPE, np.uint32), masks=HALVES) | options)
