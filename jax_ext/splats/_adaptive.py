"""Adaptive density control, as in Kerbl et al. (2023): clone, split, prune and reset opacities."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ext._core import checks
from jax_ext._core.containers import container
from jax_ext.splats import _rotations
from jax_ext.splats._gaussians import Gaussians
from jax_ext.splats._optimizer import forget, select

SHRINK = 1.6  # of the two halves of a split


@container
class Statistics(NamedTuple):
    """What `densify` decides by, gathered over the steps since it last ran.

    Attributes:
      gradients: `[N]`, the sum of the lengths of each Gaussian's screen-space gradients, in units
        where the image spans -1 to 1.
      views: `[N]`, in how many views it was seen.
    """

    gradients: Array
    views: Array

    @classmethod
    def zeros(cls, capacity: int) -> "Statistics":
        return cls(jnp.zeros(capacity, np.float32), jnp.zeros(capacity, np.float32))

    def updated(self, d_offsets: Array, radii: Array, width: int, height: int) -> "Statistics":
        """Adds one step.

        Args:
          d_offsets: `[..., N, 2]`, the gradient of the `offsets` of `rasterize`. With leading axes
            of cameras, the loss must be their mean.
          radii: `[..., N, 2]`, from the same call.
          width: of the images.
          height: of the images.
        """
        op = "Statistics.updated"
        checks.shape(op, "radii", radii, [..., len(self.views), 2])
        checks.shape(op, "d_offsets", d_offsets, radii.shape, "like radii")
        cameras = tuple(range(radii.ndim - 2))
        lengths = jnp.hypot(d_offsets[..., 0] * (width / 2), d_offsets[..., 1] * (height / 2))
        total = lengths.sum(cameras, np.float32) * math.prod(radii.shape[:-2])
        seen = (radii[..., 0] > 0).sum(cameras, np.float32)
        return Statistics(self.gradients + total, self.views + seen)


def densify(
    key: Array,
    gaussians: Gaussians,
    optimizer_state: Any,
    statistics: Statistics,
    *,
    threshold: Any = 2e-4,
    split_scale: Any = 0.01,
    min_opacity: Any = 0.005,
    max_scale: Any = math.inf,
) -> tuple[Gaussians, Any, Array]:
    """Prunes Gaussians, and then clones or splits those with large screen-space gradients.

    Args:
      key: a JAX random key.
      gaussians: the scene.
      optimizer_state: any pytree. Every `Gaussians` in it gets zeros in the rows that change.
      statistics: start again from `Statistics.zeros` afterwards.
      threshold: the mean gradient above which a Gaussian becomes two.
      split_scale: one whose largest scale is above this is split, and a smaller one is cloned.
      min_opacity: one that is fainter is pruned.
      max_scale: one that is larger is pruned.

    Returns:
      The Gaussians, the optimiser's state, and `dropped`: how many found no free slot to grow
      into. Those with the largest gradients are served first.
    """
    checks.shape("densify", "statistics.views", statistics.views, [gaussians.capacity])
    largest, slots = gaussians.scales.max(-1), jnp.arange(gaussians.capacity)
    kept = gaussians.alive & (gaussians.opacities >= min_opacity) & (largest <= max_scale)
    need = statistics.gradients / statistics.views.clip(1)
    wanting = kept & (need > threshold)
    served = jnp.minimum(wanting.sum(), (~kept).sum())

    # The n-th free slot takes a copy of the n-th neediest Gaussian.
    neediest, turn = jnp.argsort(jnp.where(wanting, -need, jnp.inf)), jnp.cumsum(~kept) - 1
    born = ~kept & (turn < served)
    sources = jnp.where(born, neediest[turn], slots)
    split = jnp.zeros_like(kept).at[neediest].set(slots < served) & (largest > split_scale)
    g, split = jax.tree.map(lambda x: jnp.asarray(x)[sources], (gaussians, split))

    noise = jax.random.normal(key, g.means.shape, g.means.dtype)
    g = g.replace(
        means=select(split, g.means + _rotations.rotate(g.quats, noise * g.scales), g.means),
        log_scales=select(split, g.log_scales - math.log(SHRINK), g.log_scales),
        mask=(kept | born).astype(g.mask.dtype),
    )
    return g, forget(optimizer_state, split | ~kept), wanting.sum() - served


def reset_opacities(
    gaussians: Gaussians, optimizer_state: Any, *, opacity: float = 0.01
) -> tuple[Gaussians, Any]:
    """Lowers every opacity to at most `opacity`, and clears the optimiser's state for them."""
    logits = jnp.minimum(gaussians.logit_opacities, math.log(opacity / (1 - opacity)))
    state = forget(optimizer_state, jnp.ones(gaussians.capacity, bool), "logit_opacities")
    return gaussians.replace(logit_opacities=logits), state


@dataclasses.dataclass(frozen=True)
class Adaptive:
    """The schedule of adaptive density control. Call it after each update, inside `jit`.

    Attributes:
      scene_scale: about the radius of the cameras' positions; `split_scale` and `max_scale` are in
        its units.
      start: it densifies at each multiple of `every` after `start` and before `stop`.
      reset_every: it resets opacities at each multiple of this before `stop`. Gaussians are pruned
        for their size only after the first reset.

    The rest are as for `densify`.
    """

    scene_scale: float = 1.0
    start: int = 500
    stop: int = 15_000
    every: int = 100
    reset_every: int = 3000
    threshold: float = 2e-4
    split_scale: float = 0.01
    min_opacity: float = 0.005
    max_scale: float = 0.1

    def __call__(
        self,
        step: Any,
        key: Array,
        gaussians: Gaussians,
        optimizer_state: Any,
        statistics: Statistics,
    ) -> tuple[Gaussians, Any, Statistics]:
        """`step` counts the updates so far, from 1, and may be traced."""

        def grow(g: Gaussians, state: Any, statistics: Statistics) -> Any:
            limit = jnp.where(step > self.reset_every, self.max_scale * self.scene_scale, jnp.inf)
            g, state, _ = densify(
                key,
                g,
                state,
                statistics,
                threshold=self.threshold,
                split_scale=self.split_scale * self.scene_scale,
                min_opacity=self.min_opacity,
                max_scale=limit,
            )
            return g, state, Statistics.zeros(g.capacity)

        def reset(g: Gaussians, state: Any, statistics: Statistics) -> Any:
            return *reset_opacities(g, state, opacity=2 * self.min_opacity), statistics

        def at(every: int, after: int, change: Any, carried: Any) -> Any:
            due = (step > after) & (step < self.stop) & (step % every == 0)
            return jax.lax.cond(due, change, lambda *same: same, *carried)

        grown = at(self.every, self.start, grow, (gaussians, optimizer_state, statistics))
        return at(self.reset_every, 0, reset, grown)
