"""Tiny captures for the NeRF and splat examples, and ways to run them."""

import importlib
import json
import os
import re
import subprocess
import sys
import tempfile
from unittest import mock

import numpy as np
import pytest
from PIL import Image

from jax_ext.examples._common import balls
from jax_ext.scenes import Cameras

SIZE = 16
_PROGRAMS = tempfile.TemporaryDirectory()  # compiled by one run, and reused by the next


def ring(count=16, size=SIZE):
    turns = 2.4 * np.arange(count)
    eyes = np.stack([np.cos(turns), np.sin(turns), 0.2 + np.arange(count) % 3 / 4], 1)
    eyes *= balls.DISTANCE / np.linalg.norm(eyes, axis=1, keepdims=True)
    return Cameras.look_at(eyes, focal=1.5 * size, size=(size, size))


def photographs(cameras, sky):
    """`[V, H, W, 4]` of the balls, on a transparent ground or under a coloured sky."""
    pixels = np.stack(np.meshgrid(*[np.arange(cameras.sizes[0, 0]) + 0.5] * 2), -1)
    origins, directions = map(
        np.asarray, cameras.rays(np.arange(len(cameras))[:, None, None], pixels)
    )
    rgba = balls.shade(origins, directions)
    if sky:
        behind = np.append(0.4 + 0.3 * directions, np.ones_like(rgba[..., :1]), -1)
        rgba = np.where(rgba[..., 3:] > 0, rgba, behind)
    return rgba


def write_capture(folder, sky=False):
    cameras, frames = ring(), []
    for view, image in enumerate(photographs(cameras, sky)):
        Image.fromarray(np.uint8(255 * image)).save(folder / f"{view}.png")
        pose = np.linalg.inv(cameras.viewmat[view]) * [1, -1, -1, 1]
        frames.append(dict(file_path=f"{view}.png", transform_matrix=pose.tolist()))
    (folder / "transforms.json").write_text(json.dumps(dict(fl_x=1.5 * SIZE, frames=frames)))
    return folder


def start(example, *args, devices=1, **settings):
    """The example in a process of its own, on the CPU."""
    settings |= dict(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES=str(devices))
    settings |= dict(JAX_COMPILATION_CACHE_DIR=_PROGRAMS.name)
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    command = [sys.executable, "-m", f"jax_ext.examples.{example}", *map(str, args)]
    return subprocess.Popen(command, env=os.environ | settings, **pipes)


def finish(*processes):
    """What each printed, once all have succeeded."""
    try:
        printed = [process.communicate(timeout=600) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0] * len(processes), printed
    return [out for out, _ in printed]


def refusal(example, *args):
    """The one line that the example ends with, in this process."""
    main = importlib.import_module(f"jax_ext.examples.{example}").main
    with (
        mock.patch.object(sys, "argv", [example, *map(str, args)]),
        pytest.raises(SystemExit) as end,
    ):
        main()
    assert re.fullmatch("error: .*", str(end.value))
    return str(end.value)


def psnr(printed):
    return float(re.fullmatch(r"test PSNR (\d+\.\d\d) dB", printed.splitlines()[-1])[1])
