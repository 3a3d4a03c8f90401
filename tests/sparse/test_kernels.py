"""Every kernel and tile size on ragged sizes and hostile coords, against NumPy."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_ext import sparse
from tests.sparse import oracles
from tests.sparse.checks import STRATEGIES, check_conv, use_strategy
from tests.sparse.oracles import Layer
from tests.support import TOLERANCE, assert_close

pytestmark = [pytest.mark.gpu, pytest.mark.hostile]

HUGE = 2**31 - 1
SUBMANIFOLD = Layer("submanifold", (4, 7, 9), (3, 3, 3))
WIDE = Layer("submanifold", (4, 7, 9), (3, 5, 5), dilation=(1, 1, 2))
DOWN = Layer("conv", (5, 9, 11), (3, 3, 3), (2, 2, 2), (1, 1, 1), capacity=201)
OVERFLOW = Layer("conv", (5, 9, 11), (2, 3, 4), (1, 3, 2), (0, 2, 1), (2, 1, 1), capacity=77)
UP = Layer("transposed", (3, 4, 5), (2, 2, 3), (2, 2, 2), (0, 0, 1), capacity=333)
ROW = Layer("submanifold", (30, 40, 50), (1, 1, 3))
THIN = Layer("submanifold", (4, 7, 9), (1, 1, 3))  # too few taps to split
VAST = Layer("conv", (HUGE,) * 3, (1, 3, 2), (1, 2, 1), (0, 1, 0), capacity=150)


def check_stacked_maps(layer, coords):
    found = jax.jit(jax.vmap(lambda c: oracles.public(layer.ours(c, "cuda"))))(coords)
    wanted = [oracles.public(layer.oracle(c)) for c in coords]
    assert_close(found, [np.stack(x) for x in zip(*wanted, strict=True)])


@pytest.mark.parametrize(
    ("layer", "inputs", "outputs", "dtype", "precision"),
    [
        (SUBMANIFOLD, 1, 130, "float16", None),
        (SUBMANIFOLD, 32, 64, "float16", None),
        (WIDE, 5, 18, "bfloat16", None),
        (DOWN, 136, 72, "bfloat16", None),
        (OVERFLOW, 40, 33, "float16", None),
        (UP, 3, 40, "float32", None),
        (DOWN, 36, 64, "float32", None),
        (OVERFLOW, 70, 68, "float32", None),
        (WIDE, 7, 3, "float32", "highest"),
        (DOWN, 35, 70, "float32", "highest"),
        (UP, 2, 17, "float64", None),
        (OVERFLOW, 66, 33, "float64", None),
    ],
)
def test_conv(layer, inputs, outputs, dtype, precision, monkeypatch):
    use_strategy(monkeypatch, "plain")  # or so few rows would always be split
    coords = oracles.random_coords(np.random.default_rng(1), 171, layer.shape)
    check_conv(layer, coords, inputs, outputs, dtype, precision)


@pytest.mark.parametrize(
    ("layer", "inputs", "outputs", "dtype"),
    [
        (SUBMANIFOLD, 64, 64, "float16"),
        (WIDE, 40, 35, "bfloat16"),
        (DOWN, 136, 130, "bfloat16"),
        (OVERFLOW, 256, 260, "float16"),
        (UP, 70, 68, "float32"),
        (DOWN, 36, 64, "float32"),
        (WIDE, 20, 9, "float16"),
        (SUBMANIFOLD, 13, 70, "float32"),
        (THIN, 40, 44, "float16"),
        (THIN, 72, 65, "float16"),
        (THIN, 96, 96, "bfloat16"),
        (THIN, 160, 160, "bfloat16"),
        (THIN, 90, 210, "float16"),
    ],
)
def test_split_taps_and_narrower_tiles(layer, inputs, outputs, dtype, monkeypatch):
    use_strategy(monkeypatch, "fitted")
    coords = oracles.random_coords(np.random.default_rng(1), 171, layer.shape)
    check_conv(layer, coords, inputs, outputs, dtype)


@pytest.mark.parametrize(
    ("layer", "rows", "inputs", "outputs", "dtype"),
    [
        (SUBMANIFOLD, 371, 64, 72, "float16"),
        (WIDE, 171, 36, 68, "bfloat16"),
        (DOWN, 371, 136, 128, "bfloat16"),
        (OVERFLOW, 171, 256, 264, "float16"),
        (UP, 171, 96, 104, "float16"),
        (THIN, 371, 65, 221, "bfloat16"),
        (THIN, 900, 192, 256, "bfloat16"),
        (THIN, 900, 81, 113, "float16"),
        (THIN, 9000, 136, 221, "bfloat16"),  # so many rows take the wide tiles
        (THIN, 9000, 160, 152, "float16"),
        (THIN, 9000, 192, 250, "float16"),
        (THIN, 9000, 232, 248, "bfloat16"),
        (ROW, 36_000, 40, 48, "bfloat16"),  # and so many take whole rows in a step
        (ROW, 36_000, 64, 56, "float16"),
        (ROW, 36_000, 72, 65, "float16"),
        (ROW, 36_000, 35, 96, "bfloat16"),
        (ROW, 36_000, 100, 104, "bfloat16"),
        (ROW, 36_000, 128, 120, "float16"),
        (ROW, 36_000, 136, 160, "bfloat16"),
    ],
)
def test_every_tile_of_wgmma(layer, rows, inputs, outputs, dtype, monkeypatch):
    """The gradient of the features swaps the widths, so each case runs two tiles."""
    use_strategy(monkeypatch, "wgmma")
    coords = oracles.random_coords(np.random.default_rng(1), rows, layer.shape)
    check_conv(layer, coords, inputs, outputs, dtype)


@pytest.mark.parametrize(
    ("layer", "inputs", "outputs", "dtype"),
    [(WIDE, 1, 1, "float32"), (DOWN, 2, 19, "bfloat16"), (UP, 4, 3, "float16")],
)
def test_layers_of_very_few_channels(layer, inputs, outputs, dtype, monkeypatch):
    use_strategy(monkeypatch, "fitted")
    coords = oracles.random_coords(np.random.default_rng(1), 371, layer.shape)
    check_conv(layer, coords, inputs, outputs, dtype)


@pytest.mark.parametrize(
    ("layer", "rows", "inputs", "outputs", "dtype"),
    [
        (SUBMANIFOLD, 371, 31, 33, "float16"),
        (WIDE, 171, 3, 19, "float32"),
        (DOWN, 371, 1, 218, "bfloat16"),
        (OVERFLOW, 171, 21, 7, "float32"),
        (UP, 31, 6, 63, "bfloat16"),
        (ROW, 9000, 5, 70, "float16"),  # so many rows take the wide tile
    ],
)
def test_small_layers_in_one_launch(layer, rows, inputs, outputs, dtype):
    coords = oracles.random_coords(np.random.default_rng(1), rows, layer.shape)
    check_conv(layer, coords, inputs, outputs, dtype)


@pytest.mark.parametrize(
    ("kernel", "inputs", "outputs", "dtype", "copies"),
    [
        ((1, 5, 7), 3, 20, "float32", 1),
        ((1, 1, 3), 8, 70, "float16", 1),
        ((1, 3, 3), 5, 131, "bfloat16", 4),  # so many rows take the wide tile
    ],
)
def test_first_layers_take_four_taps_in_a_step(kernel, inputs, outputs, dtype, copies, monkeypatch):
    use_strategy(monkeypatch, "fitted")
    coords = oracles.random_coords(np.random.default_rng(1), 36_000, ROW.shape)
    coords[-300:] = -1
    layer = Layer("submanifold", ROW.shape, kernel)
    check_conv(layer, coords, inputs, outputs, dtype, copies=copies)


@pytest.mark.parametrize(
    ("kernel", "inputs", "outputs", "dtype", "copies"),
    [
        ((3, 3, 3), 1, 330, "bfloat16", 1),
        ((3, 3, 3), 3, 72, "float16", 1),
        ((3, 3, 3), 4, 80, "bfloat16", 2),
        ((3, 5, 5), 1, 131, "float32", 1),
        ((3, 3, 3), 2, 68, "float32", 1),
        ((7, 7, 7), 1, 65, "float16", 1),
        ((3, 3, 3), 200, 2, "float16", 1),  # for the gradient of the features
    ],
)
def test_few_channels_to_many(kernel, inputs, outputs, dtype, copies):
    coords = oracles.random_coords(np.random.default_rng(1), 9001, ROW.shape)
    coords[-100:] = -1
    layer = Layer("submanifold", ROW.shape, kernel)
    check_conv(layer, coords, inputs, outputs, dtype, copies=copies)


def test_few_channels_to_many_with_a_weight_for_each_sample():
    """So many places also give each warp several tiles, whose rows do not end on a sector."""
    rng = np.random.default_rng(1)
    coords = oracles.random_coords(rng, 26_000, ROW.shape)
    features, weights = (
        np.float16(rng.normal(size=s)) for s in [(26_000, 2), (2, 1, 1, 3, 2, 139)]
    )
    conv = lambda w: sparse.conv(features, w, ROW.ours(coords, "cuda"), implementation="cuda")
    expected = ROW.oracle(coords)
    wanted = np.stack([oracles.conv(features, weight, expected) for weight in weights])
    assert_close(jax.jit(jax.vmap(conv))(weights), wanted, TOLERANCE["float16"])


@pytest.mark.parametrize("strategy", ["fitted", "wgmma"])
def test_more_runs_of_places_than_multiprocessors(strategy, monkeypatch):
    use_strategy(monkeypatch, strategy)
    coords = oracles.random_coords(np.random.default_rng(1), 36_000, ROW.shape)
    coords[-3000:] = -1  # whole runs with no tap
    check_conv(ROW, coords, 72, 136, "float16")


def check_nan_weight(layer, rows, inputs, outputs):
    coords = oracles.random_coords(np.random.default_rng(1), rows, layer.shape)
    conv = jax.jit(lambda c, *x: sparse.conv(*x, layer.ours(c, "cuda"), implementation="cuda"))
    weight = np.full((*layer.kernel, inputs, outputs), np.nan, "f2")
    out = conv(coords, np.ones((rows, inputs), "f2"), weight)
    wanted = np.where(layer.oracle(coords).valid[:, None], np.nan, np.zeros(outputs))
    np.testing.assert_array_equal(out, wanted)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize(("layer", "rows"), [(THIN, 371), (SUBMANIFOLD, 371), (ROW, 36_000)])
def test_padding_is_zero_under_a_nan_weight(layer, rows, strategy, monkeypatch):
    use_strategy(monkeypatch, strategy)
    check_nan_weight(layer, rows, 9 if strategy == "patches" else 72, 48)


@pytest.mark.parametrize("outputs", [72, 75])
def test_padding_is_zero_under_a_nan_weight_from_few_channels_to_many(outputs):
    check_nan_weight(ROW, 9001, 2, outputs)


@pytest.mark.parametrize(("strategy", "groups"), [("fitted", 1), ("wgmma", 1), ("fitted", 72)])
def test_split_sums_have_the_same_bits_on_every_run(strategy, groups, monkeypatch):
    use_strategy(monkeypatch, strategy)
    rng = np.random.default_rng(9)
    kernel_map = SUBMANIFOLD.ours(oracles.random_coords(rng, 600, SUBMANIFOLD.shape), "cuda")
    arrays = [np.float16(rng.normal(size=s)) for s in [(600, 72), (3, 3, 3, 72 // groups, 72)]]
    conv = lambda *x: sparse.conv(*x, kernel_map, feature_group_count=groups, implementation="cuda")
    run = jax.jit(lambda *x: (conv(*x), jax.vjp(conv, *x)[1](x[0])))
    first = run(*arrays)
    for _ in range(3):
        assert_close(run(*arrays), first, 0)


@pytest.mark.parametrize("strategy", STRATEGIES[:2])
@pytest.mark.parametrize(
    ("layer", "inputs", "outputs", "groups", "dtype"),
    [
        (SUBMANIFOLD, 64, 64, 64, "float16"),
        (WIDE, 24, 24, 24, "bfloat16"),
        (DOWN, 37, 37, 37, "float16"),
        (OVERFLOW, 132, 132, 132, "float32"),
        (UP, 3, 9, 3, "float32"),
        (UP, 2, 2, 2, "float64"),
        (SUBMANIFOLD, 64, 64, 16, "float16"),
        (DOWN, 24, 24, 12, "bfloat16"),
        (WIDE, 6, 6, 3, "float32"),
        (OVERFLOW, 140, 140, 35, "float16"),
        (UP, 8, 8, 2, "float64"),
        (DOWN, 48, 20, 2, "bfloat16"),
    ],
)
def test_grouped_conv(layer, inputs, outputs, groups, dtype, strategy, monkeypatch):
    use_strategy(monkeypatch, strategy)
    coords = oracles.random_coords(np.random.default_rng(1), 371, layer.shape)
    check_conv(layer, coords, inputs, outputs, dtype, "highest", groups=groups)


@pytest.mark.parametrize("layer", [SUBMANIFOLD, WIDE, DOWN, OVERFLOW, UP])
def test_maps_of_so_many_rows_that_a_thread_takes_each(layer):
    coords = oracles.random_coords(np.random.default_rng(1), 171, layer.shape)
    check_conv(layer, coords, 2, 2, "float32", "highest", copies=900)


@pytest.mark.parametrize("copies", [1, 500])
def test_keys_longer_than_64_bits(copies):
    coords = np.random.default_rng(2).choice([0, 1, 2, 2**30, HUGE - 2, HUGE - 1, HUGE], (191, 4))
    check_conv(VAST, coords.astype(np.int32), 8, 8, "float16", copies=copies)


def test_batches_past_those_whose_cells_can_be_numbered():
    """With 8 bits for a row, the numbers of batches 0 to 31 fit, and 64 wraps round to 0."""
    layer, rng = Layer("submanifold", (2**20, 2**20, 2**10), (3, 3, 3)), np.random.default_rng(2)
    coords = rng.integers(0, 3, (250, 4), np.int32)
    coords[:, 0] = rng.choice([0, 31, 32, 64, 96, HUGE - 1], 250)
    check_conv(layer, coords, 8, 8, "float16")


@pytest.mark.parametrize("samples", [1, 2, 3, 5])
def test_short_sort_keys_keep_lone_rows_apart_from_padding(samples):
    """Each doubling of the samples takes a bit from the taps, until the key has to grow."""
    layer, rng = Layer("submanifold", (9, 11, 13), (3, 3, 3)), np.random.default_rng(samples)
    coords = np.stack([oracles.random_coords(rng, 200, layer.shape) for _ in range(samples)])
    features, weight = (np.float32(rng.normal(size=s)) for s in [(200, 1), (3, 3, 3, 1, 1)])
    options = dict(precision="highest", implementation="cuda")
    conv = lambda coords: sparse.conv(features, weight, layer.ours(coords, "cuda"), **options)
    wanted = [oracles.conv(features, weight, layer.oracle(c)) for c in coords]
    assert_close(jax.jit(jax.vmap(conv))(coords), np.stack(wanted))


@pytest.mark.parametrize("rows", [67, 3001])
def test_samples_of_a_vmap_overflow_apart(rows):
    rng = np.random.default_rng(3)
    coords = np.stack([oracles.random_coords(rng, rows, OVERFLOW.shape) for _ in range(3)])
    coords[1, 9:] = -1
    check_stacked_maps(OVERFLOW, coords)


def test_of_thousands_of_rows_in_one_cell_the_first_counts():
    coords = np.zeros((3, 5001, 4), np.int32)
    coords[..., 3] = np.random.default_rng(7).integers(-1, 6, coords.shape[:2])
    check_stacked_maps(SUBMANIFOLD, coords)


@pytest.mark.parametrize(
    ("layer", "rows", "channels"),
    [(WIDE, 99, 3), (OVERFLOW, 99, 8), (DOWN, 99, 21), (ROW, 9000, 21)],
)
def test_pools(layer, rows, channels):
    rng = np.random.default_rng(4)
    coords = oracles.random_coords(rng, rows, layer.shape)
    features, expected = rng.normal(size=(rows, channels)).astype(np.float32), layer.oracle(coords)
    for pool, reduce in [(sparse.max_pool, np.max), (sparse.avg_pool, np.mean)]:

        def run(coords, features, pool=pool):
            kernel_map = layer.ours(coords, "cuda")
            out, pull = jax.vjp(lambda x: pool(x, kernel_map, implementation="cuda"), features)
            return out, pull(out)[0]

        out, gradient = jax.device_get(jax.jit(run)(coords, features))
        assert_close(out, oracles.pool(reduce, features, expected))
        # Both pools are homogeneous of degree one.
        assert np.vdot(gradient, features) == pytest.approx(np.vdot(out, out), rel=1e-4)


@pytest.mark.parametrize(
    ("precision", "rows", "inputs", "outputs", "groups", "dtype"),
    [
        (None, 70, 4, 4, 1, "float32"),
        ("highest", 70, 4, 4, 1, "float32"),
        (None, 70, 4, 4, 4, "float32"),
        (None, 70, 40, 40, 1, "float32"),
        (None, 70, 72, 72, 1, "float16"),
        (None, 9001, 3, 75, 1, "float16"),
    ],
)
def test_a_corrupt_table_reads_nothing_outside(precision, rows, inputs, outputs, groups, dtype):
    coords = oracles.random_coords(np.random.default_rng(5), rows, SUBMANIFOLD.shape)
    kernel_map = SUBMANIFOLD.ours(coords, "cuda")
    route = kernel_map._route
    table = np.random.default_rng(6).choice([rows, HUGE, -2, -HUGE], route.table.shape)
    masks = np.full(route.masks.shape, 2**32 - 1, np.uint32)
    route = route._replace(table=jnp.asarray(table, jnp.int32), masks=jnp.asarray(masks))
    corrupt = dataclasses.replace(kernel_map, _route=route)

    def run(features, weight, cotangent):
        options = dict(feature_group_count=groups, precision=precision, implementation="cuda")
        conv = lambda *x: sparse.conv(*x, corrupt, **options)
        out, pull = jax.vjp(conv, features, weight)
        return out, *pull(cotangent), sparse.max_pool(features, corrupt, implementation="cuda")

    shapes = (rows, inputs), (3, 3, 3, inputs // groups, outputs), (rows, outputs)
    for result in jax.jit(run)(*(np.ones(shape, dtype) for shape in shapes)):
        assert not np.asarray(result).any()


def test_a_hash_table_larger_than_the_cache():
    """Lookups then use a fuller table, and a map builds its filter apart."""
    count, shape = 3_200_003, (1, 1, 2_500_000)
    xs = np.random.default_rng(0).integers(-9, shape[2] + 9, count, np.int32)
    coords = np.pad(xs[:, None], [(0, 0), (3, 0)])
    cells, firsts = np.unique(xs, return_index=True)
    inside = (cells >= 0) & (cells < shape[2])
    row_at = np.full(shape[2] + 20, -1)  # negative cells wrap to the unused end
    row_at[cells[inside]] = firsts[inside]
    valid = row_at[xs] == np.arange(count)

    @jax.jit
    def run(coords):
        path = dict(implementation="cuda")
        x = sparse.SparseTensor(jnp.ones((count, 1)), coords, shape, on_overflow="ignore", **path)
        line = sparse.submanifold_map(coords, shape, (1, 1, 3), **path)
        counts = sparse.conv(x.features, jnp.ones((1, 1, 3, 1, 1)), line, **path)
        return x.valid, sparse.lookup(x, coords.at[:, 3].add(1), **path), counts[:, 0]

    neighbours = sum(row_at[xs + step] >= 0 for step in (-1, 0, 1))
    assert_close(run(coords), (valid, row_at[xs + 1], neighbours * valid), 0)
