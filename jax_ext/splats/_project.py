"""From Gaussians in the world to their footprints and colours in each camera.

The Gaussians are tables and the cameras are rows. The JVP is a primitive of its own, which
transposes to the backward kernel, so a `vmap` over cameras builds one gradient for them all.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ext import fields
from jax_ext._core.gradients import define_jvp, define_transpose
from jax_ext._core.kernel import Arrays, Kernel, Shapes
from jax_ext._core.signature import Signature
from jax_ext.splats import _rotations
from jax_ext.splats._footprints import FLOATS, LEAST_ALPHA, LOG_LEAST_ALPHA, UNSEEN, Footprints

PLAIN_COLORS = -1  # as a degree
BLUR = 0.3  # added to the diagonal of the 2D covariance
MARGIN = 0.15  # of the image's size, beyond which the Jacobian is clamped
MOST_SIGMAS, MOST_RADIUS = 3.33, 2**30

_GAUSSIANS = ["means", "quats", "scales", "opacities", "harmonics"]
_OPERANDS = ["camera", "offsets", *_GAUSSIANS]


def pack_camera(viewmat: Array, K: Array) -> Array:
    """`[19]`: the rotation, the translation, the camera's position, and fx, fy, cx and cy."""
    rotation, shift = viewmat[:3, :3], viewmat[:3, 3]
    # The last column of the 4 x 4 inverse, by cofactors. `inv` would launch a solver.
    cofactors = jnp.cross(jnp.roll(rotation, -1, 0), jnp.roll(rotation, -2, 0))
    column = jnp.append(-(shift[:, None] * cofactors).sum(0), (rotation[0] * cofactors[0]).sum())
    eye = column[:3] / (viewmat[3] * column).sum()
    return jnp.concatenate([rotation.ravel(), shift, eye, K[0, :1], K[1, 1:2], K[:2, 2]])


def _geometry(
    camera: Array, g: Arrays, usable: Array, size: np.ndarray, antialiased: bool
) -> tuple[Footprints, Array]:
    """The footprints, and the standard deviations `[N, 2]` along the image's axes."""
    rotation, focal, centre = camera[:9].reshape(3, 3), camera[15:17], camera[17:]
    point = (rotation * g["means"][:, None]).sum(-1) + camera[9:12]
    depth = jnp.where(usable, point[:, 2], 1)
    planar = focal * point[:, :2] / depth[:, None]
    clamped = planar.clip(-MARGIN * size - centre, (1 + MARGIN) * size - centre)
    jacobian = focal[:, None] * rotation[:2] - clamped[..., None] * rotation[2]

    # The 2D covariance is M M'. Its determinant is a cross product's square, so never negative.
    m = _rotations.rotate_back(g["quats"][:, None], jacobian)
    m *= (g["scales"] / depth[:, None])[:, None]
    variances = (m * m).sum(-1) + BLUR
    sharp = (jnp.cross(m[:, 0], m[:, 1]) ** 2).sum(-1)
    determinant = sharp + BLUR * (variances.sum(-1) - BLUR)
    w = jax.lax.rsqrt(variances[:, 1])
    scale = w * jax.lax.rsqrt(determinant)
    log_opacity = jnp.log(g["opacities"])
    if antialiased:
        log_opacity += jnp.log(jnp.where(usable, sharp / determinant, 1)) / 2
    x, y = (planar + centre + g.get("offsets", 0)).T
    u, v = variances[:, 1] * scale, -(m[:, 0] * m[:, 1]).sum(-1) * scale
    spread = jnp.where(jnp.isfinite(determinant)[:, None], jnp.sqrt(variances), jnp.nan)
    return Footprints(x, y, u, v, w, log_opacity, depth), spread


def _shade(camera: Array, g: Arrays, degree: int) -> Array:
    basis = fields.spherical_harmonics(g["means"] - camera[12:15], degree)
    return (basis[..., None] * g["harmonics"][:, : basis.shape[1]]).sum(1) + 0.5


