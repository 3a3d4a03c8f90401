"""After Kheradmand et al., "3D Gaussian Splatting as Markov Chain Monte Carlo" (2024)."""

import dataclasses
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ext.splats import _rotations
from jax_ext.splats._gaussians import Gaussians
from jax_ext.splats._optimizer import forget, means_rate, select

MOST_OPACITY = 1 - 1e-6
_RADII = np.linspace(-6, 6, 49, dtype=np.float32)  # standard deviations, for the trapezoid rule


def _split_evenly(opacities: Array, copies: Array) -> tuple[Array, Array]:
    """The opacity and the factor on scale with which so many copies look like the one Gaussian.

    They match its peak, and its integral along a line through the centre. The paper expands that
    integral into an alternating sum, which cancels in float32, so this integrates it directly.
    """
    each = -jnp.expm1(jnp.log1p(-opacities) / copies)
    bell = np.exp(-(_RADII[None] ** 2) / 2)
    together = -jnp.expm1(copies[:, None] * jnp.log1p(-each[:, None] * bell))
    return each, opacities * bell.sum() / together.sum(-1)


def relocate(
    key: Annotated[Array, ""],
    gaussians: Gaussians,
    optimizer_state: Any,
    *,
    min_opacity: Any = 0.005,
    growth: Any = 0.05,
) -> tuple[Gaussians, Any]:
    """Moves faint Gaussians onto others, chosen by opacity, and adds more in the same way.

    This is the relocation of Kheradmand et al. (2024). The copies of a Gaussian divide its opacity
    and shrink, so the image hardly changes.

    Args:
      key: a JAX random key.
      gaussians: the scene.
      optimizer_state: any pytree. Every `Gaussians` in it gets zeros in the rows that change.
      min_opacity: a Gaussian with at most this opacity is moved.
      growth: the fraction by which the number of Gaussians grows, until no slot is free.

    Returns:
      The Gaussians and the optimiser's state.

    Raises:
      TypeError: if the optimiser's state has a row for each slot, but not inside a `Gaussians`.
    """
    alive, slots = gaussians.alive, jnp.arange(gaussians.capacity)
    weights = jnp.where(gaussians.opacities > min_opacity, gaussians.opacities, 0)
    added = ~alive & (jnp.cumsum(~alive) <= jnp.ceil(growth * alive.sum(dtype=np.float32)))
    drawn = jax.random.choice(key, len(slots), slots.shape, p=weights)
    moving = (added | (alive & (weights == 0))) & (weights[drawn] > 0)
    sources = jnp.where(moving, drawn, slots)
    copies = jnp.bincount(sources, length=len(slots))[sources]

    g = jax.tree.map(lambda x: jnp.asarray(x)[sources], gaussians)
    opacities, factors = _split_evenly(
        g.opacities.clip(max=MOST_OPACITY), copies.astype(np.float32)
    )
    logits = jax.scipy.special.logit(opacities.clip(min_opacity, MOST_OPACITY))
    g = g.replace(
        logit_opacities=select(copies > 1, logits, g.logit_opacities),
        log_scales=select(copies > 1, g.log_scales + jnp.log(factors)[:, None], g.log_scales),
    )
    return g, forget(optimizer_state, copies > 1)


def perturb(key: Annotated[Array, ""], gaussians: Gaussians, amount: Any) -> Gaussians:
    """Adds the position noise of Kheradmand et al. (2024), which lets faint Gaussians explore.

    Each mean moves by `amount * sigmoid(100 * (0.005 - opacity))` times its covariance times
    standard normal noise, so opaque Gaussians stay where they are.

    Args:
      key: a JAX random key.
      gaussians: the scene.
      amount: the strength of the noise. It may be traced.

    Returns:
      The Gaussians with their new means.
    """
    g = gaussians
    noise = _rotations.rotate_back(g.quats, jax.random.normal(key, g.means.shape, g.means.dtype))
    gate = amount * jax.nn.sigmoid(100 * (0.005 - g.opacities))
    moved = g.means + gate[:, None] * _rotations.rotate(g.quats, noise * g.scales**2)
    return g.replace(means=select(g.alive, moved, g.means))


@dataclasses.dataclass(frozen=True)
class MCMC:
    """The schedule of MCMC densification, as in Kheradmand et al. (2024).

    Call it after each update, inside `jit`, and add its `penalty` to the loss.

    Attributes:
      steps: the length of the run. The noise falls as the means' learning rate does in `adam`.
      scene_scale: about the radius of the cameras' positions.
      start: relocation begins after this step, and ends five sixths of the way through the run.
      every: the number of steps between relocations.
      growth: the fraction by which each relocation adds Gaussians, until no slot is free.
      min_opacity: a Gaussian with at most this opacity is relocated.
      noise: the `amount` of `perturb` is this times the means' learning rate in a scene of radius
        1, divided by `scene_scale`.
      opacity_weight: the weight of the mean opacity in `penalty`.
      scale_weight: the weight in `penalty` of the mean scale, in units of `scene_scale`.
    """

    steps: Any
    scene_scale: float = 1.0
    start: int = 500
    every: int = 100
    growth: float = 0.05
    min_opacity: float = 0.005
    noise: float = 5e5
    opacity_weight: float = 0.01
    scale_weight: float = 0.01

    def penalty(self, gaussians: Gaussians) -> Annotated[Array, ""]:
        """The regulariser to add to the loss. It fades unneeded Gaussians, which then relocate."""
        sizes = jnp.where(gaussians.alive, gaussians.scales.mean(-1), 0) / self.scene_scale
        each = self.opacity_weight * gaussians.opacities + self.scale_weight * sizes
        return each.sum() / gaussians.alive.sum(dtype=each.dtype).clip(1)

    def __call__(
        self, step: Any, key: Annotated[Array, ""], gaussians: Gaussians, optimizer_state: Any
    ) -> tuple[Gaussians, Any]:
        """Relocates Gaussians if that is due at this step, and then perturbs them.

        Args:
          step: the number of updates so far, from 1. It may be traced.
          key: a JAX random key, which should differ at each step.
          gaussians: the scene after the update.
          optimizer_state: any pytree. Every `Gaussians` in it gets zeros in the rows that change.

        Returns:
          The Gaussians and the optimiser's state.
        """
        choice_key, noise_key = jax.random.split(key)
        due = (step > self.start) & (step < self.steps // 6 * 5) & (step % self.every == 0)
        options = dict(min_opacity=self.min_opacity, growth=self.growth)
        move = lambda g, state: relocate(choice_key, g, state, **options)
        gaussians, state = jax.lax.cond(due, move, lambda *same: same, gaussians, optimizer_state)
        amount = self.noise * means_rate(step, self.steps) / self.scene_scale
        return perturb(noise_key, gaussians, amount), state
