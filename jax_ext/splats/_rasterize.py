"""Drawing 3D Gaussians: project them, list them by tile, and blend."""

import math
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_ext import scatter
from jax_ext._core import checks, faults
from jax_ext._core.checks import Implementation, OnOverflow
from jax_ext._core.containers import container
from jax_ext._core.operation import operation
from jax_ext.splats._bin import bin_by_tile
from jax_ext.splats._blend import blend
from jax_ext.splats._project import PLAIN_COLORS, pack_camera, project

OP = "rasterize"
MOST_SIDE, MOST_DEGREE = 2**16, 4


@container
class Rasterized(NamedTuple):
    """One camera's view of the Gaussians.

    Attributes:
      color: the image, composited over the background if there is one.
      opacity: the accumulated alpha, which is 1 minus the transmittance.
      depth: the weighted sum of the Gaussians' z in the camera's frame.
      expected_depth: `depth / max(opacity, 1e-10)`.
      radii: each Gaussian's half width and half height in pixels; 0 where it is unseen.
      dropped: how many pairs of a Gaussian and a tile did not fit. It saturates at 2**31 - 1.
    """

    color: Annotated[Array, "height width channels"]
    opacity: Annotated[Array, "height width"]
    depth: Annotated[Array, "height width"]
    expected_depth: Annotated[Array, "height width"]
    radii: Annotated[Array, "gaussians 2"]
    dropped: Annotated[Array, ""]


def _checked(given: dict[str, Any], sh_degree: int | None) -> dict[str, Array]:
    """The arrays, each in its own float dtype. The camera and the background may be integers."""
    arrays = {}
    for name, value in given.items():
        if value is None and name in ("background", "offsets"):
            continue
        x = checks.array(OP, name, value)
        if name in ("viewmat", "K", "background") and jnp.issubdtype(x.dtype, np.integer):
            x = x.astype(np.float32)
        (arrays[name],) = checks.floats(OP, **{name: x})
    checks.shape(OP, "means", arrays["means"], ["N", 3])
    count, colors = arrays["means"].shape[0], arrays["colors"]
    for name, shape in dict(quats=[4], scales=[3], opacities=[], offsets=[2]).items():
        if name in arrays:
            checks.shape(OP, name, arrays[name], [count, *shape], "to match means")
    for name, shape in dict(viewmat=[4, 4], K=[3, 3]).items():
        checks.shape(OP, name, arrays[name], shape, "for one camera; use vmap for several")
    if sh_degree is None:
        checks.shape(OP, "colors", colors, [count, "C"], "without sh_degree")
    else:
        checks.shape(OP, "colors", colors, [count, "K", 3], "with sh_degree")
        if colors.shape[1] < (sh_degree + 1) ** 2:
            raise ValueError(
                f"{OP}: colors has {colors.shape[1]} coefficients, but sh_degree={sh_degree} "
                f"needs {(sh_degree + 1) ** 2}"
            )
    if "background" in arrays and arrays["background"].ndim:
        channels = [colors.shape[-1]]
        wanted = ["H", "W", *channels] if arrays["background"].ndim > 1 else channels
        checks.shape(OP, "background", arrays["background"], wanted, "to match colors")
    return arrays


