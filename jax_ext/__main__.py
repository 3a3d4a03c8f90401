"""Describe this installation, and check one op of each family against NumPy."""

import argparse
import platform
import shutil
import sys
from collections.abc import Callable
from typing import Any

import jax
import jaxlib.version
import numpy as np

import jax_ext
from jax_ext import bev, boxes, fields, pixels, points, rays, scatter, sparse, splats
from jax_ext._core import extension, installation

__all__: list[str] = []

_TOLERANCE = 1e-5


def _rays(rng: np.random.Generator, **path: Any) -> tuple[Any, Any]:
    weights, deltas = rng.random((2, 8, 100), np.float32)
    ts = deltas.cumsum(-1)
    gaps = np.abs(ts[:, :, None] - ts[:, None].astype(float))
    expected = np.einsum("ri,rij,rj->r", weights, gaps, weights) + (weights**2 * deltas).sum(-1) / 3
    return rays.distortion_loss(weights, deltas, ts, **path), expected


def _fields(rng: np.random.Generator, **path: Any) -> tuple[Any, Any]:
    """Small integers, on which half precision is exact."""
    x, first, second = (rng.integers(-2, 3, shape) for shape in ((70, 9), (9, 20), (20, 3)))
    found = fields.mlp([np.float16(first), np.float16(second)], np.float16(x), **path)
    return found, (x @ first).clip(0) @ second


def _scatter(rng: np.random.Generator, **path: Any) -> tuple[Any, Any]:
    data, ids = rng.random((500, 6), np.float32), rng.integers(-1, 10, 500)
    return scatter.segment_sum(data, ids, 9, **path), (ids == np.arange(9)[:, None]) @ data


def _bev(rng: np.random.Generator, **path: Any) -> tuple[Any, Any]:
    depth = rng.random((1, 2, 5, 3, 4), np.float32)
    context = rng.random((1, 2, 3, 4, 8), np.float32)
    cells, expected = rng.integers(0, (6, 7, 1), (*depth.shape, 3)), np.zeros((1, 7, 6, 8))
    np.add.at(expected[0], (cells[..., 1], cells[..., 0]), depth[..., None] * context[:, :, None])
    return bev.lift_splat(depth, context, cells, (6, 7, 1), **path), expected


def _sparse(rng: np.random.Generator, **path: Any) -> tuple[Any, Any]:
    coords = np.argwhere(rng.random((1, 6, 6, 6)) < 0.3)
    features = rng.random((len(coords), 4), np.float32)
    weight = rng.random((3, 3, 3, 4, 5), np.float32)
    taps = coords[None, :, 1:] - coords[:, None, 1:] + 1
    outputs, inputs = np.nonzero(((taps >= 0) & (taps < 3)).all(-1))
    expected = np.zeros((len(coords), 5))
    products = np.einsum("pi,pio->po", features[inputs], weight[*taps[outputs, inputs].T])
    np.add.at(expected, outputs, products)
    kernel_map = sparse.submanifold_map(coords, (6, 6, 6), 3, **path)
    return sparse.conv(features, weight, kernel_map, precision="highest", **path), expected


def _pixels(rng: np.random.Generator, **path: Any) -> tuple[Any, Any]:
    a, b = rng.integers(1, 256, (2, 100, 4), np.uint8)
    found = pixels.subtract(a.view("<u4"), b.view("<u4"), formats=("rgba",) * 3, **path)
    expected = np.hstack([(a[:, :3] - b[:, :3].astype(int)).clip(0), a[:, 3:]])
    return np.asarray(found).view(np.uint8), expected


