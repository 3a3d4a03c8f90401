"""The grid that tells `march` where space is empty."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_ext._core import _jax, checks, faults
from jax_ext._core.containers import container
from jax_ext._core.operation import operation
from jax_ext.rays._box import corner

MOST_LEVELS = 32
_UNSEEN = -1.0  # the estimate of a cell that no update has visited
_EXCLUDED = -2.0  # and that of one that no update may occupy


def check_scalar(op: str, name: str, value: Any, *, zero_allowed: bool = False) -> None:
    """Require one finite positive number, which may be traced."""
    if not isinstance(value, int | float):
        checks.shape(op, name, checks.array(op, name, value), [], "(a single number)")
    if not _jax.is_traced(value):
        number = float(value)
        if not (0 < number < math.inf or (zero_allowed and number == 0)):
            wanted = "at least 0" if zero_allowed else "above 0"
            raise ValueError(f"{op}: {name} is {number}, but must be finite and {wanted}")


@container
@dataclasses.dataclass(frozen=True)
class OccupancyGrid:
    """The cells that may hold matter, at several scales, as in Instant-NGP (Müller et al., 2022).

    Make one with `create` or `from_mask`. A grid is immutable: `update` and `exclude` return a new
    one. Level `l` covers the box scaled by `2**l` about its centre, with as many cells as level 0.
    A point belongs to the finest level that holds it.

    Attributes:
      mask: true for each occupied cell. It has an axis of levels unless `from_mask` was given a
        mask without one.
      estimates: the running `density * step_size` of each cell, as float32. It is -1 until `update`
        first visits the cell, and -2 once `exclude` has ruled the cell out.
      lower: the lowest corner of level 0.
      upper: the highest corner of level 0.

    Examples:
      >>> grid = OccupancyGrid.create(-1, 1, resolution=4)
      >>> floor = lambda points: 100.0 * (points[:, 2] < -0.5)
      >>> grid = grid.update(jax.random.key(0), floor, step_size=0.01)
      >>> print(grid.mask[0, 0, 0])
      [ True False False False]
    """

    mask: Annotated[Array, "*levels x y z"]
    estimates: Annotated[Array, "*levels x y z"]
    lower: Annotated[Array, "3"]
    upper: Annotated[Array, "3"]

    @classmethod
    @operation("lower", "upper")
    def create(
        cls,
        lower: Annotated[ArrayLike, "#3"],
        upper: Annotated[ArrayLike, "#3"],
        resolution: int | Sequence[int] = 128,
        levels: int = 1,
    ) -> "OccupancyGrid":
        """Makes a grid in which every cell is occupied.

        Args:
          lower: the lowest corner of level 0, or one number for all three axes.
          upper: its highest corner, likewise.
          resolution: the number of cells along each axis, as one static integer or three.
          levels: the number of levels; static.

        Returns:
          A grid whose mask has the shape `[levels, x, y, z]`.

        Raises:
          TypeError: if `resolution` or `levels` is not made of static integers.
          ValueError: if a shape is wrong, there are more than 32 levels or `2**31 - 1` cells or,
            outside `jit`, the box is empty or not finite.
        """
        op = "OccupancyGrid.create"
        sizes = [resolution] * 3 if np.ndim(resolution) == 0 else list(np.asarray(resolution))
        if len(sizes) != 3:
            raise ValueError(f"{op}: resolution is {resolution}, but must be one integer or three")
        shape = [checks.static_int(op, "resolution", size, 1) for size in sizes]
        shape.insert(0, checks.static_int(op, "levels", levels, 1, MOST_LEVELS))
        _check_cells(op, shape)
        return cls._unseen(op, jnp.ones(shape, bool), lower, upper)

    @classmethod
    @operation("mask", "lower", "upper")
    def from_mask(
        cls,
        mask: Annotated[ArrayLike, "*levels x y z"],
        lower: Annotated[ArrayLike, "#3"],
        upper: Annotated[ArrayLike, "#3"],
    ) -> "OccupancyGrid":
        """Makes a grid in which the given cells are occupied.

        Args:
          mask: true for each occupied cell, with or without a leading axis of levels.
          lower: the lowest corner of level 0, or one number for all three axes.
          upper: its highest corner, likewise.

        Returns:
          A grid with that mask.

        Raises:
          TypeError: if `mask` is not boolean.
          ValueError: if a shape is wrong, there are more than 32 levels or `2**31 - 1` cells or,
            outside `jit`, the box is empty or not finite.
        """
        op = "OccupancyGrid.from_mask"
        cells = checks.array(op, "mask", mask)
        if cells.dtype != bool:
            raise TypeError(f"{op}: mask has dtype {cells.dtype}, but must be bool")
        if cells.ndim != 3:
            checks.shape(op, "mask", cells, ["levels", "X", "Y", "Z"], "or [X, Y, Z]")
            checks.static_int(op, "the number of levels", len(cells), 1, MOST_LEVELS)
        _check_cells(op, cells.shape)
        return cls._unseen(op, cells, lower, upper)

    @classmethod
    def _unseen(cls, op: str, mask: Array, lower: Any, upper: Any) -> "OccupancyGrid":
        low, high = corner(op, "lower", lower), corner(op, "upper", upper)
        checks.shape(op, "lower", low, [3])
        checks.shape(op, "upper", high, [3])
        dtype = checks.accumulator(jnp.result_type(low, high, float))
        low, high = low.astype(dtype), high.astype(dtype)
        valid = (low < high) & jnp.isfinite(high - low)
        faults.refuse_if(~valid, f"{op}: lower must be below upper on every axis, and both finite")
        return cls(mask, jnp.full_like(mask, _UNSEEN, np.float32), low, high)

    @property
    def levels(self) -> int:
        """The number of levels."""
        return 1 if self.mask.ndim == 3 else self.mask.shape[-4]

    @property
    def resolution(self) -> tuple[int, ...]:
        """The number of cells of one level along x, y and z."""
        return self.mask.shape[-3:]

    @operation("self")
    def cell_centers(self) -> Annotated[Array, "*levels x y z 3"]:
        """Returns the world position of the centre of each cell of `mask`."""
        cells = jnp.arange(self.mask.size, dtype=np.int32)
        return self._points(cells, 0.5).reshape(*self.mask.shape, 3)

    @operation("self", "cells")
    def exclude(self, cells: Annotated[ArrayLike, "*levels x y z"]) -> "OccupancyGrid":
        """Marks cells as permanently empty, so that no `update` occupies them.

        Use it for space that no camera sees, where training never lowers the density.

        Args:
          cells: true for each cell to exclude. Cells that were excluded before stay excluded.

        Returns:
          The new grid.

        Raises:
          TypeError: if `cells` is not boolean.
          ValueError: if it does not have the shape of `mask`.

        Examples:
          >>> grid = OccupancyGrid.create(0, 4, resolution=(4, 1, 1))
          >>> grid = grid.exclude(grid.cell_centers()[..., 0] > 3)
          >>> print(grid.update(jax.random.key(0), lambda x: x[:, 0] + 1, step_size=1).mask.ravel())
          [ True  True  True False]
        """
        op = "OccupancyGrid.exclude"
        cells = checks.array(op, "cells", cells)
        if cells.dtype != bool:
            raise TypeError(f"{op}: cells has dtype {cells.dtype}, but must be bool")
        checks.shape(op, "cells", cells, self.mask.shape, "like mask")
        estimates = jnp.where(cells, _EXCLUDED, self.estimates)
        return dataclasses.replace(self, mask=self.mask & ~cells, estimates=estimates)

    def update(
        self,
        key: Annotated[Array, ""],
        density_fn: Callable[[Array], Array],
        *,
        step_size: Annotated[ArrayLike, ""],
        threshold: Annotated[ArrayLike, ""] = 0.01,
        decay: Annotated[ArrayLike, ""] = 0.95,
        fraction: float = 1.0,
    ) -> "OccupancyGrid":
        """Refreshes the grid from the density at one random point in each visited cell.

        A visited cell's estimate becomes `max(decay * old, density * step_size)`, where a NaN
        density counts as 0. A cell is occupied if its estimate is above
        `min(threshold, mean estimate)`. The cells with the largest estimate are always occupied, so
        a uniform density, even 0, empties no cell and training can go on. A cell that is excluded,
        or that no update has visited yet, stays as it was. No gradient flows through the update.

        Args:
          key: a PRNG key that draws the cells and the points.
          density_fn: a function from world positions `[points, 3]` to densities `[points]`. It is
            called once.
          step_size: the step size that `march` is given.
          threshold: the `density * step_size` above which a cell is always occupied.
          decay: the factor on a visited cell's old estimate.
          fraction: the fraction of the cells to visit; static. Each key draws other cells.

        Returns:
          The new grid.

        Raises:
          TypeError: if `fraction` is traced.
          ValueError: if a number is out of range, or `density_fn` returns the wrong shape.
        """
        op = "OccupancyGrid.update"
        check_scalar(op, "step_size", step_size)
        check_scalar(op, "threshold", threshold, zero_allowed=True)
        check_scalar(op, "decay", decay, zero_allowed=True)
        if not 0 < (fraction := checks.static_float(op, "fraction", fraction)) <= 1:
            raise ValueError(f"{op}: fraction is {fraction}, but must be above 0 and at most 1")

        count = math.ceil(fraction * self.mask.size)
        cells, points = self._probes(key, count)
        density = checks.array(op, "density_fn's result", density_fn(points))
        if density.shape != (count, 1):
            checks.shape(op, "density_fn's result", density, [count], "(one for each position)")
        return self._observe(cells, density, step_size, threshold, decay)

    @operation("self", "key")
    def _probes(self, key: Array, count: int) -> tuple[Array, Array]:
        """The numbers of `count` different cells, and a random world position in each."""
        cell_key, point_key = jax.random.split(key)
        size = self.mask.size
        cells = jnp.arange(size) if count == size else _distinct(cell_key, count, size)
        within = jax.random.uniform(point_key, (count, 3), self.lower.dtype)
        return cells, self._points(cells, within)

    @operation("self", "cells", "density", "step_size", "threshold", "decay")
    def _observe(
        self, cells: Array, density: Array, step_size: Any, threshold: Any, decay: Any
    ) -> "OccupancyGrid":
        estimates = jnp.ravel(self.estimates)
        everywhere = len(cells) == len(estimates)
        found = jnp.nan_to_num((density.ravel().astype(np.float32) * step_size).astype(np.float32))
        old = estimates if everywhere else estimates[cells]
        new = jnp.maximum(decay * old, found).clip(0).astype(np.float32)
        new = jnp.where(old == _EXCLUDED, old, new)
        estimates = new if everywhere else estimates.at[cells].set(new, unique_indices=True)

        estimates = jax.lax.stop_gradient(estimates).reshape(self.mask.shape)
        seen = estimates >= 0
        dense = estimates > jnp.minimum(threshold, estimates.mean(where=seen))
        mask = jnp.where(seen, dense | (estimates == estimates.max()), self.mask)
        return dataclasses.replace(self, mask=mask, estimates=estimates)

    def _points(self, cells: Array, within: ArrayLike) -> Array:
        """The world positions that lie `within`, from 0 to 1, each of the numbered cells."""
        level, *index = jnp.unravel_index(cells, (self.levels, *self.resolution))
        dtype = self.lower.dtype
        unit = (jnp.stack(index, -1).astype(dtype) + within) / np.array([self.resolution], dtype)
        scale = jnp.asarray(2.0 ** np.arange(self.levels), dtype)[level, None]
        lower, upper = self.lower[None], self.upper[None]
        return (lower + upper) / 2 + (unit - 0.5) * scale * (upper - lower)


def _check_cells(op: str, shape: Sequence[int]) -> None:
    if not 0 < math.prod(shape) <= checks.INT32_MAX:
        raise ValueError(
            f"{op}: the grid has shape {tuple(shape)}, but must have from 1 to 2**31 - 1 cells"
        )


def _distinct(key: Array, count: int, size: int) -> Array:
    """`count` different numbers below `size`, each as likely as any other, found without a sort.

    One comes from each of `count` stretches, which start at a random place and wrap around.
    """
    pick_key, turn_key = jax.random.split(key)
    length, longer = divmod(size, count)
    k = jnp.arange(count)
    picks = jax.random.randint(pick_key, (count,), 0, length + (k < longer))
    turned = k * length + jnp.minimum(k, longer) + picks - jax.random.randint(turn_key, (), 0, size)
    return turned % size
