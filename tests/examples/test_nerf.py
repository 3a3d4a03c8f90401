"""The NeRF example from the command line."""

import functools
import re
import shutil
import socket
import time

import jax
import numpy as np
import pytest
import trimesh
from PIL import Image

from jax_ext import scenes
from jax_ext.examples._common import balls, capture, results
from jax_ext.examples._common.checkpoints import Checkpoints
from jax_ext.examples._common.pictures import over
from jax_ext.examples.nerf._run import Run
from tests.examples import scene_runs
from tests.examples.scene_runs import SIZE, finish, psnr, write_capture

STEPS = 60
start, refusal = (functools.partial(fn, "nerf") for fn in (scene_runs.start, scene_runs.refusal))


def saved_state(out):
    checkpoint = Checkpoints(out / "checkpoints", "nerf").latest()
    return Run.of(checkpoint).restore(checkpoint)


def test_a_run_on_two_devices_learns_and_writes_its_files(tmp_path):
    data = write_capture(tmp_path)
    common = ["--data", data, "--steps", STEPS, "--out"]
    (alone,) = finish(start(*common, tmp_path / "one", devices=2))
    assert "path: jnp fallback, on 2 x cpu" in alone and "a bounded scene" in alone
    assert re.search(r"on [\d,]+ rays a step", alone) and re.search(r"test SSIM 0\.[89]", alone)
    test = scenes.read(data).test
    blank = np.mean([(over(test.image(view), 1.0) - 1) ** 2 for view in range(2)])
    assert psnr(alone) > -10 * np.log10(blank) + 6
    with Image.open(tmp_path / "one/test_views.png") as picture:
        assert picture.size == (3 * SIZE, 2 * SIZE)
    with Image.open(tmp_path / "one/orbit.gif") as animation:
        assert animation.n_frames == results.FOR_CPU.film_frames
    for name in ("mesh.ply", "points.ply"):  # in the file's coordinates, where the balls are
        offsets = trimesh.load(tmp_path / "one" / name).vertices[:, None] - balls.BALLS[:, :3]
        assert np.median(np.abs(np.linalg.norm(offsets, axis=2) - balls.BALLS[:, 3]).min(1)) < 0.08


@pytest.mark.thorough
def test_two_processes_learn_what_one_does(tmp_path):
    common = ["--data", write_capture(tmp_path), "--steps", STEPS, "--out"]
    (alone,) = finish(start(*common, tmp_path / "one", devices=2))
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    team = [*common, tmp_path / "two", "--coordinator", address, "--processes", 2, "--process-id"]
    printed = finish(*(start(*team, i, JAX_COORDINATOR_BIND_ADDRESS=address) for i in range(2)))
    assert "on 2 x cpu" in printed[0]
    assert psnr(printed[0]) == psnr(printed[1]) == pytest.approx(psnr(alone), abs=0.05)


def test_a_killed_run_resumes_to_the_same_bits_and_renders_without_its_photographs(tmp_path):
    (data := tmp_path / "my data").mkdir()
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    common = ["--data", write_capture(data, sky=True), "--steps", STEPS, "--refine-poses", "--out"]
    (unbroken,) = finish(start(*common, whole))
    assert "an unbounded scene" in unbroken

    process, store = (
        start(*common, broken, "--save-every", 0),
        Checkpoints(broken / "checkpoints", ""),
    )
    while max(store.steps(), default=0) < 5 and process.poll() is None:
        time.sleep(0.01)
    process.kill()
    process.communicate()
    assert 5 <= saved_state(broken)["step"] < STEPS
    (resumed,) = finish(start("--resume", "--out", broken))
    assert psnr(resumed) == psnr(unbroken)
    jax.tree.map(np.testing.assert_array_equal, saved_state(broken), saved_state(whole))

    assert "already past --steps 3" in refusal("--resume", "--out", whole, "--steps", 3)
    assert "trained with --seed 0" in refusal("--resume", "--out", whole, "--seed", 3)
    shutil.copytree(data, tmp_path / "other")
    (tmp_path / "other/3.png").unlink()
    assert "other cameras" in refusal("--resume", "--out", whole, "--data", tmp_path / "other")

    shutil.rmtree(data)
    (broken / "orbit.gif").unlink()
    (rendered,) = finish(start("--render", "--out", broken))
    assert "is gone, so no view is scored" in rendered and "trained" not in rendered
    assert (broken / "orbit.gif").read_bytes() == (whole / "orbit.gif").read_bytes()


def test_bad_input_ends_the_program_with_one_line(tmp_path, monkeypatch):
    out = ["--out", tmp_path / "out"]
    assert "holds no checkpoint" in refusal("--resume", *out)
    (data := tmp_path / "data").mkdir()
    (data / "transforms.json").write_text('{"frames": [')
    assert "transforms.json: is not valid JSON" in refusal("--data", data, *out)
    monkeypatch.setattr(capture, "_memory_bytes", lambda: 10_000)
    assert "--downscale 2" in refusal("--data", write_capture(data), *out)


def test_photographs_that_cannot_be_placed(tmp_path):
    pytest.importorskip("pycolmap")
    (data := tmp_path / "data").mkdir()
    for name in "abc":
        Image.new("RGB", (64, 48), "grey").save(data / f"{name}.jpg")
    assert "only 0 of 3 photographs" in refusal("--data", data, "--out", tmp_path / "out")
