"""The multiresolution hash encoding of Instant-NGP.

Two kernels, each the other's transpose, give every derivative. `hash_encode` reads the table and
`hash_spread` adds to it. They see the table as `[R, F]`, in which level `l` has the rows from
`starts[l]`. Both take `derivatives`, with one entry for each term of the result. An entry has two
bits for each axis, which say how often the term is differentiated along it. The plain encoding is
`(0,)`, and its Jacobian in three dimensions is `(1, 4, 16)`.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_ext._core import _jax, checks
from jax_ext._core.checks import Implementation
from jax_ext._core.gradients import define_jvp, define_transpose
from jax_ext._core.kernel import Arrays, Kernel, Shapes
from jax_ext._core.operation import operation
from jax_ext._core.signature import Signature
from jax_ext.fields import _hash_reference

_MOST_LEVELS, _BINS = 256, 2**18  # as in cuda/fields/
_FEWEST_TO_SORT = 2**17
_FEWEST_LEVELS_TO_SORT = 3
_POINTS_PER_CELL = 8  # from which a sort repays itself even on few levels
_MOST_RESOLUTION = 2**24
_ROW_ALIGNMENT = 8  # of each level of a packed table, so that it starts on a 32-byte sector

Interpolation = Literal["linear", "smoothstep"]
_DEGREES = {"linear": 1, "smoothstep": 3}  # of the weights, as polynomials along one axis


def _encoded_shape(
    positions: Any, table: Any, resolutions: tuple[int, ...], derivatives: tuple[int, ...], **_: Any
) -> Shapes:
    shape = positions.shape[0], len(derivatives), len(resolutions) * table.shape[1]
    return dict(encoded=(shape, positions.dtype))


def _table_shape(encoded: Any, starts: tuple[int, ...], **_: Any) -> Shapes:
    return dict(table=((starts[-1], encoded.shape[-1] // (len(starts) - 1)), encoded.dtype))


def _order(batch: int, positions: Any, table_size: int, coherent: bool, deterministic: bool) -> str:
    """Whether sorting the points repays its cost, and fits the kernels' 32-bit numbering."""
    count, dimensions = positions.shape
    fits = batch * max(count, _BINS) <= checks.INT32_MAX and batch * table_size < 2**33
    pays = count >= _FEWEST_TO_SORT and dimensions < 4 and not coherent
    if not (fits and pays):
        return "given"
    return "stably sorted" if deterministic else "sorted"


def _few_levels(resolutions: Sequence[int]) -> bool:
    """Whether there are so few levels that sorting the points costs more than it saves."""
    return len(resolutions) < _FEWEST_LEVELS_TO_SORT


def _encode_strategy(
    batch: int,
    positions: Any,
    table: Any,
    resolutions: Sequence[int],
    deterministic: bool,
    coherent: bool,
    **_: Any,
) -> str:
    order = _order(batch, positions, table.size, coherent, deterministic)
    return "given" if _few_levels(resolutions) else order


def _spread_strategy(
    batch: int,
    positions: Any,
    encoded: Any,
    rows: int,
    resolutions: Sequence[int],
    deterministic: bool,
    coherent: bool,
    **_: Any,
) -> str:
    order = _order(batch, positions, rows * encoded.shape[-1], coherent, deterministic)
    count, dimensions = positions.shape
    if _few_levels(resolutions) and min(resolutions) ** dimensions > count / _POINTS_PER_CELL:
        order = "given"  # the points share few vertices, so sorting them spares too few atomics
    return "fixed point" if deterministic and order != "stably sorted" else order


# The points in Morton order, as cuda/fields/hash_points.cuh lays them out. Only handlers read them.
_sort = Kernel(
    "hash_sort",
    lambda positions, stable: dict(sorted=((len(positions), positions.dtype.itemsize), np.uint32)),
    lambda positions, stable: {},
    tables=["table"],
)


def _sorted_points(sig: Signature, operands: Arrays) -> Arrays:
    """One sort serves the encoding and all its derivatives."""
    if not sig.attrs["strategy"].endswith("sorted"):
        return {}
    stable = ("stable", sig.attrs["strategy"] == "stably sorted")
    alone = sig.replace(inputs=("positions",), outputs=("sorted",), attributes=(stable,))
    return _sort.apply(alone, [operands["positions"]])


_RULES: dict[str, Any] = dict(
    tables=["table"], indexed=lambda positions, **_: len(positions), prelude=_sorted_points
)
_encode = Kernel(
    "hash_encode", _encoded_shape, _hash_reference.encode, strategy=_encode_strategy, **_RULES
)
_spread = Kernel(
    "hash_spread", _table_shape, _hash_reference.spread, strategy=_spread_strategy, **_RULES
)