def _splats(rng: np.random.Generator, **path: Any) -> tuple[Any, Any]:
    """One round Gaussian on the optical axis, with a deviation of 10 pixels."""
    color, K = rng.random((1, 3), np.float32), np.array([[50.0, 0, 8], [0, 50, 8], [0, 0, 1]])
    mean, quat, scale = np.array([[0.0, 0, 5]]), np.eye(1, 4), np.ones((1, 3))
    out = splats.rasterize(
        mean, quat, scale, np.full(1, 0.5), color, np.eye(4), K, 16, 16, capacity=4, **path
    )
    squares = ((np.mgrid[:16, :16] - 7.5) ** 2).sum(0)
    return out.color, 0.5 * np.exp(-squares / (2 * 100.3))[..., None] * color


def _points(rng: np.random.Generator, **path: Any) -> tuple[Any, Any]:
    cloud = rng.random((300, 3), np.float32)
    squares = ((cloud[:, None] - cloud.astype(float)) ** 2).sum(-1)
    return points.knn(cloud, cloud, 4, **path)[1], np.sort(squares)[:, :4]


def _boxes(rng: np.random.Generator, **path: Any) -> tuple[Any, Any]:
    """Unit cubes in a row along their heading."""
    along = rng.random(20)
    row = np.outer(along, [0.8, 0.6, 0, 0, 0, 0, 0]) + np.array([0, 0, 0, 1, 1, 1, np.arcsin(0.6)])
    gaps = np.abs(along[:, None] - along)
    return boxes.iou(np.float32(row), np.float32(row), **path), (1 - gaps) / (1 + gaps)


_CHECKS: dict[str, Callable[..., tuple[Any, Any]]] = {
    "rays.distortion_loss": _rays,
    "fields.mlp": _fields,
    "scatter.segment_sum": _scatter,
    "bev.lift_splat": _bev,
    "sparse.conv": _sparse,
    "pixels.subtract": _pixels,
    "splats.rasterize": _splats,
    "points.knn": _points,
    "boxes.iou": _boxes,
}


def _describe_kernels() -> str:
    if extension.native is None:
        return (
            "none were built, so every op runs as plain jnp\n"
            f"  why: {installation.why_no_kernels()}\n"
            f"  to build them for an NVIDIA GPU: {installation.rebuild_command()}"
        )
    built = extension.architectures()
    return (
        f"built for {', '.join(f'sm_{arch}' for arch in built)} and, as PTX, later GPUs; with "
        f"nvcc {extension.native.nvcc_version} against jaxlib {extension.native.jaxlib_version}"
    )


def _main() -> int:
    argparse.ArgumentParser(prog="python -m jax_ext", description=__doc__).parse_args()
    print(
        f"jax_ext {jax_ext.__version__}, jax {jax.__version__}, "
        f"jaxlib {jaxlib.version.__version__}, Python {platform.python_version()}"
    )
    print(f"kernels: {_describe_kernels()}")
    print(f"devices: {jax.local_device_count()} x {jax.local_devices()[0].device_kind}")
    path = jax_ext.default_implementation()
    unused = jax.default_backend() == "gpu" and extension.native and extension.obstacle()
    print(f"path: {path}" + (f", since {unused}" if unused else ""))
    if jax.default_backend() == "cpu" and shutil.which("nvidia-smi"):
        print(
            "note: there is an NVIDIA driver, but JAX is not using a GPU. It needs its plugin: "
            "jax[cuda13] for driver 580 or later, and jax[cuda12] for an older one."
        )
    if jaxlib.version.__version__ == "0.10.2" and jax.default_backend() == "cpu":
        print("note: this jaxlib can get large sums wrong on a CPU; upgrade, or see BUILD_NOTES.md")

    mismatches = 0
    for name, check in _CHECKS.items():
        found, expected = check(np.random.default_rng(0), implementation=path)
        error = np.linalg.norm(np.asarray(found, float) - expected) / np.linalg.norm(expected)
        mismatches += not error <= _TOLERANCE
        print(f"{name:22}{'ok' if error <= _TOLERANCE else 'MISMATCH':10}error {error:.1e}")
    return min(mismatches, 1)


if __name__ == "__main__":
    sys.exit(_main())
