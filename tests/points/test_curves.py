"""curve_order against Python's integers, and the properties that make a curve useful."""

import functools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jax_ext import points
from tests.points import oracles
from tests.points.clouds import ragged_ids
from tests.support import assert_close, both_paths


@both_paths
@pytest.mark.parametrize("dims", [2, 3])
def test_each_step_of_the_hilbert_curve_leads_to_a_neighbour(dims, implementation):
    cells = np.random.default_rng(0).permutation(np.argwhere(np.ones((8,) * dims)))
    path = cells[points.curve_order(cells, implementation=implementation)]
    assert not path[0].any() and (np.abs(np.diff(path, axis=0)).sum(1) == 1).all()


@pytest.mark.hostile
@both_paths
@pytest.mark.parametrize(
    ("curve", "dims", "bits"), [("hilbert", 3, 21), ("morton", 2, 16), ("hilbert", 2, 1)]
)
def test_a_vmap_of_ragged_batches(curve, dims, bits, implementation):
    rng = np.random.default_rng(bits)
    cells = rng.integers(2**bits, size=(3, 131, dims)) >> rng.integers(bits, size=(3, 131, 1))
    cells[:, ::9, 1], cells[:, 1], cells[:, 2] = -1, 2**bits - 1, 2**bits
    ids = ragged_ids(rng, (3, 131))
    order = lambda fn, x, own: fn(x, curve=curve, bits=bits, batch=own)
    ours = functools.partial(points.curve_order, implementation=implementation)
    found = jax.jit(jax.vmap(functools.partial(order, ours)))(cells, ids)
    expected = [order(oracles.curve_order, *pair) for pair in zip(cells, ids, strict=True)]
    assert_close(found, np.stack(expected))


@both_paths
@given(st.integers(0, 2**32), st.integers(1, 21), st.sampled_from(["hilbert", "morton"]))
def test_cells_of_any_magnitude(implementation, number, used_bits, curve):
    cells = np.random.default_rng(number).integers(2**used_bits, size=(60, 3))
    found = points.curve_order(cells, curve=curve, implementation=implementation)
    assert_close(found, oracles.curve_order(cells, curve))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(bits=2), r"cells must be below 2\*\*2"),
        (dict(bits=22), "bits is 22, but must be from 1 to 21"),
        (dict(curve="z"), "curve is 'z'"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        points.curve_order([[0, 4]], **options)
