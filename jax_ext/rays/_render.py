"""Volume rendering: the weights of samples, and whole rays in one pass."""

import math
from typing import Annotated, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_ext._core import checks
from jax_ext._core.checks import Implementation
from jax_ext._core.containers import container
from jax_ext._core.operation import operation
from jax_ext.rays._accumulate import accumulate
from jax_ext.rays._composite import FUSED_CHANNELS, composite
from jax_ext.rays._packing import Packing
from jax_ext.rays._tiled import broadcast, check_samples


@container
class Rendering(NamedTuple):
    """The result of `render` and `render_alpha`.

    Attributes:
      color: `sum(weights * colors) + (1 - opacity) * background` for each ray.
      opacity: `sum(weights)` for each ray.
      depth: `sum(weights * ts)` for each ray. Divide it by `opacity` for the expected depth.
      distortion: the `distortion_loss` of each ray.
      weights: the contribution of each sample: its alpha times the transmittance before it.
    """

    color: Annotated[Array, "*rays channels"]
    opacity: Annotated[Array, "*rays"]
    depth: Annotated[Array, "*rays"]
    distortion: Annotated[Array, "*rays"]
    weights: Annotated[Array, "*batch samples"]


@operation("sigmas", "deltas", "packing")
def weights_from_density(
    sigmas: Annotated[ArrayLike, "*batch samples"],
    deltas: Annotated[ArrayLike, "*#batch #samples"],
    packing: Packing | None = None,
    *,
    implementation: Implementation = None,
) -> tuple[Annotated[Array, "*batch samples"], Annotated[Array, "*batch samples"]]:
    """Computes the volume rendering weights of samples from their densities.

    A sample's alpha is `1 - exp(-sigma * delta)`, where 0 * inf counts as 0. The op computes in at
    least float32.

    Args:
      sigmas: the density of each sample.
      deltas: the width of each sample's interval. The last of a ray may be 1e10 or inf.
      packing: which samples each ray owns, for packed samples. With None the samples are dense, and
        the last axis runs along the ray.
      implementation: "cuda" for the kernels, "jnp" for plain JAX, or None to choose by platform.

    Returns:
      `(weights, transmittance)`. A sample's transmittance is the product of `1 - alpha` over the
      samples before it on its ray, and its weight is that times its own alpha.

    Raises:
      TypeError: if the arrays are not floats, or `packing` is not a `Packing`.
      ValueError: if the shapes do not match, or an option is invalid.

    Examples:
      >>> weights, _ = weights_from_density([1.0, 1.0], [1.0, float("inf")])
      >>> [round(w, 4) for w in weights.tolist()]
      [0.6321, 0.3679]
    """
    op = "weights_from_density"
    field, widths = checks.floats(op, sigmas=sigmas, deltas=deltas)
    check_samples(op, "sigmas", field, packing)
    widths = broadcast(op, "deltas", widths, field.shape, "sigmas")
    operands = dict(field=field, colors=None, deltas=widths, ts=None)
    out = composite(
        op, operands, packing, implementation, density=True, min_transmittance=-math.inf
    )
    return out["weights"], out["transmittance"]


@operation("alphas", "packing")
def weights_from_alpha(
    alphas: Annotated[ArrayLike, "*batch samples"],
    packing: Packing | None = None,
    *,
    implementation: Implementation = None,
) -> tuple[Annotated[Array, "*batch samples"], Annotated[Array, "*batch samples"]]:
    """Computes the volume rendering weights of samples from their opacities.

    The op computes in at least float32. Gradients are correct even where an alpha is exactly 1.

    Args:
      alphas: the opacity of each sample.
      packing: which samples each ray owns, for packed samples. With None the samples are dense, and
        the last axis runs along the ray.
      implementation: "cuda" for the kernels, "jnp" for plain JAX, or None to choose by platform.

    Returns:
      `(weights, transmittance)`. A sample's transmittance is the product of `1 - alpha` over the
      samples before it on its ray, and its weight is that times its own alpha.

    Raises:
      TypeError: if the arrays are not floats, or `packing` is not a `Packing`.
      ValueError: if the shapes do not match, or an option is invalid.

    Examples:
      >>> [x.tolist() for x in weights_from_alpha([0.5, 0.5])]
      [[0.5, 0.25], [1.0, 0.5]]
    """
    op = "weights_from_alpha"
    [field] = checks.floats(op, alphas=alphas)
    check_samples(op, "alphas", field, packing)
    operands = dict(field=field, colors=None, deltas=None, ts=None)
    out = composite(
        op, operands, packing, implementation, density=False, min_transmittance=-math.inf
    )
    return out["weights"], out["transmittance"]


