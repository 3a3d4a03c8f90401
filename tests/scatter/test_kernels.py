"""Every kernel and strategy on ragged sizes that span several tiles, against NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_ext import scatter
from tests.scatter import oracles
from tests.scatter.patterns import PATTERNS, as_if_large, draw_ids
from tests.support import TOLERANCE, assert_close, precision_of

pytestmark = pytest.mark.gpu
CUDA = dict(implementation="cuda")


def check_reduction(name, rows, width, size, dtype, *, planned=False, **options):
    """A batch of two, under every pattern of ids."""

    def reduce(data, ids):
        ids = scatter.plan(ids, size, **CUDA) if planned else ids
        return getattr(scatter, f"segment_{name}")(data, ids, size, **options, **CUDA)

    rng, run = np.random.default_rng(0), jax.jit(jax.vmap(reduce))
    data = (rng.normal(size=(2, rows, width)) * 3).astype(jnp.dtype(dtype))
    if name == "prod" and data.dtype.kind not in "iu":  # near 1 or -1, and a few zeros
        data = np.where(data > 10, 0, np.sign(data) * (1 + data / 256)).astype(data.dtype)
    for pattern in PATTERNS:
        ids = draw_ids(rng, pattern, 2 * rows, size).reshape(2, rows)
        expected = np.stack([oracles.segment(name, *x, size) for x in zip(data, ids, strict=True)])
        with precision_of(dtype):
            assert_close(run(data, ids), expected, 2 * TOLERANCE.get(dtype, 0))


@pytest.mark.hostile
@pytest.mark.parametrize(
    ("name", "rows", "width", "size", "dtype", "options"),
    [
        ("sum", 9001, 1, 7, "int32", {}),
        ("sum", 6007, 4, 900, "float32", {}),
        ("mean", 2003, 3, 30, "float16", {}),
        ("sum", 301, 67, 11, "bfloat16", {}),
        ("sum", 701, 40, 13, "bfloat16", dict(indices_are_sorted=True)),
        ("sum", 4001, 3, 50, "float64", dict(deterministic=True)),
        ("sum", 1103, 132, 9, "float32", dict(planned=True)),
        ("sum", 9001, 32, 300, "float16", dict(deterministic=True)),
        ("max", 3001, 3, 40, "float32", {}),
        ("min", 3001, 8, 40, "bfloat16", {}),
        ("argmin", 1201, 20, 9, "bfloat16", {}),
        ("logsumexp", 5003, 1, 9, "float32", {}),
        ("softmax", 1201, 12, 9, "float16", dict(planned=True)),
        ("max", 120_001, 4, 1200, "float32", {}),
        ("argmax", 9001, 1, 700, "float32", {}),
        ("argmax", 3001, 3, 40, "int32", {}),
        ("argmin", 301, 67, 11, "float16", {}),
        ("argmin", 1201, 20, 9, "bfloat16", dict(planned=True)),
        ("logsumexp", 5003, 1, 9, "float32", dict(deterministic=True)),
        ("softmax", 9001, 1, 700, "float32", {}),
        ("log_softmax", 2003, 3, 30, "bfloat16", {}),
        ("prod", 5003, 1, 700, "float32", {}),
        ("prod", 1201, 5, 9, "float16", {}),
        ("prod", 1201, 12, 9, "float32", dict(deterministic=True)),
        ("prod", 1201, 7, 400, "int32", {}),
        ("std", 5003, 1, 700, "float32", {}),
        ("std", 1201, 5, 9, "bfloat16", {}),
        ("std", 2003, 12, 9, "float16", dict(planned=True)),
        ("std", 1201, 131, 30, "float64", {}),
    ],
)
def test_reductions(name, rows, width, size, dtype, options):
    check_reduction(name, rows, width, size, dtype, **options)


@pytest.mark.parametrize(
    ("name", "width", "options"),
    [("sum", 1, {}), ("max", 4, {}), ("argmax", 1, {}), ("sum", 1, dict(deterministic=True))],
)
def test_rows_beyond_small_blocks_and_the_resident_sort(name, width, options):
    check_reduction(name, 280_001, width, 2000, "float32", **options)


@pytest.mark.hostile
@pytest.mark.parametrize(
    ("rows", "size"), [(21, 3), (2048, 9), (2049, 5), (4096, 300), (20_011, 70_000)]
)
def test_the_sorts_of_few_keys_are_stable(rows, size):
    rng = np.random.default_rng(8)
    run = jax.jit(jax.vmap(lambda ids: scatter.plan(ids, size, **CUDA).order))
    for spacing in (1, 256):  # the second leaves a whole digit constant
        ids = rng.integers(0, size, (2, rows), np.int32) // spacing * spacing
        np.testing.assert_array_equal(run(ids), np.argsort(ids, kind="stable"))


@pytest.mark.parametrize(
    ("name", "ufunc", "empty"), [("sum", np.add, 0.0), ("max", np.maximum, -np.inf)]
)
def test_many_short_segments_are_cleared_beforehand(name, ufunc, empty):
    rng, size = np.random.default_rng(9), 150_001
    data, ids = np.float32(rng.normal(size=(90_001, 3))), rng.integers(size, size=90_001)
    reduce = getattr(scatter, f"segment_{name}")
    found = reduce(data, scatter.plan(ids, size, **CUDA), size, **CUDA)
    expected = np.full((size, 3), empty)
    ufunc.at(expected, ids, data)
    assert_close(found, expected)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("sum", "float16"), ("mean", "bfloat16"), ("min", "int64"), ("max", "int32")],
)
def test_wide_rows_are_sorted(name, dtype):
    with as_if_large():
        check_reduction(name, 900, 40, 17, dtype)


@pytest.mark.hostile
@pytest.mark.parametrize(
    ("name", "width", "dtype"),
    [
        ("sum", 13, "float32"),
        ("mean", 131, "bfloat16"),
        ("mean", 10, "float16"),
        ("sum", 54, "bfloat16"),
        ("argmax", 81, "float16"),
        ("softmax", 17, "float32"),
    ],
)
def test_odd_widths(name, width, dtype):
    check_reduction(name, 1301, width, 17, dtype, planned=True, deterministic=True)


@pytest.mark.hostile
@pytest.mark.parametrize("name", ["sum", "max", "argmax", "logsumexp", "prod", "std"])
def test_the_hint_is_checked(name):
    with as_if_large():
        check_reduction(name, 900, 40, 17, "float32", indices_are_sorted=True)


@pytest.mark.hostile
@pytest.mark.parametrize("shift", [-1e9, -95.0, -50.0, 60.0, 95.0, 1e6])
def test_one_segment_beyond_plain_exponentials(shift):
    rng = np.random.default_rng(6)
    ids = draw_ids(rng, "hostile", 3001, 50)
    data = np.float32(rng.normal(size=3001) + shift * (ids == 7))
    with as_if_large():
        found = scatter.segment_softmax(data, ids, 50, **CUDA)
    assert_close(found, oracles.segment("softmax", np.float64(data) - shift * (ids == 7), ids, 50))


@pytest.mark.hostile
@pytest.mark.parametrize(("size", "planned"), [(97, False), (97, True), (7001, False)])
def test_the_last_of_equal_targets_wins(size, planned):
    rng = np.random.default_rng(7)
    source, rows = np.full(size, -1, np.int32), np.arange(5003, dtype=np.int32)
    where = lambda ids: scatter.plan(ids, size, **CUDA) if planned else ids
    run = jax.jit(jax.vmap(lambda ids: scatter.spread(source, rows, where(ids), **CUDA)))
    for pattern in PATTERNS:
        ids = draw_ids(rng, pattern, 2 * 5003, size).reshape(2, -1)
        assert_close(run(ids), np.stack([oracles.spread(source, rows, x) for x in ids]))


@pytest.mark.hostile
@pytest.mark.parametrize(("width", "dtype"), [(1, "float32"), (5, "bfloat16")])
def test_exponentials_in_one_pass(width, dtype):
    with as_if_large():
        check_reduction("logsumexp", 5003, width, 700, dtype)


@pytest.mark.parametrize(("before", "after"), [(0, 0), (70, 0), (0, 70), (70, 70)])
def test_sorted_ids_with_padding_at_either_end(before, after):
    rng = np.random.default_rng(5)
    ids = np.pad(
        draw_ids(rng, "sorted", 1200 - before - after, 420), (before, after), constant_values=-1
    )
    data = rng.normal(size=(1200, 36)).astype(np.float32)
    with as_if_large():
        found = scatter.segment_sum(data, ids, 400, indices_are_sorted=True, **CUDA)
    assert_close(found, oracles.segment("sum", data, ids, 400))


@pytest.mark.hostile
@pytest.mark.parametrize("name", ["max", "logsumexp"])
@pytest.mark.parametrize("width", [1, 2, 5, 19])
def test_gradients(name, width):
    rng = np.random.default_rng(1)
    data, ids = rng.normal(size=(777, width)).astype("f4"), draw_ids(rng, "hostile", 777, 9)
    total = lambda x: getattr(scatter, f"segment_{name}")(x, ids, 9, **CUDA).sum()
    if name == "max":
        expected = oracles.gather(oracles.segment("argmax", data, ids, 9) + 1, ids)
        expected = expected == np.arange(1, 778)[:, None]
    else:
        expected = oracles.segment("softmax", data, ids, 9)
    assert_close(jax.jit(jax.grad(total))(data), expected)


@pytest.mark.hostile
@pytest.mark.parametrize(
    ("width", "dtype"),
    [
        (3, "int8"),
        (5, "bfloat16"),
        (259, "float32"),
        (2, "int32"),
        (12, "float32"),
        (9, "float16"),
        (33, "bfloat16"),
    ],
)
def test_copies(width, dtype):
    rng = np.random.default_rng(2)
    source, rows = (rng.integers(-4, 5, (n, width)).astype(jnp.dtype(dtype)) for n in (97, 301))
    targets, origins = draw_ids(rng, "hostile", 333, 97), draw_ids(rng, "hostile", 333, 301)
    for op in (scatter.spread, scatter.spread_add):
        found = jax.jit(functools.partial(op, run_length=2, **CUDA))(source, rows, targets, origins)
        add = op is scatter.spread_add
        assert_close(found, oracles.spread(source, rows, targets, origins, 0, 2, add), 0)


@pytest.mark.hostile
def test_a_corrupt_plan_stays_within_its_buffers():
    rng = np.random.default_rng(3)
    ids, sorted_ids, order = (draw_ids(rng, "hostile", 3001, n) for n in (3, 3, 3001))
    corrupt = scatter.Plan(ids, sorted_ids, order, 3, 3001)
    sums = scatter.spread_add(np.zeros((3, 20), "f4"), np.ones((3001, 20), "f4"), corrupt, **CUDA)
    assert ((sums >= 0) & (sums <= 3001)).all()


@pytest.mark.parametrize("width", [1, 128])
def test_deterministic_gives_the_same_bits(width):
    rng = np.random.default_rng(4)
    data = jax.random.normal(jax.random.key(0), (100_000, width))
    ids, options = draw_ids(rng, "zipf", len(data), 1000), dict(deterministic=True, **CUDA)

    def chain(data):
        means = scatter.segment_mean(
            data * scatter.segment_softmax(data, ids, 1000, **options), ids, 1000, **options
        )
        table = scatter.spread_add(means, data, ids, **options)
        return (scatter.gather(table, ids, **options) * data).sum(-1)[0] + (table**2).sum(), table

    run = jax.jit(jax.grad(chain, has_aux=True))
    assert len({b"".join(np.asarray(x).tobytes() for x in run(data)) for _ in range(20)}) == 1


@pytest.mark.large
def test_more_than_2_to_the_31_elements():
    rows, width, size = 2**24 + 5, 128, 1000
    ids = jnp.arange(rows) % size
    table = (jnp.arange(size)[:, None] + jnp.arange(width)).astype(jnp.bfloat16)
    data = scatter.gather(table, ids, **CUDA)
    np.testing.assert_array_equal(data[-5:], table[ids[-5:]])
    data = jax.jit(functools.partial(scatter.spread, **CUDA), donate_argnums=0)(
        data, jnp.full((1, width), 2**24, jnp.bfloat16), jnp.array([rows - 1])
    )
    last = (rows - 1) % size
    expected = np.bincount(ids)[:, None] * np.asarray(table, np.float64)
    expected[last] += 2**24 - np.asarray(table[last], np.float64)
    for hint in (False, True):
        sums = scatter.segment_sum(data, ids, size, hint, **CUDA)
        np.testing.assert_allclose(np.asarray(sums, np.float64), expected, rtol=2**-7)
    assert (scatter.segment_argmax(data, ids, size, **CUDA)[last] == rows - 1).all()
    deviations = np.asarray(scatter.segment_std(data, ids, size, **CUDA), np.float64)
    np.testing.assert_allclose(deviations[last], 2**24 / np.sqrt(rows / size), rtol=2**-6)
    assert not np.delete(deviations, last, 0).any()
    alone = jnp.where(jnp.arange(rows) == rows - 1, 0, -1)
    assert (scatter.segment_prod(data, alone, 1, **CUDA) == 2**24).all()
    narrow, ids = data.reshape(-1, 8), jnp.arange(16 * rows) // 2**14
    assert (scatter.segment_argmax(narrow, ids, 2**14 + 1, **CUDA)[-1] == 16 * (rows - 1)).all()
