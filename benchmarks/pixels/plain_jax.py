"""The best that plain JAX does. The pyramids take every pixel for solid, which is less work."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def subtract(a: Array, b: Array) -> Array:
    solid = (b >> 24) != 0
    parts = [((a >> s & 255) - solid * (b >> s & 255) & 255) << s for s in (0, 8, 16)]
    return parts[0] | parts[1] | parts[2] | (a >> 24 << 24)


def _blur(x: Array, axis: int, step: int) -> Array:
    """The 1-4-6-4-1 filter along one axis, keeping every step-th sample."""
    n = x.shape[axis]
    x = jnp.pad(x, [(2, 2) if a == axis else (0, 0) for a in range(x.ndim)], "reflect")
    taps = enumerate((1, 4, 6, 4, 1))
    return sum(c / 16 * lax.slice_in_dim(x, i, i + n, step, axis) for i, c in taps)


def _down(x: Array) -> Array:
    return _blur(_blur(x, x.ndim - 2, 2), x.ndim - 1, 2)


def _up(x: Array) -> Array:
    for axis in (x.ndim - 2, x.ndim - 1):
        n = x.shape[axis]
        p = jnp.pad(x, [(1, 1) if a == axis else (0, 0) for a in range(x.ndim)], "edge")
        before, after = lax.slice_in_dim(p, 0, n, 1, axis), lax.slice_in_dim(p, 2, n + 2, 1, axis)
        pair = jnp.stack([(before + 6 * x + after) / 8, (x + after) / 2], axis + 1)
        x = pair.reshape(*x.shape[:axis], 2 * n, *x.shape[axis + 1 :])
    return x


def _planes(pixels: Array) -> Array:
    return jnp.stack([(pixels >> s & 255).astype(jnp.float32) for s in (0, 8, 16)], -3)


def _rgba(planes: Array) -> Array:
    r, g, b = jnp.clip(planes + 0.5, 0, 255).astype(jnp.uint32)
    return r | g << 8 | b << 16 | jnp.uint32(255 << 24)


def _blend_planes(x: Array, m: Array, levels: int) -> Array:
    mix = lambda y: (y * m).sum(0) / (m.sum(0) + 1e-5)
    if levels == 0:
        return mix(x)
    coarse = _down(x)
    return mix(x - _up(coarse)) + _up(_blend_planes(coarse, _down(m), levels - 1))


def blend(images: Array, masks: Array, levels: int = 5) -> Array:
    return _rgba(_blend_planes(_planes(images), masks[:, None] / 255.0, levels))


def blend_float(images: Array, masks: Array, levels: int = 5) -> Array:
    r, g, b = _blend_planes(jnp.moveaxis(images[..., :3], -1, 1), masks[:, None], levels)
    return jnp.stack([r, g, b, jnp.ones_like(r)], -1)


def laplacian_pyramid(image: Array, levels: int = 5) -> list[Array]:
    if levels == 0:
        return [image]
    coarse = _rgba(_down(_planes(image)))
    r, g, b = (_planes(image) - jnp.floor(_up(_planes(coarse)) + 0.5)).astype(jnp.int32) & 1023
    band = (r | g << 10 | b << 20).astype(jnp.uint32) | jnp.uint32(1 << 31)
    return [band, *laplacian_pyramid(coarse, levels - 1)]


def collapse(pyramid: list[Array]) -> Array:
    band, *rest = pyramid
    if not rest:
        return band
    differences = jnp.stack([band.astype(jnp.int32) << s >> 22 for s in (22, 12, 2)])
    return _rgba(differences + _up(_planes(collapse(rest))))


def ssim_loss(x, y):
    """On `[C, H, W]`, padded with zeros. Shifted slices are far faster than a convolution."""
    taps = np.exp(-((np.arange(11) - 5.0) ** 2) / 4.5)
    taps = (taps / taps.sum()).tolist()

    def blur(v):
        for axis in (1, 2):
            n, v = v.shape[axis], jnp.pad(v, [(5 * (a == axis),) * 2 for a in range(3)])
            v = sum(t * lax.slice_in_dim(v, i, i + n, axis=axis) for i, t in enumerate(taps))
        return v

    a, b = blur(x), blur(y)
    top = (2 * a * b + 1e-4) * (2 * (blur(x * y) - a * b) + 9e-4)
    bottom = (a * a + b * b + 1e-4) * (blur(x * x) - a * a + blur(y * y) - b * b + 9e-4)
    return 0.8 * jnp.abs(x - y).mean() + 0.2 * (1 - (top / bottom).mean())
