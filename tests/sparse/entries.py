"""The sparse ops in the conformance suite."""

import functools

import jax
import numpy as np

from jax_ext import sparse
from tests.conformance.entry import Entry
from tests.sparse import oracles
from tests.sparse.oracles import Layer

ROWS, SHAPE = 13, (2, 3, 4)
SUBMANIFOLD = Layer("submanifold", SHAPE, (1, 3, 3))
DOWN = Layer("conv", SHAPE, (2, 1, 3), (1, 1, 2), (0, 0, 1), capacity=8)
UP = Layer("transposed", SHAPE, (1, 2, 2), (1, 2, 1), capacity=30)
DOWN_4D = Layer("conv", (3, 2, 1, 3), (2, 2, 1, 2), (2, 1, 1, 1), (1, 0, 0, 0), capacity=6)
FIXED_COORDS = oracles.random_coords(np.random.default_rng(0), ROWS, SHAPE)
CONV_KERNELS = ["sparse_conv", "sparse_weight_gradient"]
WRONG_ROWS = (lambda x: dict(features=x["features"][1:]), ValueError, r"features has shape \(12, ")


def draw_coords(rng):
    return oracles.random_coords(rng, ROWS, SHAPE)


def padding_of(coords):
    return dict(features=~SUBMANIFOLD.oracle(coords).in_valid[:, None])


def no_rows(inputs):
    return {name: inputs[name][:0] for name in ("features", "coords") if name in inputs}


@functools.cache
def fixed_map():
    """For the entries that leave the map's own compilation out."""
    return jax.device_get(jax.jit(lambda: DOWN.ours(FIXED_COORDS, None))())


def submanifold_conv():
    def inputs(rng):
        shapes = dict(features=(ROWS, 3), weight=(*SUBMANIFOLD.kernel, 3, 2), bias=(2,))
        return {name: rng.normal(size=s) for name, s in shapes.items()} | dict(
            coords=draw_coords(rng)
        )

    def call(features, weight, bias, coords, implementation):
        kernel_map = SUBMANIFOLD.ours(coords, implementation, "warn")
        options = dict(bias=bias, precision="highest", implementation=implementation)
        return sparse.conv(features, weight, kernel_map, **options), oracles.public(kernel_map)

    def oracle(features, weight, bias, coords):
        kernel_map = SUBMANIFOLD.oracle(coords)
        return oracles.conv(features, weight, kernel_map, bias), oracles.public(kernel_map)

    return Entry(
        "submanifold_conv",
        inputs,
        call,
        oracle,
        ["sparse_link", *CONV_KERNELS],
        wrt=["features", "weight", "bias"],
        shared=["weight", "bias"],
        parameters=["weight"],
        loses="submanifold_map: .* duplicate rows",
        empty=[
            no_rows,
            lambda x: dict(features=x["features"][:, :0], weight=x["weight"][:, :, :, :0]),
        ],
        padding=lambda x: padding_of(x["coords"]),
        errors=[
            WRONG_ROWS,
            (lambda x: dict(bias=x["bias"][1:]), ValueError, r"conv: bias has shape \(1,\)"),
            (lambda x: dict(coords=x["coords"][:, 1:]), ValueError, r"_map: coords.*\[N, 4\]"),
            (lambda x: dict(coords=x["coords"] * 0.5), TypeError, "coords has dtype float"),
        ],
    )


def on_fixed_map(name, call, oracle, kernels, **shapes):
    def inputs(rng):
        fixed_map()  # before any trace begins
        # Values stay distinct in bfloat16, so that no maximum is a tie.
        features = (rng.permutation(ROWS * 3).reshape(ROWS, 3) - 20) / 16
        return dict(features=features) | {n: rng.normal(size=s) for n, s in shapes.items()}

    return Entry(
        name,
        inputs,
        lambda implementation, **x: call(
            **x, kernel_map=fixed_map(), implementation=implementation
        ),
        lambda **x: oracle(**x, kernel_map=DOWN.oracle(FIXED_COORDS)),
        kernels,
        wrt=["features", *shapes],
        shared=list(shapes),
        parameters=list(shapes),
        padding=lambda x: padding_of(FIXED_COORDS),
        errors=[WRONG_ROWS],
    )


def pool(op, reduce):
    oracle = functools.partial(oracles.pool, reduce)
    return on_fixed_map(op.__name__, op, oracle, ["sparse_pool", "sparse_pool_backward"])


def new_rows(name, layer, kernels=("sparse_link", "sparse_link_back")):
    """Pooling values back onto the old rows checks the reverse route."""

    def call(coords, values, implementation):
        kernel_map = layer.ours(coords, implementation, "warn")
        back = sparse.avg_pool(values, kernel_map.inverse(), implementation=implementation)
        return oracles.public(kernel_map), back

    def oracle(coords, values):
        kernel_map = layer.oracle(coords)
        back = oracles.pool(np.mean, values, kernel_map.inverse())
        return oracles.public(kernel_map), back

    return Entry(
        name,
        lambda rng: dict(
            coords=oracles.random_coords(rng, ROWS, layer.shape),
            values=rng.normal(size=(layer.capacity, 2)),
        ),
        call,
        oracle,
        ["sparse_outputs", *kernels, "sparse_pool"],
        loses=f"{layer.kind}_map: .* rows",
        empty=[no_rows],
        dtypes=["float32"],
    )


