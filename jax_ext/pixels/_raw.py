"""Arithmetic on whole words, blind to channels and alpha. It is plain jnp, which XLA fuses."""

from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_ext._core.operation import operation
from jax_ext.pixels import _checks

_INTEGERS = ("uint8", "uint32")
_WORDS = (*_INTEGERS, "float32")


def _operands(
    op: str, a: Any, b: Any, name: str = "b", dtypes: tuple[str, ...] = _WORDS
) -> tuple[Array, Array]:
    """Both in one dtype, that of `a`. Python numbers take it, as do floats of another width."""
    a = _checks.unconverted(op, "a", a)
    dtype = jax.dtypes.canonicalize_dtype(a.dtype) if a.dtype.kind == "f" else a.dtype
    if dtype.name not in dtypes:
        raise TypeError(f"{op}: a has dtype {a.dtype}, but must be one of {', '.join(dtypes)}")
    if type(b) is int:
        b = float(b) if dtype.kind == "f" else _checks.literal(op, name, b, dtype)
    b = _checks.unconverted(op, name, b)
    if b.dtype != dtype and not b.dtype.kind == dtype.kind == "f":
        raise TypeError(f"{op}: {name} has dtype {b.dtype}, but must be {np.dtype(dtype)}, like a")
    _checks.common_shape(op, **{"a": a, name: b})
    return jnp.asarray(a, dtype), jnp.asarray(b, dtype)


@operation("a", "b", on_host=_checks.words)
def add_raw(
    a: Annotated[ArrayLike, "*#shape"], b: Annotated[ArrayLike, "*#shape"]
) -> Annotated[Array, "*shape"]:
    """Adds whole words, ignoring channels and alpha. Integers wrap around.

    Args:
      a: Words of uint8, uint32 or float32.
      b: Words of the same dtype, in a shape that broadcasts with that of `a`.

    Returns:
      `a + b`, in the dtype of `a`.

    Raises:
      TypeError: If the dtypes differ, or are none of those.
      ValueError: If the shapes do not broadcast.

    Examples:
      >>> import numpy as np
      >>> from jax_ext import pixels
      >>> pixels.add_raw(np.uint8([250, 1]), np.uint8([10, 1])).tolist()
      [4, 2]
    """
    return jnp.add(*_operands("add_raw", a, b))


@operation("a", "b", on_host=_checks.words)
def subtract_raw(
    a: Annotated[ArrayLike, "*#shape"], b: Annotated[ArrayLike, "*#shape"]
) -> Annotated[Array, "*shape"]:
    """Subtracts whole words, ignoring channels and alpha. Integers wrap around.

    Args:
      a: Words of uint8, uint32 or float32.
      b: Words of the same dtype, in a shape that broadcasts with that of `a`.

    Returns:
      `a - b`, in the dtype of `a`.

    Raises:
      TypeError: If the dtypes differ, or are none of those.
      ValueError: If the shapes do not broadcast.

    Examples:
      >>> import numpy as np
      >>> from jax_ext import pixels
      >>> pixels.subtract_raw(np.uint8([0, 5]), np.uint8([1, 1])).tolist()
      [255, 4]
    """
    return jnp.subtract(*_operands("subtract_raw", a, b))


@operation("a", "b", on_host=_checks.words)
def and_raw(
    a: Annotated[ArrayLike, "*#shape"], b: Annotated[ArrayLike, "*#shape"]
) -> Annotated[Array, "*shape"]:
    """Takes the bitwise AND of whole words.

    Args:
      a: Words of uint8 or uint32.
      b: Words of the same dtype, in a shape that broadcasts with that of `a`.

    Returns:
      `a & b`, in the dtype of `a`.

    Raises:
      TypeError: If the dtypes differ, or are neither of those.
      ValueError: If the shapes do not broadcast.

    Examples:
      >>> import numpy as np
      >>> from jax_ext import pixels
      >>> pixels.and_raw(np.uint8([12, 255]), np.uint8([10, 7])).tolist()
      [8, 7]
    """
    return jnp.bitwise_and(*_operands("and_raw", a, b, dtypes=_INTEGERS))


@operation("a", "factor", on_host=_checks.words)
def multiply_raw(
    a: Annotated[ArrayLike, "*#shape"], factor: Annotated[ArrayLike, "*#shape"]
) -> Annotated[Array, "*shape"]:
    """Multiplies whole words, ignoring channels and alpha. Integers wrap around.

    Args:
      a: Words of uint8, uint32 or float32; typically float32 pairs, `[..., 2]`.
      factor: Words of the same dtype, in a shape that broadcasts with that of `a`; typically one
        pair.

    Returns:
      `a * factor`, in the dtype of `a`.

    Raises:
      TypeError: If the dtypes differ, or are none of those.
      ValueError: If the shapes do not broadcast.

    Examples:
      >>> import numpy as np
      >>> from jax_ext import pixels
      >>> pixels.multiply_raw(np.float32([[1, 2], [3, 4]]), (2.0, 0.5)).tolist()
      [[2.0, 1.0], [6.0, 2.0]]
    """
    return jnp.multiply(*_operands("multiply_raw", a, factor, "factor"))
