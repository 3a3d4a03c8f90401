"""Where the Gaussians start: at the sparse points, and along the photographs' rays."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ext import rays
from jax_ext.examples.splat import _hollows
from jax_ext.examples.splat._run import Run
from jax_ext.scenes import Cameras, Scene

FIRST_SHARE = 0.5  # of the slots, filled at the start
FARTHEST = 30.0
HULL_STEPS, HULL_VIEWS = 64, 24
DEPTHS = 8  # tried for each ray, in case some are in a hollow


@jax.jit
def _first_in_hull(candidates: Array, cameras: Cameras, clear: Array) -> Array:
    """The first of each ray's `[R, S, 3]` points that no view shows as `clear`, or else NaN."""

    def carve(view: Array, inside: Array) -> Array:
        x, y = jnp.unstack(jnp.nan_to_num(cameras.project(view, candidates), nan=-1), axis=-1)
        at = clear[view].at[jnp.floor(y).astype(int), jnp.floor(x).astype(int)]
        return inside & ~at.get(mode="fill", fill_value=False, wrap_negative_indices=False)

    inside = jax.lax.fori_loop(0, len(clear), carve, jnp.ones(candidates.shape[:2], bool))
    first = candidates[jnp.arange(len(inside)), inside.argmax(1)]
    return jnp.where(inside.any(1)[:, None], first, jnp.nan)


@jax.jit
def _first_outside(candidates: Array, hollows: Array) -> Array:
    """The first of each ray's `[R, S, 3]` points that is in no hollow, or else the least so."""
    best = _hollows.emptiness(hollows, candidates).argmin(1)
    return candidates[jnp.arange(len(candidates)), best]


def _along_rays(
    run: Run, scene: Scene, near: np.ndarray, hollows: np.ndarray, clear: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Up to `count` points, each with the colour of the pixel whose ray it lies on."""
    pixel_key, depth_key = jax.random.split(jax.random.key(run.seed))
    tries = min(int(count / max(1 - clear.mean(), 0.05)), 2**22)
    drawn = jax.device_get(scene.train.draw(pixel_key, tries))
    solid = np.argsort(drawn.colors[:, 3] <= 0.5, stable=True)[:count]
    drawn = jax.tree.map(lambda x: x[solid], drawn)
    shape = len(solid), DEPTHS if scene.unbounded and not run.config.transparent else 1
    share, usable = jax.random.uniform(depth_key, shape), drawn.colors[:, 3] > 0.5
    if run.config.transparent:
        share = (share + np.arange(HULL_STEPS, dtype=np.float32)) / HULL_STEPS
    if scene.unbounded:  # evenly in disparity
        ts = 1 / ((1 - share) / (2 * near[drawn.view, None]) + share / FARTHEST)
    else:
        enter, leave, hit = rays.intersect_box(drawn.origins, drawn.directions, -1.0, 1.0)
        ts, usable = enter[:, None] + share * (leave - enter)[:, None], usable & hit
    points = drawn.origins[:, None] + ts[..., None] * drawn.directions[:, None]
    if run.config.transparent:  # the silhouettes give the visual hull
        views = np.arange(0, len(clear), -(-len(clear) // HULL_VIEWS))
        points = _first_in_hull(points, scene.train.cameras[views], clear[views])
    else:
        points = _first_outside(points, hollows)
    return np.where(usable[:, None], points, np.nan), drawn.colors[:, :3]


def first_points(
    run: Run, scene: Scene, near: np.ndarray, hollows: np.ndarray, clear: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Positions and colours. `clear` `[V, H, W]` marks the pixels that show nothing."""
    count = max(1, int(FIRST_SHARE * run.config.gaussians))
    known = np.random.default_rng(0).permutation(len(scene.points))[: 3 * count // 4]
    total = min(count, 2 * len(known)) if len(known) > count // 8 else count
    points, colors = _along_rays(run, scene, near, hollows, clear, total - len(known))
    return np.r_[scene.points[known], points], np.r_[scene.point_colors[known], colors]
