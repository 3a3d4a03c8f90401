"""The workloads of the hash encoding."""

import functools

import jax
import numpy as np

from benchmarks.fields.plain_jax import HASH_FORMS
from benchmarks.timing import Jax, with_grad
from jax_ext import fields

RESOLUTIONS = tuple(round(16 * 128 ** (level / 15)) for level in range(16))  # the paper's


def run(report):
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
                implementation=report.implementation,
            )
            forms = [timed(form, table, points) for form in HASH_FORMS]
            floor = 2 * count * 4 * (3 + 2 * shape[0]) + 2 * table.size * np.dtype(dtype).itemsize
            report.compare(workload, ours, {"plain JAX": forms} if " " not in name else {}, floor)
