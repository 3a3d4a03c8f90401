"""After Kheradmand et al., "3D Gaussian Splatting as Markov Chain Monte Carlo" (2024)."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ext.splats import _rotations
from jax_ext.splats._gaussians import Gaussians
from jax_ext.splats._optimizer import forget, means_rate, select

MOST_OPACITY = 1 - 1e-6
_RADII = np.linspace(-6, 6, 49, dtype=np.float32)  # standard deviations, for the trapezoid rule


def _shared_out(opacities: Array, copies: Array) -> tuple[Array, Array]:
    """The opacity and the factor on scale with which so many copies look like the one Gaussian.

    They match its peak, and its integral along a line through the centre. The paper expands that
    integral into an alternating sum, which cancels in float32, so this integrates it directly.
    """
    each = -jnp.expm1(jnp.log1p(-opacities) / copies)
    bell = np.exp(-(_RADII[None] ** 2) / 2)
    together = -jnp.expm1(copies[:, None] * jnp.log1p(-each[:, None] * bell))
    return each, opacities * bell.sum() / together.sum(-1)


def relocate(
    key: Array,
    gaussians: Gaussians,
    optimizer_state: Any,
    *,
    min_opacity: Any = 0.005,
    growth: Any = 0.05,
) -> tuple[Gaussians, Any]:
    """Moves faint Gaussians onto others, chosen by opacity, and adds more in the same way.

    The copies of a Gaussian share out its opacity and shrink, so the image hardly changes.

    Args:
      key: a JAX random key.
      gaussians: the scene.
      optimizer_state: any pytree. Every `Gaussians` in it gets zeros in the rows that change.
      min_opacity: one that is no more opaque than this is moved.
      growth: the share by which the number of Gaussians grows, until no slot is free.
    """
    alive, slots = gaussians.alive, jnp.arange(gaussians.capacity)
    weights = jnp.where(gaussians.opacities > min_opacity, gaussians.opacities, 0)
    added = ~alive & (jnp.cumsum(~alive) <= jnp.ceil(growth * alive.sum(dtype=np.float32)))
    drawn = jax.random.choice(key, len(slots), slots.shape, p=weights)
    moving = (added | (alive & (weights == 0))) & (weights[drawn] > 0)
    sources = jnp.where(moving, drawn, slots)
    copies = jnp.bincount(sources, length=len(slots))[sources]

    g = jax.tree.map(lambda x: jnp.asarray(x)[sources], gaussians)
    opacities, factors = _shared_out(g.opacities.clip(max=MOST_OPACITY), copies.astype(np.float32))
    logits = jax.scipy.special.logit(opacities.clip(min_opacity, MOST_OPACITY))
    g = g.replace(
        logit_opacities=select(copies > 1, logits, g.logit_opacities),
        log_scales=select(copies > 1, g.log_scales + jnp.log(factors)[:, None], g.log_scales),
    )
    return g, forget(optimizer_state, copies > 1)


def perturb(key: Array, gaussians: Gaussians, amount: Any) -> Gaussians:
    """Moves each very faint Gaussian by `amount` times its covariance times normal noise."""
    g = gaussians
    noise = _rotations.rotate_back(g.quats, jax.random.normal(key, g.means.shape, g.means.dtype))
    gate = amount * jax.nn.sigmoid(100 * (0.005 - g.opacities))
    moved = g.means + gate[:, None] * _rotations.rotate(g.quats, noise * g.scales**2)
    return g.replace(means=select(g.alive, moved, g.means))


@dataclasses.dataclass(frozen=True)
class MCMC:
    """The schedule of MCMC densification. Call it after each update, inside `jit`.

    Attributes:
      steps: the length of the run. The noise falls as the means' learning rate does in `adam`.
      scene_scale: about the radius of the cameras' positions.
      start: it relocates at each multiple of `every` after `start`, for five sixths of the run.
      noise: multiplies the means' learning rate, for `perturb`.
      opacity_weight: of the mean opacity, in `penalty`.
      scale_weight: of the mean scale, likewise.

    The rest are as for `relocate`.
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

    def penalty(self, gaussians: Gaussians) -> Array:
        """Add this to the loss. It fades the Gaussians that explain nothing, so that they move."""
        sizes = jnp.where(gaussians.alive, gaussians.scales.mean(-1), 0) / self.scene_scale
        each = self.opacity_weight * gaussians.opacities + self.scale_weight * sizes
        return each.sum() / gaussians.alive.sum(dtype=each.dtype).clip(1)

    def __call__(
        self, step: Any, key: Array, gaussians: Gaussians, optimizer_state: Any
    ) -> tuple[Gaussians, Any]:
        """`step` counts the updates so far, from 1, and may be traced."""
        choice_key, noise_key = jax.random.split(key)
        due = (step > self.start) & (step < self.steps // 6 * 5) & (step % self.every == 0)
        options = dict(min_opacity=self.min_opacity, growth=self.growth)
        move = lambda g, state: relocate(choice_key, g, state, **options)
        gaussians, state = jax.lax.cond(due, move, lambda *same: same, gaussians, optimizer_state)
        amount = self.noise * means_rate(step, self.steps) / self.scene_scale
        return perturb(noise_key, gaussians, amount), state
