"""Writing or adding rows into an array, in place where XLA can donate it."""

from typing import Annotated, Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_ext._core import checks, segments
from jax_ext._core.checks import Implementation
from jax_ext._core.gradients import define_jvp, define_transpose
from jax_ext._core.kernel import Arrays, Kernel, Shapes
from jax_ext._core.operation import operation
from jax_ext._core.signature import Signature
from jax_ext.scatter import _indexing, _strategy
from jax_ext.scatter._indexing import Indexing, Indices
from jax_ext.scatter._plan import kept, sort_ids
from jax_ext.scatter._sum import gather_kernel, read_rows, sum_kernel

_MANY_TABLE_ROWS = 64  # for each id; beyond it, sorting the ids costs less than copying the table


def _like_source(source: Any, **_: Any) -> Shapes:
    return {"table": (source.shape, source.dtype)}


def _distinct_reference(ids: Array, size: int, **plan: Any) -> Arrays:
    found = plan if "order" in plan else sort_ids(ids, size)
    keys = found["sorted_ids"]
    last = kept(keys, size) & (keys != jnp.append(keys, size)[1:])
    return dict(distinct=jnp.empty_like(ids).at[found["order"]].set(jnp.where(last, keys, -1)))


def _write_reference(source: Array, ids: Array, data: Array | int = 0, **_: Any) -> Arrays:
    return dict(table=source.at[ids].set(data, **segments.DROP))


def _add_reference(source: Array, data: Array, ids: Array, size: int, **_: Any) -> Arrays:
    widened = source.dtype == jnp.float32 and ids.size > segments.FEW_ROWS
    if source.dtype.itemsize != 2 and not (widened and size > _MANY_TABLE_ROWS * ids.size):
        return dict(table=segments.add(source, data, ids))
    # The wider sums get one accumulator for each distinct id, rather than for each table row.
    targets, slots = jnp.unique(ids, return_inverse=True, size=ids.size, fill_value=-1)
    sums = segments.total(data, slots, ids.size) + segments.for_sums(segments.take(source, targets))
    return _write_reference(source, targets, sums.astype(source.dtype))


_distinct = Kernel(
    "spread_distinct",
    lambda ids, **_: {"distinct": (ids.shape, ids.dtype)},
    _distinct_reference,
    strategy=_strategy.for_distinct,
    indexed=segments.longest_axis,
)
# Its ids must be distinct. Without data, it writes zeros.
_write = Kernel(
    "spread",
    _like_source,
    _write_reference,
    aliases={"source": "table"},
    indexed=segments.longest_axis,
)
_add = Kernel(
    "spread_add",
    _like_source,
    _add_reference,
    aliases={"source": "table"},
    strategy=_strategy.for_sum,
    indexed=segments.longest_axis,
)


def _index_arrays(operands: Arrays) -> Arrays:
    return {name: x for name, x in operands.items() if name not in ("source", "data")}


def _on_table(kernel: Kernel, sig: Signature, operands: Arrays, **given: Array) -> Arrays:
    """Run gather or segment sum with the ids of a spread."""
    return kernel(given | _index_arrays(operands), **sig.replace(row_ndim=1).options)


@define_jvp(_write)
def _write_jvp(sig: Signature, operands: Arrays, results: Arrays, tangents: Arrays) -> Arrays:
    if "source" not in tangents:
        return _on_table(sum_kernel, sig, operands, **tangents)
    return _write(tangents | _index_arrays(operands), **sig.options)


@define_transpose(_write)
def _write_transpose(sig: Signature, operands: Arrays, linear: Any, cotangents: Arrays) -> Arrays:
    untouched = _write(dict(source=cotangents["table"]) | _index_arrays(operands), **sig.options)
    return dict(source=untouched["table"], **_on_table(gather_kernel, sig, operands, **cotangents))


@define_jvp(_add)
def _add_jvp(sig: Signature, operands: Arrays, results: Arrays, tangents: Arrays) -> Arrays:
    if "source" not in tangents:
        return _on_table(sum_kernel, sig, operands, **tangents)
    if "data" not in tangents:
        return dict(table=tangents["source"])
    return _add(operands | tangents, **sig.options)


