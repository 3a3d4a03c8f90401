"""Multi-band blending of packed or float images."""

import math
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jax_ext._core import checks
from jax_ext._core.checks import Implementation
from jax_ext._core.gradients import Differentiable
from jax_ext._core.kernel import Arrays, Kernel
from jax_ext._core.operation import operation
from jax_ext.pixels import _checks
from jax_ext.pixels._filter import DOUBLED_TOTAL, HALVED_TOTAL, double, halve
from jax_ext.pixels._formats import decode, encode


def _shares(weights: Array) -> tuple[Array, Array]:
    """Weights `[K, 1, H, W]` that total 1, or 0 where no image covers, and where one does."""
    total = lax.stop_gradient(weights).sum(0)
    covered = ~(total < jnp.finfo(total.dtype).tiny)
    # Far from a mask the total is so small that its square, which a quotient's gradient needs,
    # would underflow. A constant factor changes no share, and brings the total to 1.
    scaled = jnp.where(covered, weights, 0) / jnp.where(covered, total, 1)
    return scaled / jnp.where(covered, scaled.sum(0), 1), covered


def _blend_level(
    colors: Array, weights: Array, solid: Array, levels: int, wrap: bool
) -> tuple[Array, Array]:
    """The blend `[3, H, W]` of planes `[K, 3 or 1, H, W]`, which are 0 where not solid.

    Each image is corrected by how far its coarser level is from their blend. That equals mixing
    the bands and collapsing them, since the shares total 1.
    """
    if levels > 0:
        sums = halve(jnp.concatenate([colors, weights, solid], 1), wrap) / HALVED_TOTAL
        coverage = lax.stop_gradient(sums[:, 4:])
        coarse = sums[:, :3] / jnp.where(coverage > 0, coverage, 1)
        coarse_solid = (coverage > 0).astype(solid.dtype)
        blended, _ = _blend_level(coarse, sums[:, 3:4], coarse_solid, levels - 1, wrap)
        colors += double(blended - coarse, colors.shape, "edge", wrap) / DOUBLED_TOTAL
    shares, covered = _shares(weights)
    # Not `.sum(0)`, which jaxlib 0.10.2 can fuse wrongly on a CPU: the picture then turns grey.
    mixed = sum(
        map(jnp.multiply, jnp.unstack(shares), jnp.unstack(colors)), jnp.zeros_like(colors[0])
    )
    return jnp.where(covered, mixed, 0), covered


def _blend_planes(planes: Array, masks: Array, levels: int, wrap: bool) -> Array:
    """`[K, 4, H, W]` and `[K, H, W]` to `[4, H, W]`, whose alpha is 0 or 1."""
    if planes.size == 0:
        return planes.sum(0)
    solid, masks = planes[:, 3:] > 0, masks[:, None]
    colors, weights = jnp.where(solid, planes[:, :3], 0), jnp.where(solid & ~(masks < 0), masks, 0)
    blended, covered = _blend_level(colors, weights, solid.astype(planes.dtype), levels, wrap)
    return jnp.concatenate([blended, covered.astype(planes.dtype)])


def _float_reference(images: Array, masks: Array, levels: int, wrap: bool) -> Arrays:
    real = checks.accumulator(images.dtype)
    planes = _blend_planes(
        jnp.moveaxis(images, -1, 1).astype(real), masks.astype(real), levels, wrap
    )
    return {"blended": jnp.moveaxis(planes, 0, -1)}


def _packed_reference(images: Array, masks: Array, levels: int, wrap: bool) -> Arrays:
    def one_frame(frame: Array) -> Array:
        planes = jnp.stack(decode(frame, "rgba"), 1).astype(np.float32)
        blended = _blend_planes(planes, masks.astype(np.float32), levels, wrap)
        r, g, b, covered = jnp.round(blended).astype(np.int32)
        return encode([r, g, b, 255 * covered], "rgba")

    return {"blended": jax.vmap(one_frame)(images)}


# The masks are a table, so that the frames of a video share one copy of them.
_packed = Kernel(
    "blend_packed",
    lambda images, masks, **_: {"blended": ((images.shape[0], *masks.shape[1:]), np.uint32)},
    _packed_reference,
    tables={"masks"},
    indexed=lambda images, **_: math.prod(images.shape[:3]),
)
_float = Differentiable(
    Kernel(
        "blend_float",
        lambda images, **_: {"blended": (images.shape[1:], images.dtype)},
        _float_reference,
        indexed=lambda images, **_: math.prod(images.shape[:2]),
    ),
    wrt=("images", "masks"),
)


