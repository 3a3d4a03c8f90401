"""Packed 32-bit pixels: arithmetic, lossless Laplacian pyramids and multi-band blending."""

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
