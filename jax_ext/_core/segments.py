"""Reading and reducing rows by id in plain jnp, for the references. Ids out of range drop out."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ext._core import checks

DROP: dict[str, Any] = dict(mode="drop", wrap_negative_indices=False)
FEW_ROWS = 2**12  # the most that are summed in float32, one after another


def table_shape(data: Any, ids: Any, size: int) -> tuple[int, ...]:
    return (size, *data.shape[ids.ndim :])


def longest_axis(ids: Any, size: int, **_: Any) -> int:
    """The `indexed` rule of a kernel that takes `ids` into `size` segments."""
    return max(ids.size, size)


def plan_operands(given: Any) -> dict[str, Array]:
    """A `scatter.Plan` by the names under which the handlers take it."""
    return dict(ids=given.ids, sorted_ids=given.sorted_ids, order=given.order)


def for_sums(x: Array) -> Array:
    return x.astype(checks.accumulator(x.dtype)) if x.dtype in checks.FLOATS else x


def against(ids: Array, data: Array) -> Array:
    """`ids`, or anything of their shape, ready to broadcast against the rows of `data`."""
    return jnp.expand_dims(ids, range(ids.ndim, data.ndim))


def row_numbers(ids: Array, data: Array) -> Array:
    return against(jnp.arange(ids.size, dtype=jnp.int32).reshape(ids.shape), data)


def read_rows(table: Array, ids: Array) -> Array:
    """`table[ids]`, with zeros for an id out of range."""
    if table.size == 0:
        return jnp.zeros((*ids.shape, *table.shape[1:]), table.dtype)
    return table.at[ids].get(mode="fill", fill_value=0, wrap_negative_indices=False)


@jax.custom_jvp
def take(table: Array, ids: Array) -> Array:
    """Rows of a table, or zeros. The table's gradient accumulates in at least float32."""
    return read_rows(table, ids)


@take.defjvp
def _take_jvp(primals: tuple[Array, Array], tangents: Any) -> tuple[Array, Array]:
    table, ids = primals
    if table.dtype not in checks.FLOATS:
        rows = read_rows(table, ids)
        return rows, jnp.zeros(rows.shape, jax.dtypes.float0)
    return take(table, ids), read_rows(for_sums(tangents[0]), ids).astype(table.dtype)


def total(data: Array, ids: Array, size: int) -> Array:
    """Sums by id, left in the dtype that they accumulate in."""
    data = for_sums(data)
    return add(jnp.zeros(table_shape(data, ids, size), data.dtype), data, ids)


def add(table: Array, data: Array, ids: Array) -> Array:
    """`table` with the rows of `data` added at `ids`.

    A scatter adds one row after another, so in float32 a long segment drifts, and a sum of ones
    stops at 2**24. Many rows are therefore summed in float64, where the device has it.
    """
    few = not jax.export.is_symbolic_dim(ids.size) and ids.size <= FEW_ROWS
    return (_add if few or data.dtype != np.float32 else _add_many)(table, data, ids)


def _add(table: Array, data: Array, ids: Array) -> Array:
    return table.at[ids].add(data, **DROP)


def _add_in_float64(table: Array, data: Array, ids: Array) -> Array:
    with jax.enable_x64():
        return _add(table.astype(np.float64), data.astype(np.float64), ids).astype(table.dtype)


@jax.custom_jvp
def _add_many(table: Array, data: Array, ids: Array) -> Array:
    wide = dict(cpu=_add_in_float64, cuda=_add_in_float64)
    return jax.lax.platform_dependent(table, data, ids, default=_add, **wide)


# Derivatives are transposed where x64 may be off, so they stay in float32.
_add_many.defjvp(lambda xs, changes: (_add_many(*xs), _add(changes[0], changes[1], xs[2])))


def extremum(data: Array, ids: Array, size: int, smallest: bool) -> Array:
    if data.dtype in checks.FLOATS:
        worst = jnp.inf if smallest else -jnp.inf
    else:
        worst = jnp.iinfo(data.dtype).max if smallest else jnp.iinfo(data.dtype).min
    rows = jnp.full(table_shape(data, ids, size), worst, data.dtype).at[ids]
    return rows.min(data, **DROP) if smallest else rows.max(data, **DROP)
