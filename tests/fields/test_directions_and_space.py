"""`spherical_harmonics` and `contract`."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jax_ext import fields
from tests.fields import oracles
from tests.support import assert_close

seeds = st.integers(0, 2**32 - 1)


@pytest.mark.parametrize("degree", range(5))
@given(seed=seeds)
def test_harmonics_of_directions_of_any_length(degree, seed):
    rng = np.random.default_rng(seed)
    directions = np.float32(rng.normal(size=(2, 9, 3)) * 10 ** rng.uniform(-30, 30, (2, 9, 1)))
    expected = oracles.spherical_harmonics(np.float64(directions), degree)
    assert_close(fields.spherical_harmonics(directions, degree), expected)


def test_harmonics_have_the_signs_of_gaussian_splatting():
    x, y, z = direction = np.array([2, 3, 6]) / 7
    expected = [0.282095, -0.488603 * y, 0.488603 * z, -0.488603 * x, 1.092548 * x * y]
    assert_close(fields.spherical_harmonics(direction, 2)[:5], np.array(expected))


def test_a_zero_direction_has_only_the_constant_term():
    found, pull = jax.vjp(lambda d: fields.spherical_harmonics(d, 4), np.zeros(3, np.float32))
    assert found[0] > 0 and not found[1:].any()
    assert not pull(found + 1)[0].any()


def test_a_degree_past_four_is_refused():
    with pytest.raises(ValueError, match="degree is 5, but must be from 0 to 4"):
        fields.spherical_harmonics(np.ones(3), 5)


@given(seed=seeds)
def test_contraction_of_near_and_far_points(seed):
    rng = np.random.default_rng(seed)
    x = np.float32(rng.normal(size=(50, 3)) * 10 ** rng.uniform(-2, 8, (50, 1)))
    found = fields.contract(x)
    assert_close(found, oracles.contract(np.float64(x)))
    assert np.abs(found).max() <= 1


def test_contraction_at_the_origin_on_a_face_and_at_infinity():
    x = np.float32([[0, 0, 0], [1, 0.5, 0], [-np.inf, 1, 0]])
    found, pull = jax.vjp(fields.contract, x)
    assert_close(found, np.array([[0, 0, 0], [0.5, 0.25, 0], [-1, 0, 0]]))
    assert_close(pull(np.ones_like(x))[0], np.array([[0.5] * 3, [0.5] * 3, [0] * 3]))
