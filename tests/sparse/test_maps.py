"""Kernel maps: their rows, their reports and their arguments."""

import functools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from jax.experimental import checkify

from jax_ext import sparse
from tests.sparse import oracles
from tests.sparse.oracles import Layer
from tests.support import assert_close, both_paths

HUGE = 2**31 - 1
EDGES = st.sampled_from([0, 1, 2, 3, 0, 1, 2, 3, 2**30, HUGE - 2, HUGE - 1, HUGE, -1])
LAYERS = [
    Layer("submanifold", (HUGE, 4, HUGE), (3, 1, 3), dilation=(1, 1, 2)),
    Layer("conv", (HUGE,) * 3, (2, 3, 3), (2, 4, 3), (1, 2, 2), (1, 2, 1), capacity=11),
    Layer("transposed", (2**30 - 1, 4, 4), (3, 1, 2), (2, 3, 1), (2, 0, 1), (1, 1, 3), capacity=20),
]
PAIR = np.array([[0, 0, 0, 0], [0, 0, 0, 2]])


@functools.cache
def there_and_back(layer, implementation):
    def run(coords, features, weight):
        kernel_map = layer.ours(coords, implementation)
        conv = functools.partial(sparse.conv, precision="highest", implementation=implementation)
        out = conv(features, weight, kernel_map)
        inverse = kernel_map.inverse()
        return oracles.public(kernel_map), out, oracles.public(inverse), conv(out, weight, inverse)

    return jax.jit(run)


@both_paths
@pytest.mark.parametrize("layer", LAYERS, ids=lambda layer: layer.kind)
@given(coords=arrays(np.int32, (40, 4), elements=EDGES, fill=st.nothing()))
def test_links_both_ways_at_the_edges_of_a_vast_grid(layer, implementation, coords):
    rng = np.random.default_rng(0)
    coords[:, 0] %= 2
    features, weight = (rng.normal(size=s).astype("f") for s in [(40, 1), (*layer.kernel, 1, 1)])
    expected = layer.oracle(coords)
    out, inverse = oracles.conv(features, weight, expected), expected.inverse()
    assert_close(
        there_and_back(layer, implementation)(coords, features, weight),
        (
            oracles.public(expected),
            out,
            oracles.public(inverse),
            oracles.conv(out, weight, inverse),
        ),
    )


@pytest.mark.gpu
@pytest.mark.parametrize("pools", [False, True])
def test_the_reverse_route_is_built_only_where_it_is_read(pools):
    def total(features, coords):
        down = sparse.conv_map(coords, (1, 1, 3), 1, capacity=2, implementation="cuda")
        if pools:
            return sparse.avg_pool(features, down, implementation="cuda").sum()
        return sparse.conv(features, np.ones((1,) * 5, "f"), down, implementation="cuda").sum()

    text = lambda fn: jax.jit(fn).lower(np.ones((2, 1), "f"), PAIR).compile().as_text()
    target = 'custom_call_target="jax_ext_sparse_link_back"'
    assert target not in text(total)
    assert target in text(jax.grad(total))


@both_paths
def test_int64_coords_never_wrap(implementation):
    coords = np.array([[2**32, 0, 0, 0], [0, 0, 0, 2**32 + 1], [0, 0, 0, 1]])
    same = sparse.submanifold_map(coords, (1, 1, 2), 1, implementation=implementation)
    assert same.valid.tolist() == [False, False, True]


@both_paths
def test_overflow_names_the_capacity_needed(implementation):
    build = functools.partial(
        sparse.conv_map, shape=(1, 1, 3), kernel_size=1, capacity=1, implementation=implementation
    )
    with pytest.warns(RuntimeWarning, match="conv_map: 1 output rows.*capacity=2 is needed"):
        assert build(PAIR).coords.tolist() == [[0, 0, 0, 0]]
    error, _ = jax.jit(checkify.checkify(build))(PAIR)
    assert "capacity=2 is needed" in error.get()
    error, _ = jax.jit(checkify.checkify(build))(PAIR * 0)
    assert "1 duplicate" in error.get()


@both_paths
def test_a_kernel_that_fits_nowhere_leaves_an_empty_grid(implementation):
    nowhere = sparse.conv_map(PAIR, (1, 1, 3), 2, capacity=2, implementation=implementation)
    assert nowhere.shape == (0, 0, 2)
    assert not nowhere.valid.any()


@pytest.mark.parametrize(
    ("options", "exception", "pattern"),
    [
        (dict(shape=4), ValueError, "shape is 4, but must be three ints"),
        (dict(shape=(4,)), ValueError, r"shape is \(4,\)"),
        (dict(shape=(4, 4)), ValueError, r"coords has shape \(2, 4\).*\(batch, y, x\)"),
        (dict(shape=(2**16, 2**15, 1, 1)), ValueError, "the first two of four axes"),
        (dict(shape=(1, 1, 2**31)), ValueError, "shape is 2147483648"),
        (dict(shape=(1, 1, 2**30), stride=4), ValueError, "the output's shape"),
        (dict(kernel_size=0), ValueError, "kernel_size is 0"),
        (dict(kernel_size=11), ValueError, "at most 1024 taps"),
        (dict(kernel_size=2.0), TypeError, "kernel_size is 2.0"),
        (dict(stride=(1, 2)), ValueError, "stride.*an int or three"),
        (dict(padding=-1), ValueError, "padding is -1"),
        (dict(padding="SAME"), TypeError, "padding is 'SAME'"),
        (dict(dilation=2**30), ValueError, r"dilation \* \(kernel_size - 1\)"),
        (dict(output_padding=None), TypeError, "output_padding is None"),
        (dict(capacity=-1), ValueError, "capacity is -1"),
        (dict(on_overflow="raise"), ValueError, "on_overflow is 'raise'"),
    ],
)
def test_bad_geometry_is_named(options, exception, pattern):
    arguments = dict(shape=(4, 4, 4), kernel_size=3, capacity=4) | options
    with pytest.raises(exception, match=f"transposed_map: .*{pattern}"):
        jax.eval_shape(lambda: sparse.transposed_map(PAIR, **arguments))


def test_a_submanifold_kernel_must_be_odd():
    with pytest.raises(ValueError, match=r"kernel_size is \(3, 2, 3\), but must be odd"):
        sparse.submanifold_map(PAIR, (4, 4, 4), (3, 2, 3))
