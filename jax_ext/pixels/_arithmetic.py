"""Adding and subtracting packed pixels, in any combination of formats."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_ext._core import checks
from jax_ext._core.checks import Implementation
from jax_ext._core.kernel import Arrays, Kernel
from jax_ext._core.operation import operation
from jax_ext.pixels import _checks
from jax_ext.pixels._formats import Format, decode, encode


def _difference(a: list[Array], b: list[Array]) -> list[Array]:
    return [*(a[c] - jnp.where(b[3] > 0, b[c], 0) for c in range(3)), a[3]]


def _sum(a: list[Array], b: list[Array]) -> list[Array]:
    solid = (a[3] > 0).astype(a[3].dtype)
    return [*(solid * (a[c] + jnp.where(b[3] > 0, b[c], 0)) for c in range(3)), solid * 255]


def _kernel(name: str, combine: Callable[..., list[Array]]) -> Kernel:
    def reference(
        a: Array, b: Array, a_format: Format, b_format: Format, result_format: Format, clamp: bool
    ) -> Arrays:
        channels = combine(decode(a, a_format), decode(b, b_format))
        return {"result": encode(channels, result_format, clamp)}

    return Kernel(f"pixels_{name}", lambda a, **_: {"result": (a.shape, a.dtype)}, reference)


_KERNELS = {"add": _kernel("add", _sum), "subtract": _kernel("subtract", _difference)}


def _run(
    op: str, a: Any, b: Any, formats: Sequence[Format], clamp: bool, implementation: Implementation
) -> Array:
    if not isinstance(formats, tuple | list) or len(formats) != 3:
        raise ValueError(
            f"{op}: formats is {formats!r}, but must be three of 'rgba' and 'rgb210': "
            "a's, b's and the result's"
        )
    for place, format in enumerate(formats):
        checks.one_of(op, f"formats[{place}]", format, _checks.FORMATS)
    checks.implementation(op, implementation)
    operands = {"a": _checks.packed(op, "a", a), "b": _checks.packed(op, "b", b)}
    shape = _checks.common_shape(op, **operands)
    # Every axis is a batch axis, so that any may be sharded. XLA then needs one more after them.
    a, b = (x[..., None] for x in jnp.broadcast_arrays(*operands.values()))
    return _KERNELS[op](
        {"a": a, "b": b},
        implementation=implementation,
        batch_ndim=len(shape),
        a_format=formats[0],
        b_format=formats[1],
        result_format=formats[2],
        clamp=checks.static_bool(op, "clamp", clamp),
    )["result"][..., 0]


@operation("a", "b", on_host=_checks.words)
def subtract(
    a: Annotated[ArrayLike, "*#pixels"],
    b: Annotated[ArrayLike, "*#pixels"],
    *,
    formats: Sequence[Format],
    clamp: bool = True,
    implementation: Implementation = None,
) -> Annotated[Array, "*pixels"]:
    """Subtracts the colours of packed pixels, treating `b` as 0 where it is not solid.

    A pixel is solid if its alpha is not 0. The arithmetic is in integers, so it is exact.

    Args:
      a: Packed uint32 pixels.
      b: The pixels to subtract, in a shape that broadcasts with that of `a`.
      formats: The formats of `a`, `b` and the result, each `"rgba"` or `"rgb210"`.
      clamp: Whether an `"rgba"` result is clamped to 0..255, as in `pack`.
      implementation: `None` runs the CUDA kernels on an NVIDIA GPU and jnp elsewhere. `"cuda"` or
        `"jnp"` forces one of the two.

    Returns:
      Packed pixels with the colour `a - solid(b) * b` and the alpha of `a`.

    Raises:
      TypeError: If an operand is not uint32.
      ValueError: If the shapes do not broadcast, or `formats` is not three formats.

    Examples:
      >>> from jax_ext import pixels
      >>> a, b = pixels.pack([[10, 20, 30, 255], [15, 15, 15, 255]], "rgba")
      >>> difference = pixels.subtract(a, b, formats=("rgba", "rgba", "rgb210"))
      >>> pixels.unpack(difference, "rgb210").tolist()
      [-5, 5, 15, 255]
    """
    return _run("subtract", a, b, formats, clamp, implementation)


@operation("a", "b", on_host=_checks.words)
def add(
    a: Annotated[ArrayLike, "*#pixels"],
    b: Annotated[ArrayLike, "*#pixels"],
    *,
    formats: Sequence[Format],
    clamp: bool = True,
    implementation: Implementation = None,
) -> Annotated[Array, "*pixels"]:
    """Adds the colours of packed pixels, treating `b` as 0 where it is not solid.

    A pixel is solid if its alpha is not 0. The arithmetic is in integers, so it is exact.

    Args:
      a: Packed uint32 pixels.
      b: The pixels to add, in a shape that broadcasts with that of `a`.
      formats: The formats of `a`, `b` and the result, each `"rgba"` or `"rgb210"`.
      clamp: Whether an `"rgba"` result is clamped to 0..255, as in `pack`.
      implementation: `None` runs the CUDA kernels on an NVIDIA GPU and jnp elsewhere. `"cuda"` or
        `"jnp"` forces one of the two.

    Returns:
      Packed pixels with the colour `a + solid(b) * b` and alpha 255 where `a` is solid, and 0
      elsewhere.

    Raises:
      TypeError: If an operand is not uint32.
      ValueError: If the shapes do not broadcast, or `formats` is not three formats.

    Examples:
      >>> from jax_ext import pixels
      >>> a, b = pixels.pack([-5, 5, 250, 1], "rgb210"), pixels.pack([15, 15, 15, 255], "rgba")
      >>> pixels.unpack(pixels.add(a, b, formats=("rgb210", "rgba", "rgba")), "rgba").tolist()
      [10, 20, 255, 255]
    """
    return _run("add", a, b, formats, clamp, implementation)