@define_transpose(_add)
def _add_transpose(sig: Signature, operands: Arrays, linear: Any, cotangents: Arrays) -> Arrays:
    return dict(source=cotangents["table"], **_on_table(gather_kernel, sig, operands, **cotangents))


def _expand_runs(op: str, index: Indexing, run_length: int) -> Indexing:
    """One flat id for each element of each run. A run whose start is out of range is dropped."""
    if run_length == 1:
        return index.replace(arrays={name: x.ravel() for name, x in index.arrays.items()})
    checks.static_int(op, "the number of indices times run_length", index.ids.size * run_length)
    starts, steps = index.ids.reshape(index.ids.size, 1), jnp.arange(run_length, dtype=jnp.int32)
    inside = kept(starts, index.size) & (steps < index.size - starts)
    return index.replace(arrays=dict(ids=jnp.where(inside, starts + steps, -1).ravel()))


def _check_collection(op: str, source: Array, collection: Array, axis: int) -> None:
    wanted = [*source.shape[:axis], "N", *source.shape[axis + 1 :]]
    why = f"to go into source, of shape {source.shape}, along axis {axis}"
    checks.shape(op, "collection", collection, wanted, why)


def _rows_in_order(op: str, source: Array, collection: Array, index: Indexing, count: int) -> Array:
    """The first `count` slices of a collection, which may have the shape that `gather` gives."""
    before, after = source.shape[: index.axis], source.shape[index.axis + 1 :]
    if collection.shape == (*before, *index.ids.shape, *after):
        collection = collection.reshape(*before, index.ids.size, *after)
    _check_collection(op, source, collection, index.axis)
    if collection.shape[index.axis] < count:
        raise ValueError(
            f"{op}: collection has shape {collection.shape}, but source_indices of shape "
            f"{index.ids.shape} and run_length need {count} elements along axis {index.axis}"
        )
    return jax.lax.slice_in_dim(collection, 0, count, axis=index.axis)


def _prepare(
    op: str,
    source: ArrayLike,
    collection: ArrayLike,
    source_indices: Indices,
    collection_indices: Indices | None,
    axis: int,
    run_length: int,
    deterministic: bool,
    implementation: Implementation,
) -> tuple[Array, Array, Indexing, Array | None]:
    """The table, a row for each flat id, those ids, and which rows came from the collection."""
    table = _indexing.numbers(op, "source", source, booleans=op == "spread")
    rows = _indexing.numbers(op, "collection", collection, booleans=True)
    dtype = jnp.result_type(table, rows)
    table, rows = table.astype(dtype), rows.astype(dtype)
    axis = _indexing.checked_axis(op, "source", table, axis)
    run_length = checks.static_int(op, "run_length", run_length)
    options = axis, deterministic, implementation
    starts = _indexing.indexing(op, "source_indices", source_indices, table.shape[axis], *options)
    if collection_indices is None:
        rows = _rows_in_order(op, table, rows, starts, starts.ids.size * run_length)
        return table, rows, _expand_runs(op, starts, run_length), None

    _check_collection(op, table, rows, axis)
    name = "collection_indices"
    origins = _indexing.indexing(op, name, collection_indices, rows.shape[axis], *options)
    checks.shape(op, name, origins.ids, starts.ids.shape, "like source_indices")
    run_length = min(run_length, starts.size, origins.size)  # where any run is cut
    targets, origins = (_expand_runs(op, index, run_length) for index in (starts, origins))
    return table, read_rows(rows, origins), targets, kept(origins.ids, origins.size)


