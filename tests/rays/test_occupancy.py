"""`OccupancyGrid`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_ext.rays import OccupancyGrid
from tests.support import assert_close

KEY = jax.random.key(0)


@functools.partial(jax.jit, static_argnames="fraction")
def update(grid, densities, key=KEY, fraction=1.0):
    """Each of four cells along x, from 0 to 4, has its own density."""
    density_fn = lambda points: jnp.asarray(densities)[points[:, 0].astype(int).clip(0, 3)]
    return grid.update(key, density_fn, step_size=0.5, decay=0.5, fraction=fraction)


def four_cells():
    return OccupancyGrid.create(0, 4, (4, 1, 1))


@pytest.mark.parametrize("shape", [(2, 3, 4), (2, 3, 4, 5)])
def test_a_mask_reads_back(shape):
    mask = np.random.default_rng(0).random(shape) < 0.5
    grid = jax.jit(lambda grid: grid)(OccupancyGrid.from_mask(mask, 0, [1, 2, 3]))
    np.testing.assert_array_equal(grid.mask, mask)
    assert (grid.levels, grid.resolution) == (len(shape) - 2, shape[-3:])


def test_estimates_decay_and_rise():
    assert four_cells().mask.all()
    grid = update(four_cells(), np.float32([0, 0.03, 8, 0.01]))
    assert grid.mask.ravel().tolist() == [False, True, True, False]
    grid = update(grid, np.float32([2, 0, 1, np.nan]))
    assert_close(grid.estimates.ravel(), np.array([1, 0.0075, 2, 0.0025]))
    assert grid.mask.ravel().tolist() == [True, False, True, False]


def test_a_faint_field_is_cut_at_its_mean():
    grid = update(four_cells(), np.float32([1, 2, 3, 4]) * 1e-4)
    assert grid.mask.ravel().tolist() == [False, False, True, True]


def test_infinite_negative_and_nan_densities():
    grid = update(four_cells(), np.float32([np.inf, -1, np.nan, 1]))
    assert grid.mask.ravel().tolist() == [True, False, False, True]
    assert np.isfinite(grid.estimates).all()


def test_each_cell_of_each_level_is_probed_within_itself():
    probed = []
    grid = OccupancyGrid.create([0, 0, 0], [2, 4, 6], (2, 3, 4), levels=3)
    grid.update(KEY, lambda points: probed.append(points) or points[:, :1], step_size=1)
    level, *cell = np.indices((3, 2, 3, 4)).reshape(4, -1)
    unit = (np.asarray(probed[0]) - [1, 2, 3]) / [2, 4, 6] / 2.0 ** level[:, None] + 0.5
    np.testing.assert_array_equal(np.floor(unit * [2, 3, 4]), np.transpose(cell))


def test_a_fraction_visits_cells_evenly_and_leaves_the_rest():
    keys = jax.random.split(KEY, 400)
    grids = jax.vmap(lambda key: update(four_cells(), np.arange(4) / 1e3, key, fraction=0.75))(keys)
    left = np.asarray(grids.estimates < 0).reshape(400, 4)
    assert np.asarray(grids.mask).reshape(400, 4)[left].all()
    assert (left.sum(1) == 1).all()
    np.testing.assert_allclose(left.mean(0), 0.25, atol=0.08)


@pytest.mark.parametrize("fraction", [1.0, 0.3])
@pytest.mark.parametrize("density", [0.0, 0.5, 0.7, 1e-20, np.nan])
def test_a_uniform_density_empties_no_cell(density, fraction):
    grid = OccupancyGrid.create(-1, 1, (11, 12, 13))
    for key in jax.random.split(KEY):
        uniform = lambda points: jnp.full(len(points), density)
        grid = grid.update(key, uniform, step_size=2**-7, fraction=fraction)
        assert grid.mask.all()


@pytest.mark.parametrize("fraction", [1.0, 0.75])
@pytest.mark.parametrize("density", [0.0, 9.0, np.inf])
def test_excluded_cells_never_come_back(density, fraction):
    grid = four_cells()
    x = grid.cell_centers()[..., 0]
    assert x.ravel().tolist() == [0.5, 1.5, 2.5, 3.5]
    grid = grid.exclude(x < 1).exclude(x > 3)
    for key in jax.random.split(KEY, 3):
        grid = update(grid, np.full(4, density), key, fraction=fraction)
        assert grid.mask.ravel().tolist() == [False, True, True, False]


def test_excluded_cells_do_not_count_towards_the_mean():
    grid = four_cells().exclude(np.arange(4).reshape(1, 4, 1, 1) == 3)
    grid = update(grid, np.float32([1, 4, 5, 1e6]) * 1e-4)
    assert grid.mask.ravel().tolist() == [False, True, True, False]


def test_update_stops_gradients():
    total = lambda densities: update(four_cells(), densities).estimates.sum()
    assert not jax.grad(total)(jnp.ones(4)).any()


@pytest.mark.parametrize(
    ("make", "pattern"),
    [
        (lambda: OccupancyGrid.create(1, 0, 2), "lower must be below upper"),
        (lambda: OccupancyGrid.create(0, np.inf, 2), "both finite"),
        (lambda: OccupancyGrid.create([0, 0], 1, 2), "lower has shape"),
        (lambda: OccupancyGrid.create(0, 1, 0), "resolution is 0"),
        (lambda: OccupancyGrid.create(0, 1, (2, 2)), "one integer or three"),
        (lambda: OccupancyGrid.create(0, 1, 2, levels=0), "levels is 0"),
        (lambda: OccupancyGrid.create(0, 1, 2048), r"2\*\*31 - 1 cells"),
        (lambda: four_cells().update(KEY, lambda p: p, step_size=1), "density_fn's result has"),
        (lambda: four_cells().exclude(np.ones(4, bool)), "cells has shape"),
        (lambda: four_cells().update(KEY, None, step_size=1, fraction=0), "fraction is 0"),
    ],
)
def test_bad_arguments_are_named(make, pattern):
    with pytest.raises(ValueError, match=pattern):
        make()