def voxelize():
    def inputs(rng):
        points = rng.integers(0, (3, 2, 2), (ROWS, 3)) + rng.uniform(0.1, 0.9, (ROWS, 3))
        points[0] = np.nan
        return dict(points=points, features=rng.normal(size=(ROWS, 2)))

    def call(points, features, implementation):
        grid = dict(lower=0, voxel_size=1, shape=(2, 2, 2), capacity=3)
        run = functools.partial(sparse.voxelize, points, features, implementation=implementation)
        return *run(**grid), run(**grid, max_points=1).features

    def oracle(points, features):
        arguments = points, features, np.zeros(len(points)), 0, 1, (2, 2, 2), 3
        return *oracles.voxelize(*arguments), oracles.voxelize(*arguments, most=1)[0]

    return Entry(
        "voxelize",
        inputs,
        call,
        oracle,
        ["sparse_outputs", "sparse_find", "segment_sum", "gather"],
        wrt=["features"],
        shared=["points"],
        loses="voxelize: .* voxels did not fit",
        empty=[lambda x: {name: value[:0] for name, value in x.items()}],
        padding=lambda x: dict(features=oracle(**x)[3][:, None] < 0),
        errors=[WRONG_ROWS, (lambda x: dict(points=x["points"][:, 1:]), ValueError, r"\[P, 3\]")],
        dtypes=["bfloat16", "float32"],
        geometry=["points"],
    )


def dense_and_back():
    def call(features, coords, implementation):
        options = dict(implementation=implementation)
        dense = sparse.to_dense(features, coords, SHAPE, 2, **options)
        return dense, sparse.from_dense(dense, capacity=9, **options)

    def oracle(features, coords):
        dense = oracles.to_dense(features, coords, SHAPE, 2)
        return dense, oracles.from_dense(dense, 9)

    return Entry(
        "dense_and_back",
        lambda rng: dict(features=rng.normal(size=(ROWS, 2)), coords=draw_coords(rng)),
        call,
        oracle,
        ["segment_extremum", "spread", "sparse_validity", "gather", "segment_sum"],
        wrt=["features"],
        loses="_dense: ",
        empty=[no_rows],
        padding=lambda x: padding_of(x["coords"]),
        errors=[WRONG_ROWS],
        dtypes=["float16", "float32"],
    )


def tensor_ops():
    """The union of a tensor's kept rows with all of its rows mirrored, read in both ways."""
    keep = np.arange(ROWS) % 4 > 0
    mirrored = lambda coords: (
        np.int32([[0, 0, 0, SHAPE[2] - 1]]) + coords * np.int32([[1, 1, 1, -1]])
    )

    def inputs(rng):
        positions = rng.integers(-1, (2, *SHAPE), (9, 4)) + rng.uniform(0.2, 0.8, (9, 4))
        return dict(
            features=rng.normal(size=(ROWS, 2)), coords=draw_coords(rng), positions=positions
        )

    def call(features, coords, positions, implementation):
        path = dict(implementation=implementation)
        a = sparse.SparseTensor(features, coords, SHAPE, **path)
        b = sparse.SparseTensor(a.features, mirrored(a.coords), SHAPE, **path)
        x = sparse.union(
            sparse.prune(a, keep[: len(coords)], capacity=ROWS, **path), b, capacity=12, **path
        )
        readings = sparse.lookup(x, coords, **path), sparse.interpolate(x, positions, **path)
        return oracles.arrays_of(x), readings

    def oracle(features, coords, positions):
        kept = oracles.prune(features, coords, SHAPE, keep, ROWS)
        x = oracles.union(kept[:2], (features, mirrored(coords)), SHAPE, 12)
        rows = oracles.first_rows(x[1], SHAPE)
        found = np.array([rows.get(tuple(cell), -1) for cell in coords.tolist()], int)
        return x, (found, oracles.interpolate(*x[:2], SHAPE, positions))

    return Entry(
        "tensor_ops",
        inputs,
        call,
        oracle,
        ["sparse_find", "sparse_outputs", "segment_extremum", "gather", "segment_sum"],
        wrt=["features", "positions"],
        shared=["positions"],
        loses="SparseTensor: |union: ",
        empty=[no_rows, lambda x: dict(positions=x["positions"][:0])],
        padding=lambda x: padding_of(x["coords"]),
        errors=[WRONG_ROWS],
        dtypes=["float32"],
        geometry=["positions"],
    )


ENTRIES = [
    submanifold_conv(),
    on_fixed_map(
        "strided_conv",
        functools.partial(sparse.conv, precision="highest"),
        oracles.conv,
        CONV_KERNELS,
        weight=(*DOWN.kernel, 3, 2),
    ),
    on_fixed_map(
        "depthwise_conv",
        functools.partial(sparse.conv, feature_group_count=3),
        functools.partial(oracles.conv, groups=3),
        ["sparse_depthwise", "sparse_depthwise_gradient"],
        weight=(*DOWN.kernel, 1, 3),
    ),
    pool(sparse.max_pool, np.max),
    pool(sparse.avg_pool, np.mean),
    new_rows("conv_map", DOWN),
    new_rows("transposed_map", UP),
    new_rows("map_in_4d", DOWN_4D, ["sparse_find"]),
    tensor_ops(),
    voxelize(),
    dense_and_back(),
]
