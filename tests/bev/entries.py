"""The BEV ops in the conformance suite."""

import numpy as np

from jax_ext import bev
from tests.bev import attention_oracle, oracles
from tests.conformance.entry import Entry

GRID = (4, 3, 2)
FRUSTUM = (2, 2, 3, 2, 5)
LEVELS = ((3, 5), (2, 2))


def draw_cells(rng, shape, grid=GRID):
    """Some lie beyond each face of the grid."""
    cells = rng.integers(0, grid, (*shape, 3))
    return cells + rng.choice([-1, 0, 1], cells.shape, p=[0.05, 0.9, 0.05]) * grid


def lift_splat_entry(planned):
    def inputs(rng):
        cells = draw_cells(rng, FRUSTUM)
        cells[0, 1, :, 1, 2] = -1  # a pixel whose whole ray is outside
        return dict(
            depth=rng.random(FRUSTUM), context=rng.normal(size=(2, 2, 2, 5, 4)), cells=cells
        )

    def call(depth, context, cells, implementation):
        options = dict(collapse_z=not planned, implementation=implementation)
        cells = bev.plan(cells, GRID, **options) if planned else cells
        return bev.lift_splat(depth, context, cells, GRID, **options)

    def padding(x):
        outside = ~oracles.inside(x["cells"], GRID)
        return dict(depth=outside, context=outside.all(2)[..., None])

    return Entry(
        "lift_splat" + "_planned" * planned,
        inputs,
        call,
        lambda **x: oracles.lift_splat(**x, grid=GRID, collapse_z=not planned),
        ["lift_splat", "lift_splat_backward", *["segment_plan"] * planned],
        wrt=["depth", "context"],
        shared=["cells"] if planned else ["context"],
        empty=[
            lambda x: dict(depth=x["depth"][:, :, :0], cells=x["cells"][:, :, :0]),
            lambda x: {name: array[:0] for name, array in x.items()},
        ],
        padding=padding,
        errors=[
            (lambda x: dict(depth=x["depth"][0]), ValueError, "lift_splat: depth has shape"),
            (lambda x: dict(context=x["context"][:, 1:]), ValueError, r"\(2, 1, 2, 5, 4\).*depth"),
            (lambda x: dict(cells=x["cells"][:, :, 1:]), ValueError, "lift_splat: cells has shape"),
        ],
    )


def attention_inputs(rng):
    value, locations, weights = attention_oracle.draw(rng, LEVELS, 2, 3, 2, 3, 4)
    locations[0, 1] = 7  # a query that looks at nothing
    return dict(value=value, locations=locations, weights=weights)


def attention_padding(x):
    outside = x["locations"] == 7
    return dict(locations=outside, weights=np.all(outside, -1))


ENTRIES = [
    Entry(
        "voxel_pool",
        lambda rng: dict(features=rng.normal(size=(2, 4, 9, 3)), cells=draw_cells(rng, (2, 4, 9))),
        lambda **x: bev.voxel_pool(**x, grid=GRID),
        lambda **x: oracles.voxel_pool(**x, grid=GRID),
        ["segment_sum", "gather"],
        wrt=["features"],
        shared=["cells"],
        empty=[lambda x: {name: array[:, :0] for name, array in x.items()}],
        padding=lambda x: dict(features=~oracles.inside(x["cells"], GRID)[..., None]),
        errors=[
            (lambda x: dict(cells=x["cells"][1:]), ValueError, r"\(2, 4, 9, 3\).*\(1, 4, 9, 3\)"),
            (lambda x: dict(cells=x["cells"][..., :2]), ValueError, "voxel_pool: cells has shape"),
            (lambda x: dict(cells=x["features"]), TypeError, "cells has dtype float32"),
        ],
    ),
    Entry(
        "voxel_unpool",
        lambda rng: dict(pooled=rng.normal(size=(3, 2, 3, 4, 4)), cells=draw_cells(rng, (3, 20))),
        lambda **x: bev.voxel_unpool(**x, grid=GRID, collapse_z=False, deterministic=True),
        lambda **x: oracles.voxel_unpool(**x, grid=GRID, collapse_z=False),
        ["segment_sum", "gather"],
        wrt=["pooled"],
        shared=["pooled"],
        parameters=["pooled"],
        empty=[lambda x: dict(cells=x["cells"][:, :0])],
        errors=[(lambda x: dict(pooled=x["pooled"][:, 0]), ValueError, "unpool: pooled has shape")],
    ),
    lift_splat_entry(planned=False),
    lift_splat_entry(planned=True),
    Entry(
        "deformable_attention",
        attention_inputs,
        lambda **x: bev.deformable_attention(level_shapes=LEVELS, **x),
        lambda **x: attention_oracle.attend(levels=LEVELS, **x),
        ["deformable_attention", "deformable_attention_backward"],
        wrt=["value", "locations", "weights"],
        shared=["locations"],
        geometry=["locations"],
        empty=[
            lambda x: {name: array[:0] for name, array in x.items()},
            lambda x: dict(locations=x["locations"][:, :0], weights=x["weights"][:, :0]),
            lambda x: dict(locations=x["locations"][..., :0, :], weights=x["weights"][..., :0]),
        ],
        padding=attention_padding,
        errors=[
            (
                lambda x: dict(value=x["value"][:, 1:]),
                ValueError,
                r"\[B, 19, H, C\] to match level",
            ),
            (lambda x: dict(weights=x["weights"][:, :, :1]), ValueError, "weights has shape"),
            (lambda x: dict(locations=x["locations"][..., :1]), ValueError, "locations has shape"),
        ],
    ),
]
