"""Lossless Laplacian pyramids of packed pixels."""

from collections.abc import Sequence
from typing import Annotated, Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jax_ext._core import checks
from jax_ext._core.checks import Implementation
from jax_ext._core.kernel import Arrays, Kernel, Shapes
from jax_ext._core.operation import operation
from jax_ext.pixels import _checks
from jax_ext.pixels._filter import double, halve, level_shapes
from jax_ext.pixels._formats import Format, decode, encode

MAX_LEVELS = 32  # any image is one pixel by then


def _planes(pixels: Array, format: Format) -> Array:
    """`[4, H, W]`: R, G, B and 1 for a solid pixel, and zeros for any other."""
    r, g, b, a = decode(pixels, format)
    return jnp.where(a > 0, jnp.stack([r, g, b, jnp.ones_like(a)]), 0)


def _mean(sums: Array) -> Array:
    """Filtered planes as planes again, rounded half up."""
    return lax.div(sums + (sums[3:] >> 1), jnp.broadcast_to(jnp.maximum(sums[3:], 1), sums.shape))


def _predict(coarse: Array, shape: tuple[int, ...]) -> Array:
    return _mean(double(coarse, shape, "constant"))[:3]


def _pixels(colors: Array, solid: Array, format: Format) -> Array:
    return encode([*(colors * solid), 255 * solid], format)


def _split_reference(image: Array, levels: int) -> Arrays:
    if image.size == 0:
        return _named([jnp.zeros(shape, np.uint32) for shape in level_shapes(image.shape, levels)])
    fine, pyramid = _planes(image, "rgba"), []
    for _ in range(levels):
        coarse = _mean(halve(fine))
        pyramid.append(_pixels(fine[:3] - _predict(coarse, fine.shape), fine[3], "rgb210"))
        fine = coarse
    return _named([*pyramid, _pixels(fine[:3], fine[3], "rgba")])


def _collapse_reference(levels: int, **pyramid: Array) -> Arrays:
    if pyramid["level0"].size == 0:
        return {"image": pyramid["level0"]}
    image = pyramid[f"level{levels}"]
    for level in reversed(range(levels)):
        band = _planes(pyramid[f"level{level}"], "rgb210")
        image = _pixels(band[:3] + _predict(_planes(image, "rgba"), band.shape), band[3], "rgba")
    return {"image": image}


def _named(pyramid: Sequence[Any]) -> dict[str, Any]:
    return {f"level{level}": x for level, x in enumerate(pyramid)}


def _split_shapes(image: Any, levels: int) -> Shapes:
    return _named([(shape, np.uint32) for shape in level_shapes(image.shape, levels)])


_split = Kernel(
    "laplacian_pyramid",
    _split_shapes,
    _split_reference,
    indexed=lambda image, **_: image.shape[0],
)
_collapse = Kernel(
    "collapse",
    lambda level0, **_: {"image": (level0.shape, np.uint32)},
    _collapse_reference,
    indexed=lambda level0, **_: level0.shape[0],
)


def _image(op: str, name: str, value: Any) -> Array:
    image = _checks.packed(op, name, value)
    checks.shape(op, name, image, ("H", "W"))
    _checks.sides(op, name, image.shape)
    return image


@operation("image")
def laplacian_pyramid(
    image: Annotated[ArrayLike, "height width"],
    levels: int,
    *,
    implementation: Implementation = None,
) -> list[Annotated[Array, "_ _"]]:
    """Splits a packed image into a Laplacian pyramid, which `collapse` inverts without loss.

    The pyramid is that of Burt and Adelson (1983), with the 1-4-6-4-1 filter. Pixels whose alpha is
    0 are left out of the filter, and are 0 in the bands. The arithmetic is in integers, so every
    implementation gives the same bits.

    Args:
      image: Packed `"rgba"` pixels.
      levels: The static number of bands, from 0 to 32.
      implementation: `None` runs the CUDA kernels on an NVIDIA GPU and jnp elsewhere. `"cuda"` or
        `"jnp"` forces one of the two.

    Returns:
      A list of `levels` `"rgb210"` bands, finest first, followed by the `"rgba"` top. Each has half
      the height and width of the one before, rounded up. With no levels, the image is its own top.

    Raises:
      TypeError: If `image` is not uint32.
      ValueError: If `image` does not have two axes, or `levels` is out of range.

    Examples:
      >>> import numpy as np
      >>> from jax_ext import pixels
      >>> image = np.full((5, 8), 0xFF102030, np.uint32)
      >>> [level.shape for level in pixels.laplacian_pyramid(image, 2)]
      [(5, 8), (3, 4), (2, 2)]
    """
    op = "laplacian_pyramid"
    checks.implementation(op, implementation)
    image = _image(op, "image", image)
    levels = checks.static_int(op, "levels", levels, 0, MAX_LEVELS)
    if levels == 0:
        return [image]
    return list(_split({"image": image}, implementation=implementation, levels=levels).values())


@operation("pyramid")
def collapse(
    pyramid: Sequence[Annotated[ArrayLike, "_ _"]], *, implementation: Implementation = None
) -> Annotated[Array, "height width"]:
    """Rebuilds the image from a Laplacian pyramid.

    Pixels whose alpha was not 0 get their colours back exactly, with alpha 255, and all others are
    0. Colours are clamped to 0..255 at each level, which matters only if the bands were edited. A
    top with no bands is returned unchanged.

    Args:
      pyramid: The bands and the top, as `laplacian_pyramid` returns them.
      implementation: `None` runs the CUDA kernels on an NVIDIA GPU and jnp elsewhere. `"cuda"` or
        `"jnp"` forces one of the two.

    Returns:
      Packed `"rgba"` pixels, in the shape of the finest band.

    Raises:
      TypeError: If `pyramid` is not a list of uint32 arrays.
      ValueError: If it is empty, or a level is not half the size of the one before.

    Examples:
      >>> import numpy as np
      >>> from jax_ext import pixels
      >>> image = np.uint32([[0xFF000000, 0xFFFFFFFF, 0xFF123456]])
      >>> bool((pixels.collapse(pixels.laplacian_pyramid(image, 1)) == image).all())
      True
    """
    op = "collapse"
    checks.implementation(op, implementation)
    if not isinstance(pyramid, list | tuple):
        got = type(pyramid).__name__
        raise TypeError(f"{op}: pyramid is a {got}, but must be a list of bands and then the top")
    if not pyramid:
        raise ValueError(f"{op}: pyramid is empty, but must hold at least the top")
    parts = [_image(op, f"pyramid[{level}]", x) for level, x in enumerate(pyramid)]
    levels = len(parts) - 1
    for level, shape in enumerate(level_shapes(parts[0].shape, levels)):
        checks.shape(op, f"pyramid[{level}]", parts[level], shape, "to halve the level before")
    if levels == 0:
        return parts[0]
    return _collapse(_named(parts), implementation=implementation, levels=levels)["image"]
