"""The two ways to spend a batch's samples where they matter: an occupancy grid, or proposals."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jax_ext import rays
from jax_ext.examples.nerf import _field
from jax_ext.examples.nerf._config import Config
from jax_ext.examples.nerf._field import Params

FAR = 1e3
PADDING = 0.1  # of a proposal's weights, which sum to at most 1
MIN_TRANSMITTANCE = 1e-4


class Rays(NamedTuple):
    origins: Array  # [R, 3]
    directions: Array  # [R, 3], of unit length
    near: Array  # [R]


class Found(NamedTuple):
    """What each ray meets, before the background."""

    color: Array
    opacity: Array
    distance: Array
    penalty: Array  # the losses that need no photograph
    complete: Array  # false for a ray that did not fit


def by_grid(
    config: Config, params: Params, grid: rays.OccupancyGrid, batch: Rays, key: Array
) -> Found:
    """Even steps through the occupied cells, for as many of one device's rays as fit."""
    samples = rays.march(
        batch.origins,
        batch.directions,
        grid,
        step_size=config.step_size,
        capacity=config.capacity // jax.lax.axis_size("devices"),
        key=key,
        differentiable=config.refine_poses,
        on_overflow="ignore",
    )
    sigmas, colors = _field.radiance(config, params, samples.positions, samples.directions)
    along = samples.deltas, samples.ts, samples.packing
    out = rays.render(sigmas, colors, *along, min_transmittance=MIN_TRANSMITTANCE)
    distance = out.depth / out.opacity.clip(1e-6)
    return Found(
        out.color, out.opacity, distance, config.distortion * out.distortion, samples.complete
    )


class _Spacing:
    """A coordinate u along rays, with `du = dt / (1 + r**2)` at a distance r from the centre.

    Even steps in u are about even in the contracted space, wherever the camera stands. Densities
    are per unit of u, so that fog far from the subject is no cheaper than a surface.
    """

    def __init__(self, batch: Rays):
        origins, directions, _ = jax.lax.stop_gradient(batch)
        self.closest = -(origins * directions).sum(-1, keepdims=True)
        miss = origins + self.closest * directions
        self.scale = jnp.sqrt(1 + (miss * miss).sum(-1, keepdims=True))

    def u(self, t: Any) -> Array:
        return jnp.arctan((t - self.closest) / self.scale) / self.scale

    def t(self, u: Array) -> Array:
        return self.closest + self.scale * jnp.tan(u * self.scale)


def by_proposal(config: Config, params: Params, batch: Rays, key: Array | None = None) -> Found:
    """Mip-NeRF 360's sampling: each proposal field places the samples of the next field."""
    spacing, rounds = _Spacing(batch), []
    keys = (
        [None] * len(config.samples) if key is None else jax.random.split(key, len(config.samples))
    )

    def intervals(edges: Array, along: Rays) -> tuple[Array, Array, Array]:
        middles = (edges[:, 1:] + edges[:, :-1]) / 2
        positions = (
            along.origins[:, None] + spacing.t(middles)[..., None] * along.directions[:, None]
        )
        return positions, jnp.diff(edges), middles

    edges = jnp.hstack([spacing.u(batch.near[:, None]), spacing.u(FAR + batch.near[:, None])])
    edges = rays.importance_sample(
        edges, jnp.ones_like(edges[:, 1:]), config.samples[0], key=keys[0]
    )
    for index, count in enumerate(config.samples[1:]):
        positions, deltas, _ = intervals(edges, jax.lax.stop_gradient(batch))
        sigmas = _field.proposal_density(config, params, index, positions)
        weights, _ = rays.weights_from_density(sigmas, deltas)
        rounds.append((edges, weights))
        # Some samples go everywhere, so that the field can find what the proposal has missed.
        padded = weights + PADDING / weights.shape[1]
        edges = rays.importance_sample(edges, padded, count, key=keys[index + 1])

    positions, deltas, middles = intervals(edges, batch)
    sigmas, colors = _field.radiance(config, params, positions, batch.directions[:, None])
    out = rays.render(sigmas, colors, deltas, middles)
    penalty = config.distortion * out.distortion
    penalty += sum(rays.interlevel_loss(edges, out.weights, *proposed) for proposed in rounds)
    # The median lies on a surface, where the mean would lie between two.
    before = (rays.cumsum(out.weights) < out.opacity[:, None] / 2).sum(1, keepdims=True)
    distance = spacing.t(jnp.take_along_axis(middles, before, 1, mode="clip"))[:, 0]
    return Found(out.color, out.opacity, distance, penalty, jnp.ones_like(distance, bool))
