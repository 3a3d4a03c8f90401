"""The scatter ops in the conformance suite."""

from jax_ext import scatter
from tests.conformance.entry import Entry
from tests.scatter import oracles

SIZE = 6


def draw_ids(rng, count):
    """Some are repeated and some out of range, and the last segment is empty."""
    ids = rng.integers(0, SIZE - 1, count)
    ids[rng.permutation(count)[:2]] = -1, SIZE
    return ids


def dropped(ids):
    return ((ids < 0) | (ids >= SIZE))[:, None]


def segment_entry(name, kernels, width, *, planned=False, **options):
    def inputs(rng):
        # Values stay distinct in bfloat16, so that no maximum is a tie.
        values = (rng.permutation(11 * width) - 20) / 16
        return dict(data=values.reshape(11, width), ids=draw_ids(rng, 11))

    def call(data, ids, implementation):
        ids = scatter.plan(ids, SIZE, implementation=implementation) if planned else ids
        op = getattr(scatter, f"segment_{name}")
        return op(data, ids, SIZE, implementation=implementation, **options)

    return Entry(
        f"segment_{name}" + "_planned" * planned,
        inputs,
        call,
        lambda data, ids: oracles.segment(name, data, ids, SIZE),
        kernels,
        wrt=[] if name.startswith("arg") else ["data"],
        shared=["ids"] if planned else [],
        empty=[lambda x: dict(data=x["data"][:0], ids=x["ids"][:0])],
        padding=lambda x: dict(data=dropped(x["ids"])),
        errors=[
            (
                lambda x: dict(ids=x["ids"][1:]),
                ValueError,
                rf"segment_{name}: segment_ids.*\(10,\)",
            ),
            (lambda x: dict(ids=x["ids"] * 0.5), TypeError, "segment_ids has dtype float32"),
        ],
    )


def spread_entry(name, kernels):
    def inputs(rng):
        return dict(
            source=rng.normal(size=(3, SIZE)),
            collection=rng.normal(size=(3, SIZE)),
            targets=draw_ids(rng, 7),
            origins=draw_ids(rng, 7),
        )

    def call(source, collection, targets, origins, implementation):
        arrays = source, collection, targets, origins
        return getattr(scatter, name)(*arrays, axis=1, run_length=2, implementation=implementation)

    return Entry(
        name,
        inputs,
        call,
        lambda **x: oracles.spread(**x, axis=1, run_length=2, add=name == "spread_add"),
        kernels,
        wrt=["source", "collection"],
        shared=["collection"],
        empty=[lambda x: dict(targets=x["targets"][:0], origins=x["origins"][:0])],
        errors=[
            (lambda x: dict(origins=x["origins"][1:]), ValueError, "collection_indices has shape"),
            (lambda x: dict(source=x["source"][1:]), ValueError, f"{name}: collection has shape"),
        ],
    )


LINEAR = ["gather", "segment_sum"]
ENTRIES = [
    Entry(
        "gather",
        lambda rng: dict(
            source=rng.normal(size=(SIZE, 4)), indices=draw_ids(rng, 12).reshape(3, 4)
        ),
        scatter.gather,
        oracles.gather,
        LINEAR,
        wrt=["source"],
        shared=["source"],
        parameters=["source"],
        empty=[lambda x: dict(indices=x["indices"][:0]), lambda x: dict(source=x["source"][:0])],
        errors=[(lambda x: dict(source=x["source"][0, 0]), ValueError, "gather: source has shape")],
    ),
    spread_entry("spread", ["spread", "spread_distinct", *LINEAR]),
    spread_entry("spread_add", ["spread_add", *LINEAR]),
    segment_entry("sum", ["segment_plan", *LINEAR], 8, planned=True, deterministic=True),
    segment_entry("mean", LINEAR, 3),
    segment_entry("max", ["segment_extremum", "segment_extremum_backward"], 4),
    segment_entry("argmin", ["segment_extremum"], 3),
    segment_entry("logsumexp", ["segment_exponentials", "segment_exponentials_backward"], 4),
    segment_entry("softmax", ["segment_exponentials", "segment_weigh", "segment_sum"], 3),
    segment_entry("log_softmax", ["segment_exponentials", "segment_sum"], 2),
    segment_entry("prod", ["segment_product"], 3),
    segment_entry("std", ["segment_moments"], 4),
]
