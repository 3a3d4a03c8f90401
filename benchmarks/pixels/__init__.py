"""Packed-pixel arithmetic, pyramids and blending beside plain JAX and OpenCV."""
