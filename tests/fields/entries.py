"""The parts of a field in the conformance suite."""

import functools

from jax_ext import fields
from tests.conformance.entry import Entry
from tests.fields import oracles


def hash_entry(name, table_shape, points_shape, resolutions, dtypes, **options):
    return Entry(
        name,
        lambda rng: dict(
            table=rng.normal(size=table_shape), positions=rng.uniform(-0.1, 1.1, points_shape)
        ),
        functools.partial(fields.hash_encode, resolutions=resolutions, **options),
        functools.partial(oracles.hash_encode, resolutions=resolutions),
        ["hash_encode", "hash_spread"],
        wrt=["table", "positions"],
        shared=["table"],
        parameters=["table"],
        geometry=["positions"],
        dtypes=dtypes,
        empty=[lambda x: dict(positions=x["positions"][:0])],
        errors=[
            (lambda x: dict(table=x["table"][0]), ValueError, "hash_encode: table has shape"),
            (lambda x: dict(table=x["table"][:1]), ValueError, "resolutions has 2 entries"),
            (lambda x: dict(positions=x["positions"][..., :1]), ValueError, "positions has shape"),
            (lambda x: dict(table=x["table"].astype(int)), TypeError, "table has dtype"),
        ],
    )


def mlp(x, first, second, bias, implementation):
    dtype = x.dtype if x.dtype.itemsize == 2 else "float16"
    options = dict(activation="silu", dtype=dtype, implementation=implementation)
    return fields.mlp([first, second], x, biases=[bias, None], **options).astype(x.dtype)


SMOOTH = dict(resolutions=(1, 5), max_rows=37, interpolation="smoothstep")

ENTRIES = [
    Entry(
        "mlp",
        lambda rng: dict(
            x=rng.normal(size=(7, 8)),
            first=rng.normal(size=(8, 19)) / 3,
            second=rng.normal(size=(19, 12)) / 4,
            bias=rng.normal(size=19),
        ),
        mlp,
        lambda x, first, second, bias: oracles.mlp([first, second], x, [bias, None], "silu"),
        ["mlp", "mlp_backward"],
        wrt=["x", "first", "second", "bias"],
        shared=["first", "second", "bias"],
        parameters=["first", "second", "bias"],
        dtypes=["float16", "bfloat16", "float32"],
        arithmetic="float16",
        empty=[lambda x: dict(x=x["x"][:0])],
        errors=[
            (lambda x: dict(x=x["x"].T), ValueError, r"weights\[0\] has shape .* to follow x"),
            (lambda x: dict(bias=x["bias"][1:]), ValueError, r"biases\[0\] has shape"),
            (lambda x: dict(second=x["second"].astype(int)), TypeError, r"weights\[1\] has dtype"),
        ],
    ),
    Entry(
        "hash_encode_4d_smooth_packed",
        lambda rng: dict(table=rng.normal(size=(56, 2)), positions=rng.uniform(-0.1, 1.1, (5, 4))),
        functools.partial(fields.hash_encode, **SMOOTH),
        functools.partial(oracles.hash_encode, **SMOOTH),
        ["hash_encode", "hash_spread"],
        wrt=["table", "positions"],
        shared=["table"],
        parameters=["table"],
        dtypes=["float32", "float64"],
        errors=[(lambda x: dict(table=x["table"][1:]), ValueError, r"must be \[56, F\] with max")],
    ),
    hash_entry("hash_encode", (2, 32, 2), (5, 3), (2, 7), Entry.dtypes),
    hash_entry(
        "hash_encode_2d_deterministic",
        (2, 19, 3),
        (2, 3, 2),
        (3, 9),
        ["float32", "float64"],
        deterministic=True,
    ),
    Entry(
        "contract",
        lambda rng: dict(x=rng.normal(size=(7, 3))),
        lambda x, implementation: fields.contract(x),
        oracles.contract,
        [],
        wrt=["x"],
        empty=[lambda x: dict(x=x["x"][:0])],
        errors=[(lambda x: dict(x=x["x"][0, 0]), ValueError, "contract: x has shape")],
    ),
    Entry(
        "spherical_harmonics",
        lambda rng: dict(directions=rng.normal(size=(5, 3))),
        lambda directions, implementation: fields.spherical_harmonics(directions, 2),
        functools.partial(oracles.spherical_harmonics, degree=2),
        [],
        wrt=["directions"],
        empty=[lambda x: dict(directions=x["directions"][:0])],
        errors=[(lambda x: dict(directions=x["directions"].T), ValueError, "directions has shape")],
    ),
]
