"""The NeRF example from the command line, in one process and in two."""

import json
import os
import re
import socket
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from jax_ext.examples import nerf
from jax_ext.examples._nerf_report import render_all
from jax_ext.examples._views import built_in_scene, over

SCENE_SIZE = 16


@pytest.fixture(scope="module")
def scene():
    return built_in_scene(SCENE_SIZE, train=16, test=2)


@pytest.fixture
def folder(scene, tmp_path):
    for split, views in dict(train=scene.train, test=scene.test).items():
        frames = []
        for view, pose in enumerate(views.poses):
            Image.fromarray(np.uint8(255 * views.image(view))).save(tmp_path / f"{split}{view}.png")
            frames.append(dict(file_path=f"{split}{view}", transform_matrix=pose.tolist()))
        keys = dict(fl_x=float(views.lenses[0, 0]), frames=frames)
        (tmp_path / f"transforms_{split}.json").write_text(json.dumps(keys))
    return tmp_path


def run_together(commands, devices, **settings):
    """Runs the example once for each list of arguments, on the CPU. Returns what each printed."""
    settings |= dict(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES=str(devices))
    options = dict(env=os.environ | settings, text=True, stdout=subprocess.PIPE)
    example = [sys.executable, "-m", "jax_ext.examples.nerf"]
    processes = [subprocess.Popen([*example, *map(str, args)], **options) for args in commands]
    try:
        printed = [process.communicate(timeout=600)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0] * len(processes)
    return printed


def psnr(printed):
    return float(re.fullmatch(r"test PSNR (\d+\.\d\d) dB", printed.splitlines()[-1])[1])


def test_two_processes_learn_what_one_does(scene, folder):
    common = ["--data", folder, "--steps", 40, "--out"]
    (alone,) = run_together([[*common, folder / "one"]], devices=2)
    assert "path: jnp fallback, on 2 x cpu" in alone
    blank = np.mean([(over(scene.test.image(view), 1.0) - 1) ** 2 for view in range(2)])
    assert psnr(alone) > -10 * np.log10(blank) + 6
    with Image.open(folder / "one/test_views.png") as picture:
        assert picture.size == (3 * SCENE_SIZE, 2 * SCENE_SIZE)
    with Image.open(folder / "one/orbit.gif") as animation:
        assert animation.n_frames == nerf.SMALL.orbit[0]

    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    team = [*common, folder / "two", "--coordinator", address, "--processes", 2, "--process-id"]
    printed = run_together([[*team, 0], [*team, 1]], 1, JAX_COORDINATOR_BIND_ADDRESS=address)
    assert "on 2 x cpu" in printed[0]
    assert psnr(printed[0]) == psnr(printed[1]) == pytest.approx(psnr(alone), abs=0.05)


def test_a_bad_file_ends_the_program_with_one_line(tmp_path, monkeypatch):
    (tmp_path / "transforms.json").write_text('{"frames": [')
    monkeypatch.setattr(sys, "argv", ["nerf", "--data", str(tmp_path)])
    with pytest.raises(SystemExit, match=r"^error: .*transforms\.json: is not valid JSON: .*$"):
        nerf.main()


def test_contraction_keeps_far_points_apart():
    found = nerf.contract(np.outer([-8, 0, 1, 2, 8], [1, 0.5, 0]))
    np.testing.assert_allclose(found, np.outer([-15, 0, 8, 12, 15], [1, 0.5, 0]) / 16)


def test_rays_that_overflow_a_batch_are_rendered_later():
    def render(origins, directions):
        complete = np.arange(len(origins)) < 3
        return np.where(complete[:, None], origins[:, :1], -1) * np.ones(5), complete

    origins = np.arange(33.0).reshape(11, 3)
    np.testing.assert_array_equal(render_all(render, 4, origins, origins)[:, 0], origins[:, 0])
