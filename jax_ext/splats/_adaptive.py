"""Adaptive density control, as in Kerbl et al. (2023): clone, split, prune and reset opacities."""

import dataclasses
import math
from typing import Annotated, Any, NamedTuple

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
    """The screen-space gradients that `densify` uses, summed over the steps since it last ran.

    Attributes:
      gradients: the sum of the norms of each Gaussian's screen-space gradients, in units
        where the image spans -1 to 1.
      views: the number of views in which each Gaussian was visible.
    """

    gradients: Annotated[Array, "slots"]
    views: Annotated[Array, "slots"]

    @classmethod
    def zeros(cls, capacity: int) -> "Statistics":
        """Empty statistics for `capacity` slots."""
        return cls(jnp.zeros(capacity, np.float32), jnp.zeros(capacity, np.float32))

    def updated(
        self,
        d_offsets: Annotated[Array, "*cameras slots 2"],
        radii: Annotated[Array, "*cameras slots 2"],
        width: int,
        height: int,
    ) -> "Statistics":
        """Adds the gradients of one training step.

        Args:
          d_offsets: the gradient of the `offsets` of `rasterize`. With leading axes
            of cameras, the loss must be their mean.
          radii: the `radii` from the same call.
          width: of the images.
          height: of the images.

        Returns:
          The new sums.

        Raises:
          ValueError: if a shape does not match the number of slots.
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
    key: Annotated[Array, ""],
    gaussians: Gaussians,
    optimizer_state: Any,
    statistics: Statistics,
    *,
    threshold: Any = 2e-4,
    split_scale: Any = 0.01,
    min_opacity: Any = 0.005,
    max_scale: Any = math.inf,
) -> tuple[Gaussians, Any, Annotated[Array, ""]]:
    """Prunes Gaussians, and then clones or splits those with large screen-space gradients.

    This is one round of the adaptive density control of Kerbl et al. (2023).

    Args:
      key: a JAX random key.
      gaussians: the scene.
      optimizer_state: any pytree. Every `Gaussians` in it gets zeros in the rows that change.
      statistics: the gradients since the last round. Start again from `Statistics.zeros` after it.
      threshold: the mean gradient above which a Gaussian becomes two.
      split_scale: such a Gaussian is split if its largest scale is above this, and else cloned.
      min_opacity: a Gaussian with a lower opacity is pruned.
      max_scale: a Gaussian whose largest scale is above this is pruned.

    Returns:
      The Gaussians, the optimiser's state, and `dropped`: how many found no free slot to grow
      into. Those with the largest gradients are served first.

    Raises:
      TypeError: if the optimiser's state has a row for each slot, but not inside a `Gaussians`.
      ValueError: if `statistics` is for another number of slots.
    """
    checks.shape("densify", "statistics.views", statistics.views, [gaussians.capacity])
    largest, slots = gaussians.scales.max(-1), jnp.arange(gaussians.capacity)
    kept = gaussians.alive & (gaussians.opacities >= min_opacity) & (largest <= max_scale)
    need = statistics.gradients / statistics.views.clip(1)
    wanting = kept & (need > threshold)
    served = jnp.minimum(wanting.sum(), (~kept).sum())

    # The n-th free slot takes a copy of the n-th Gaussian, in order of falling gradient.
    by_gradient, turn = jnp.argsort(jnp.where(wanting, -need, jnp.inf)), jnp.cumsum(~kept) - 1
    born = ~kept & (turn < served)
    sources = jnp.where(born, by_gradient[turn], slots)
    split = jnp.zeros_like(kept).at[by_gradient].set(slots < served) & (largest > split_scale)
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
    """Lowers every opacity to at most `opacity`, and clears the optimiser's state for them.

    Args:
      gaussians: the scene.
      optimizer_state: any pytree. Every `Gaussians` in it gets zeros for `logit_opacities`.
      opacity: the ceiling, between 0 and 1.

    Returns:
      The Gaussians and the optimiser's state.

    Raises:
      TypeError: if the optimiser's state has a row for each slot, but not inside a `Gaussians`.
    """
    logits = jnp.minimum(gaussians.logit_opacities, math.log(opacity / (1 - opacity)))
    state = forget(optimizer_state, jnp.ones(gaussians.capacity, bool), "logit_opacities")
    return gaussians.replace(logit_opacities=logits), state


@dataclasses.dataclass(frozen=True)
class Adaptive:
    """The schedule of adaptive density control, as in Kerbl et al. (2023).

    Call it after each update, inside `jit`. It runs `densify` and `reset_opacities` when due.

    Attributes:
      scene_scale: about the radius of the cameras' positions; `split_scale` and `max_scale` are in
        its units.
      start: densification begins after this step.
      stop: densification and opacity resets end before this step.
      every: the number of steps between rounds of densification.
      reset_every: the number of steps between opacity resets, which lower opacities to twice
        `min_opacity`. Gaussians are pruned for their size only after the first reset.
      threshold: the mean screen-space gradient above which a Gaussian becomes two.
      split_scale: such a Gaussian is split if its largest scale is above this, and else cloned.
      min_opacity: a Gaussian with a lower opacity is pruned.
      max_scale: a Gaussian whose largest scale is above this is pruned.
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
        key: Annotated[Array, ""],
        gaussians: Gaussians,
        optimizer_state: Any,
        statistics: Statistics,
    ) -> tuple[Gaussians, Any, Statistics]:
        """Densifies and resets opacities, if either is due at this step.

        Args:
          step: the number of updates so far, from 1. It may be traced.
          key: a JAX random key, which should differ at each step.
          gaussians: the scene after the update.
          optimizer_state: any pytree. Every `Gaussians` in it gets zeros in the rows that change.
          statistics: the sums so far, with this step included.

        Returns:
          The Gaussians, the optimiser's state, and the statistics, which restart after each round.
        """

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