@operation("source", "collection", "source_indices", "collection_indices")
def spread(
    source: Annotated[ArrayLike, "size *features"],
    collection: Annotated[ArrayLike, "slices *features"],
    source_indices: Annotated[Indices, "runs"],
    collection_indices: Annotated[Indices, "runs"] | None = None,
    *,
    axis: int = 0,
    run_length: int = 1,
    unique_indices: bool = False,
    deterministic: bool = False,
    implementation: Implementation = None,
) -> Annotated[Array, "size *features"]:
    """Writes slices of `collection` into `source`.

    Along `axis`, and for each `k < run_length`,
    `source[source_indices[i] + k] = collection[collection_indices[i] + k]`. Where several slices
    land on one place, the last `i` wins, and only it gets a gradient.

    A run is dropped if either of its starts is out of range, and is cut where either array ends.

    Args:
      source: the array to update, of floats, integers or booleans. It is updated in place when XLA
        can donate it and its dtype stays the same.
      collection: the slices, which match `source` on every axis but `axis`. Without
        `collection_indices`, it may also have the shape of `gather(source, source_indices)`.
      source_indices: where each run starts in `source`, as integers of any shape or a `Plan`.
      collection_indices: where each run starts in `collection`, in the same shape. The default is
        `i * run_length`.
      axis: the axis of both arrays to index; static.
      run_length: the number of consecutive slices for each index; static.
      unique_indices: a promise that no two slices land on one place, which saves the search for
        duplicates. If the promise is false, such a place gets any mixture of its slices, as in jnp.
      deterministic: makes the kernels give the same bits on every run, for gradients too.
      implementation: "cuda" for the kernels, "jnp" for plain JAX, or None to choose by platform.

    Returns:
      The updated array, in the promoted dtype of `source` and `collection`.

    Raises:
      TypeError: if a dtype is wrong, or a static argument is traced.
      ValueError: if the shapes do not match, `collection` is too short for the default indices, or
        an option is invalid.

    Examples:
      >>> spread([0, 0, 0, 0], [7, 8, 9], [3, 1, 3])
      Array([0, 8, 0, 9], dtype=int32)
    """
    arrays = source, collection, source_indices, collection_indices
    table, rows, targets, real = _prepare(
        "spread", *arrays, axis, run_length, deterministic, implementation
    )
    if real is not None:
        targets = targets.replace(arrays=dict(ids=jnp.where(real, targets.ids, -1)))
    ids = targets.ids
    if not checks.static_bool("spread", "unique_indices", unique_indices):
        ids = targets.replace(axis=0).call(_distinct, dict(ids=ids))["distinct"]
    targets = targets.replace(arrays=dict(ids=ids))
    return targets.call(_write, dict(source=table, data=rows))["table"]


@operation("source", "collection", "source_indices", "collection_indices")
def spread_add(
    source: Annotated[ArrayLike, "size *features"],
    collection: Annotated[ArrayLike, "slices *features"],
    source_indices: Annotated[Indices, "runs"],
    collection_indices: Annotated[Indices, "runs"] | None = None,
    *,
    axis: int = 0,
    run_length: int = 1,
    deterministic: bool = False,
    implementation: Implementation = None,
) -> Annotated[Array, "size *features"]:
    """Adds slices of `collection` to `source`.

    Along `axis`, and for each `k < run_length`,
    `source[source_indices[i] + k] += collection[collection_indices[i] + k]`. Slices that land on
    one place are all added, and floats accumulate in at least float32.

    A run is dropped if either of its starts is out of range, and is cut where either array ends.

    Args:
      source: the array to update, of floats or integers. It is updated in place when XLA can donate
        it and its dtype stays the same.
      collection: the slices, which match `source` on every axis but `axis`. Without
        `collection_indices`, it may also have the shape of `gather(source, source_indices)`.
      source_indices: where each run starts in `source`, as integers of any shape or a `Plan`.
      collection_indices: where each run starts in `collection`, in the same shape. The default is
        `i * run_length`.
      axis: the axis of both arrays to index; static.
      run_length: the number of consecutive slices for each index; static.
      deterministic: makes the kernels give the same bits on every run, for gradients too.
      implementation: "cuda" for the kernels, "jnp" for plain JAX, or None to choose by platform.

    Returns:
      The updated array, in the promoted dtype of `source` and `collection`.

    Raises:
      TypeError: if a dtype is wrong, or a static argument is traced.
      ValueError: if the shapes do not match, `collection` is too short for the default indices, or
        an option is invalid.

    Examples:
      >>> spread_add([1, 1, 1, 1], [7, 8, 9], [3, 1, 3])
      Array([ 1,  9,  1, 17], dtype=int32)
    """
    arrays = source, collection, source_indices, collection_indices
    table, rows, targets, _ = _prepare(
        "spread_add", *arrays, axis, run_length, deterministic, implementation
    )
    operands = dict(source=_indexing.widened(table), data=_indexing.widened(rows))
    return targets.call(_add, operands)["table"].astype(table.dtype)
