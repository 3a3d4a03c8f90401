"""The NeRF example's test score, picture and animation."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image
from tqdm import tqdm

from jax_ext.examples._views import Scene, Views, image_rays, orbit, over

SHOWN = 4  # test views in the picture

# From origins and directions to each ray's colour, opacity and depth, and whether it is complete.
Renderer = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]


def render_all(
    render: Renderer, batch: int, origins: np.ndarray, directions: np.ndarray
) -> np.ndarray:
    """`[R, 5]` for any number of rays. Those that overflow a batch go into the next."""
    results = np.zeros((len(origins), 5), np.float32)
    # Shuffled, every batch needs about as many samples.
    waiting = np.random.default_rng(0).permutation(len(origins))
    while len(waiting):
        taken = waiting[:batch]
        padding = ((0, batch - len(taken)), (0, 0))  # a zero direction takes no samples
        found, complete = render(
            np.pad(origins[taken], padding), np.pad(directions[taken], padding)
        )
        results[taken] = np.asarray(found)[: len(taken)]
        again = taken[~np.asarray(complete)[: len(taken)]]
        if len(again) == len(taken):
            raise RuntimeError("a single ray has more samples than a batch can hold")
        waiting = np.concatenate([again, waiting[batch:]])
    return results


def _photograph(
    render: Renderer, batch: int, pose: np.ndarray, lens: np.ndarray, size: np.ndarray
) -> np.ndarray:
    return render_all(render, batch, *image_rays(pose, lens, size)).reshape(*size, 5)


def _picture(values: np.ndarray) -> Image.Image:
    return Image.fromarray((255 * values.clip(0, 1)).round().astype(np.uint8))


def _shaded_depth(found: np.ndarray) -> np.ndarray:
    """Near is light, far is dark, and empty is black."""
    opacity = found[..., 3]
    depth = found[..., 4] / opacity.clip(1e-6)
    near, far = np.percentile(depth[opacity >= opacity.max() / 2], [1, 99])
    shade = 1 - 0.8 * ((depth - near) / max(far - near, 1e-6)).clip(0, 1)
    return np.stack([shade * opacity] * 3, -1)


def score(render: Renderer, batch: int, scene: Scene, quiet: bool) -> tuple[float, Image.Image]:
    """The mean PSNR of the test views, and a picture of a few: truth, rendering and depth."""
    views, scores, rows = scene.test, [], []
    shown = np.linspace(0, len(views.sizes), SHOWN, endpoint=False).astype(int)
    for view in tqdm(range(len(views.sizes)), "test", unit="view", disable=quiet):
        found = _photograph(render, batch, views.poses[view], views.lenses[view], views.sizes[view])
        truth = over(views.image(view), 1.0)
        scores.append(-10 * np.log10(np.mean((found[..., :3] - truth) ** 2) + 1e-10))
        if view in shown:
            rows.append(np.hstack([truth, found[..., :3], _shaded_depth(found)]))
    width = max(row.shape[1] for row in rows)
    rows = [np.pad(row, ((0, 0), (0, width - row.shape[1]), (0, 0))) for row in rows]
    return float(np.mean(scores)), _picture(np.vstack(rows))


def film(
    render: Renderer, batch: int, views: Views, frames: int, side: int, quiet: bool
) -> list[Image.Image]:
    """An orbit round the scene, at most `side` pixels high and wide."""
    scale = min(1, side / views.sizes[0].max())
    size = np.ceil(scale * views.sizes[0]).astype(int)
    lens = np.array([*scale * views.lenses[0, :2], *size[::-1] / 2, 0, 0, 0, 0, 0], np.float32)
    poses = tqdm(orbit(views, frames), "orbit", unit="frame", disable=quiet)
    return [_picture(_photograph(render, batch, pose, lens, size)[..., :3]) for pose in poses]


def save(folder: Path, picture: Image.Image, frames: list[Image.Image]) -> None:
    picture.save(folder / "test_views.png")
    milliseconds = 4000 // len(frames)
    frames[0].save(
        folder / "orbit.gif", save_all=True, append_images=frames[1:], duration=milliseconds, loop=0
    )
    print(f"wrote {folder / 'test_views.png'} (truth, rendering, depth) and {folder / 'orbit.gif'}")