def _one_camera(
    camera: Array, g: Arrays, width: int, height: int, near: float, antialiased: bool, degree: int
) -> Arrays:
    size = np.array([width, height], camera.dtype)
    fixed_camera, fixed = jax.lax.stop_gradient((camera, g))
    alive = fixed["opacities"] >= LEAST_ALPHA
    found, spread = _geometry(fixed_camera, fixed, alive, size, antialiased)
    sigmas = jnp.sqrt(2 * (found.log_opacity - LOG_LEAST_ALPHA)).clip(max=MOST_SIGMAS)
    radii, centres = jnp.ceil(sigmas[:, None] * spread), jnp.stack([found.x, found.y], -1)
    seen = ((radii > 0) & (centres + radii > 0) & (centres - radii < size)).all(-1)
    seen &= alive & (found.depth >= near) & jnp.isfinite(found.depth + found.log_opacity)
    if degree != PLAIN_COLORS:
        seen &= jnp.isfinite(_shade(fixed_camera, fixed, degree)).all(-1)

    # The same again with harmless values for the unseen, whose gradients would otherwise be NaN.
    safe = {name: jnp.where(seen, x.T, 1).T for name, x in g.items()}
    packed = _geometry(camera, safe, seen, size, antialiased)[0].packed()
    blank = np.array([0, 0, 0, 0, 0, UNSEEN, 0, 0], packed.dtype)
    results = dict(footprints=jnp.where(seen[:, None], packed, blank))
    results["radii"] = jnp.where(seen[:, None], radii.clip(max=MOST_RADIUS), 0).astype(np.int32)
    if degree != PLAIN_COLORS:
        results["colors"] = jnp.where(seen[:, None], jax.nn.relu(_shade(camera, safe, degree)), 0)
    return results


def _reference(camera: Array, offsets: Array | None = None, **keywords: Any) -> Arrays:
    tables = {name: keywords.pop(name) for name in _GAUSSIANS if name in keywords}
    one = lambda camera, own: _one_camera(camera, tables | own, **keywords)
    return jax.vmap(one)(camera, {} if offsets is None else dict(offsets=offsets))


def _as_function(keywords: Mapping[str, Any]) -> Any:
    """The reference's float results, as a function of some of its operands."""
    fixed = {n: x for n, x in keywords.items() if n != "radii" and n[:2] not in ("t_", "d_")}

    def floats(moving: Arrays) -> Arrays:
        return {n: y for n, y in _reference(**(fixed | moving)).items() if n != "radii"}

    return floats


def _tangent_reference(**keywords: Any) -> Arrays:
    tangents = {name[2:]: t for name, t in keywords.items() if name.startswith("t_")}
    return jax.jvp(_as_function(keywords), ({n: keywords[n] for n in tangents},), (tangents,))[1]


def _backward_reference(**keywords: Any) -> Arrays:
    operands = {name: keywords[name] for name in _OPERANDS if name in keywords}
    results, pull = jax.vjp(_as_function(keywords), operands)
    cotangents = {n: keywords.get(f"d_{n}", jnp.zeros_like(y)) for n, y in results.items()}
    return {f"d_{name}": gradient for name, gradient in pull(cotangents)[0].items()}


def _float_shapes(camera: Any, opacities: Any, degree: int, **_: Any) -> Shapes:
    each = (camera.shape[0], opacities.shape[0])
    colors = None if degree == PLAIN_COLORS else ((*each, 3), camera.dtype)
    return dict(footprints=((*each, FLOATS), camera.dtype), colors=colors)


def _shapes(camera: Any, opacities: Any, **keywords: Any) -> Shapes:
    radii = ((camera.shape[0], opacities.shape[0], 2), np.int32)
    return {**_float_shapes(camera, opacities, **keywords), "radii": radii}


def _gradient_shapes(**operands: Any) -> Shapes:
    like = lambda x: None if x is None else (x.shape, x.dtype)
    return {f"d_{name}": like(operands.get(name)) for name in _OPERANDS}


def _tables(prefix: str) -> list[str]:
    return _GAUSSIANS + [prefix + name for name in _GAUSSIANS]


def _named(operands: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    return {prefix + name: operands.get(name) for name in _OPERANDS}


project = Kernel("splat_project", _shapes, _reference, tables=_GAUSSIANS)
_tangent = Kernel(
    "splat_project_tangent",
    _float_shapes,
    _tangent_reference,
    tables=_tables("t_"),
    has_handler=False,
)
_backward = Kernel(
    "splat_project_backward",
    _gradient_shapes,
    _backward_reference,
    tables=_tables("d_"),
    optional=[f"d_{name}" for name in _OPERANDS],
)


@define_jvp(project)
def _project_jvp(sig: Signature, operands: Arrays, results: Arrays, tangents: Arrays) -> Arrays:
    given = _named(operands) | dict(radii=results["radii"]) | _named(tangents, "t_")
    return _tangent(given, **sig.options)


@define_transpose(_tangent)
def _tangent_transpose(sig: Signature, operands: Arrays, linear: Any, cotangents: Arrays) -> Arrays:
    wanted = {name: f"d_{name[2:]}" for name in linear}
    given = _named(operands) | {f"d_{name}": g for name, g in cotangents.items()}
    found = _backward(given | dict(radii=operands["radii"]), outputs=wanted.values(), **sig.options)
    return {name: found[gradient] for name, gradient in wanted.items()}
