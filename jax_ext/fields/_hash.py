"""The multiresolution hash encoding of Instant-NGP.

Two kernels, each the other's transpose, give every derivative. `hash_encode` reads the table and
`hash_spread` adds to it. Both take `derivatives`: one term for each entry, whose bits name the axes
of the position that the term is differentiated along. The plain encoding is `(0,)`, and its
Jacobian in three dimensions is `(1, 2, 4)`.
"""

from collections.abc import Iterator, Sequence
from typing import Any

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
_MOST_RESOLUTION = 2**24


def _encoded_shape(positions: Any, table: Any, derivatives: tuple[int, ...], **_: Any) -> Shapes:
    levels, _rows, features = table.shape
    return dict(
        encoded=((positions.shape[0], len(derivatives), levels * features), positions.dtype)
    )


def _table_shape(encoded: Any, resolutions: tuple[int, ...], rows: int, **_: Any) -> Shapes:
    levels = len(resolutions)
    return dict(table=((levels, rows, encoded.shape[-1] // levels), encoded.dtype))


def _order(batch: int, positions: Any, table_size: int) -> str:
    """Whether sorting the points repays its cost, and fits the kernels' 32-bit numbering."""
    fits = batch * max(len(positions), _BINS) <= checks.INT32_MAX and batch * table_size < 2**33
    return "sorted" if fits and len(positions) >= _FEWEST_TO_SORT else "given"


def _encode_strategy(batch: int, positions: Any, table: Any, **_: Any) -> str:
    return _order(batch, positions, table.size)


def _spread_strategy(
    batch: int, positions: Any, encoded: Any, rows: int, deterministic: bool, **_: Any
) -> str:
    return "fixed point" if deterministic else _order(batch, positions, rows * encoded.shape[-1])


_RULES: dict[str, Any] = dict(tables=["table"], indexed=lambda positions, **_: len(positions))
_encode = Kernel(
    "hash_encode", _encoded_shape, _hash_reference.encode, strategy=_encode_strategy, **_RULES
)
_spread = Kernel(
    "hash_spread", _table_shape, _hash_reference.spread, strategy=_spread_strategy, **_RULES
)


def _next_order(sig: Signature, positions: Array, tangent: Array) -> tuple[dict[str, Any], Any]:
    """The options for the next derivatives, and `(term, next term, tangent)` for the chain rule.

    Interpolation is linear along each axis, so no term is differentiated twice along one.
    """
    tangent = jnp.where(_hash_reference.is_number(positions)[..., 0], tangent, 0)
    links = [
        (term, axes | 1 << axis, tangent[..., axis, None])
        for term, axes in enumerate(sig.attrs["derivatives"])
        for axis in range(positions.shape[-1])
        if not axes >> axis & 1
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


@operation("table", "positions")
def hash_encode(
    table: ArrayLike,
    positions: ArrayLike,
    resolutions: Sequence[int],
    *,
    deterministic: bool = False,
    implementation: Implementation = None,
) -> Array:
    """Features interpolated from grids of several resolutions, as in Instant-NGP.

    Level `l` interpolates linearly at `clip(p, 0, 1) * resolutions[l]`, among `resolutions[l] + 1`
    vertices along each axis. If they all fit its `T` rows, it is dense, with x fastest. Otherwise
    vertex `(x, y, z)` reads row `(x ^ y * 2654435761 ^ z * 805459861) % T`, in uint32.
    A position that holds NaN gives 0.

    It is differentiable to any order, in both modes, by the table and the positions. Interpolation
    and the table's gradient are summed in at least float32. A half-precision table is read as it
    is; keep the positions in float32, which the result then is too.

    Args:
      table: `[L, T, F]`. Under `vmap` over the positions, it and its gradient are not copied.
      positions: `[..., 2]` or `[..., 3]`, in the unit square or cube.
      resolutions: `L` static integers.
      deterministic: makes the kernels' table gradient the same bits on every run, at some cost.

    Returns:
      `[..., L * F]`, level by level.

    >>> table = jnp.arange(4.0).reshape(1, 4, 1)  # one dense level of 2 x 2 vertices
    >>> print(hash_encode(table, [[0.5, 0.0], [0.5, 1.0]], [1]).ravel())
    [0.5 2.5]
    """
    op = "hash_encode"
    (table,), (positions,) = checks.floats(op, table=table), checks.floats(op, positions=positions)
    checks.shape(op, "table", table, ["L", "T", "F"])
    if positions.shape[-1:] != (2,):
        checks.shape(op, "positions", positions, [..., 3], "or [..., 2]")
    levels, rows, _ = table.shape
    if not isinstance(resolutions, Sequence) and np.ndim(resolutions) != 1:
        raise TypeError(f"{op}: resolutions is {resolutions!r}, but must be {levels} integers")
    if len(resolutions) != levels:
        raise ValueError(
            f"{op}: resolutions has {len(resolutions)} entries, but must have one for each of the "
            f"table's {levels} levels"
        )
    checks.static_int(op, "the table's number of levels", levels, 1, _MOST_LEVELS)
    checks.static_int(op, "the table's number of rows", rows, 1)
    given = resolutions if _jax.is_traced(resolutions) else jax.device_get(resolutions)
    sizes = tuple(checks.static_int(op, "a resolution", r, 1, _MOST_RESOLUTION) for r in given)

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
        derivatives=(0,),
        deterministic=checks.deterministic(op, deterministic),
    )
    return found["encoded"].squeeze(-2).astype(dtype)
