"""Each part of the NeRF example's recipe does its job. With a GPU, these run on the kernels."""

import dataclasses
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

from jax_ext.examples._common import balls, capture, exposures, scores
from jax_ext.examples._common.checkpoints import Checkpoints
from jax_ext.examples._common.pictures import Frame
from jax_ext.examples.nerf import _config, _training
from jax_ext.examples.nerf._frames import Renderer
from jax_ext.examples.nerf._run import Run
from jax_ext.scenes import Scene, Views
from tests.examples.scene_runs import photographs, ring

CAMERAS = ring(24, 24)


def scene_of(images, cameras=CAMERAS, masks=None):
    views = Views.create(cameras, list(np.uint8(255 * images.clip(0, 1))), masks=masks)
    return Scene(views, views)


def train(scene, config, steps):
    run = Run(config, steps, 0, capture.Source(None, 1), capture.Stage.of(scene))
    trainer = _training.Trainer(run, scene)
    for _ in range(steps):
        jax.block_until_ready(trainer.advance())
    return Renderer(run, trainer.state)


@pytest.mark.thorough
def test_exposures_are_found_and_masked_pixels_are_ignored():
    clean, rng = photographs(CAMERAS, sky=True), np.random.default_rng(0)
    gains = np.exp(rng.uniform(-0.2, 0.1, len(CAMERAS)))
    images, masks = clean.copy(), np.ones(clean.shape[:3], bool)
    images[..., :3] *= gains[:, None, None, None]
    images[:, 10:14, :8, :3], masks[:, 10:14, :8] = (0, 1, 0), False  # a thumb in every photograph
    config = dataclasses.replace(_config.SMALL_PROPOSAL, rays=256)
    render = train(scene_of(images, masks=list(masks)), config, 300)
    found = np.asarray(exposures.log_gains(render.model["params"]["exposure"])).mean(1)
    assert np.corrcoef(found, np.log(gains))[0, 1] > 0.8
    errors = np.abs(render(CAMERAS[5], np.eye(24)[5]).color - gains[5] * clean[5, ..., :3])
    assert errors.mean() < 0.04 and errors[10:14, :8].mean() < 0.12


@pytest.mark.thorough
def test_refining_turns_a_wrong_camera_back():
    twists = np.zeros((len(CAMERAS), 6), np.float32)
    twists[3, 1] = 0.06  # two pixels
    scene = scene_of(photographs(CAMERAS, sky=False), jax.device_get(CAMERAS.moved(twists)))
    sizes = dict(rays=512, capacity=2**12, step_size=0.05, grid_resolution=16)
    config = dataclasses.replace(_config.SMALL, transparent=True, refine_poses=True, **sizes)
    refined = train(scene, config, 300).training_cameras()
    miss = lambda cameras: np.linalg.norm(cameras.project(3, np.zeros(3)) - 12)
    assert miss(refined) < miss(scene.train.cameras) / 3


def test_the_grid_is_used_only_where_the_cube_holds_everything():
    cut_out, outdoors = (scene_of(photographs(CAMERAS, sky)) for sky in (False, True))
    with_points = dataclasses.replace(cut_out, points=np.zeros((40, 3), np.float32))
    chosen = [_config.choose(scene)[0] for scene in (cut_out, outdoors, with_points)]
    expected = [("grid", True), ("proposal", False), ("proposal", True)]
    assert [(config.sampler, config.transparent) for config in chosen] == expected


def test_a_score_counts_only_the_pixels_that_a_mask_keeps():
    mask = np.arange(24 * 24).reshape(24, 24) < 200
    views = scene_of(np.full((1, 24, 24, 3), 0.2), CAMERAS[0], [mask]).test
    frame = Frame(np.where(mask[..., None], np.full(3, 0.3), 1), mask, mask)
    assert scores.score(frame, views, 0, np.ones(3)).psnr == pytest.approx(20, abs=1e-4)


def test_fog_is_warned_of():
    names = "a", "b", "c"
    assert scores.doubts(45, np.array([27, 26, np.nan]), names) == []
    assert "12.2 dB, far below the 31.0 dB" in scores.doubts(31, np.full(3, 12.2), names)[0]
    assert "c (15.0 dB)" in scores.doubts(30, np.array([28, 29, 15]), names)[0]


@pytest.mark.parametrize("sampler", ["grid", "proposal"])
def test_checkpoints_of_format_1_still_render_and_train(sampler, tmp_path):
    """These were written by the first version that had checkpoints. Never make them again."""
    shutil.unpack_archive(
        Path(__file__).with_name("checkpoints_format_1.tar.xz"), tmp_path, filter="data"
    )
    checkpoint = Checkpoints(tmp_path / sampler, "nerf").latest()
    run, scene = Run.of(checkpoint), balls.scene()
    state = run.restore(checkpoint)
    frame = Renderer(run, state)(scene.test.cameras[0])
    found = scores.score(frame, scene.test, 0, run.stage.backdrop).psnr
    assert found == pytest.approx(checkpoint.settings["first_test_psnr"], abs=0.05)
    assert _training.Trainer(run, scene, state).advance().error < 0.01
