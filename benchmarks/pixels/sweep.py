"""The sweep's cases for packed arithmetic, pyramids and blends."""

from functools import partial

import jax
import jax.numpy as jnp

from benchmarks.pixels import plain_jax
from benchmarks.sweep_cases import (
    Case,
    Contest,
    any_precision,
    between,
    bits,
    in_float32,
    noise,
    pick,
)
from jax_ext import pixels


def _solid(*shape):
    """Opaque and gently varying, since the plain forms differ in alpha and at the edges."""
    return bits(0, *shape) & 0x030303 | jnp.uint32(0xFF808080)


def _channels(packed):
    return jax.tree.map(lambda x: pixels.unpack(x, "rgba").astype("float32"), packed)


def _plain(own, form, size, levels):
    """The hand-written forms halve exactly, so other sizes are left to this library's own jnp."""
    exact = all(n % 2**levels == 0 for n in size)
    return [form if exact else partial(own, implementation="jnp")]


def arithmetic(op, height, columns):
    own = partial(getattr(pixels, op), formats=("rgba", "rgba", "rgba"), clamp=False)
    forms = [partial(own, implementation="jnp"), *[plain_jax.subtract] * (op == "subtract")]
    darker = lambda: bits(1, height, columns) & jnp.uint32(0xFF7F7F7F)  # so that nothing borrows
    return Contest(own, forms, lambda: (_solid(height, columns), darker()))


def laplacian_pyramid(height, columns, levels):
    own, form = (partial(f.laplacian_pyramid, levels=levels) for f in (pixels, plain_jax))
    view = lambda pyramid: _channels(pixels.collapse(pyramid))
    forms = _plain(own, form, (height, columns), levels)
    return Contest(
        own, forms, lambda: (_solid(height, columns),), view=view, plain_view=view, tolerance=0.01
    )


def collapse(height, columns, levels):
    forms = _plain(pixels.collapse, plain_jax.collapse, (height, columns), levels)
    inputs = lambda: (pixels.laplacian_pyramid(_solid(height, columns), levels),)
    return Contest(
        pixels.collapse, forms, inputs, view=_channels, plain_view=_channels, tolerance=0.01
    )


def blend(count, height, columns, levels):
    own, form = (partial(f.blend, levels=levels) for f in (pixels, plain_jax))
    shape = count, height, columns
    inputs = lambda: (_solid(*shape), (bits(1, *shape) | 1).astype(jnp.uint8))
    forms = _plain(own, form, shape[1:], levels)
    return Contest(own, forms, inputs, view=_channels, plain_view=_channels, tolerance=0.01)


def _interior(result):
    """Of a float blend and its gradients, since the plain form reflects the edges."""
    crop = lambda x: x[..., 8:-8, 8:-8, :] if x.shape[-1] == 4 else x[..., 8:-8, 8:-8]
    return jax.tree.map(crop, result)


def blend_float(count, height, columns, levels, dtype):
    own, shape = partial(pixels.blend, levels=levels), (count, height, columns)
    form = in_float32(partial(plain_jax.blend_float, levels=levels))
    inputs = lambda: (
        noise(0, *shape, 4, dtype=dtype, low=0.1),
        noise(1, *shape, dtype=dtype, low=0.1),
    )
    return Contest(
        own,
        _plain(own, form, shape[1:], levels),
        inputs,
        differentiated=2,
        view=_interior,
        plain_view=_interior,
        tolerance=1e-3,
    )


SMALL = dict(count=2, height=20, columns=24, levels=1)
KNOWN = [
    Case(blend_float, count=2, height=256, columns=256, levels=5, dtype="float32", grad=True),
    Case(blend_float, count=8, height=1080, columns=1920, levels=1, dtype="bfloat16", grad=True),
    Case(arithmetic, op="subtract", height=1081, columns=1921),
]


def _frame(rng, most=2**25):
    """Three in four have sides that halve exactly."""
    levels, side = between(rng, 1, 6), between(rng, 64, (most / 2) ** 0.5)
    unit = pick(rng, [1, *[2**levels] * 3])
    height, columns = (n // unit * unit for n in (side, int(side * rng.uniform(1, 2))))
    return dict(height=height, columns=columns, levels=levels)


def draw(rng):
    for op in ("add", "subtract"):
        frame = _frame(rng)
        yield Case(arithmetic, op=op, height=frame["height"], columns=frame["columns"])
    yield Case(laplacian_pyramid, **_frame(rng))
    yield Case(collapse, **_frame(rng))
    count = between(rng, 2, 12)
    yield Case(blend, count=count, **_frame(rng, 2**26 // count))
    yield Case(blend_float, count=count, **_frame(rng, 2**24 // count), **any_precision(rng))
