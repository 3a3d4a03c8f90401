"""Kernel maps, single layers and whole U-Nets, on real scans.

JAX_EXT_WGMMA=0 times the kernels of other GPUs on an H100.
"""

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

    def __init__(self, cloud: str, copies: int = 1):
        self.cloud, self.copies = cloud, copies
        self.suffix = "" if copies == 1 else f" x{copies}"
        coords, self.shape = workloads.voxels(cloud)
        shifts = np.arange(copies, dtype=np.int32)[:, None, None] * [workloads.BATCH, 0, 0, 0]
        self.coords = (jnp.asarray(coords) + shifts).reshape(-1, 4)

    def submanifold_map(self, coords):
        return sparse.submanifold_map(coords, self.shape, 3)

    def strided_map(self, coords, capacity):
        return sparse.conv_map(coords, self.shape, 3, stride=2, padding=1, capacity=capacity)

    def conv(self, features, weight, kernel_map):
        groups = features.shape[1] // weight.shape[-2]
        return sparse.conv(features, weight, kernel_map, feature_group_count=groups)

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
    if channels <= 160 or scan.cloud in workloads.COARSE:  # its patches take 11 GiB at 256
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


def _grouped_layers(report: Report, scan: Scan, groups: int, channels: int = 64) -> None:
    kind = "depthwise" if groups == channels else f"{groups} groups"
    for gradients, label in enumerate(PASSES):
        name = f"sparse {kind} {scan.cloud} {channels} {label}{scan.suffix}"
        if not report.wants(name):
            continue
        x, weight = scan.operands(channels)
        weight, peers = weight[..., : channels // groups, :], {}
        if scan.copies == 1:
            # As the blocks of one matrix, groups are as fast as plain JAX can make them.
            owners = np.arange(channels) // (channels // groups)
            blocks = jnp.tile(weight.reshape(27, -1, channels), (1, groups, 1))
            plain = jnp.where(owners[:, None] == owners, blocks, 0)
            forms = plain_jax.conv, plain_jax.conv_and_grads
            if groups == channels:
                plain = weight.reshape(27, channels)
                forms = plain_jax.depthwise, plain_jax.depthwise_and_grads
            rest = [-x] * gradients
            peers["plain JAX"] = Jax(forms[gradients], x, plain, *rest, scan.plain_table)
        conv = with_grad(scan.conv, 2) if gradients else scan.conv
        ours = Jax(conv, x, weight, scan.kernel_map)
        report.compare(name, ours, peers, x.nbytes * (5 if gradients else 2))


def _tensor_ops(report: Report, scan: Scan, channels: int = 32) -> None:
    """Each on the scan and, where it takes two, on the scan moved by one cell."""
    names = ["lookup", "interpolate", "interpolate with gradients", "prune", "union"]
    names = [f"sparse {name} {scan.cloud}{scan.suffix}" for name in names]
    if not any(map(report.wants, names)):
        return
    rows = len(scan.coords)
    shape, coords = (*scan.shape[:2], scan.shape[2] + 1), scan.coords
    features, moved = scan.operands(channels)[0], coords.at[:, 3].add(1)
    x, y = (sparse.SparseTensor(features, cells, shape) for cells in (coords, moved))
    positions = coords + jax.random.uniform(jax.random.key(2), coords.shape).at[:, 0].set(0)
    keep, arrays = features[:, 0] > 0, lambda x: (x.features, x.coords)
    sample = lambda f, positions, x: sparse.interpolate(x.map(lambda _: f), positions)
    plain_sample = functools.partial(plain_jax.interpolate, shape=shape)
    contests = [
        (
            Jax(sparse.lookup, x, moved),
            Jax(functools.partial(plain_jax.lookup, shape=shape), coords, moved),
        ),
        (
            Jax(sparse.interpolate, x, positions),
            Jax(plain_sample, features, positions, coords),
        ),
        (
            Jax(with_grad(sample, 2), features, positions, x),
            Jax(with_grad(plain_sample, 2), features, positions, coords),
        ),
        (
            Jax(lambda *x: arrays(sparse.prune(*x, capacity=rows)), x, keep),
            Jax(lambda *x: plain_jax.prune(*x, rows), features, coords, keep),
        ),
        (
            Jax(lambda *x: arrays(sparse.union(*x, capacity=2 * rows)), x, y),
            Jax(lambda *x: plain_jax.union(*x, shape, 2 * rows), *arrays(x), *arrays(y)),
        ),
    ]
    for name, (ours, plain) in zip(names, contests, strict=True):
        report.compare(name, ours, {"plain JAX": plain} if scan.copies == 1 else {})


def _map_in_4d(report: Report, scan: Scan) -> None:
    """The four scans of each batch as four moments of one, under 81 taps."""
    if report.wants(name := f"sparse 4-D map {scan.cloud}{scan.suffix}"):
        coords = jnp.column_stack([*jnp.divmod(scan.coords[:, 0], 4), scan.coords[:, 1:]])
        build = lambda coords: sparse.submanifold_map(coords, (4, *scan.shape), 3)
        report.compare(name, Jax(build, coords), {}, len(coords) * 4 * (5 + 81))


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


def _variants(report: Report, scan: Scan) -> None:
    for groups in (64, 16, 2):
        _grouped_layers(report, scan, groups)
    _tensor_ops(report, scan)
    _map_in_4d(report, scan)


def _training_steps(report: Report) -> None:
    for batch, label in ((1, "one sweep"), (workloads.BATCH, "four sweeps")):
        for full_size, network in ((False, "U-Net"), (True, "MinkUNet34C")):
            if report.wants(name := f"sparse {network} step {label}"):
                from benchmarks.sparse import unet  # needs Flax and Optax

                peers = {"spconv": unet.Peer("spconv", batch, full_size)}
                report.compare(name, unet.ours(batch, full_size), peers)


def run(report: Report) -> None:
    if missing := [name for name, _ in workloads.CLOUDS.values() if not (DATA / name).exists()]:
        print(f"sparse: not run, for want of {', '.join(missing)}; set JAX_EXT_DATA")
        return
    for cloud in workloads.CLOUDS:
        scan = Scan(cloud)
        _maps(report, scan)
        for channels in CHANNELS:
            _layers(report, scan, channels)
        for dtype in ("bfloat16", "float32"):
            _layers(report, scan, 64, dtype)
        _strided_layer(report, scan)
    for cloud in workloads.COARSE:
        for channels in (256, 512):
            _layers(report, Scan(cloud), channels)
    scan = Scan("lidar")
    for channels in (65, 72, 96, 160):
        _layers(report, scan, channels)
    _variants(report, scan)
    _training_steps(report)

    scan = Scan("lidar", copies=10)
    _maps(report, scan)
    _layers(report, scan, 64)
    _variants(report, scan)
    _strided_layer(report, scan)
