"""Max and average pooling over a kernel map."""

from typing import Annotated, Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_ext._core import checks, sharding
from jax_ext._core.checks import Implementation
from jax_ext._core.gradients import Differentiable
from jax_ext._core.kernel import Arrays, Kernel, Shapes
from jax_ext._core.operation import operation
from jax_ext._core.segments import for_sums, read_rows
from jax_ext.sparse._maps import KernelMap, check_map
from jax_ext.sparse._route import BACK_OPERANDS, to_row_order
from jax_ext.sparse._tensor import SparseTensor, over_map


def _shapes(features: Any, order: Any, reduce: str, **_: Any) -> Shapes:
    out = (len(order), features.shape[1])
    return {
        "out": (out, features.dtype),
        "winners": (out, jnp.int32) if reduce == "max" else None,
        "counts": None if reduce == "max" else (out[:1], jnp.int32),
    }


def _mean(features: Array, table: Array) -> Arrays:
    zeros = jnp.zeros((table.shape[1], features.shape[1]), features.dtype)
    add = lambda total, rows: (total + read_rows(features, rows), None)
    total, _ = jax.lax.scan(add, sharding.vary_like(zeros, features), table)
    counts = (table >= 0).sum(0, jnp.int32)
    return {"out": total / jnp.maximum(counts, 1)[:, None].astype(total.dtype), "counts": counts}


def _max(features: Array, table: Array) -> Arrays:
    def challenge(state: tuple[Array, Array], rows: Array) -> tuple[tuple[Array, Array], None]:
        best, winners = state
        values, rows = read_rows(jax.lax.stop_gradient(features), rows), rows[:, None]
        tied = (values == best) | (jnp.isnan(values) & jnp.isnan(best))
        better = jnp.where(tied, rows < winners, (values > best) | jnp.isnan(values))
        wins = (rows >= 0) & (better | (winners < 0))
        return (jnp.where(wins, values, best), jnp.where(wins, rows, winners)), None

    nobody = jnp.full((table.shape[1], features.shape[1]), -1, jnp.int32)
    nobody = sharding.vary_like(nobody, features)
    (_, winners), _ = jax.lax.scan(challenge, (nobody.astype(features.dtype), nobody), table)
    return {"out": jax.vmap(read_rows, 1, 1)(features, winners), "winners": winners}


def _reference(features: Array, table: Array, order: Array, reduce: str, **_: Any) -> Arrays:
    results = (_max if reduce == "max" else _mean)(for_sums(features), table)
    return {name: to_row_order(x, order) for name, x in results.items()}


_SAVED = ("winners", "counts")
_pool = Differentiable(
    Kernel("sparse_pool", _shapes, _reference, optional=_SAVED, carried=BACK_OPERANDS),
    wrt=["features"],
    saved=_SAVED,
)


def _run(
    op: str, reduce: str, features: Any, kernel_map: KernelMap, implementation: Implementation
) -> Any:
    checks.implementation(op, implementation)
    if isinstance(features, SparseTensor):
        pool = lambda rows: _run(op, reduce, rows, kernel_map, implementation)
        return over_map(op, features, kernel_map, pool)
    (features,) = checks.floats(op, features=features)
    check_map(op, kernel_map, features)
    operands = dict(features=features, **kernel_map._operands())
    return _pool(operands, reduce=reduce, implementation=implementation)["out"]


@operation("features", "kernel_map")
def max_pool(
    features: Annotated[ArrayLike, "rows channels"] | SparseTensor,
    kernel_map: KernelMap,
    *,
    implementation: Implementation = None,
) -> Annotated[Any, "out_rows channels"]:
    """Takes the maximum over the occupied cells in each output's window.

    A NaN input gives NaN. Among equal inputs, the gradient goes to the first row.

    Args:
      features: The float features of the input rows, or a tensor that holds them.
      kernel_map: A map that was built for the rows of `features`.
      implementation: `None` runs the CUDA kernels on an NVIDIA GPU and jnp elsewhere. `"cuda"` or
        `"jnp"` forces one of the two.

    Returns:
      The features of the map's output rows, with 0 for a row that has no input. If `features` is a
      `SparseTensor`, so is the result.

    Raises:
      TypeError: If an argument has the wrong type or dtype.
      ValueError: If an argument has the wrong shape or value.

    Examples:
      >>> from jax_ext.sparse import conv_map
      >>> down = conv_map([[0, 0, 0, 0], [0, 1, 1, 1]], (2, 2, 2), 2, stride=2, capacity=2)
      >>> max_pool(jnp.array([[-3.0], [-1.0]]), down).tolist()
      [[-1.0], [0.0]]
    """
    return _run("max_pool", "max", features, kernel_map, implementation)


@operation("features", "kernel_map")
def avg_pool(
    features: Annotated[ArrayLike, "rows channels"] | SparseTensor,
    kernel_map: KernelMap,
    *,
    implementation: Implementation = None,
) -> Annotated[Any, "out_rows channels"]:
    """Takes the mean over the occupied cells in each output's window.

    Empty cells do not count towards the divisor. Sums accumulate in at least float32, and have the
    same bits on every run.

    Args:
      features: The float features of the input rows, or a tensor that holds them.
      kernel_map: A map that was built for the rows of `features`.
      implementation: `None` runs the CUDA kernels on an NVIDIA GPU and jnp elsewhere. `"cuda"` or
        `"jnp"` forces one of the two.

    Returns:
      The features of the map's output rows, with 0 for a row that has no input. If `features` is a
      `SparseTensor`, so is the result.

    Raises:
      TypeError: If an argument has the wrong type or dtype.
      ValueError: If an argument has the wrong shape or value.

    Examples:
      >>> from jax_ext.sparse import conv_map
      >>> down = conv_map([[0, 0, 0, 0], [0, 1, 1, 1]], (2, 2, 2), 2, stride=2, capacity=2)
      >>> avg_pool(jnp.array([[-3.0], [-1.0]]), down).tolist()
      [[-2.0], [0.0]]
    """
    return _run("avg_pool", "mean", features, kernel_map, implementation)
