import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.experimental import checkify

from jax_ext import rays
from jax_ext.rays import Packing
from tests.support import both_paths

MAX = 2**31 - 1
ids_of_3 = lambda ids: Packing.from_ray_ids(ids, 3)


def runs(packing):
    pairs = zip(packing.starts.tolist(), packing.counts.tolist(), strict=True)
    return [(start, count) if count else None for start, count in pairs]


@pytest.mark.parametrize(
    ("make", "given"),
    [
        (Packing.from_counts, [2, 0, 3]),
        (ids_of_3, [0, 0, 2, 2, 2, -1, 7]),
        (Packing.from_packed_info, [[0, 2], [2, 0], [2, 3]]),
        (Packing.from_rays_a, [[2, 2, 3], [1, 2, 0], [0, 0, 2]]),
    ],
)
def test_constructors_agree(make, given):
    packing = make(given)
    assert (packing.starts.tolist(), packing.counts.tolist()) == ([0, 2, 2], [2, 0, 3])
    assert packing.num_rays == 3


@pytest.mark.parametrize(
    ("make", "given", "message", "repaired"),
    [
        (Packing.from_counts, [2, -1, 3], "negative", [(0, 2), None, (2, 3)]),
        (Packing.from_counts, [5, MAX, MAX, 9], "run past", [(0, 5), (5, MAX - 5), None, None]),
        (ids_of_3, [0, 0, 1, 1, 0, 1], "must be adjacent", [(0, 2), (2, 2), None]),
        (ids_of_3, [2, -1, 2], "must be adjacent", [None, None, (0, 1)]),
        (Packing.from_packed_info, [[3, 2], [0, 9], [1, 0]], "overlap", [(3, 2), (0, 3), None]),
        (Packing.from_packed_info, [[1, 2], [1, 3]], "overlap", [None, (1, 3)]),
        (Packing.from_packed_info, [[-1, 2], [4, -2], [0, 1]], "negative", [None, None, (0, 1)]),
        (Packing.from_packed_info, [[9, MAX]], "run past", [(9, MAX - 9)]),
        (Packing.from_rays_a, [[1, 4, 2], [1, 0, 3]], "more than one row", [None, (4, 2)]),
    ],
)
def test_a_repair_is_an_error_wherever_it_can_be(make, given, message, repaired):
    given = np.array(given, np.int32)
    with pytest.raises(ValueError, match=message):
        make(given)
    assert message in checkify.checkify(jax.jit(make))(given)[0].get()
    assert runs(jax.jit(make)(given)) == repaired


def test_rows_of_rays_a_may_be_padding():
    rays_a = [[0, 0, 0], [0, 4, 2], [-1, 0, 3], [9, 0, 3]]
    assert runs(Packing.from_rays_a(rays_a)) == [(4, 2), None, None, None]


def test_wide_ids_are_dropped_not_wrapped():
    assert runs(ids_of_3(np.array([2**32 + 1, 1, -(2**32)]))) == [None, (1, 1), None]


def test_no_rays():
    empty = np.zeros((0, 3), int)
    for packing in Packing.from_rays_a(empty), Packing.from_ray_ids([], 0), Packing.from_counts([]):
        assert rays.cumsum(np.ones(2), packing).tolist() == [0, 0]


@pytest.mark.parametrize(
    ("call", "exception", "message"),
    [
        (lambda: Packing.from_counts([1.5]), TypeError, "counts has dtype float64"),
        (lambda: Packing.from_rays_a([[0, 1]]), ValueError, r"\(1, 2\), but must be \[R, 3\]"),
        (lambda: jax.jit(Packing.from_ray_ids)(np.arange(2), 2), TypeError, "num_rays is traced"),
        (lambda: rays.cumsum([1.0], np.array([0])), TypeError, "must be None or a Packing"),
    ],
)
def test_bad_arguments(call, exception, message):
    with pytest.raises(exception, match=message):
        call()


wild = st.one_of(st.integers(-2, 12), st.sampled_from([MAX, -MAX - 1]))


@jax.jit(static_argnums=1)
def owners_per_sample(rays_a, implementation):
    packing = Packing.from_rays_a(rays_a)
    total = lambda x: rays.accumulate(x, None, packing, implementation=implementation).sum()
    return packing, jax.grad(total)(np.ones(12, np.float32))


@both_paths
@given(st.lists(st.tuples(st.integers(-1, 5), wild, wild), min_size=5, max_size=5))
def test_no_sample_ever_has_two_owners(implementation, rows):
    packing, found = owners_per_sample(np.array(rows, np.int32), implementation)
    expected = np.zeros(12)
    for start, count in filter(None, runs(packing)):
        expected[start : start + count] += 1
    assert expected.max() <= 1
    np.testing.assert_array_equal(found, expected)