def _next_order(sig: Signature, positions: Array, tangent: Array) -> tuple[dict[str, Any], Any]:
    """The options for the next derivatives, and `(term, next term, tangent)` for the chain rule.

    The weights are polynomials along each axis, so derivatives beyond their degree are left out.
    """
    tangent = jnp.where(_hash_reference.is_number(positions)[..., 0], tangent, 0)
    links = [
        (term, axes + (1 << 2 * axis), tangent[..., axis, None])
        for term, axes in enumerate(sig.attrs["derivatives"])
        for axis in range(positions.shape[-1])
        if axes >> 2 * axis & 3 < _DEGREES[sig.attrs["interpolation"]]
    ]
    higher = tuple(sorted({axes for _, axes, _ in links}))
    chain = [(term, higher.index(axes), change) for term, axes, change in links]
    return sig.options | dict(derivatives=higher), chain


def _stack_sums(pairs: Iterator[tuple[int, Array]], count: int) -> Array:
    """`[..., count, width]`, with each array added to the term that it is paired with."""
    terms: list[Any] = [None] * count
    for term, x in pairs:
        terms[term] = x if terms[term] is None else terms[term] + x
    return jnp.stack(terms, -2)


@define_jvp(_encode)
def _encode_jvp(sig: Signature, operands: Arrays, results: Arrays, tangents: Arrays) -> Arrays:
    parts = []
    if "table" in tangents:
        parts.append(_encode(operands | dict(table=tangents["table"]), **sig.options)["encoded"])
    if "positions" in tangents:
        options, chain = _next_order(sig, operands["positions"], tangents["positions"])
        if chain:
            slopes = _encode(operands, **options)["encoded"]
            pairs = ((term, slopes[..., higher, :] * change) for term, higher, change in chain)
            parts.append(_stack_sums(pairs, len(sig.attrs["derivatives"])))
    return dict(encoded=sum(parts[1:], parts[0])) if parts else {}


@define_jvp(_spread)
def _spread_jvp(sig: Signature, operands: Arrays, results: Arrays, tangents: Arrays) -> Arrays:
    parts = []
    if "encoded" in tangents:
        parts.append(_spread(operands | dict(encoded=tangents["encoded"]), **sig.options)["table"])
    if "positions" in tangents:
        options, chain = _next_order(sig, operands["positions"], tangents["positions"])
        if chain:
            values = operands["encoded"]
            pairs = ((higher, values[..., term, :] * change) for term, higher, change in chain)
            moved = _stack_sums(pairs, len(options["derivatives"]))
            parts.append(_spread(operands | dict(encoded=moved), **options)["table"])
    return dict(table=sum(parts[1:], parts[0])) if parts else {}


@define_transpose(_encode)
def _encode_transpose(sig: Signature, operands: Arrays, linear: Any, cotangents: Arrays) -> Arrays:
    table = _spread(operands | cotangents, **sig.options)["table"]
    return dict(table=table.astype(linear["table"].dtype))


@define_transpose(_spread)
def _spread_transpose(sig: Signature, operands: Arrays, linear: Any, cotangents: Arrays) -> Arrays:
    return _encode(operands | cotangents, **sig.options)


def _checked_resolutions(op: str, resolutions: Any) -> tuple[int, ...]:
    if not isinstance(resolutions, Sequence) and np.ndim(resolutions) != 1:
        raise TypeError(f"{op}: resolutions is {resolutions!r}, but must be a sequence of integers")
    checks.static_int(op, "the table's number of levels", len(resolutions), 1, _MOST_LEVELS)
    given = resolutions if _jax.is_traced(resolutions) else jax.device_get(resolutions)
    return tuple(checks.static_int(op, "a resolution", r, 1, _MOST_RESOLUTION) for r in given)


def _packed_starts(resolutions: Sequence[int], max_rows: int, dimensions: int) -> tuple[int, ...]:
    used = (min((resolution + 1) ** dimensions, max_rows) for resolution in resolutions)
    return (0, *itertools.accumulate(rows + -rows % _ROW_ALIGNMENT for rows in used))


def hash_rows(resolutions: Sequence[int], max_rows: int, dimensions: int = 3) -> int:
    """Returns the number of rows of a packed table for `hash_encode`.

    A level has one row for each of its vertices, up to `max_rows`, rounded up to a multiple of 8.

    Args:
      resolutions: the number of cells along each axis, for each level.
      max_rows: the most rows of one level, as passed to `hash_encode`.
      dimensions: the number of coordinates of a position: 2, 3 or 4.

    Returns:
      The total over all levels.

    Raises:
      TypeError: if the arguments are not static integers.
      ValueError: if one is out of range.

    Examples:
      >>> hash_rows([3, 100], 1024)
      1088
    """
    op = "hash_rows"
    max_rows = checks.static_int(op, "max_rows", max_rows, 1)
    dimensions = checks.static_int(op, "dimensions", dimensions, 2, 4)
    return _packed_starts(_checked_resolutions(op, resolutions), max_rows, dimensions)[-1]


