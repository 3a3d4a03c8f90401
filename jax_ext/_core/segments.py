"""Reading and reducing rows by id in plain jnp, for the references. Ids out of range drop out."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_ext._core import checks

DROP: dict[str, Any] = dict(mode="drop", wrap_negative_indices=False)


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
    return jnp.zeros(table_shape(data, ids, size), data.dtype).at[ids].add(data, **DROP)


def extremum(data: Array, ids: Array, size: int, smallest: bool) -> Array:
    if data.dtype in checks.FLOATS:
        worst = jnp.inf if smallest else -jnp.inf
    else:
        worst = jnp.iinfo(data.dtype).max if smallest else jnp.iinfo(data.dtype).min
    rows = jnp.full(table_shape(data, ids, size), worst, data.dtype).at[ids]
    return rows.min(data, **DROP) if smallest else rows.max(data, **DROP)
