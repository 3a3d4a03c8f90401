"""Kernel maps, single layers and a whole U-Net, on real scans."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.data import DATA
from benchmarks.report import Report
from benchmarks.sparse import plain_jax, torch_peers, workloads
from benchmarks.sparse.torch_peers import PACKAGES
from benchmarks.timing import Jax, with_grad
from jax_ext import sparse

CHANNELS = (16, 32, 64, 128, 256)
PASSES = ("forward", "with gradients")


class Scan:
    """One cloud on the device, `copies` times over, with our ops on it."""

    def __init__(self, cloud: str, implementation: str | None, copies: int = 1):
        self.cloud, self.implementation, self.copies = cloud, implementation, copies
        self.suffix = "" if copies == 1 else f" x{copies}"
        coords, self.shape = workloads.voxels(cloud)
        shifts = np.arange(copies, dtype=np.int32)[:, None, None] * [workloads.BATCH, 0, 0, 0]
        self.coords = (jnp.asarray(coords) + shifts).reshape(-1, 4)

    def submanifold_map(self, coords):
        return sparse.submanifold_map(coords, self.shape, 3, implementation=self.implementation)

    def strided_map(self, coords, capacity):
        options = dict(capacity=capacity, implementation=self.implementation)
        return sparse.conv_map(coords, self.shape, 3, stride=2, padding=1, **options)

    def conv(self, features, weight, kernel_map):
        return sparse.conv(features, weight, kernel_map, implementation=self.implementation)

    @functools.cached_property
    def kernel_map(self):
        return self.submanifold_map(self.coords)

    @functools.cached_property
    def plain_table(self):
        return jax.jit(plain_jax.neighbours, static_argnums=1)(self.coords, self.shape)

    def operands(self, channels: int, dtype: str = "float16"):
        x = jax.random.normal(jax.random.key(0), (len(self.coords), channels), dtype)
        return x, 0.05 * jax.random.normal(jax.random.key(1), (3, 3, 3, channels, channels), dtype)


def _maps(report: Report, scan: Scan) -> None:
    peers = {}
    if scan.copies == 1:
        peers["plain JAX"] = Jax(lambda c: plain_jax.neighbours(c, scan.shape), scan.coords)
        peers |= {name: torch_peers.MapAlone(p, scan.cloud) for name, p in PACKAGES.items()}
    ours, floor = Jax(scan.submanifold_map, scan.coords), len(scan.coords) * 4 * (4 + 27)
    report.compare(f"sparse map {scan.cloud}{scan.suffix}", ours, peers, floor)


def _layer_peers(scan: Scan, x, weight, gradients: bool) -> dict:
    channels, peers = x.shape[1], {}
    if channels <= 128:  # its patches take 11 GiB at 256
        matrices = weight.reshape(27, channels, channels)
        fn, rest = (plain_jax.conv_and_grads, [-x]) if gradients else (plain_jax.conv, [])
        peers["plain JAX"] = Jax(fn, x, matrices, *rest, scan.plain_table)
    for name, package in PACKAGES.items():
        peers[name] = torch_peers.layer(package, scan.cloud, channels, gradients=gradients)
    return peers


def _layers(report: Report, scan: Scan, channels: int, dtype: str = "float16") -> None:
    for gradients, label in enumerate(PASSES):
        name = f"sparse conv {scan.cloud} {channels} {dtype} {label}{scan.suffix}"
        if not report.wants(name):
            continue
        x, weight = scan.operands(channels, dtype)
        ours = Jax(with_grad(scan.conv, 2) if gradients else scan.conv, x, weight, scan.kernel_map)
        compared = scan.copies == 1 and dtype == "float16"
        peers = _layer_peers(scan, x, weight, bool(gradients)) if compared else {}
        report.compare(name, ours, peers, x.nbytes * (5 if gradients else 2))


def _strided_layer(report: Report, scan: Scan, channels: int = 64) -> None:
    """Stride 2, with its map. The capacity has a tenth to spare, as a user's would."""
    for gradients, label in enumerate(PASSES):
        name = f"sparse stride 2 and map {scan.cloud} {label}{scan.suffix}"
        if not report.wants(name):
            continue
        counted = jax.jit(scan.strided_map, static_argnums=1)(scan.coords, 1)
        capacity = int(1.1 * (1 + counted.dropped))

        def layer(x, weight, coords, capacity=capacity):
            return scan.conv(x, weight, scan.strided_map(coords, capacity))

        ours = Jax(
            with_grad(layer, 2) if gradients else layer, *scan.operands(channels), scan.coords
        )
        options = dict(strided=True, with_map=True, gradients=bool(gradients))
        peers = {
            peer: torch_peers.layer(package, scan.cloud, channels, **options)
            for peer, package in PACKAGES.items()
            if scan.copies == 1
        }
        report.compare(name, ours, peers)


def _training_steps(report: Report) -> None:
    for batch, label in ((1, "one sweep"), (workloads.BATCH, "four sweeps")):
        if report.wants(name := f"sparse U-Net step {label}"):
            from benchmarks.sparse import unet  # needs Flax and Optax

            report.compare(name, unet.ours(batch), {"spconv": unet.Peer("spconv", batch)})


def run(report: Report) -> None:
    if missing := [name for name, _ in workloads.CLOUDS.values() if not (DATA / name).exists()]:
        print(f"sparse: not run, for want of {', '.join(missing)}; set JAX_EXT_DATA")
        return
    for cloud in workloads.CLOUDS:
        scan = Scan(cloud, report.implementation)
        _maps(report, scan)
        for channels in CHANNELS:
            _layers(report, scan, channels)
        for dtype in ("bfloat16", "float32"):
            _layers(report, scan, 64, dtype)
        _strided_layer(report, scan)
    _training_steps(report)

    scan = Scan("lidar", report.implementation, copies=10)
    _maps(report, scan)
    _layers(report, scan, 64)
    _strided_layer(report, scan)
