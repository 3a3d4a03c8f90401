"""The radiance field: hash grids and small networks, as functions of a dict of parameters."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ext import fields
from jax_ext.examples.nerf import _prior
from jax_ext.examples.nerf._config import Config

Params = dict[str, Any]
COLOR_DEGREE, BACKGROUND_DEGREE = 3, 4  # of the harmonics of a direction
FEATURES = 16  # from the density's network to the colour's; the first is the log density


def initial(config: Config, key: Array, views: int, prior: Any) -> Params:
    width, levels = config.width, len(config.resolutions)
    networks = dict(
        density=(2 * levels, width, FEATURES),
        color=(FEATURES + (COLOR_DEGREE + 1) ** 2, width, width, 3),
    )
    if config.sampler == "proposal":
        networks["background"] = ((BACKGROUND_DEGREE + 1) ** 2, 32, 3)
    # One draw for everything compiles far sooner than one for each array.
    rows = fields.hash_rows(config.resolutions, config.max_rows)
    noise = jax.random.uniform(key, (rows, 2), minval=-1, maxval=1)
    params: Params = dict(table=1e-4 * noise, exposure=jnp.zeros((views, 3)))
    used = 0
    for name, widths in networks.items():
        params[name] = []
        for inputs, outputs in itertools.pairwise(widths):
            glorot = np.sqrt(6 / (inputs + outputs)) * noise.ravel()[used : used + inputs * outputs]
            params[name].append(glorot.reshape(inputs, outputs))
            used += inputs * outputs
    if config.sampler == "proposal":
        params["background"][-1] *= 0  # it starts as a plain colour
        params["prior"] = prior
        params["proposals"] = [
            jnp.zeros((fields.hash_rows(x, config.max_rows), 1)) for x in config.proposals
        ]
    if config.refine_poses:
        params["twists"] = jnp.zeros((views, 6))
    return params


def _encode(config: Config, table: Array, positions: Array, resolutions: tuple[int, ...]) -> Array:
    x = fields.contract(positions) if config.sampler == "proposal" else positions
    return fields.hash_encode(
        table, x / 2 + 0.5, resolutions, max_rows=config.max_rows, coherent=True
    )


def _exp(x: Array) -> Array:
    """It cannot overflow, and a density at the limit still has a gradient."""
    x = x.astype(np.float32)
    return jnp.exp(x - jax.lax.stop_gradient((x - 15).clip(0)))


def density(config: Config, params: Params, positions: Array) -> tuple[Array, Array]:
    """Densities `[...]` and features `[..., FEATURES]`."""
    encoded = _encode(config, params["table"], positions, config.resolutions)
    features = fields.mlp(params["density"], encoded, dtype=config.dtype)
    logarithm = features[..., 0]
    if config.sampler == "proposal":
        logarithm += _prior.read(params["prior"], positions)
    return _exp(logarithm), features


def radiance(
    config: Config, params: Params, positions: Array, directions: Array
) -> tuple[Array, Array]:
    """Densities `[...]` and colours `[..., 3]`. The directions broadcast to the positions."""
    sigmas, features = density(config, params, positions)
    harmonics = fields.spherical_harmonics(directions, COLOR_DEGREE).astype(features.dtype)
    harmonics = jnp.broadcast_to(harmonics, (*sigmas.shape, harmonics.shape[-1]))
    colors = fields.mlp(
        params["color"], jnp.concat([features, harmonics], axis=-1), dtype=config.dtype
    )
    return sigmas, jax.nn.sigmoid(colors.astype(np.float32))


def proposal_density(config: Config, params: Params, index: int, positions: Array) -> Array:
    """A cheap guess at where the field is dense. Its logarithm is the sum of a few grids."""
    levels = _encode(config, params["proposals"][index], positions, config.proposals[index])
    return _exp(2 * levels.sum(-1))


def background(config: Config, params: Params, backdrop: Array, directions: Array) -> Array:
    """The colour at infinity, such as the sky's."""
    if config.transparent or config.sampler == "grid":
        return jnp.broadcast_to(backdrop, directions.shape)
    harmonics = fields.spherical_harmonics(directions, BACKGROUND_DEGREE)
    return backdrop + fields.mlp(params["background"], harmonics, dtype=config.dtype)