@operation("sigmas", "colors", "deltas", "ts", "packing", "background")
def render(
    sigmas: Annotated[ArrayLike, "*batch samples"],
    colors: Annotated[ArrayLike, "*batch samples channels"],
    deltas: Annotated[ArrayLike, "*#batch #samples"],
    ts: Annotated[ArrayLike, "*#batch #samples"],
    packing: Packing | None = None,
    *,
    background: Annotated[ArrayLike, "*#rays #channels"] | None = None,
    min_transmittance: float = 0.0,
    implementation: Implementation = None,
) -> Rendering:
    """Composites samples along each ray from their densities, as in NeRF (Mildenhall et al., 2020).

    A sample's alpha is `1 - exp(-sigma * delta)`, where 0 * inf counts as 0. Sums accumulate in at
    least float32, and every float array gets a gradient. Under `jit`, the kernel does not write the
    fields of the result that go unused.

    Args:
      sigmas: the density of each sample.
      colors: the colour of each sample. Three channels are fused into one kernel for the forward
        pass and one for the backward pass; any other number adds an `accumulate`.
      deltas: the width of each sample's interval. The last of a ray may be 1e10 or inf.
      ts: the midpoint of each interval, ascending along a ray.
      packing: which samples each ray owns, for packed samples. With None the samples are dense, and
        the last axis runs along the ray.
      background: the colour behind the rays; black by default.
      min_transmittance: a sample whose transmittance is below this gets weight 0. It is static, and
        from 0 to 1.
      implementation: "cuda" for the kernels, "jnp" for plain JAX, or None to choose by platform.

    Returns:
      The colour, opacity, depth and distortion loss of each ray, and the weight of each sample.

    Raises:
      TypeError: if the arrays are not floats, or `packing` is not a `Packing`.
      ValueError: if the shapes do not match, or an option is invalid.

    Examples:
      >>> out = render([0.0, 1e3], [[1.0, 0, 0], [0, 1.0, 0]], 1.0, [2.0, 3.0])
      >>> out.color.tolist(), out.depth.item()
      ([0.0, 1.0, 0.0], 3.0)
    """
    arrays = dict(sigmas=sigmas, colors=colors, deltas=deltas, ts=ts, background=background)
    return _render("render", arrays, packing, min_transmittance, implementation)


@operation("alphas", "colors", "deltas", "ts", "packing", "background")
def render_alpha(
    alphas: Annotated[ArrayLike, "*batch samples"],
    colors: Annotated[ArrayLike, "*batch samples channels"],
    deltas: Annotated[ArrayLike, "*#batch #samples"],
    ts: Annotated[ArrayLike, "*#batch #samples"],
    packing: Packing | None = None,
    *,
    background: Annotated[ArrayLike, "*#rays #channels"] | None = None,
    min_transmittance: float = 0.0,
    implementation: Implementation = None,
) -> Rendering:
    """Composites samples along each ray from their opacities, as in NeuS (Wang et al., 2021).

    This is `render` for models that give alphas directly. Sums accumulate in at least float32, and
    every float array gets a gradient.

    Args:
      alphas: the opacity of each sample.
      colors: the colour of each sample. Three channels are fused into one kernel for the forward
        pass and one for the backward pass; any other number adds an `accumulate`.
      deltas: the width of each sample's interval. Only the distortion loss uses it.
      ts: the midpoint of each interval, ascending along a ray.
      packing: which samples each ray owns, for packed samples. With None the samples are dense, and
        the last axis runs along the ray.
      background: the colour behind the rays; black by default.
      min_transmittance: a sample whose transmittance is below this gets weight 0. It is static, and
        from 0 to 1.
      implementation: "cuda" for the kernels, "jnp" for plain JAX, or None to choose by platform.

    Returns:
      The colour, opacity, depth and distortion loss of each ray, and the weight of each sample.

    Raises:
      TypeError: if the arrays are not floats, or `packing` is not a `Packing`.
      ValueError: if the shapes do not match, or an option is invalid.

    Examples:
      >>> render_alpha([0.5], [[1.0]], 0.1, [2.0], background=0.5).color.tolist()
      [0.75]
    """
    arrays = dict(alphas=alphas, colors=colors, deltas=deltas, ts=ts, background=background)
    return _render("render_alpha", arrays, packing, min_transmittance, implementation)


def checked_threshold(op: str, min_transmittance: float) -> float:
    threshold = checks.static_float(op, "min_transmittance", min_transmittance)
    if not 0 <= threshold <= 1:
        raise ValueError(f"{op}: min_transmittance is {threshold}, but must be from 0 to 1")
    return threshold


def _render(
    op: str,
    arrays: dict[str, ArrayLike | None],
    packing: Packing | None,
    min_transmittance: float,
    implementation: Implementation,
) -> Rendering:
    lead = next(iter(arrays))
    if arrays["background"] is None:
        del arrays["background"]
    field, colors, deltas, ts, *backgrounds = checks.floats(op, **arrays)
    check_samples(op, lead, field, packing)
    checks.shape(op, "colors", colors, [*field.shape, "C"], f"to match {lead}")
    threshold = checked_threshold(op, min_transmittance)

    fused = colors.shape[-1] == FUSED_CHANNELS
    operands = dict(
        field=field,
        colors=colors if fused else None,
        deltas=broadcast(op, "deltas", deltas, field.shape, lead),
        ts=broadcast(op, "ts", ts, field.shape, lead),
    )
    # With no threshold, even the negative transmittance behind an alpha above 1 counts.
    attrs = dict(density=lead == "sigmas", min_transmittance=threshold or -math.inf)
    out = composite(op, operands, packing, implementation, **attrs)
    weights, opacity = out["weights"], out["opacity"]
    color = (
        out["color"]
        if fused
        else accumulate(weights, colors, packing, implementation=implementation)
    )
    for background in backgrounds:
        background = broadcast(op, "background", background, color.shape, "the rays' colours")
        color += jnp.expand_dims(1 - opacity, -1) * background
    return Rendering(color, opacity, out["depth"], out["distortion"], weights)
