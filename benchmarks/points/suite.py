"""The ops on real scans. Every time includes building the index."""

import importlib
from functools import partial

import jax
import numpy as np

from benchmarks.data import DATA
from benchmarks.points import plain_jax as plain
from benchmarks.points.workloads import FILES, RADIUS, SAMPLES, K, awkward, clouds, ten_times
from benchmarks.timing import Jax, Torch
from jax_ext import points

PICKS, MANY_PICKS = 4096, 16384


def among_itself(knn):
    return lambda cloud, **options: knn(cloud, cloud, K, **options)


def with_gradients(loss):
    return jax.value_and_grad(loss, (0, 1))


def pytorch3d(name, *arrays, **options):
    """An op of `pytorch3d.ops`, which takes batches."""

    def prepare():
        torch, ops = map(importlib.import_module, ("torch", "pytorch3d.ops"))
        batches = [torch.as_tensor(x.reshape(-1, *x.shape[-2:])).cuda() for x in arrays]
        return partial(getattr(ops, name), *batches, **options)

    return {"pytorch3d": Torch(prepare, calls=2)}


def compare(report, name, op, *arrays, forms=(), peers=None, **compiler_options):
    """With plain forms, our own fallback is timed too."""
    timed = lambda path: Jax(partial(op, implementation=path), *arrays)
    forms = [Jax(form, *arrays, **compiler_options) for form in forms]
    others = {"plain JAX": forms, "fallback": timed("jnp")} if forms else {}
    report.compare(name, timed(None), others | (peers or {}))


def mapped(op):
    return lambda *arrays, **options: jax.vmap(partial(op, **options))(*arrays)


def neighbours(report, found):
    knn = among_itself(points.knn)
    # In jax 0.11.2, XLA's tuning of the two-level form's fusions does not end within minutes.
    untuned = dict(xla_gpu_experimental_enable_fusion_autotuner=False)
    for_objects = [mapped(among_itself(form)) for form in (plain.knn_brute, plain.knn_small_tiles)]
    for name, cloud, ours, forms, options in [
        ("knn, lidar", found.lidar, knn, [among_itself(plain.knn_two_level)], untuned),
        ("knn, 32 x 1,024", found.objects, mapped(knn), for_objects, {}),
    ]:
        peers = pytorch3d("knn_points", cloud, cloud, K=K)
        compare(report, name, ours, cloud, forms=forms, peers=peers, **options)
    compare(report, "knn, lidar x10", knn, ten_times(found.lidar, 0.02))
    for name, cloud in awkward(found.lidar).items():
        compare(report, f"knn, {name}", knn, cloud)

    features = np.random.default_rng(0).standard_normal((*found.objects.shape[:2], 64), np.float32)
    compare(report, "knn, 32 x 1,024 x 64 features", mapped(knn), features, forms=for_objects)

    arrays, options = (found.scenes[:, :PICKS], found.scenes), dict(radius=RADIUS, k=SAMPLES)
    ours, form = (mapped(partial(x.ball_query, **options)) for x in (points, plain))
    peers = pytorch3d("ball_query", *arrays, radius=RADIUS, K=SAMPLES, return_nn=False)
    compare(report, "ball query, 8 x 4,096 in 16,384", ours, *arrays, forms=[form], peers=peers)


def sampling(report, found):
    for name, cloud, over, n in [
        ("farthest points, 8 x 16,384 to 4,096", found.scenes, mapped, PICKS),
        ("farthest points, lidar to 16,384", found.lidar, partial, MANY_PICKS),
    ]:
        ours, form = (over(partial(x.farthest_points, n=n)) for x in (points, plain))
        peers = pytorch3d("sample_farthest_points", cloud, K=n)
        compare(report, name, ours, cloud, forms=[form], peers=peers)

    cells = np.int32((found.lidar - found.lidar.min(0)) / 0.05)
    order = partial(points.curve_order, bits=16)
    compare(report, "Hilbert order, lidar", order, cells, forms=[plain.hilbert_order])


def losses(report, found):
    name, ours, (a, b) = "Chamfer with gradients", with_gradients(points.chamfer), found.pair
    # With one neighbour, XLA fuses the two-level form's reductions into one slow kernel.
    form = with_gradients(partial(plain.chamfer, knn=plain.knn_brute))
    compare(report, f"{name}, 100k each", ours, a, b, forms=[form])
    compare(report, f"{name}, 100k each x10", ours, ten_times(a, 0.002), ten_times(b, 0.002))
    # As at the start of training, when a network's points lie in a clump far from their target.
    compare(report, f"{name}, from a clump", ours, a / 100, b)


def run(report):
    if missing := [name for name in FILES if not (DATA / name).exists()]:
        print(f"points: not run, since {DATA} has no {' or '.join(missing)}; set JAX_EXT_DATA")
        return
    found = clouds()
    for part in (neighbours, sampling, losses):
        part(report, found)
