"""Volume rendering: the weights of samples, and whole rays in one pass."""

import math
from typing import NamedTuple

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
    """What `render` returns. For dense samples `[..., S]`, read `[...]` for `[R]`.

    Attributes:
      color: `[R, C]`, `sum(w * colors) + (1 - opacity) * background`.
      opacity: `[R]`, `sum(w)`.
      depth: `[R]`, `sum(w * ts)`, not divided by the opacity.
      distortion: `[R]`, as from `distortion_loss`.
      weights: `w`, one for each sample.
    """

    color: Array
    opacity: Array
    depth: Array
    distortion: Array
    weights: Array


@operation("sigmas", "deltas", "packing")
def weights_from_density(
    sigmas: ArrayLike,
    deltas: ArrayLike,
    packing: Packing | None = None,
    *,
    implementation: Implementation = None,
) -> tuple[Array, Array]:
    """`(weights, transmittance)` for `alphas = 1 - exp(-sigmas * deltas)`, where 0 * inf is 0.

    `sigmas` is `[..., S]`, or `[N]` with a `packing`, and `deltas` broadcasts to it.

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
    alphas: ArrayLike, packing: Packing | None = None, *, implementation: Implementation = None
) -> tuple[Array, Array]:
    """`(weights, transmittance)`, shaped like `alphas`: `[..., S]`, or `[N]` with a `packing`.

    Transmittance is the light that comes into a sample, the product of `1 - alphas` before it. The
    weight is that times the sample's alpha. Gradients are right behind an alpha of 1 too.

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
    sigmas: ArrayLike,
    colors: ArrayLike,
    deltas: ArrayLike,
    ts: ArrayLike,
    packing: Packing | None = None,
    *,
    background: ArrayLike | None = None,
    min_transmittance: float = 0.0,
    implementation: Implementation = None,
) -> Rendering:
    """Colour, opacity, depth and distortion of each ray, accumulated in at least float32.

    Args:
      sigmas: densities, `[..., S]`, or `[N]` with a `packing`.
      colors: the same with a last axis of `C` channels. Three are fused into one kernel each way;
        other counts add an `accumulate`.
      deltas: the intervals' widths, broadcast to `sigmas`. The last may be 1e10 or inf.
      ts: their midpoints, ascending along a ray, broadcast likewise.
      background: broadcasts to `[R, C]`; black by default.
      min_transmittance: a static number. A sample that less light reaches has weight 0.

    >>> out = render([0.0, 1e3], [[1.0, 0, 0], [0, 1.0, 0]], 1.0, [2.0, 3.0])
    >>> out.color.tolist(), out.depth.item()
    ([0.0, 1.0, 0.0], 3.0)
    """
    arrays = dict(sigmas=sigmas, colors=colors, deltas=deltas, ts=ts, background=background)
    return _render("render", arrays, packing, min_transmittance, implementation)


@operation("alphas", "colors", "deltas", "ts", "packing", "background")
def render_alpha(
    alphas: ArrayLike,
    colors: ArrayLike,
    deltas: ArrayLike,
    ts: ArrayLike,
    packing: Packing | None = None,
    *,
    background: ArrayLike | None = None,
    min_transmittance: float = 0.0,
    implementation: Implementation = None,
) -> Rendering:
    """`render` from each sample's opacity, as in NeuS. Only the distortion uses `deltas`.

    >>> render_alpha([0.5], [[1.0]], 0.1, [2.0], background=0.5).color.tolist()
    [0.75]
    """
    arrays = dict(alphas=alphas, colors=colors, deltas=deltas, ts=ts, background=background)
    return _render("render_alpha", arrays, packing, min_transmittance, implementation)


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
    threshold = checks.static_float(op, "min_transmittance", min_transmittance)
    if not 0 <= threshold <= 1:
        raise ValueError(f"{op}: min_transmittance is {threshold}, but must be from 0 to 1")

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
