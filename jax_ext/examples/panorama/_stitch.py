"""Stitch overlapping photographs into a panorama, with hard seams and with multi-band blending."""

import argparse
import functools
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.ndimage import map_coordinates
from PIL import Image
from tqdm import tqdm

import jax_ext
from jax_ext import pixels
from jax_ext.examples.panorama import _photographs
from jax_ext.examples.panorama._photographs import Photograph

MAX_PIXELS = 2**28  # a larger panorama almost surely comes from a wrong homography


def canvas(photographs: Sequence[Photograph]) -> tuple[np.ndarray, tuple[int, int]]:
    """The map from panorama pixels to the reference's, and a (height, width) that holds all."""
    corners = []
    for photograph in photographs:
        bottom, right = np.subtract(photograph.rgba.shape[:2], 1)
        x, y, w = photograph.homography @ [[0, right, 0, right], [0, 0, bottom, bottom], [1] * 4]
        if not ((w > 0).all() or (w < 0).all()):
            raise ValueError(f"the homography of {photograph.name} maps part of it to infinity")
        corners.append([x / w, y / w])
    lower, upper = np.floor(np.min(corners, (0, 2))), np.ceil(np.max(corners, (0, 2)))
    width, height = upper - lower + 1
    if width * height > MAX_PIXELS:
        raise ValueError(
            f"the homographies give a panorama of {width:.0f} x {height:.0f}, "
            f"but it may have at most {MAX_PIXELS} pixels"
        )
    return np.array([[1, 0, lower[0]], [0, 1, lower[1]], [0, 0, 1]]), (int(height), int(width))


@functools.partial(jax.jit, static_argnames="shape")
def warp(rgba: Array, to_photograph: Array, shape: tuple[int, int]) -> tuple[Array, Array]:
    """A photograph as packed pixels on the panorama, and how far each lies inside its frame."""
    rows, columns = jnp.indices(shape, jnp.float32)
    x, y, w = (a * columns + b * rows + c for a, b, c in to_photograph)
    x, y = x / w, y / w
    height, width = rgba.shape[:2]
    across, down = jnp.minimum(x + 0.5, width - 0.5 - x), jnp.minimum(y + 0.5, height - 0.5 - y)

    # Weighting by alpha keeps the colour of transparent pixels out of their neighbours.
    sample = lambda plane: map_coordinates(plane, [y, x], order=1, mode="nearest")
    opacity = rgba[..., 3] / 255
    alpha = sample(opacity)
    colors = [sample(rgba[..., c] * opacity) / jnp.maximum(alpha, 0.5) for c in range(3)]
    solid = (across > 0) & (down > 0) & (alpha >= 0.5)
    channels = jnp.round(jnp.stack([*colors, 255 * solid], -1)).astype(jnp.int32)
    return jnp.where(solid, pixels.pack(channels, "rgba"), 0), jnp.where(solid, across * down, 0)


def align(photographs: Sequence[Photograph]) -> tuple[Array, Array]:
    """Packed images `[K, H, W]`, and masks that give each pixel to the one it lies deepest in."""
    to_reference, shape = canvas(photographs)
    warped = [
        warp(photograph.rgba, np.linalg.solve(photograph.homography, to_reference), shape)
        for photograph in tqdm(photographs, "warping", leave=False, disable=None)
    ]
    images, depths = (jnp.stack(parts) for parts in zip(*warped, strict=True))
    owned = (depths.argmax(0) == jnp.arange(len(images))[:, None, None]) & (depths > 0)
    return images, owned * jnp.uint8(255)


def seam_step(rgba: np.ndarray, masks: np.ndarray) -> float:
    """How visible the seams are: the mean jump in brightness from one photograph to the next.

    Jumps are averaged along each seam with their signs, so that the scene's own detail cancels.
    """
    owners = np.where(masks.any(0), masks.argmax(0), -1)
    brightness = rgba[..., :3].mean(-1)
    jumps = np.zeros((len(masks), len(masks)))
    length = 0
    for owner, value in [(owners, brightness), (owners.T, brightness.T)]:
        before, after = owner[:-1], owner[1:]
        seam = (before != after) & (before >= 0) & (after >= 0)
        np.add.at(jumps, (before[seam], after[seam]), np.diff(value, axis=0)[seam])
        length += seam.sum()
    return np.abs(jumps - jumps.T).sum() / 2 / max(length, 1)


def stitch(photographs: Sequence[Photograph], levels: int, out: Path) -> None:
    images, masks = align(photographs)
    count, height, width = images.shape
    print(f"{count} photographs on {width} x {height}, path: {jax_ext.default_implementation()}")
    out.mkdir(parents=True, exist_ok=True)
    for name, bands in [("hard_seams.png", 0), ("panorama.png", levels)]:
        blend = jax.jit(functools.partial(pixels.blend, levels=bands))
        blend(images, masks).block_until_ready()  # compiles
        start = time.perf_counter()
        blended = blend(images, masks).block_until_ready()
        milliseconds = 1e3 * (time.perf_counter() - start)
        rgba = np.asarray(pixels.unpack(blended, "rgba"))
        Image.fromarray(rgba).save(out / name)
        step = seam_step(rgba, np.asarray(masks))
        print(f"{out / name}: seams jump {step:.2f} of 255; blended in {milliseconds:.2f} ms")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m jax_ext.examples.panorama", description=__doc__)
    parser.add_argument(
        "--data",
        type=Path,
        metavar="DIR",
        help=f"a folder of photographs with {_photographs.INDEX}; by default, a made-up landscape",
    )
    parser.add_argument("--levels", type=int, default=6, help="more give wider fades (default 6)")
    parser.add_argument(
        "--out", type=Path, default=Path("out/panorama"), metavar="DIR", help="default %(default)s"
    )
    args = parser.parse_args(argv)
    if args.levels < 0:
        parser.error(f"--levels is {args.levels}, but must be 0 or more")
    try:
        photographs = _photographs.read(args.data) if args.data else _photographs.invent()
        stitch(photographs, args.levels, args.out)
    except (OSError, ValueError) as error:
        sys.exit(f"panorama: {error}")
