"""All that is made of a trained scene: its scores, a picture, a film, a mesh and a point cloud."""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, Protocol

import jax
import numpy as np
from tqdm import tqdm

from jax_ext.examples._common import geometry, pictures, scores
from jax_ext.examples._common.capture import Stage
from jax_ext.examples._common.pictures import Frame
from jax_ext.scenes import Cameras, Scene

SHOWN = 4  # held-out views in the picture, and training views that are scored


class Render(Protocol):
    def __call__(self, camera: Cameras, exposure: np.ndarray | None = None) -> Frame:
        """One camera's frame. `exposure` `[V]` mixes those of the training views."""


class Sizes(NamedTuple):
    film_frames: int
    film_side: int  # the most pixels on a side
    mesh_views: int
    mesh_side: int
    mesh_resolution: int


FOR_GPU, FOR_CPU = Sizes(60, 400, 48, 512, 256), Sizes(24, 100, 16, 100, 96)


def _spread(count: int, most: int) -> np.ndarray:
    return np.linspace(0, count, min(count, most), endpoint=False).astype(int)


def _bar(items: Iterable, name: str) -> Iterable:
    return tqdm(items, name, unit="view", leave=False, disable=jax.process_index() > 0)


def _test(out: Path, render: Render, cameras: Cameras, stage: Stage, scene: Scene) -> np.ndarray:
    """Writes the picture, and gives the PSNR and SSIM of each held-out view."""
    views, found, rows = scene.test, [], {}
    for view in _bar(range(len(views)), "test"):
        camera = views.cameras[view]
        frame = render(camera, scores.neighbour_shares(cameras, camera))
        found.append(scores.score(frame, views, view, stage.backdrop))
        if view in _spread(len(views), SHOWN):
            truth = pictures.over(views.image(view), stage.backdrop)
            rows[view] = np.hstack([truth, frame.color, pictures.shaded_depth(frame)])
    if jax.process_index() == 0:
        pictures.save_rows(out / "test_views.png", list(rows.values()))
        print(f"wrote {out / 'test_views.png'}: truth, rendering and depth")
    return np.array(found)


def _training_psnr(render: Render, cameras: Cameras, stage: Stage, scene: Scene) -> float:
    cameras, found = cameras.resized(scene.train.cameras.sizes), []
    for view in _spread(len(cameras), SHOWN):
        frame = render(cameras[view], np.arange(len(cameras)) == view)
        found.append(scores.score(frame, scene.train, view, stage.backdrop).psnr)
    return float(np.nanmean(found))


def _film(out: Path, render: Render, cameras: Cameras, sizes: Sizes) -> None:
    path = pictures.at_most(cameras.path(sizes.film_frames), sizes.film_side)
    frames = [render(path[frame]).color for frame in _bar(range(len(path)), "film")]
    pictures.save_film(out / "orbit.gif", frames)
    print(f"wrote {out / 'orbit.gif'}: a film along the photographs' path")


def _export(out: Path, render: Render, cameras: Cameras, stage: Stage, sizes: Sizes) -> None:
    cameras = pictures.at_most(cameras[_spread(len(cameras), sizes.mesh_views)], sizes.mesh_side)
    frames = [render(cameras[view]) for view in _bar(range(len(cameras)), "mesh")]
    geometry.export(
        out,
        [frame.color for frame in frames],
        [np.where(frame.opacity > 0.5, frame.distance, np.nan) for frame in frames],
        cameras,
        lower=-1,
        upper=1,
        resolution=sizes.mesh_resolution,
        to_world=stage.to_world,
    )


def report(out: Path, render: Render, cameras: Cameras, stage: Stage, scene: Scene | None) -> None:
    """Writes the files, and prints the scores last. `cameras` are the training views' final ones.

    Every process scores the views, and only the first writes.
    """
    if jax.process_index() == 0:
        sizes = FOR_CPU if jax.default_backend() == "cpu" else FOR_GPU
        _film(out, render, cameras, sizes)
        _export(out, render, cameras, stage, sizes)
    if scene is None:
        return
    psnr, ssim = _test(out, render, cameras, stage, scene).T
    if jax.process_index() == 0:
        trained = _training_psnr(render, cameras, stage, scene)
        for doubt in scores.doubts(trained, psnr, scene.test.names):
            print(f"warning: {doubt}", file=sys.stderr, flush=True)
        print(f"training views {trained:.2f} dB; worst held-out view {np.nanmin(psnr):.2f} dB")
        if np.isfinite(ssim).any():
            print(f"test SSIM {np.nanmean(ssim):.3f}")
    print(f"test PSNR {np.nanmean(psnr):.2f} dB", flush=True)
