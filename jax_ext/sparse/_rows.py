"""Making a tensor's rows fewer or more."""

from typing import Annotated

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_ext import scatter
from jax_ext._core import checks, faults
from jax_ext._core.checks import Implementation, OnOverflow
from jax_ext._core.operation import operation
from jax_ext.sparse import _ranks
from jax_ext.sparse._dense import compact
from jax_ext.sparse._tensor import SparseTensor, check_tensor


@operation("x", "keep")
def prune(
    x: SparseTensor,
    keep: Annotated[ArrayLike, "rows"],
    *,
    capacity: int,
    on_overflow: OnOverflow = "warn",
    implementation: Implementation = None,
) -> SparseTensor:
    """Keeps the rows of a tensor where `keep` is true, in their old order and with padding last.

    Args:
      x: The tensor to prune.
      keep: A boolean for each row. Padding is never kept.
      capacity: The static number of rows to return. Rows past it are counted in the result's
        `dropped`.
      on_overflow: `"warn"` reports dropped rows with a warning outside `jit` and an error under
        `checkify`. `"ignore"` does not.
      implementation: `None` runs the CUDA kernels on an NVIDIA GPU and jnp elsewhere. `"cuda"` or
        `"jnp"` forces one of the two.

    Returns:
      A tensor of `capacity` rows on the same grid.

    Raises:
      TypeError: If an argument has the wrong type or dtype.
      ValueError: If an argument has the wrong shape or value.

    Examples:
      >>> x = SparseTensor([[1.0], [2.0], [3.0]], [[0, 0, 0], [0, 0, 1], [0, 1, 1]], (2, 2))
      >>> prune(x, x.features[:, 0] > 1, capacity=2).coords.tolist()
      [[0, 0, 1], [0, 1, 1]]
    """
    op = "prune"
    checks.implementation(op, implementation)
    check_tensor(op, "x", x)
    keep, capacity = checks.array(op, "keep", keep), checks.static_int(op, "capacity", capacity)
    if keep.dtype != bool:
        raise TypeError(f"{op}: keep has dtype {keep.dtype}, but must be bool")
    checks.shape(op, "keep", keep, x.valid.shape, "to match x")
    rows, dropped = compact(keep & x.valid, capacity, implementation)
    faults.overflow(op, "kept rows", dropped, capacity, on_overflow)
    take = lambda array: scatter.gather(array, rows, implementation=implementation)
    coords = jnp.where(rows[:, None] >= 0, take(x.coords), -1)
    return x._with_rows("prune", take(x.features), coords, rows >= 0, dropped)


def _joint_history(a: tuple[str, ...], b: tuple[str, ...]) -> tuple[str, ...]:
    """The steps that two tensors share, then one that names the rest of both, in either order."""
    shared = max(n for n in range(min(len(a), len(b)) + 1) if a[:n] == b[:n])
    first, second = sorted(", ".join(history[shared:]) for history in (a, b))
    return (*a[:shared], f"union([{first}], [{second}])")


@operation("a", "b")
def union(
    a: SparseTensor,
    b: SparseTensor,
    *,
    capacity: int,
    on_overflow: OnOverflow = "warn",
    implementation: Implementation = None,
) -> SparseTensor:
    """Adds two tensors on one grid, giving a row for each cell that either has.

    Args:
      a: A tensor.
      b: A tensor of the same `shape` and channels, with any rows.
      capacity: The static number of rows to return. Rows past it are counted in the result's
        `dropped`.
      on_overflow: `"warn"` reports dropped rows with a warning outside `jit` and an error under
        `checkify`. `"ignore"` does not.
      implementation: `None` runs the CUDA kernels on an NVIDIA GPU and jnp elsewhere. `"cuda"` or
        `"jnp"` forces one of the two.

    Returns:
      A tensor of `capacity` rows, which ascend by their coords, with padding last.

    Raises:
      TypeError: If an argument has the wrong type or dtype.
      ValueError: If an argument has the wrong shape or value.

    Examples:
      >>> a = SparseTensor([[1.0], [2.0]], [[0, 0, 1], [0, 0, 0]], (2, 2))
      >>> b = SparseTensor([[10.0], [20.0]], [[0, 0, 1], [0, 1, 1]], (2, 2))
      >>> union(a, b, capacity=4).features.tolist()
      [[2.0], [11.0], [20.0], [0.0]]
    """
    op = "union"
    checks.implementation(op, implementation)
    check_tensor(op, "a", a)
    check_tensor(op, "b", b)
    capacity = checks.static_int(op, "capacity", capacity)
    if a.shape != b.shape:
        raise ValueError(f"{op}: a is on a grid of {a.shape} and b on {b.shape}; they must agree")
    checks.shape(op, "b.features", b.features, ["N", a.features.shape[1]], "to match a")
    new = _ranks.distinct(jnp.concatenate([a.coords, b.coords]), a.shape, capacity, implementation)
    faults.overflow(op, "rows", new["dropped"], capacity, on_overflow)

    def part(x: SparseTensor) -> Array:
        rows = _ranks.find(x.coords, new["out_coords"], x.shape, implementation)
        return scatter.gather(x.features, rows, implementation=implementation)

    # `a` and `b` may have lost the same rows, so only the larger loss is counted.
    dropped = new["dropped"] + jnp.maximum(b.dropped - a.dropped, 0)
    rows = new["out_coords"], new["valid"], dropped
    history = _joint_history(a._history, b._history)
    return a._with_rows(op, part(a) + part(b), *rows, _history=history)
