"""The splat example."""

import functools
import json
import re
import shutil
import time
from pathlib import Path

import numpy as np
import pytest

from jax_ext import scenes, splats
from jax_ext.examples._common import balls, scores
from jax_ext.examples._common.capture import Source, Stage
from jax_ext.examples._common.checkpoints import Checkpoints
from jax_ext.examples._common.pictures import over
from jax_ext.examples.splat import _config, _pinholes
from jax_ext.examples.splat._frames import Painter, Renderer
from jax_ext.examples.splat._run import Run
from jax_ext.examples.splat._training import Trainer
from tests.examples import scene_runs
from tests.examples.scene_runs import finish, photographs, psnr, ring, write_capture
from tests.splats import oracles
from tests.splats.scenes import trainable
from tests.support import assert_close

start, refusal = (functools.partial(fn, "splat") for fn in (scene_runs.start, scene_runs.refusal))


def test_a_killed_run_on_two_devices_resumes_learns_and_writes_a_ply(tmp_path):
    data, out = write_capture(tmp_path), tmp_path / "out"
    options = ["--data", data, "--steps", 150, "--gaussians", 256, "--refine-poses"]
    process = start(*options, "--out", out, "--save-every", 0, devices=2)
    store = Checkpoints(out / "checkpoints", "splat")
    while max(store.steps(), default=0) < 3 and process.poll() is None:
        time.sleep(0.01)
    process.kill()
    process.communicate()
    (printed,) = finish(start("--resume", "--out", out, devices=2))
    assert re.search(r"at step \d\d? of 150\npath: jnp fallback, on 2 x cpu", printed)

    test = scenes.read(data).test
    blank = np.mean([(over(test.image(view), 1.0) - 1) ** 2 for view in range(2)])
    assert psnr(printed) > -10 * np.log10(blank) + 6
    g = splats.read_ply(out / "splats.ply")  # in the file's coordinates, where the balls are
    outside = np.linalg.norm(g.means[:, None] - balls.BALLS[:, :3], axis=2) - balls.BALLS[:, 3]
    assert np.median(outside.min(1)[np.asarray(g.opacities) > 0.3]) < 0.05


def test_the_trainer_grows_its_capacity_and_densifies(capsys):
    scene = balls.scene(size=96, train=4, test=1)
    config = _config.Config(gaussians=8, strategy="adaptive", sh_degree=0, transparent=True)
    trainer = Trainer(Run(config, 100, 0, Source(None, 1), Stage.of(scene)), scene)
    first, alive = trainer.capacity, trainer.advance().gaussians
    assert trainer.capacity > first and "growing the capacity" in capsys.readouterr().err
    assert [trainer.advance().gaussians for _ in range(40)][-1] > alive


def test_a_checkpoint_of_format_1_still_renders_and_trains(tmp_path):
    """It was written by the first version that had splats. Never make it again."""
    archive = Path(__file__).with_name("splat_checkpoint_format_1.tar.xz")
    shutil.unpack_archive(archive, tmp_path, filter="data")
    checkpoint = Checkpoints(tmp_path / "checkpoints", "splat").latest()
    run, scene = Run.of(checkpoint), balls.scene(size=32, train=8, test=1)
    state = run.restore(checkpoint)
    frame = Renderer(run, state)(scene.test.cameras[0])
    found = scores.score(frame, scene.test, 0, run.stage.backdrop).psnr
    assert found == pytest.approx(checkpoint.settings["first_test_psnr"], abs=0.05)
    assert Trainer(run, scene, state).advance().gaussians > 0


def test_a_frame_of_any_size_gets_all_the_room_that_it_needs():
    g, _ = trainable(np.random.default_rng(0), 4, degree=0)
    g = g.replace(means=g.means / 10, log_scales=0 * g.log_scales)
    camera = scenes.Cameras.look_at([[4.0, 0, 0]], focal=40, size=(35, 50))
    frame = Painter(g, np.ones(3))(camera)
    view = camera.viewmat[0], camera.K[0], 50, 35
    wanted = oracles.rasterize(*g.activated(), *view, sh_degree=0, background=1)[0]
    assert_close(frame.color, wanted.clip(0, 1), 1e-3)


def test_photographs_are_undistorted():
    pinholes = ring(2, 48)
    lens = dict(model="opencv", distortion=[0.5, 0, 0.01, 0])
    lenses = scenes.Cameras.create(pinholes.viewmat, pinholes.K, pinholes.sizes, **lens)
    views = scenes.Views.create(lenses, list(np.uint8(255 * photographs(lenses, sky=True))))
    found = _pinholes.undistorted(scenes.Scene(views, views), Source(None, 1)).train
    wanted, mask = photographs(pinholes, sky=True)[1], found.mask(1)
    assert found.cameras.models == ("pinhole",) and mask[24, 24] and not mask[0, 0]
    error = lambda image: np.median(np.abs(image - wanted).sum(-1)[mask])
    assert error(found.image(1)) < 0.01 and error(found.image(1)) < error(views.image(1))


def test_bad_input_ends_the_program_with_one_line(tmp_path):
    path = write_capture(tmp_path) / "transforms.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | dict(camera_model="EQUIRECTANGULAR")))
    assert "equirectangular cameras" in refusal("--data", tmp_path, "--out", tmp_path / "out")
    assert "not a PLY file" in refusal("--view", path, "--port", 0)
