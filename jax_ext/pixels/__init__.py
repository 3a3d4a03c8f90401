"""Multi-band blending, Laplacian pyramids and arithmetic on packed pixels, and SSIM.

A packed pixel is one uint32. The format `"rgba"` has a byte for each channel, with red lowest. The
format `"rgb210"` holds differences, as three signed 10-bit colours and one bit of alpha. A pixel is
*solid* if its alpha is not 0; alpha is never used as a weight.

`blend` also takes float images, and is then differentiable. `ssim` takes only float images.
"""

from jax_ext.pixels._arithmetic import add, subtract
from jax_ext.pixels._blend import blend
from jax_ext.pixels._formats import pack, unpack
from jax_ext.pixels._pyramid import collapse, laplacian_pyramid
from jax_ext.pixels._raw import add_raw, and_raw, multiply_raw, subtract_raw
from jax_ext.pixels._ssim import ssim

__all__ = [
    "add",
    "add_raw",
    "and_raw",
    "blend",
    "collapse",
    "laplacian_pyramid",
    "multiply_raw",
    "pack",
    "ssim",
    "subtract",
    "subtract_raw",
    "unpack",
]
