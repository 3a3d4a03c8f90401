"""The arguments that the scatter ops share, checked and put in the form that the kernels take."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_ext._core import _jax, checks
from jax_ext._core.checks import Implementation
from jax_ext._core.containers import STATIC
from jax_ext._core.kernel import Arrays
from jax_ext._core.operation import operation
from jax_ext._core.segments import for_sums, plan_operands
from jax_ext.scatter._plan import Plan, check_plan, kept

Indices = ArrayLike | Sequence[Any] | Plan


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Indexing:
    """Ids into an axis of length `size`, and how to run the op that uses them.

    The axes before `axis` are batch axes to the kernels, so no table is ever transposed.
    """

    arrays: Arrays  # the ids, and a plan's sorted_ids and order
    size: int = dataclasses.field(metadata=STATIC)
    axis: int = dataclasses.field(metadata=STATIC)
    implementation: Implementation = dataclasses.field(metadata=STATIC)
    deterministic: bool = dataclasses.field(metadata=STATIC)
    hinted: bool = dataclasses.field(default=False, metadata=STATIC)  # by indices_are_sorted

    @property
    def ids(self) -> Array:
        return self.arrays["ids"]

    def replace(self, **changes: Any) -> "Indexing":
        return dataclasses.replace(self, **changes)

    def call(self, kernel: Callable[..., Arrays], operands: Arrays, **keywords: Any) -> Arrays:
        """Run a kernel on the operands and the ids."""
        outer = next(iter(operands.values())).shape[: self.axis]
        repeated = {name: jax.lax.broadcast(x, outer) for name, x in self.arrays.items()}
        return kernel(
            operands | repeated,
            implementation=self.implementation,
            batch_ndim=self.axis,
            size=self.size,
            planned=self.ids.size if "order" in self.arrays else 0,
            deterministic=self.deterministic,
            hinted=self.hinted,
            **keywords,
        )

    def along_axis(self, x: Array, ndim: int) -> Array:
        """`x` with its first axis at `axis`, ready to broadcast against `ndim` axes."""
        return jnp.expand_dims(x, (*range(self.axis), *range(self.axis + x.ndim, ndim)))

    def kept(self, ndim: int) -> Array:
        """Which rows are not dropped, ready to broadcast against `ndim` axes."""
        return self.along_axis(kept(self.ids, self.size), ndim)

    def wide(self, data: Array) -> Array:
        """`data` in the dtype that it is summed in, with zeros in the rows that are dropped."""
        return for_sums(jnp.where(self.kept(data.ndim), data, 0))


def numbers(op: str, name: str, value: Any, *, booleans: bool = False) -> Array:
    x = checks.array(op, name, value)
    whole = x.dtype.kind in ("iub" if booleans else "iu")
    if not whole and x.dtype not in checks.FLOATS:
        raise TypeError(
            f"{op}: {name} has dtype {x.dtype}, but must be "
            f"{'booleans, ' * booleans}integers, float16, bfloat16, float32 or float64"
        )
    return x


def widened(x: Array) -> Array:
    """The kernels reduce no booleans, nor integers of under 32 bits."""
    return x.astype(jnp.int32) if x.dtype.kind in "iub" and x.dtype.itemsize < 4 else x


def checked_axis(op: str, name: str, x: Array, axis: int, ndim: int | None = None) -> int:
    ndim = x.ndim if ndim is None else ndim
    if ndim == 0:
        raise ValueError(f"{op}: {name} has shape (), but must have an axis to index")
    return checks.static_int(op, "axis", axis, -ndim, ndim - 1) % ndim


def indexing(
    op: str,
    name: str,
    indices: Indices,
    size: int,
    axis: int,
    deterministic: bool,
    implementation: Implementation,
) -> Indexing:
    checks.implementation(op, implementation)
    if size > checks.INT32_MAX:
        raise ValueError(
            f"{op}: {name} index an axis of {size} elements, but it must have fewer than 2**31"
        )
    if isinstance(indices, Plan):
        check_plan(op, name, indices, size)
        fields: dict[str, Any] = plan_operands(indices)
    else:
        fields = dict(ids=indices)
    arrays = {field: checks.indices(op, name, x) for field, x in fields.items()}
    for field, x in arrays.items():
        checks.shape(op, f"{name}.{field}", x, arrays["ids"].shape, "like its ids")
    return Indexing(arrays, size, axis, implementation, checks.deterministic(op, deterministic))


def _count_segments(segment_ids: Any = None, num_segments: Any = None, **_: Any) -> dict[str, Any]:
    """The default of `num_segments`, where the ids are known. Bad ids are named later."""
    if num_segments is not None or _jax.is_traced(segment_ids) or isinstance(segment_ids, Plan):
        return {}
    ids = np.asarray(segment_ids)
    largest = ids.max() if ids.size and ids.dtype.kind in "iu" else -1
    return dict(num_segments=max(int(largest) + 1, 0))


segment_operation = operation("data", "segment_ids", on_host=_count_segments)


def _segment_count(op: str, segment_ids: Indices, num_segments: int | None) -> int:
    if num_segments is None and isinstance(segment_ids, Plan):
        return segment_ids.num_segments
    if num_segments is None:
        raise TypeError(
            f"{op}: num_segments is None, but must be a static integer when segment_ids are "
            "traced, as under jit"
        )
    return checks.static_int(op, "num_segments", num_segments)


def segments(
    op: str,
    data: Array,
    segment_ids: Indices,
    num_segments: int | None,
    indices_are_sorted: bool,
    axis: int,
    deterministic: bool,
    implementation: Implementation,
) -> Indexing:
    """The arguments of a segment op, whose ids match the axes of `data` from `axis` on."""
    size = _segment_count(op, segment_ids, num_segments)
    axis = checked_axis(op, "data", data, axis, max(data.ndim, 1))
    index = indexing(op, "segment_ids", segment_ids, size, axis, deterministic, implementation)
    if data.shape[axis : axis + index.ids.ndim] != index.ids.shape:
        what = "is a Plan for" if isinstance(segment_ids, Plan) else "has"
        raise ValueError(
            f"{op}: segment_ids {what} shape {index.ids.shape}, but must match data, of shape "
            f"{data.shape}, from axis {axis}"
        )
    return index.replace(hinted=checks.static_bool(op, "indices_are_sorted", indices_are_sorted))
