"""What the ops on clouds share: their checks, their padding and their measure of distance."""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ext._core import checks

_FAR = 4096  # from here on, the steps of float32 are half a millimetre or more


def clouds(op: str, *, any_width: bool = False, **values: Any) -> list[Array]:
    """The clouds in order, in one float dtype, once they are known to have the same width."""
    arrays = checks.floats(op, **values)
    for name, x in zip(values, arrays, strict=True):
        if x.ndim != 2 or not (x.shape[1] > 0 if any_width else x.shape[1] in (2, 3)):
            wanted = "[N, D]" if any_width else "[N, 2] or [N, 3]"
            hint = "; use vmap for a batch" if x.ndim > 2 else ""
            raise ValueError(f"{op}: {name} has shape {x.shape}, but must be {wanted}{hint}")
        checks.shape(op, name, x, ("N", arrays[0].shape[1]), f"like {next(iter(values))}")
        checks.static_int(op, f"the length of {name}", x.shape[0])
    return arrays


def ids(op: str, name: str, value: Any, cloud: Array) -> Array | None:
    """The batch id of each point, if there are any."""
    if value is None:
        return None
    found = checks.indices(op, name, value)
    checks.shape(op, name, found, cloud.shape[:1], "with one id for each point")
    return found


def widened(cloud: Array) -> Array:
    """In the dtype that distances are computed in."""
    return cloud.astype(checks.accumulator(cloud.dtype))


def ids_with_padding(cloud: Array, batch: Array | None) -> Array:
    """The id of each point: 0 where there are none, and -1 for padding."""
    own = np.int32(0) if batch is None else jnp.maximum(batch, -1)
    return jnp.where(jnp.isfinite(cloud).all(-1), own, -1)


def squared_length(differences: Iterable[Array]) -> Array:
    """The sum of the squares, which saturates, so that a point is never infinitely far.

    The `minimum` on each square also keeps XLA from fusing it with the sum. So a distance has the
    same bits wherever it is computed, in the kernels too, and ties are broken alike.
    """
    saturated = lambda x: jnp.minimum(x, jnp.finfo(x.dtype).max)
    return saturated(functools.reduce(operator.add, (saturated(x * x) for x in differences)))


def then_by(order: Array, keys: Array) -> Array:
    """`order`, stably sorted by its rows' keys. XLA hands a sort to CUB only if it has one key."""
    return lax.sort((keys[order], order), num_keys=1)[1]


def near_the_origin(*names: str) -> Callable[..., dict[str, Any]]:
    """An `on_host` rule that moves float64 NumPy clouds, together, before JAX rounds them."""

    def moved(**arguments: Any) -> dict[str, Any]:
        given: list[Any] = [arguments.get(name) for name in names]
        exact = all(isinstance(x, np.ndarray) and x.dtype == np.float64 for x in given)
        if not exact or jax.dtypes.canonicalize_dtype(np.float64) == np.float64:
            return {}
        if any(x.ndim != 2 or x.shape[1:] != given[0].shape[1:] for x in given):
            return {}
        real = given[0][np.isfinite(given[0]).all(1)]
        middle = np.median(real[:: len(real) // 256 + 1], axis=0) if len(real) else np.zeros(1)
        origin = np.where(np.abs(middle) >= _FAR, middle.round(), 0)
        return {n: x - origin for n, x in zip(names, given, strict=True)} if origin.any() else {}

    return moved
