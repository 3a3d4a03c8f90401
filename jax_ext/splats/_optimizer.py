"""The usual optimiser for Gaussians, and resetting an optimiser's state for reused slots."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ext.splats._gaussians import Gaussians


def means_rate(step: Any, steps: Any) -> Array:
    """The means' learning rate in a scene of radius 1. It falls a hundredfold over the run."""
    return 1.6e-4 * 0.01 ** (step / jnp.maximum(steps, 1))


def adam(steps: Any, *, scene_scale: float = 1.0, rate: float = 1.0, sh_every: Any = 1000) -> Any:
    """Adam with the learning rates of Kerbl et al. (2023), as an Optax transformation.

    Args:
      steps: the length of the run, over which the means' rate falls a hundredfold.
      scene_scale: about the radius of the cameras' positions. The means' rate is in proportion.
      rate: multiplies every learning rate.
      sh_every: each higher degree of the harmonics starts to learn after so many more steps.

    Returns:
      An `optax.GradientTransformation` whose parameters are a `Gaussians`.

    Raises:
      ImportError: if Optax is not installed.
    """
    import optax  # which only training needs

    moments = optax.scale_by_adam(eps=1e-15)

    def update(gradients: Gaussians, state: Any, params: Any = None) -> tuple[Gaussians, Any]:
        degrees = np.sqrt(np.arange(gradients.harmonics.shape[1])).astype(np.int32)[None, :, None]
        colors = jnp.where(state.count >= degrees * sh_every, np.where(degrees, 1 / 20, 1), 0)
        means = scene_scale * means_rate(state.count, steps)
        rates = Gaussians(means, 1e-3, 5e-3, 5e-2, 2.5e-3 * colors, 0.0)
        updates, state = moments.update(gradients, state)
        return jax.tree.map(lambda r, x: (-rate * r * x).astype(x.dtype), rates, updates), state

    return optax.GradientTransformation(moments.init, update)


def select(rows: Array, chosen: Any, others: Any) -> Array:
    """`jnp.where` along the first axis of `others`."""
    return jnp.where(jnp.expand_dims(rows, range(1, others.ndim)), chosen, others)


def forget(state: Any, rows: Array, field: str | None = None) -> Any:
    """An optimiser's state, with zeros in `rows` of every `Gaussians` in it, or of one field."""

    def zeroed(x: Any) -> Any:
        return select(rows, 0, x) if x.shape[:1] == rows.shape else x

    def reset(node: Any) -> Any:
        if not isinstance(node, Gaussians):
            return node
        names = [field] if field else vars(node)
        return node.replace(**{name: jax.tree.map(zeroed, getattr(node, name)) for name in names})

    is_gaussians = lambda node: isinstance(node, Gaussians)
    nodes = jax.tree.leaves(state, is_gaussians)
    if not any(map(is_gaussians, nodes)) and any(np.shape(x)[:1] == rows.shape for x in nodes):
        raise TypeError(
            "the optimiser's state has a row for each Gaussian but holds no Gaussians, so it "
            "cannot be mended; initialise the optimiser on a pytree that contains the Gaussians"
        )
    return jax.tree.map(reset, state, is_leaf=is_gaussians)
