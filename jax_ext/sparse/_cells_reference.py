"""Kernel maps in jnp: sorts and binary searches on whole coords, so that no key needs 64 bits."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ext._core import sharding
from jax_ext._core.checks import INT32_MAX
from jax_ext._core.kernel import Arrays
from jax_ext.sparse._geometry import Geometry, Ints
from jax_ext.sparse._route import Route, route_operands


def inside(coords: Array, shape: Ints, batch_size: int = INT32_MAX) -> Array:
    """Which rows name a cell of the grid. A batch too large for int32 arrives as INT32_MAX."""
    # Column by column, since XLA would give a reduction a kernel of its own.
    pairs = zip(jnp.unstack(coords, axis=-1), (batch_size, *shape), strict=True)
    return functools.reduce(operator.and_, ((x >= 0) & (x < size) for x, size in pairs))


def _sort(coords: Array, real: Array, *values: Array) -> tuple[Array, ...]:
    """Rows in ascending order, with those that are not real last; `values` follow them."""
    columns = jnp.where(real[:, None], coords, INT32_MAX).T
    done = jax.lax.sort((*columns, *values), num_keys=4, is_stable=bool(values))
    return jnp.stack(done[:4], 1), *done[4:]


def _precedes(a: Array, b: Array) -> Array:
    less = a[..., 3] < b[..., 3]
    for k in (2, 1, 0):
        less = jnp.where(a[..., k] == b[..., k], less, a[..., k] < b[..., k])
    return less


def find(coords: Array, queries: Array, shape: Ints) -> Arrays:
    count = len(coords)
    if count == 0:
        return {"rows": jnp.full(queries.shape[:-1], -1, jnp.int32)}
    cells, rows = _sort(coords, inside(coords, shape), jnp.arange(count, dtype=jnp.int32))
    read = lambda x, at: x.at[at].get(mode="clip", wrap_negative_indices=False)

    def advance(low: Array, step: Any) -> tuple[Array, None]:
        return jnp.where(_precedes(read(cells, low + step - 1), queries), low + step, low), None

    start = sharding.vary_like(jnp.zeros(queries.shape[:-1], jnp.int32), queries)
    steps = 2 ** np.arange((count - 1).bit_length(), dtype=np.int32)[::-1]
    low, _ = jax.lax.scan(advance, start, steps)
    found = (read(cells, low) == queries).all(-1) & inside(queries, shape)
    return {"rows": jnp.where(found, read(rows, low), -1)}


def validity(coords: Array, shape: Ints) -> Arrays:
    real = inside(coords, shape)
    cells, rows = _sort(coords, real, jnp.arange(len(coords), dtype=jnp.int32))
    before = jnp.pad(cells, [(1, 0), (0, 0)], constant_values=-1)[:-1]
    first = jnp.zeros_like(real).at[rows].set((cells != before).any(-1), unique_indices=True)
    return {"valid": real & first, "duplicates": (real & ~first).sum(dtype=jnp.int32)}


def _along_axis(at: Array, geometry: Geometry, axis: int) -> tuple[Array, Array]:
    """The taps [N, reach] through which inputs may reach an output, and that output or -1."""
    size, kernel = geometry.out_shape[axis], geometry.kernel_size[axis]
    # Sums of a coordinate and a padding need 32 bits, and differences may wrap out of range.
    fields = geometry.stride, geometry.padding, geometry.dilation
    stride, padding, dilation = (np.uint32(field[axis]) for field in fields)
    at, step = at.astype(jnp.uint32)[:, None], geometry.tap_step(axis)
    taps: Any = np.arange(0, kernel, step, dtype=np.uint32)
    if geometry.transposed:
        out, linked = at * stride + taps * dilation - padding, True
    else:
        lands = lambda t: (
            (at + padding >= t * dilation) & ((at + padding - t * dilation) % stride == 0)
        )
        if step > 1:
            first = lands(np.arange(step, dtype=np.uint32)).argmax(1, keepdims=True)
            taps = taps + first.astype(jnp.uint32)
        out, linked = (at + padding - taps * dilation) // stride, lands(taps) & (taps < kernel)
    out = jnp.where(linked & (out < np.uint32(size)), out.astype(jnp.int32), -1)
    return jnp.broadcast_to(taps, out.shape).astype(jnp.int32), out


def targets(coords: Array, real: Array, geometry: Geometry) -> tuple[Array, Array]:
    """For each row, taps [N, reach] and the cells [N, reach, 1 + rank] they lead to, if inside."""
    rank = len(geometry.shape)
    picks = np.indices([geometry.reach(axis) for axis in range(rank)]).reshape(rank, -1)
    taps: Any = 0
    columns = [jnp.where(real, coords[:, 0], -1)[:, None]]
    for axis, pick in enumerate(picks):
        tap, out = _along_axis(coords[:, axis + 1], geometry, axis)
        taps = taps * geometry.kernel_size[axis] + tap[:, pick]
        columns.append(out[:, pick])
    return taps, jnp.stack(jnp.broadcast_arrays(*columns), -1)


def outputs(coords: Array, capacity: int, **attrs: Any) -> Arrays:
    geometry = Geometry(**attrs)
    cells = targets(coords, inside(coords, geometry.shape), geometry)[1].reshape(-1, 4)
    (cells,) = _sort(cells, inside(cells, geometry.out_shape))
    previous = jnp.pad(cells, [(1, 0), (0, 0)], constant_values=-1)[:-1]
    new = (cells != previous).any(1) & (cells[:, 0] < INT32_MAX)
    rows = jnp.where(new, jnp.cumsum(new, dtype=jnp.int32) - 1, capacity)
    count = new.sum(dtype=jnp.int32)
    return {
        "out_coords": jnp.full((capacity, 4), -1, jnp.int32).at[rows].set(cells, mode="drop"),
        "valid": jnp.arange(capacity) < count,
        "dropped": jnp.maximum(count - capacity, 0),
    }


def _route(shape: tuple[int, int], taps: Array, places: Array, sources: Array) -> Route:
    places = jnp.where((places >= 0) & (sources >= 0), places, shape[1])
    table = jnp.full(shape, -1, jnp.int32).at[taps, places].set(sources, mode="drop")
    return Route.in_row_order(table)


def link(
    coords: Array,
    out_coords: Array | None = None,
    search: Callable[[Array, Array, Ints], Array] = lambda *arguments: find(*arguments)["rows"],
    **attrs: Any,
) -> Arrays:
    geometry, rows = Geometry(**attrs), jnp.arange(len(coords), dtype=jnp.int32)
    real = inside(coords, geometry.shape)
    taps, cells = targets(coords, real, geometry)
    outs = search(coords if out_coords is None else out_coords, cells, geometry.out_shape)
    if out_coords is None:
        valid = outs[:, geometry.taps // 2] == rows
        route = Route.in_row_order(jnp.where(valid[:, None], outs, -1).T[::-1])
    else:
        valid = search(coords, coords, geometry.shape) == rows
        ins = jnp.where(valid, rows, -1)[:, None]
        route = _route((geometry.taps, len(out_coords)), taps, outs, ins)
    duplicates = (real & ~valid).sum(dtype=jnp.int32)
    return {"valid": valid, "duplicates": duplicates, **route_operands(route, None)}


def link_back(coords: Array, table: Array, order: Array, **_: Any) -> Arrays:
    taps = jnp.arange(len(table), dtype=jnp.int32)[:, None]
    return route_operands(None, _route((len(table), len(coords)), taps, table, order[None]))
