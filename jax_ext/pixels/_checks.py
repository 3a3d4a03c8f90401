"""Argument checks that the pixel ops share."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ext._core import checks

FORMATS = ("rgba", "rgb210")
MAX_SIDE = 2**26  # the kernels count the bytes of a row in 32 bits


def unconverted(op: str, name: str, value: Any) -> Any:
    """`value` as a JAX or NumPy array. While x64 is off, jnp would cut 64-bit integers short."""
    if any(isinstance(leaf, Array) for leaf in jax.tree.leaves(value)):
        return checks.array(op, name, value)
    try:
        x = np.asarray(value)
    except ValueError:
        raise ValueError(f"{op}: {name} holds arrays of different shapes, but needs one") from None
    return checks.array(op, name, value) if x.dtype.kind in "OSU" else x


def literal(op: str, name: str, value: int, dtype: Any) -> Array:
    """A Python int, such as 0xFF000000, as an unsigned scalar."""
    return jnp.asarray(np.array(checks.static_int(op, name, value, 0, np.iinfo(dtype).max), dtype))


def words(a: Any = None, **given: Any) -> dict[str, Any]:
    """A Python int beside `a` in the dtype of `a`, if it fits; `jit` would make it an int32."""
    dtype = getattr(a, "dtype", None)
    if dtype is None or dtype.kind not in "uf":
        return {}
    ints = {name: given[name] for name in ("b", "factor") if type(given.get(name)) is int}
    return {
        n: np.array(x, dtype)
        for n, x in ints.items()
        if dtype.kind == "f" or 0 <= x <= np.iinfo(dtype).max
    }


def packed(op: str, name: str, value: Any) -> Array:
    if type(value) is int:
        return literal(op, name, value, np.uint32)
    x = unconverted(op, name, value)
    if x.dtype != np.uint32:
        raise TypeError(f"{op}: {name} has dtype {x.dtype}, but must be uint32 pixels; see pack")
    return jnp.asarray(x)


def common_shape(op: str, **arrays: Array) -> tuple[int, ...]:
    try:
        return jnp.broadcast_shapes(*(x.shape for x in arrays.values()))
    except ValueError:
        got = " and ".join(f"{name} has shape {x.shape}" for name, x in arrays.items())
        raise ValueError(f"{op}: {got}, but they must broadcast to one shape") from None


def sides(op: str, name: str, shape: Sequence[int]) -> None:
    if max(shape) > MAX_SIDE:
        raise ValueError(
            f"{op}: {name} has size {tuple(shape)}, but each side must be at most 2**26"
        )