@operation("table", "positions")
def hash_encode(
    table: Annotated[ArrayLike, "*levels rows features"],
    positions: Annotated[ArrayLike, "*batch dimensions"],
    resolutions: Sequence[int],
    *,
    max_rows: int | None = None,
    interpolation: Interpolation = "linear",
    coherent: bool = False,
    deterministic: bool = False,
    implementation: Implementation = None,
) -> Annotated[Array, "*batch levels*features"]:
    """Encodes positions with the multiresolution hash grid of Instant-NGP (Müller et al., 2022).

    Level `l` interpolates at `clip(p, 0, 1) * resolutions[l]`, among `resolutions[l] + 1` vertices
    along each axis. If all its vertices fit in its `T` rows, the level is dense, with x varying
    fastest. Otherwise vertex `(x, y, z, w)` reads row
    `(x ^ y * 2654435761 ^ z * 805459861 ^ w * 3674653429) % T`, computed in uint32.

    The op is differentiable to any order, in forward and reverse mode, with respect to the table
    and the positions. The interpolation and the table's gradient are summed in at least float32.

    Args:
      table: the features, as `[levels, T, features]`, or with `max_rows` as a packed
        `[hash_rows(resolutions, max_rows, dimensions), features]`. It may be in half precision.
        Under `vmap` over the positions, neither it nor its gradient is copied.
      positions: points of 2, 3 or 4 coordinates from 0 to 1. Keep them in float32 even if the table
        is in half precision. A position that holds NaN gives 0.
      resolutions: the number of cells along each axis, for each of up to 256 levels; static.
      max_rows: `T` for a packed table; static. A packed table holds the levels back to back without
        the rows that coarse levels never read, so the optimiser has less to update.
      interpolation: "linear", or "smoothstep", which replaces the fractional position `f` in a cell
        with `3 f**2 - 2 f**3`. That makes the gradient with respect to the positions continuous.
      coherent: a hint that consecutive positions lie close together, as samples along rays do. The
        kernels then use them in the order given, and do not sort them. It affects only speed and
        the order of sums.
      deterministic: makes the kernels give the same bits for the table's gradient on every run, at
        some cost in time and memory.
      implementation: "cuda" for the kernels, "jnp" for plain JAX, or None to choose by platform.

    Returns:
      The features of each level in turn, in the promoted dtype of `table` and `positions`.

    Raises:
      TypeError: if the arrays are not floats, or a static argument is traced.
      ValueError: if the table does not match `resolutions` and `max_rows`, the positions have the
        wrong shape, or an option is invalid.

    Examples:
      >>> table = jnp.arange(4.0).reshape(1, 4, 1)  # one dense level of 2 x 2 vertices
      >>> print(hash_encode(table, [[0.5, 0.0], [0.5, 1.0]], [1]).ravel())
      [0.5 2.5]
    """
    op = "hash_encode"
    (table,), (positions,) = checks.floats(op, table=table), checks.floats(op, positions=positions)
    checks.one_of(op, "interpolation", interpolation, _DEGREES)
    if positions.shape[-1:] not in ((2,), (4,)):
        checks.shape(op, "positions", positions, [..., 3], "or [..., 2] or [..., 4]")
    sizes = _checked_resolutions(op, resolutions)
    if max_rows is None:
        checks.shape(op, "table", table, ["L", "T", "F"], "unless max_rows is given")
        if len(sizes) != len(table):
            raise ValueError(
                f"{op}: resolutions has {len(sizes)} entries, but must have one for each of the "
                f"table's {len(table)} levels"
            )
        rows = checks.static_int(op, "the table's number of rows", table.shape[1], 1)
        starts = tuple(level * rows for level in range(len(sizes) + 1))
        table = jax.lax.collapse(table, 0, 2)
    else:
        rows = checks.static_int(op, "max_rows", max_rows, 1)
        starts = _packed_starts(sizes, rows, positions.shape[-1])
        checks.shape(op, "table", table, [starts[-1], "F"], "with max_rows; see hash_rows")
    checks.static_int(op, "the number of rows over all levels", starts[-1], 1, 2**32 - 1)

    dtype = jnp.result_type(table, positions)
    wide = checks.accumulator(dtype)
    found = _encode(
        dict(
            positions=positions.astype(wide),
            table=table.astype(wide) if wide == np.float64 else table,
        ),
        row_ndim=positions.ndim - 1,
        implementation=implementation,
        resolutions=sizes,
        rows=rows,
        starts=starts,
        interpolation=interpolation,
        derivatives=(0,),
        coherent=checks.static_bool(op, "coherent", coherent),
        deterministic=checks.deterministic(op, deterministic),
    )
    return found["encoded"].squeeze(-2).astype(dtype)
