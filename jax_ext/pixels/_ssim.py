"""Structural similarity, as defined by Wang, Bovik, Sheikh and Simoncelli (2004)."""

import functools
import math
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jax_ext._core import checks
from jax_ext._core.operation import operation

RADIUS = 5
SIGMA = 1.5
WINDOW = 2 * RADIUS + 1
_BELL = [math.exp(-0.5 * (i / SIGMA) ** 2) for i in range(-RADIUS, RADIUS + 1)]
TAPS = [value / sum(_BELL) for value in _BELL]
MEAN_FLOOR, VARIANCE_FLOOR = 0.01**2, 0.03**2  # the paper's C1 and C2, for a range of 1


def _blur(x: Array) -> Array:
    """The weighted mean of each whole window of `[..., H, W, C]`.

    It sums shifted slices because a GPU may run a convolution in TF32, whose rounding is as large
    as the variances that SSIM compares.
    """
    for axis in (x.ndim - 3, x.ndim - 2):
        size = x.shape[axis] - WINDOW + 1
        terms = [tap * lax.slice_in_dim(x, i, i + size, axis=axis) for i, tap in enumerate(TAPS)]
        x = functools.reduce(jnp.add, terms)
    return x


@functools.partial(jax.jit, static_argnames=("padding", "data_range"))
def _mean_ssim(a: Array, b: Array, padding: str, data_range: float) -> Array:
    a, b = (x.astype(checks.accumulator(x.dtype)) / data_range for x in (a, b))
    # A variance is a difference of two moments, which cancel less if taken about the image's mean.
    centre = lax.stop_gradient((a + b).mean((-3, -2), keepdims=True))
    if padding == "same":
        margins = [(0, 0)] * (a.ndim - 3) + [(RADIUS, RADIUS)] * 2 + [(0, 0)]
        a, b = jnp.pad(a, margins), jnp.pad(b, margins)

    # In terms of s = a + b and d = a - b, each of the paper's two factors is 1 minus a ratio. That
    # takes four blurs instead of five, and keeps its accuracy as the images become alike.
    s, d = a + b - centre, a - b
    mean_s, mean_d = _blur(s), _blur(d)
    variance_s, variance_d = _blur(s * s) - mean_s**2, _blur(d * d) - mean_d**2
    luminance = 1 - 2 * mean_d**2 / ((mean_s + centre) ** 2 + mean_d**2 + 2 * MEAN_FLOOR)
    structure = 1 - 2 * variance_d / (variance_s + variance_d + 2 * VARIANCE_FLOOR)
    return (luminance * structure).mean((-3, -2, -1))


@operation("a", "b")
def ssim(
    a: ArrayLike,
    b: ArrayLike,
    *,
    padding: Literal["valid", "same"] = "valid",
    data_range: float = 1.0,
) -> Array:
    """The mean structural similarity (SSIM) of two images, which is 1 where they are equal.

    Each channel is compared under an 11 x 11 Gaussian window of sigma 1.5, as in Wang et al.
    (2004). The arithmetic is at least float32, and both images get gradients.

    Args:
        a: `[..., H, W, C]` floats. A grey image needs a last axis of 1.
        b: The images to compare with, of the same shape.
        padding: "valid" averages over the windows that lie wholly inside the image, as
            scikit-image does, so each side must be at least 11. "same" pads with zeros and has a
            window for every pixel, as the loss of 3D Gaussian splatting does.
        data_range: The difference between white and black, a static positive number.

    Returns:
        `[...]`, in the dtype that `a` and `b` promote to.
    """
    checks.one_of("ssim", "padding", padding, ("valid", "same"))
    data_range = checks.static_float("ssim", "data_range", data_range)
    if not 0 < data_range < math.inf:
        raise ValueError(f"ssim: data_range is {data_range}, but must be positive and finite")
    # Each is checked alone, since promotion would let bytes be compared with floats from 0 to 1.
    (a,), (b,) = checks.floats("ssim", a=a), checks.floats("ssim", b=b)
    a, b = checks.floats("ssim", a=a, b=b)
    checks.shape("ssim", "a", a, (..., "H", "W", "C"))
    checks.shape("ssim", "b", b, a.shape, "like a")
    least = WINDOW if padding == "valid" else 1
    if min(a.shape[-3:-1]) < least or a.shape[-1] == 0:
        raise ValueError(
            f"ssim: a has shape {a.shape}, but must be [..., H, W, C] with at least "
            f"{least} x {least} pixels and one channel for padding={padding!r}"
        )
    return _mean_ssim(a, b, padding, data_range).astype(a.dtype)
