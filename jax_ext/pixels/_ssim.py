"""Structural similarity, as defined by Wang, Bovik, Sheikh and Simoncelli (2004)."""

import functools
import math
from typing import Annotated, Any, Literal

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jax_ext._core import checks
from jax_ext._core.checks import Implementation
from jax_ext._core.gradients import Differentiable
from jax_ext._core.kernel import Arrays, Kernel, Shapes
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


def _reference(a: Array, b: Array, padding: str, data_range: float) -> Arrays:
    a, b = a / data_range, b / data_range
    # A variance is a difference of two moments, which cancel less if taken about the image's mean.
    centre = lax.stop_gradient((a + b).mean((0, 1)))
    if padding == "same":
        a, b = (jnp.pad(x, [(RADIUS, RADIUS)] * 2 + [(0, 0)]) for x in (a, b))

    # In terms of s = a + b and d = a - b, each of the paper's two factors is 1 minus a ratio. That
    # takes four blurs instead of five, and keeps its accuracy as the images become alike.
    s, d = a + b - centre, a - b
    mean_s, mean_d = _blur(s), _blur(d)
    variance_s, variance_d = _blur(s * s) - mean_s**2, _blur(d * d) - mean_d**2
    dimmer = 2 * mean_d**2 / ((mean_s + centre) ** 2 + mean_d**2 + 2 * MEAN_FLOOR)
    rougher = 2 * variance_d / (variance_s + variance_d + 2 * VARIANCE_FLOOR)
    score = 1 - (dimmer + rougher - dimmer * rougher).mean()
    # Only the backward kernel reads `slopes`. The reference is differentiated as it stands.
    return dict(score=score, slopes=jnp.zeros((*mean_s.shape, 4)))


def _shapes(a: Any, padding: str, **_: Any) -> Shapes:
    lost = WINDOW - 1 if padding == "valid" else 0
    height, width, channels = a.shape
    return dict(score=((), a.dtype), slopes=((height - lost, width - lost, channels, 4), a.dtype))


_ssim = Differentiable(
    Kernel("ssim", _shapes, _reference, optional=["slopes"]),
    wrt=["a", "b"],
    saved=["slopes"],
)


@operation("a", "b")
def ssim(
    a: Annotated[ArrayLike, "*batch height width channels"],
    b: Annotated[ArrayLike, "*batch height width channels"],
    *,
    padding: Literal["valid", "same"] = "valid",
    data_range: float = 1.0,
    implementation: Implementation = None,
) -> Annotated[Array, "*batch"]:
    """The mean structural similarity (SSIM) of two images, which is 1 where they are equal.

    Each channel is compared under an 11 x 11 Gaussian window of sigma 1.5, as in Wang et al.
    (2004). The arithmetic is at least float32, and both images get gradients.

    Args:
      a: Float images. A grey image needs a last axis of 1.
      b: The images to compare them with.
      padding: "valid" averages over the windows that lie wholly inside the image, as scikit-image
        does, so each side must be at least 11. "same" pads with zeros and has a window for every
        pixel, as the loss of 3D Gaussian splatting does.
      data_range: The difference between white and black, a static positive number.
      implementation: `"cuda"` runs the CUDA kernels and `"jnp"` runs plain jnp. `None` runs the
        kernels where it can. They have no float64.

    Returns:
      The score of each pair, in the dtype that `a` and `b` promote to.

    Raises:
      TypeError: If an image is not floats.
      ValueError: If the shapes differ or are too small for `padding`, or an option is wrong.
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
    implementation = checks.without_float64("ssim", implementation, a.dtype)
    images = {name: x.astype(checks.accumulator(x.dtype)) for name, x in dict(a=a, b=b).items()}
    options: dict[str, Any] = dict(padding=padding, data_range=data_range)
    found = _ssim(images, batch_ndim=a.ndim - 3, implementation=implementation, **options)
    return found["score"].astype(a.dtype)
