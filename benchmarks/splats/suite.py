"""The rasteriser beside gsplat, with spare capacity, with dead Gaussians, and at 4K."""

import functools

import jax
import numpy as np

from benchmarks.splats import peers, workloads
from benchmarks.timing import Jax, Torch, with_grad
from jax_ext import splats

BOTH = " with gradients"


def rasterizer(scene, **options):
    size = dict(width=scene.width, height=scene.height)
    return functools.partial(splats.rasterize, **size, sh_degree=3, **options)


def operands(scene):
    return jax.device_put([*scene[:5], scene.viewmats[0], scene.Ks[0]])


def with_dead(scene):
    """Three Gaussians of opacity 0 for each one, in random slots."""
    rows = np.random.default_rng(0).permutation(4 * len(scene.means))
    arrays = [x[rows % len(x)] for x in scene[:5]]
    arrays[3][rows >= len(scene.means)] = 0
    return workloads.Scene(*arrays, *scene[5:])


def at_4k(scene):
    return scene._replace(Ks=scene.Ks * np.float32([[2], [2], [1]]), width=3840, height=2160)


def compare(report, name, make, *, spare=1, suffix="", peer=False, **options):
    names = {
        gradients: f"rasterize {name}{BOTH * gradients}{suffix}" for gradients in (False, True)
    }
    if not report.wants(*names.values()):
        return
    try:
        scene = make()
    except FileNotFoundError as error:
        return print(f"{names[False]:44} not run: {error}")
    arrays = operands(scene)
    need = int(jax.jit(lambda *x: rasterizer(scene, **options)(*x, capacity=0).dropped)(*arrays))
    draw = rasterizer(scene, capacity=int(1.2 * need) * spare, **options)
    forward = lambda *x: draw(*x)[:2]
    for gradients, workload in names.items():
        ours = Jax(with_grad(forward, 5) if gradients else forward, *arrays)
        gsplat = Torch(functools.partial(peers.gsplat_step, scene, gradients))
        report.compare(workload, ours, {"gsplat": gsplat} if peer else {})


def run(report):
    load = functools.cache(workloads.load)
    for name in workloads.NAMES:
        compare(report, name, functools.partial(load, name), peer=True)
    street = functools.partial(load, "street_1m")
    compare(report, "street_1m, four times the capacity", street, spare=4)
    compare(report, "street_1m, three quarters dead", lambda: with_dead(street()))
    compare(report, "street_1m, deterministic", street, deterministic=True)
    compare(report, "street_1m", lambda: at_4k(load("street_1m", 10**7)), suffix=" x10")
