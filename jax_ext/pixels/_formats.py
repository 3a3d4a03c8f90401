"""The two layouts of a 32-bit pixel."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_ext._core import checks
from jax_ext._core.operation import operation
from jax_ext.pixels import _checks

Format = Literal["rgba", "rgb210"]


def decode(pixels: Array, format: Format) -> list[Array]:
    """R, G, B and A, each as int32 in the shape of `pixels`."""
    words = pixels.astype(np.int32)
    if format == "rgba":
        return [words >> shift & 255 for shift in (0, 8, 16, 24)]
    return [*(words << (22 - shift) >> 22 for shift in (0, 10, 20)), words >> 31 & 255]


def encode(channels: Sequence[Any], format: Format, clamp: bool = True) -> Array:
    """The inverse of `decode`, for JAX or NumPy integers of any dtype."""
    if format == "rgb210":
        r, g, b = (c.astype(np.uint32) & 1023 for c in channels[:3])
        return r | g << 10 | b << 20 | (channels[3] > 0).astype(np.uint32) << 31
    if clamp:
        channels = [c.clip(0, min(255, jnp.iinfo(c.dtype).max)) for c in channels]
    r, g, b, a = (c.astype(np.uint32) for c in channels)
    return r | g << 8 | b << 16 | a << 24


@operation("channels")
def pack(
    channels: Annotated[ArrayLike, "*pixels 4"], format: Format, *, clamp: bool = True
) -> Annotated[Array, "*pixels"]:
    """Packs integer channels into uint32 pixels.

    Args:
      channels: `(r, g, b, a)`, in any integer dtype.
      format: `"rgba"` has a byte for each channel, red lowest. `"rgb210"` has signed 10-bit
        colours, which wrap, and sets bit 31 where `a > 0`.
      clamp: Whether `"rgba"` channels are clamped to 0..255. If not, they are shifted and ORed
        unmasked, so that one which does not fit spills into the higher ones.

    Returns:
      The packed pixels.

    Raises:
      TypeError: If `channels` is not integers.
      ValueError: If the last axis is not 4, or the format is unknown.

    Examples:
      >>> from jax_ext import pixels
      >>> hex(pixels.pack([1, 2, 300, 255], "rgba"))
      '0xffff0201'
    """
    checks.one_of("pack", "format", format, _checks.FORMATS)
    x = _checks.unconverted("pack", "channels", channels)
    if not jnp.issubdtype(x.dtype, jnp.integer):
        raise TypeError(f"pack: channels has dtype {x.dtype}, but must be integers")
    checks.shape("pack", "channels", x, (..., 4), "as (r, g, b, a)")
    clamp = checks.static_bool("pack", "clamp", clamp)
    return jnp.asarray(encode([x[..., c] for c in range(4)], format, clamp))


@operation("pixels")
def unpack(
    pixels: Annotated[ArrayLike, "*pixels"], format: Format
) -> Annotated[Array, "*pixels 4"]:
    """Splits uint32 pixels into their channels.

    Args:
      pixels: The packed pixels.
      format: `"rgba"` or `"rgb210"`, as for `pack`.

    Returns:
      `(r, g, b, a)`. The dtype is uint8 for `"rgba"`, and int16 for `"rgb210"`, whose alpha reads
      as 0 or 255.

    Raises:
      TypeError: If `pixels` is not uint32.
      ValueError: If the format is unknown.

    Examples:
      >>> from jax_ext import pixels
      >>> pixels.unpack(0x800007FF, "rgb210").tolist()
      [-1, 1, 0, 255]
    """
    checks.one_of("unpack", "format", format, _checks.FORMATS)
    channels = decode(_checks.packed("unpack", "pixels", pixels), format)
    return jnp.stack(channels, -1).astype(np.uint8 if format == "rgba" else np.int16)
