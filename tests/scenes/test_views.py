"""Photographs in memory, and the rays that are drawn from them."""

import dataclasses
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jax_ext import scenes
from jax_ext.scenes import Cameras, Views
from tests.scenes.captures import POSES, K, viewmats, write_colmap, write_json

SIZES = [(8, 12), (3, 5), (6, 2), (1, 1)]
CAMERAS = Cameras.create(viewmats(POSES), K, SIZES, distortion=[0.1])
# Each pixel holds its own view, row and column.
IMAGES = [np.uint8(np.dstack([np.full(s, i), *np.indices(s)])) for i, s in enumerate(SIZES)]
KEY = jax.random.key(0)


def drawn(batch):
    return np.round(255 * np.asarray(batch.colors[:, :3])).astype(int)


def test_each_ray_goes_through_the_pixel_whose_colour_it_has():
    views = Views.create(CAMERAS, IMAGES)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        batch = jax.jit(lambda views: views.draw(KEY, 4000))(jax.device_put(views))
    assert batch._fields == ("origins", "directions", "colors", "view")
    np.testing.assert_array_equal(drawn(batch)[:, 0], batch.view)
    pixels = CAMERAS.project(batch.view, batch.origins + batch.directions)
    np.testing.assert_allclose(pixels, drawn(batch)[:, :0:-1] + 0.5, atol=1e-3)
    assert (batch.colors[:, 3] == 1).all() and np.abs(np.bincount(batch.view) - 1000).max() < 120
    assert views.pixels.dtype == np.uint8 and views.mask(0) is None and len(views) == 4
    np.testing.assert_allclose(views.image(-2)[..., :3], IMAGES[2] / 255, rtol=1e-6)


@settings(max_examples=4)
@given(st.integers(0, 1000), st.sampled_from([0.1, 0.5, 0.95]))
def test_exactly_the_pixels_that_masks_keep_are_drawn(seed, share):
    rng = np.random.default_rng(seed)
    masks = [rng.random(SIZES[0]) < share, None, rng.random(SIZES[2]) < share, np.zeros((1, 1))]
    views = Views.create(CAMERAS, IMAGES, masks=masks)
    masks[1] = np.ones(SIZES[1], bool)
    kept = {(i, *pixel) for i, mask in enumerate(masks) for pixel in np.argwhere(mask).tolist()}
    assert set(map(tuple, drawn(views.draw(KEY, 6000)).tolist())) == kept
    for i, mask in enumerate(masks):
        np.testing.assert_array_equal(views.mask(i), mask)


def test_drawn_rays_have_a_gradient_in_the_poses():
    views = Views.create(CAMERAS, IMAGES)

    def height(twists):
        moved = dataclasses.replace(views, cameras=views.cameras.moved(twists))
        return moved.draw(KEY, 100).origins[:, 2].sum()

    expected = np.bincount(views.draw(KEY, 100).view)[:, None] * CAMERAS.viewmat[:, :3, 2]
    gradient = jax.grad(height)(np.zeros((4, 6), np.float32))
    np.testing.assert_allclose(gradient, np.hstack([0 * expected, expected]), atol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(images=IMAGES[:3]), "4 cameras but 3 images"),
        (dict(images=IMAGES[::-1]), r"image 0 must be uint8 of shape \(8, 12\)"),
        (dict(images=[x / 255 for x in IMAGES]), "not float64"),
        (dict(images=IMAGES, masks=[np.ones((2, 2))] * 4), "mask 0 must be"),
        (dict(images=IMAGES, masks=[np.zeros(size) for size in SIZES]), "no pixel to draw"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        Views.create(CAMERAS, **options).draw(KEY, 1)


def test_importing_needs_no_extra():
    code = (
        "import sys, jax_ext.scenes\n"
        "assert not {'PIL', 'pycolmap', 'trimesh', 'tqdm'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[2])


def test_a_missing_package_names_the_extra(tmp_path, monkeypatch):
    colmap, plain = write_colmap(tmp_path / "a", "bin"), write_json(tmp_path / "b")
    monkeypatch.setitem(sys.modules, "pycolmap", None)
    assert len(scenes.read(plain).train) == 3
    with pytest.raises(ImportError, match=r'needs pycolmap.*pip install "\.\[scenes\]"'):
        scenes.read(colmap)
