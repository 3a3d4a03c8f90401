"""`SparseTensor`, and the ops that take one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import serialization
from jax.experimental import checkify

from jax_ext import sparse
from jax_ext.sparse import SparseTensor
from tests.sparse import oracles
from tests.support import assert_close, both_paths

NAN = float("nan")
LINE = [[0, 0, 0], [0, 0, 1], [0, 1, 1]]
SHAPES = [(7, 9), (3, 4, 5), (3, 2, 4, 3)]


def line():
    return SparseTensor([[1.0], [2.0], [3.0]], LINE, (2, 2))


def test_every_kind_of_padding_becomes_the_same():
    coords = [[0, 1, 1], [0, 1, 1], [-1, 0, 0], [0, -2, 0], [0, 0, 2]]
    with pytest.warns(RuntimeWarning) as caught:
        x = SparseTensor([[1.0], [NAN], [NAN], [NAN], [NAN]], coords, (2, 2))
    outside, repeated = (str(warning.message) for warning in caught)
    assert "2 rows of coords lie outside" in outside and "offset=" in outside
    assert "1 duplicate" in repeated
    wanted = [[1], [0], [0], [0], [0]], [[0, 1, 1]] + [[-1] * 3] * 4, [True] + [False] * 4, 0
    assert [a.tolist() for a in oracles.arrays_of(x)] == list(wanted)
    assert x.map(lambda f: f + 1).features.ravel().tolist() == [2, 0, 0, 0, 0]


def test_an_offset_brings_negative_coords_in_and_leaves_padding_out():
    x = SparseTensor([[1.0], [2.0]], [[0, -2, -1], [-1, -1, -1]], (4, 4), offset=(2, 4))
    assert x.coords.tolist() == [[0, 0, 3], [-1, -1, -1]]


def test_other_rows_of_the_same_history_never_mix_in_silence():
    def mixed(x):
        first, last = (sparse.prune(x, np.arange(3) != row, capacity=2) for row in (2, 0))
        return (first + last).features

    message = "the rows must be the same, but their coords differ"
    with pytest.raises(ValueError, match=message):
        mixed(line())
    assert message in checkify.checkify(jax.jit(mixed))(line())[0].get()
    assert np.isnan(jax.jit(mixed)(line())).all()


def test_functions_take_a_tensor_only_with_a_map_of_its_rows():
    x = line()
    same = sparse.submanifold_map(x.coords, x.shape, 3)
    down = sparse.conv_map(x.coords, x.shape, 2, stride=2, capacity=3)
    assert sparse.conv(x, jnp.ones((3, 3, 1, 1)), same).features.tolist() == [[6]] * 3
    coarse = sparse.max_pool(x, down)
    assert (coarse.shape, coarse.features.tolist()) == ((1, 1), [[3], [0], [0]])
    with pytest.raises(ValueError, match=r"avg_pool: kernel_map was built for a grid of \(2, 2\)"):
        jax.eval_shape(sparse.avg_pool, coarse, same)
    with pytest.raises(ValueError, match=r"avg_pool: .* their coords differ"):
        sparse.avg_pool(x, sparse.submanifold_map(LINE[::-1], x.shape, 3))


def test_a_tensor_is_exported_and_serialised_with_its_history():
    x = sparse.prune(line(), [True, False, True], capacity=2)
    exported = jax.export.export(jax.jit(lambda x: x + x))(x)
    doubled = jax.export.deserialize(exported.serialize()).call(x)
    restored = serialization.from_bytes(x, serialization.to_bytes(doubled))
    assert (restored + x).features.tolist() == [[3], [9]]


def test_a_union_has_the_same_rows_in_either_order():
    x = line()
    y = sparse.prune(x, [False, True, True], capacity=2)
    total = sparse.union(x, y, capacity=3) + sparse.union(y, x, capacity=3)
    assert total.features.ravel().tolist() == [2, 8, 12]


@both_paths
@pytest.mark.parametrize("shape", SHAPES, ids=len)
def test_ops_equal_their_oracles_on_random_tensors(shape, implementation):
    rng, path = np.random.default_rng(len(shape)), dict(implementation=implementation)

    @jax.jit
    def run(a, b, keep, positions):
        x, y = (SparseTensor(*rows, shape, **path) for rows in (a, b))
        return (
            oracles.arrays_of(sparse.prune(x, keep, capacity=15, **path)),
            oracles.arrays_of(sparse.union(x, y, capacity=45, **path)),
            sparse.lookup(x, b[1].reshape(5, 4, -1), **path),
            [sparse.interpolate(x, positions, normalize=flag, **path) for flag in (False, True)],
            x.to_dense(2, **path),
        )

    for _ in range(20):
        a, b = (
            (np.float32(rng.normal(size=(rows, 3))), oracles.random_coords(rng, rows, shape))
            for rows in (40, 20)
        )
        keep = rng.random(40) < rng.random()
        positions = np.float32(rng.uniform(-1, (2, *shape), (60, 1 + len(shape))))
        positions[:, 0], positions[:9] = np.floor(positions[:, 0]), np.round(positions[:9])
        positions[[10, 11, 12], [0, 1, 2]] = NAN, np.inf, -1e30
        rows = oracles.first_rows(a[1], shape)
        wanted = (
            oracles.prune(*a, shape, keep, 15),
            oracles.union(a, b, shape, 45),
            np.reshape([rows.get(tuple(cell), -1) for cell in b[1].tolist()], (5, 4)),
            [oracles.interpolate(*a, shape, np.float64(positions), flag) for flag in (False, True)],
            oracles.to_dense(*a, shape, 2),
        )
        assert_close(run(a, b, keep, positions), wanted)


@pytest.mark.parametrize(
    ("mistake", "pattern"),
    [
        (lambda x: SparseTensor(x.features, x.coords, (2, 2, 2)), r"coords .* \[N, 4\]"),
        (lambda x: SparseTensor(x.features[1:], x.coords, x.shape), "features has shape"),
        (lambda x: SparseTensor(x.coords, x.features, x.shape), "features has dtype int32"),
        (lambda x: SparseTensor(x.features, x.coords, x.shape, offset=[1] * 3), "offset has shape"),
        (lambda x: SparseTensor(x.features, x.coords, x.shape, batch_size=1), "'batch_size'"),
        (lambda x: x.map(lambda f: f.sum(0)), r"map: the result has shape \(1,\)"),
        (lambda x: x + sparse.concatenate([x, x]), r"the right operand has shape \(3, 2\)"),
        (lambda x: x + sparse.prune(x, x.valid, capacity=3), "another is .* after prune"),
        (lambda x: sparse.concatenate([x, x.features]), "an operand is a .* SparseTensor"),
        (lambda x: sparse.prune(x, x.features[:, 0], capacity=3), "prune: keep has dtype float32"),
        (lambda x: sparse.union(x, SparseTensor(x.features, LINE, (3, 3)), capacity=3), "grid"),
        (lambda x: sparse.lookup(x, [[0, 0]]), r"lookup: coords .* \(batch, y, x\)"),
        (lambda x: sparse.interpolate(x, [[0.5, 0.5]]), r"positions .* \(batch, y, x\)"),
    ],
)
def test_mistakes_are_named(mistake, pattern):
    with pytest.raises((ValueError, TypeError), match=pattern):
        jax.eval_shape(mistake, line())
