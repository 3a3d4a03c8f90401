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


ENTRIES = [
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
