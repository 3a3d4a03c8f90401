"""The kernel behind the weights and the renderers, and its reference."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_ext._core.kernel import Arrays, Shapes
from jax_ext.rays._distortion import distortion_terms
from jax_ext.rays._products import times
from jax_ext.rays._segments import Dense
from jax_ext.rays._tiled import RayOp

FUSED_CHANNELS = 3
_RESULTS = ("weights", "transmittance", "opacity", "depth", "distortion", "color")


def _shapes(
    per_ray: tuple[int, ...], field: Any, colors: Any = None, ts: Any = None, **_: Any
) -> Shapes:
    shapes = {"weights": field.shape}
    if ts is None:
        shapes["transmittance"] = field.shape
    else:
        shapes |= dict(opacity=per_ray, depth=per_ray, distortion=per_ray)
    if colors is not None:
        shapes["color"] = (*per_ray, FUSED_CHANNELS)
    return {name: (shapes[name], field.dtype) if name in shapes else None for name in _RESULTS}


def _one_behind_another(
    front: tuple[Array, Array], back: tuple[Array, Array]
) -> tuple[Array, Array]:
    """Combines (alpha, 1 - alpha). Both are kept, as a long product of factors near 1 drifts."""
    alpha = front[0] + front[1] * back[0]
    return alpha, jnp.where(jnp.abs(alpha) < 0.5, 1 - alpha, front[1] * back[1])


def _reference(
    rays: Dense,
    field: Array,
    density: bool,
    min_transmittance: float,
    colors: Array | None = None,
    deltas: Any = None,
    ts: Array | None = None,
) -> Arrays:
    field, deltas = rays.read(field), None if deltas is None else rays.read(deltas)
    if density:
        optical_depths = times(field, deltas)
        alphas = _absorbed(optical_depths)
        transmittance = jnp.exp(-rays.previous(rays.cumsum(optical_depths), 0))
    else:
        _, leaving = rays.scan(_one_behind_another, (0, 1), (field, 1 - field))
        alphas, transmittance = field, rays.previous(leaving, 1)
    weights = rays.mask(jnp.where(transmittance < min_transmittance, 0, transmittance * alphas))
    if ts is None:
        return dict(weights=weights, transmittance=rays.mask(transmittance))
    ts = rays.read(ts)
    terms = [weights, times(weights, ts), distortion_terms(rays, weights, deltas, ts)]
    if colors is not None:
        terms += [weights * rays.read(channel) for channel in jnp.unstack(colors, axis=1)]
    totals = [rays.total(x) for x in terms]
    results = dict(weights=weights, opacity=totals[0], depth=totals[1], distortion=totals[2])
    return results if colors is None else results | {"color": jnp.stack(totals[3:], -1)}


@jax.custom_jvp
def _absorbed(optical_depths: Array) -> Array:
    return -jnp.expm1(-optical_depths)


# JAX differentiates expm1 as its result plus 1, which cancels to 0 for a nearly opaque sample.
_absorbed.defjvps(lambda change, _, optical_depths: change * jnp.exp(-optical_depths))

# `field` holds densities or alphas. Without `ts` there are no per-ray results.
composite = RayOp(
    "render",
    _shapes,
    _reference,
    ["field", "colors", "deltas", "ts"],
    optional=_RESULTS,
)
