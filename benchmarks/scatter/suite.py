"""Segment sums on uniform, skewed and sorted ids."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.timing import Jax, Torch
from jax_ext import scatter

SEGMENTS = 50_000
ORDERS = ("uniform", "zipf", "sorted")


def row_count(width):
    return (1 << 27) // max(width, 8)


def draw_ids(rng, order, count):
    if order == "zipf":
        p = 1.0 / np.arange(1, SEGMENTS + 1)
        ids = rng.permutation(SEGMENTS)[rng.choice(SEGMENTS, count, p=p / p.sum())]
    else:
        ids = rng.integers(0, SEGMENTS, count)
    return (np.sort(ids) if order == "sorted" else ids).astype(np.int32)


def workload(order, width):
    rng = np.random.default_rng(0)
    ids = draw_ids(rng, order, row_count(width))
    return rng.standard_normal((len(ids), width), dtype=np.float32), ids


def plain_sum(data, ids, is_sorted=False):
    """In float32: summing in bfloat16 is wrong, and takes seconds on skewed ids."""
    sums = jax.ops.segment_sum(data.astype(jnp.float32), ids, SEGMENTS, is_sorted)
    return sums.astype(data.dtype)


def sum_in_copies(data, ids, copies):
    """Spreads hot rows over several accumulators."""
    lane = jnp.arange(ids.size) % copies
    sums = jax.ops.segment_sum(data, lane * SEGMENTS + ids, copies * SEGMENTS)
    return sums.reshape(copies, SEGMENTS, -1).sum(0)


def index_add(data, ids, dtype):
    import torch

    rows, index = (
        torch.from_numpy(data).to("cuda", getattr(torch, dtype)),
        torch.from_numpy(ids).cuda(),
    )
    return lambda: rows.new_zeros(SEGMENTS, rows.shape[1]).index_add_(0, index, rows)


def floor_bytes(data, ids):
    return data.nbytes + ids.nbytes + SEGMENTS * data.shape[1] * data.itemsize


def our_sum(order, **options):
    return functools.partial(
        scatter.segment_sum,
        num_segments=SEGMENTS,
        indices_are_sorted=order == "sorted",
        **options,
    )


def compare_sums(report, order, width):
    name = f"segment_sum {order} width {width}"
    kinds = ["float32", "bfloat16", "float32 deterministic", "float32 with a plan"]
    if not report.wants(*(f"{name} {kind}" for kind in kinds)):
        return
    host = workload(order, width)
    data, ids = jax.device_put(host)
    plain = functools.partial(plain_sum, is_sorted=order == "sorted")
    for dtype in ("float32", "bfloat16"):
        x = data.astype(dtype)
        forms = [Jax(plain, x, ids)]
        if dtype == "float32":
            forms += [Jax(functools.partial(sum_in_copies, copies=n), x, ids) for n in (4, 32)]
        torch = Torch(functools.partial(index_add, *host, dtype), calls=3)
        peers = {"plain JAX": forms, "index_add": torch}
        ours = Jax(our_sum(order), x, ids)
        report.compare(f"{name} {dtype}", ours, peers, floor_bytes(x, ids))
    if width == 128:
        floor = floor_bytes(data, ids)
        ours = Jax(our_sum(order, deterministic=True), data, ids)
        peers = {"plain JAX": Jax(plain, data, ids, xla_gpu_deterministic_ops=True)}
        report.compare(f"{name} float32 deterministic", ours, peers, floor)
        ours = Jax(our_sum(order), data, scatter.plan(ids, SEGMENTS))
        report.compare(f"{name} float32 with a plan", ours, {}, floor)


def ten_times(report, width):
    name = f"segment_sum zipf width {width} float32 x10"
    if report.wants(name):
        ids = jnp.tile(draw_ids(np.random.default_rng(0), "zipf", row_count(width)), 10)
        data = jax.jit(lambda ids: jnp.sin(ids[:, None] + jnp.arange(width)))(ids)
        report.compare(name, Jax(our_sum("zipf"), data, ids), {}, floor_bytes(data, ids))


def run(report):
    for width in (128, 4):
        for order in ORDERS:
            compare_sums(report, order, width)
        ten_times(report, width)