def _operands(images: Any, masks: Any) -> tuple[Array, Array]:
    images = _checks.unconverted("blend", "images", images)
    masks = _checks.unconverted("blend", "masks", masks)
    if images.dtype == np.uint32:
        checks.shape("blend", "images", images, ("K", "H", "W"), "for packed pixels")
        if masks.dtype != np.uint8:
            raise TypeError(
                f"blend: masks has dtype {masks.dtype}, but must be uint8 for packed images"
            )
    elif jnp.issubdtype(images.dtype, jnp.floating):
        checks.shape("blend", "images", images, ("K", "H", "W", 4), "for float pixels")
        if not jnp.issubdtype(masks.dtype, jnp.floating):
            raise TypeError(
                f"blend: masks has dtype {masks.dtype}, but must be float for float images"
            )
        images, masks = checks.floats("blend", images=images, masks=masks)
    else:
        raise TypeError(
            f"blend: images has dtype {images.dtype}, but must be uint32 pixels [K, H, W] "
            "(see pack) or floats [K, H, W, 4]"
        )
    checks.shape("blend", "masks", masks, images.shape[:3], "to match images")
    _checks.sides("blend", "images", masks.shape)
    return jnp.asarray(images), jnp.asarray(masks)


@operation("images", "masks")
def blend(
    images: Annotated[ArrayLike, "images height width *rgba"],
    masks: Annotated[ArrayLike, "images height width"],
    *,
    levels: int = 5,
    wrap: bool = False,
    implementation: Implementation = None,
) -> Annotated[Array, "height width *rgba"]:
    """Blends aligned images band by band: detail over short distances, brightness over long ones.

    This is the multi-band blend of Burt and Adelson, "A Multiresolution Spline with Application to
    Image Mosaics" (1983). An image's weight is its mask where its alpha is above 0, and 0
    elsewhere. The weights are blurred and normalised at each level, so neither their scale nor the
    order of the images matters, apart from rounding. Each implementation gives the same bits on
    every run.

    Args:
      images: Packed uint32 `"rgba"` pixels, or floats from 0 to 1 with a last axis of 4.
      masks: The weight of each pixel: uint8 for packed images, and floats for float ones. A
        negative weight counts as 0.
      levels: How many times the images are halved. A seam fades over about `2**(levels + 1)`
        pixels; 0 gives the weighted mean.
      wrap: Whether the left and right edges meet, as in a 360-degree panorama.
      implementation: `None` runs the CUDA kernels on an NVIDIA GPU and jnp elsewhere. `"cuda"` or
        `"jnp"` forces one of the two.

    Returns:
      One image of the same kind, which is opaque where any image has weight and 0 elsewhere. Packed
      colours are rounded and clamped, and the kernels agree with jnp to within 1 in 255. Float
      colours are summed in at least float32, are not clamped, and have gradients with respect to
      the images' colours and the masks.

    Raises:
      TypeError: If the dtypes of `images` and `masks` are not one of those two pairs.
      ValueError: If a shape or option is wrong.

    Examples:
      >>> import numpy as np
      >>> from jax_ext import pixels
      >>> images = pixels.pack([[[[100, 0, 0, 255]] * 8], [[[200, 0, 0, 255]] * 8]], "rgba")
      >>> masks = np.uint8([[[255] * 4 + [0] * 4], [[0] * 4 + [255] * 4]])
      >>> pixels.unpack(pixels.blend(images, masks, levels=1), "rgba")[0, :, 0].tolist()
      [101, 103, 113, 138, 165, 184, 196, 200]
    """
    images, masks = _operands(images, masks)
    checks.implementation("blend", implementation)
    # Once a level is a single pixel, more levels change nothing.
    useful = max(max(masks.shape[1:]) - 1, 0).bit_length()
    levels = min(checks.static_int("blend", "levels", levels), useful)
    kernel = _packed if images.dtype == np.uint32 else _float
    return kernel(
        {"images": images, "masks": masks},
        implementation=implementation,
        levels=levels,
        wrap=checks.static_bool("blend", "wrap", wrap),
    )["blended"]
