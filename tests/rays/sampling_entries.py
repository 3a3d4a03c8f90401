"""Marching and proposal sampling in the conformance suite."""

import functools

import jax.numpy as jnp
import numpy as np

from jax_ext import rays
from tests.conformance.entry import Entry
from tests.rays import sampling_oracles as oracles
from tests.rays.sampling_cases import exact_rays, fields, histogram

MARCH = dict(step_size=0.25, capacity=30)


def march(origins, directions, mask, implementation):
    grid = rays.OccupancyGrid.from_mask(mask, -1, 1)
    options = dict(implementation=implementation)
    return fields(rays.march(origins, directions, grid, **MARCH, **options))


def march_inputs(rng):
    origins, directions = exact_rays(rng, 7)
    return dict(origins=origins, directions=directions, mask=rng.random((2, 4, 2, 4)) < 0.5)


def compact_inputs(rng):
    counts = rng.multinomial(9, [0.25] * 4)
    ids = np.append(np.repeat(np.arange(4), counts), [-1] * 3)
    return dict(
        ts=rng.random(12),
        points=rng.random((12, 3)),
        ids=ids,
        counts=counts,
        keep=rng.random(12) < 0.6,
    )


def to_compact(ts, points, ids, counts):
    samples = dict(
        ts=ts, deltas=ts, ray_ids=ids, valid=ids >= 0, positions=points, directions=points
    )
    return samples | dict(complete=counts != 2, dropped=0)


def without_padding(found, xp):
    """Padding repeats a position but passes no gradient to it, which a finite difference would."""
    hidden = {
        name: xp.where(found["valid"][:, None], found[name], 0)
        for name in ("positions", "directions")
    }
    return found | hidden


def compact(ts, points, ids, counts, keep, implementation):
    packing = rays.Packing(jnp.cumsum(counts) - counts, jnp.asarray(counts))
    samples = rays.Samples(**to_compact(ts, points, ids, counts), packing=packing)
    return without_padding(fields(rays.compact(samples, keep, capacity=6)), jnp)


def compact_oracle(ts, points, ids, counts, keep):
    samples = to_compact(ts, points, ids, counts) | dict(counts=counts)
    return without_padding(oracles.compact(samples, keep, 6), np)


def interlevel_inputs(rng):
    edges, weights = histogram(rng, (3, 5))
    proposal_edges, proposal_weights = histogram(rng, (3, 9), -0.1, 0.9)
    return dict(
        edges=edges,
        weights=weights,
        proposal_edges=proposal_edges,
        proposal_weights=proposal_weights / 2,
    )


def no_rays(inputs):
    return {name: x[:0] for name, x in inputs.items() if x.ndim == 2}


def trace(origins, directions, mask, implementation):
    grid = rays.OccupancyGrid.from_mask(mask, -1, 1)
    field = functools.partial(oracles.smoke, xp=jnp)
    return rays.trace(field, origins, directions, grid, **TRACE, implementation=implementation)


TRACE = dict(step_size=0.25, capacity=5, min_transmittance=0.01, max_steps=200)

ENTRIES = [
    Entry(
        "trace",
        march_inputs,
        trace,
        functools.partial(oracles.trace, **TRACE),
        ["march", "render", "accumulate"],
        shared=["mask"],
        dtypes=["float32", "float64"],
        loops=True,
        empty=[no_rays],
        errors=[
            (lambda x: dict(origins=x["origins"][:, :2]), ValueError, "trace: origins has shape"),
            (lambda x: dict(origins=x["origins"][:2]), ValueError, "origins .* must broadcast"),
        ],
    ),
    Entry(
        "intersect_box",
        lambda rng: dict(
            origins=rng.normal(size=(9, 3)),
            directions=rng.normal(size=(9, 3)),
            upper=rng.uniform(1, 2, 3),
        ),
        lambda origins, directions, upper, implementation: rays.intersect_box(
            origins, directions, -1, upper
        ),
        lambda origins, directions, upper: oracles.intersect_box(
            origins, directions, [-1] * 3, upper
        ),
        [],
        wrt=["origins", "directions", "upper"],
        shared=["upper"],
        empty=[no_rays],
        errors=[
            (lambda x: dict(origins=x["origins"][:, :2]), ValueError, "origins has shape"),
            (lambda x: dict(origins=x["origins"][:2]), ValueError, "must broadcast"),
        ],
    ),
    Entry(
        "march",
        march_inputs,
        march,
        functools.partial(oracles.march, lower=-1, upper=1, **MARCH),
        ["march"],
        shared=["mask"],
        loses="march: .* samples did not fit",
        geometry=["origins"],
        empty=[no_rays],
        errors=[
            (lambda x: dict(origins=x["origins"][0]), ValueError, "march: origins has shape"),
            (lambda x: dict(origins=x["origins"][:2]), ValueError, "march: directions has shape"),
            (lambda x: dict(mask=x["mask"][0, 0]), ValueError, "mask has shape"),
            (lambda x: dict(mask=x["mask"] * 1.0), TypeError, "mask has dtype"),
        ],
    ),
    Entry(
        "compact",
        compact_inputs,
        compact,
        compact_oracle,
        [],
        wrt=["ts", "points"],
        shared=["ts"],
        loses="compact: .* samples did not fit",
        padding=lambda x: dict(ts=~x["keep"], points=~x["keep"][:, None]),
        empty=[lambda x: {name: v[:0] for name, v in x.items()} | dict(counts=0 * x["counts"])],
        errors=[
            (lambda x: dict(keep=x["keep"][1:]), ValueError, "compact: keep has shape"),
            (lambda x: dict(keep=x["ts"]), TypeError, "compact: keep has dtype"),
        ],
    ),
    Entry(
        "importance_sample",
        lambda rng: dict(zip(["edges", "weights"], histogram(rng, (3, 6)), strict=True)),
        functools.partial(rays.importance_sample, num_samples=5),
        functools.partial(oracles.importance_sample, num_samples=5),
        ["importance_sample"],
        shared=["edges"],
        empty=[no_rays],
        errors=[(lambda x: dict(edges=x["weights"]), ValueError, r"edges has shape \(3, 6\)")],
    ),
    Entry(
        "interlevel_loss",
        interlevel_inputs,
        rays.interlevel_loss,
        oracles.interlevel_loss,
        ["interlevel_loss", "interlevel_loss_backward"],
        wrt=["proposal_weights"],
        shared=["proposal_edges"],
        empty=[
            no_rays,
            lambda x: dict(edges=x["edges"][:, :1], weights=x["weights"][:, :0]),
            lambda x: dict(proposal_edges=x["edges"][:, :1], proposal_weights=x["weights"][:, :0]),
        ],
        errors=[
            (lambda x: dict(proposal_edges=x["edges"]), ValueError, "proposal_edges has shape"),
            (lambda x: dict(proposal_weights=x["weights"][:1]), ValueError, "proposal_weights has"),
        ],
    ),
]