@operation(
    "means", "quats", "scales", "opacities", "colors", "viewmat", "K", "background", "offsets"
)
def rasterize(
    means: Annotated[ArrayLike, "gaussians 3"],
    quats: Annotated[ArrayLike, "gaussians 4"],
    scales: Annotated[ArrayLike, "gaussians 3"],
    opacities: Annotated[ArrayLike, "gaussians"],
    colors: Annotated[ArrayLike, "gaussians *coefficients channels"],
    viewmat: Annotated[ArrayLike, "4 4"],
    K: Annotated[ArrayLike, "3 3"],
    width: int,
    height: int,
    *,
    capacity: int,
    sh_degree: int | None = None,
    background: Annotated[ArrayLike, "#height #width #channels"] | None = None,
    antialiased: bool = False,
    near: float = 0.01,
    offsets: Annotated[ArrayLike, "gaussians 2"] | None = None,
    on_overflow: OnOverflow = "warn",
    deterministic: bool = False,
    implementation: Implementation = None,
) -> Rasterized:
    """Draws 3D Gaussians, as in Kerbl et al. (2023), by the rules of gsplat 1.5.3.

    Every array gets gradients. `vmap` over `viewmat` and `K` draws several cameras, which share the
    Gaussians and their gradient. The arithmetic is float32, or float64 in jnp alone, and the images
    have the dtype that the Gaussians' arrays promote to.

    A Gaussian is unseen, and gets gradient 0, if it is nearer than `near`, its opacity is below
    1 / 255, it holds NaN, inf or a zero quaternion, or the box of its radii misses the image.

    Args:
      means: the centres, in the world.
      quats: the rotations, as wxyz quaternions. They need not be normalised.
      scales: standard deviations, not their logarithms.
      opacities: from 0 to 1, not logits.
      colors: `[N, C]` with any C; or, with `sh_degree`, `[N, K, 3]` coefficients of spherical
        harmonics, of which the first `(sh_degree + 1)**2` are used.
      viewmat: the transform from the world to the camera, in OpenCV's axes.
      K: a pinhole's intrinsics with no skew. Pixel centres are at +0.5.
      width: of the image, in pixels. It is static, from 1 to 65,536.
      height: of the image, with the same limits.
      capacity: static; the most pairs of a Gaussian and a 16 x 16 tile that it overlaps, which
        gsplat calls intersections. An overflow drops the farthest first. With 0, `dropped` is the
        number needed, and there is no warning.
      sh_degree: the static degree of the spherical harmonics, from 0 to 4. None takes `colors` as
        they are.
      background: a number, `[C]` or `[H, W, C]`. The default is 0.
      antialiased: scales opacity to make up for the blur of 0.3 pixels squared, as Mip-Splatting's
        2D filter does.
      near: static and positive; the least z of a Gaussian that is drawn.
      offsets: added to the projected means, in pixels. Pass zeros and take their gradient
        for the screen-space gradient that densification needs.
      on_overflow: "warn" or "ignore", for when `dropped` is not 0.
      deterministic: makes the kernels' gradients the same bits on every run, at some cost in time
        and memory. The images always are.
      implementation: "cuda", "jnp", or None for the best that the platform has.

    Returns:
      The colour, opacity and depth images, each Gaussian's radii, and the count of dropped pairs.

    Raises:
      ValueError: if a shape is wrong, or an option is out of range.
      TypeError: if an array has the wrong dtype, or a static option is traced.
    """
    checks.one_of(OP, "on_overflow", on_overflow, ("warn", "ignore"))
    size: dict[str, Any] = dict(width=width, height=height)
    size = {name: checks.static_int(OP, name, x, 1, MOST_SIDE) for name, x in size.items()}
    capacity = checks.static_int(OP, "capacity", capacity)
    antialiased = checks.static_bool(OP, "antialiased", antialiased)
    deterministic = checks.deterministic(OP, deterministic)
    if not 0 < (near := checks.static_float(OP, "near", near)) < math.inf:
        raise ValueError(f"{OP}: near is {near}, but must be positive and finite")
    if sh_degree is not None:
        sh_degree = checks.static_int(OP, "sh_degree", sh_degree, 0, MOST_DEGREE)
    own = dict(means=means, quats=quats, scales=scales, opacities=opacities, colors=colors)
    x = _checked(
        own | dict(viewmat=viewmat, K=K, background=background, offsets=offsets), sh_degree
    )
    dtype = jnp.result_type(*(x[name] for name in own))
    implementation = checks.without_float64(OP, implementation, dtype)
    x = {name: array.astype(checks.accumulator(dtype)) for name, array in x.items()}

    operands: dict[str, Any] = dict(camera=pack_camera(x["viewmat"], x["K"]), harmonics=None)
    operands |= {name: x.get(name) for name in ("offsets", "means", "quats", "scales", "opacities")}
    if sh_degree is None:
        operands["opacities"] = jnp.where(jnp.isfinite(x["colors"]).all(-1), x["opacities"], 0)
    else:
        operands["harmonics"] = x["colors"]
    size["implementation"] = implementation
    degree = PLAIN_COLORS if sh_degree is None else sh_degree
    seen = project(operands, near=near, antialiased=antialiased, degree=degree, **size)

    drawn = dict(footprints=seen["footprints"], colors=seen.get("colors", x["colors"]))
    fixed = dict(footprints=jax.lax.stop_gradient(seen["footprints"]))
    lists = bin_by_tile(fixed, capacity=capacity, **size)
    dropped = lists.pop("dropped")
    if capacity:
        faults.overflow(OP, "pairs of a Gaussian and a tile", dropped, capacity, on_overflow)
    if deterministic:  # each pair gets a row of its own, so no two tiles add to one gradient
        options: dict[str, Any] = dict(deterministic=True, implementation=implementation)
        drawn = {name: scatter.gather(y, lists["ids"], **options) for name, y in drawn.items()}
        lists["ids"] = jnp.arange(len(lists["ids"]), dtype=np.int32)
    image = blend(drawn | lists, deterministic=deterministic, **size)

    color, depth, opacity = image["color"], image["depth"], 1 - image["transmittance"]
    if "background" in x:
        if x["background"].ndim == 3:
            checks.shape(OP, "background", x["background"], color.shape, "to match the image")
        color += image["transmittance"][..., None] * x["background"]
    planes = color, opacity, depth, depth / jnp.maximum(opacity, 1e-10)
    color, opacity, depth, expected = (plane.astype(dtype) for plane in planes)
    return Rasterized(color, opacity, depth, expected, seen["radii"], dropped)
