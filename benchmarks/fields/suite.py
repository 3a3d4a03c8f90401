"""The workloads of the hash encoding and of the fused network."""

import functools
import itertools

import jax
import numpy as np

from benchmarks.fields.plain_jax import HASH_FORMS, mlp
from benchmarks.timing import Jax, with_grad
from jax_ext import fields

RESOLUTIONS = tuple(round(16 * 128 ** (level / 15)) for level in range(16))  # the paper's


# Widths, and powers of two of the rows. The first three are tiny-cuda-nn's usual sizes.
NETWORKS = [
    ((32, 64, 16), 18),
    ((32, 64, 64, 16), 18),
    ((32, 64, 64, 16), 21),
    ((32, 64, 64, 16), 14),
    ((32, 64, 64, 16), 10),
    ((35, 50, 50, 3), 18),
    ((32, *[64] * 7, 16), 18),
    ((32, *[64] * 7, 16), 14),
    ((32, 128, 128, 16), 18),
    ((32, 128, 128, 16), 14),
    ((128, 64, 128), 18),
    ((128,) * 9, 18),
    ((128,) * 9, 14),
]


def run(report):
    hash_grid(report)
    networks(report)


def networks(report):
    """In float16 with ReLU: forward, and with the gradients of the weights and of the input."""
    for widths, power in NETWORKS:
        name = f"mlp {'-'.join(map(str, widths))} 2**{power}"
        if not report.wants(name, f"{name} with gradients"):
            continue
        rng, rows = np.random.default_rng(0), 2**power
        pairs = itertools.pairwise(widths)
        weights = [np.float16(rng.normal(size=(a, b)) / np.sqrt(a)) for a, b in pairs]
        x = jax.random.normal(jax.random.key(0), (rows, widths[0]), "float16")
        for suffix, wrap, passes in [("", lambda f: f, 1), (" with gradients", both, 2)]:
            own, plain = (Jax(wrap(form), weights, x) for form in (fields.mlp, mlp))
            floor = 2 * rows * (passes * widths[0] + widths[-1])
            report.compare(name + suffix, own, {"plain JAX": plain}, floor)


def both(fn):
    return with_grad(fn, 2)


def hash_grid(report):
    """Value and table gradient at uniformly random points, which share no cells."""
    shape = (len(RESOLUTIONS), 2**19, 2)
    table = jax.random.normal(jax.random.key(0), shape)

    def timed(encode, table, points, **options):
        encode = functools.partial(encode, resolutions=RESOLUTIONS, **options)
        return Jax(with_grad(encode, 1), table, points)

    for name, count, dtype, options in [
        ("2**18", 2**18, "float32", {}),
        ("2**21", 2**21, "float32", {}),
        ("2**21 x10", 10 * 2**21, "float32", {}),
        ("2**21 float16 table", 2**21, "float16", {}),
        ("2**21 deterministic", 2**21, "float32", dict(deterministic=True)),
    ]:
        if report.wants(workload := f"hash_encode {name}"):
            points = jax.random.uniform(jax.random.key(1), (count, 3))
            ours = timed(
                fields.hash_encode,
                table.astype(dtype),
                points,
                **options,
            )
            forms = [timed(form, table, points) for form in HASH_FORMS]
            floor = 2 * count * 4 * (3 + 2 * shape[0]) + 2 * table.size * np.dtype(dtype).itemsize
            report.compare(workload, ours, {"plain JAX": forms} if " " not in name else {}, floor)
