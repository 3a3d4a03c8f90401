"""Packed-pixel arithmetic, pyramids and blends of 7680 x 3840 panoramas, with five levels."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.pixels import opencv, plain_jax
from benchmarks.report import Report
from benchmarks.timing import Host, Jax, with_grad
from jax_ext import pixels

HEIGHT, WIDTH = 3840, 7680
SIZE = f"{WIDTH}x{HEIGHT}"


def noise(count: int, height: int = HEIGHT, width: int = WIDTH) -> Array:
    return jax.random.bits(jax.random.key(0), (count, height, width), jnp.uint32)


@jax.jit
def alphas(images: Array) -> Array:
    return (images >> 24).astype(jnp.uint8)


@jax.jit
def rig(images: Array) -> tuple[Array, Array]:
    """A ring of cameras. Each owns a sector of the panorama, and sees half as much again."""
    count, _, width = images.shape
    turn = (jnp.arange(width) * count / width - jnp.arange(count)[:, None, None] + 0.25) % count
    masks = jnp.broadcast_to((turn >= 0.25) & (turn < 1.25), images.shape)
    return jnp.where(turn < 1.5, images | jnp.uint32(255 << 24), 0), masks * jnp.uint8(255)


def subtract(report: Report, name: str, height: int, with_peers: bool) -> None:
    a, b = noise(2, height)
    op = functools.partial(pixels.subtract, formats=("rgba", "rgba", "rgba"), clamp=False)
    fallback = Jax(functools.partial(op, implementation="jnp"), a, b)
    peers = {"plain JAX": [Jax(plain_jax.subtract, a, b), fallback]} if with_peers else {}
    ours = Jax(op, a, b)
    report.compare(name, ours, peers, 3 * a.nbytes)


def add(report: Report, name: str) -> None:
    a, b = noise(2)
    op = functools.partial(pixels.add, formats=("rgb210", "rgba", "rgba"))
    ours, fallback = (
        Jax(functools.partial(op, implementation=path), a, b) for path in (None, "jnp")
    )
    report.compare(name, ours, {"plain JAX": fallback}, 3 * a.nbytes)


def pyramid(report: Report, name: str, height: int, with_peers: bool, collapse: bool) -> None:
    image = noise(1, height)[0]
    split = functools.partial(pixels.laplacian_pyramid, levels=5)
    levels = split(image)
    if collapse:
        ours, plain = (
            Jax(pixels.collapse, levels),
            Jax(plain_jax.collapse, levels),
        )
    else:
        ours, plain = Jax(split, image), Jax(plain_jax.laplacian_pyramid, image)
    floor = image.nbytes + sum(level.nbytes for level in levels)
    report.compare(name, ours, {"plain JAX": plain} if with_peers else {}, floor)


def blend(
    report: Report, name: str, shape: tuple[int, int, int], with_peers: bool, ring: bool = False
) -> None:
    images = noise(*shape)
    images, masks = rig(images) if ring else (images, alphas(images))
    op = functools.partial(pixels.blend, wrap=ring)
    peers = {
        "plain JAX": Jax(plain_jax.blend, images, masks),
        "OpenCV": Host(lambda: opencv.prepare_blend(images, masks)),
    }
    floor = images.nbytes + masks.nbytes + images.nbytes // len(images)
    report.compare(name, Jax(op, images, masks), peers if with_peers else {}, floor)


def blend_float(report: Report, name: str, gradients: bool) -> None:
    packed = noise(2, HEIGHT // 2, WIDTH // 2)
    images, masks = pixels.unpack(packed, "rgba") / 255, alphas(packed) / 255
    ours, plain = (
        Jax(with_grad(fn, 2) if gradients else fn, images, masks)
        for fn in (pixels.blend, plain_jax.blend_float)
    )
    floor = (1 + gradients) * (images.nbytes + masks.nbytes) + images.nbytes // 2
    report.compare(name, ours, {"plain JAX": plain}, floor)


def ssim(report: Report, name: str) -> None:
    """Splatting's loss, 0.8 L1 + 0.2 (1 - SSIM), with each side in its own best layout."""
    a, b = jax.random.uniform(jax.random.key(0), (2, 1080, 1920, 3))
    score = functools.partial(pixels.ssim, padding="same")
    loss = lambda a, b: 0.8 * jnp.abs(a - b).mean() + 0.2 * (1 - score(a, b))
    planes = [x.transpose(2, 0, 1) for x in (a, b)]
    plain = Jax(jax.value_and_grad(plain_jax.ssim_loss), *planes)
    report.compare(name, Jax(jax.value_and_grad(loss), a, b), {"plain JAX": plain}, 3 * a.nbytes)


def run(report: Report) -> None:
    small = f"{WIDTH // 2}x{HEIGHT // 2}"
    workloads = {
        f"subtract {SIZE}": (subtract, HEIGHT, True),
        f"add {SIZE}": (add,),
        f"laplacian_pyramid {SIZE}": (pyramid, HEIGHT, True, False),
        f"collapse {SIZE}": (pyramid, HEIGHT, True, True),
        f"blend 2 of {SIZE}": (blend, (2, HEIGHT, WIDTH), True),
        f"blend 2 of {WIDTH + 1}x{HEIGHT + 1}": (blend, (2, HEIGHT + 1, WIDTH + 1), False),
        f"blend ring of 6, {SIZE}": (blend, (6, HEIGHT, WIDTH), True, True),
        f"blend float 2 of {small}": (blend_float, False),
        f"blend float 2 of {small}, gradients": (blend_float, True),
        "ssim and L1 1920x1080, gradient": (ssim,),
        f"subtract {SIZE} x10": (subtract, 10 * HEIGHT, False),
        f"laplacian_pyramid {SIZE} x10": (pyramid, 10 * HEIGHT, False, False),
        f"collapse {SIZE} x10": (pyramid, 10 * HEIGHT, False, True),
        f"blend 2 of {SIZE} x10": (blend, (2, 10 * HEIGHT, WIDTH), False),
        f"blend 20 of {SIZE}": (blend, (20, HEIGHT, WIDTH), False),
    }
    for name, (measure, *options) in workloads.items():
        if report.wants(name):
            measure(report, name, *options)
