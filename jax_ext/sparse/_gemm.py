"""The convolution and its weight gradient: two bilinear kernels that transpose into each other.

There is one such pair for a full matrix at each tap, and one for depthwise and other narrow groups,
whose weight is `[taps, width, C]` for groups that take `width` channels to as many.
The weight is a table, so a `vmap` over samples neither copies it nor builds a gradient for each.
The rules therefore see a leading axis of samples on every other array.

The gradient of the features is a convolution with the weight transposed, and for a submanifold map
with its taps flipped. The full kernel does both as it packs the weight, if its `orientation` holds
"T" and "F".
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_ext._core import sharding
from jax_ext._core.gradients import define_jvp, define_transpose
from jax_ext._core.kernel import Arrays, Kernel, Shapes
from jax_ext._core.segments import for_sums, read_rows
from jax_ext._core.signature import Signature
from jax_ext.sparse._route import BACK, BACK_OPERANDS, Route, route_operands, to_row_order
from jax_ext.sparse._strategy import strategy

NARROW_WIDTHS = (1, 2, 4)  # that cuda/sparse/depthwise.cu takes


def _multiply(spec: str, a: Array, b: Array, exact: bool) -> Array:
    return jnp.einsum(spec, a, b, precision="highest" if exact else "default")


def _in_groups(x: Array, width: int) -> Array:
    return x.reshape(*x.shape[:-1], x.shape[-1] // width, width)


def _oriented(weight: Array, orientation: str, width: int | None = None) -> Array:
    """This is its own inverse."""
    weight = jnp.flip(weight, -3) if "F" in orientation else weight
    if "T" not in orientation:
        return weight
    return _in_groups(weight, width).swapaxes(-3, -1).reshape(weight.shape) if width else weight.mT


def _conv_reference(
    features: Array,
    weight: Array,
    table: Array,
    order: Array,
    exact: bool = True,
    width: int = 0,
    orientation: str = "",
    **_: Any,
) -> Arrays:
    features, weight = for_sums(features), for_sums(_oriented(weight, orientation))

    @jax.checkpoint  # or autodiff would keep the rows gathered for every tap
    def add_tap(total: Array, tap: tuple[Array, Array]) -> tuple[Array, None]:
        matrix, rows = tap
        gathered = jax.vmap(read_rows)(features, rows)
        if width:
            terms = _in_groups(gathered, width)[..., None] * _in_groups(matrix, width).swapaxes(
                0, 1
            )
            product = terms.sum(-2).reshape(gathered.shape)
        else:
            product = _multiply("smi,io->smo", gathered, matrix, exact)
        return total + jnp.where(rows[..., None] >= 0, product, 0), None

    zeros = sharding.vary_like(jnp.zeros((*order.shape, weight.shape[-1]), weight.dtype), features)
    total, _ = jax.lax.scan(add_tap, zeros, (weight, table.swapaxes(0, 1)))
    return {"out": jax.vmap(to_row_order)(total, order)}


def _gradient_reference(
    features: Array,
    out: Array,
    table: Array,
    order: Array,
    exact: bool = True,
    width: int = 0,
    **_: Any,
) -> Arrays:
    features, out = for_sums(features), jax.vmap(read_rows)(for_sums(out), order)

    def of_tap(rows: Array) -> Array:
        linked = jnp.where(rows[..., None] >= 0, out, 0)
        gathered = jax.vmap(read_rows)(features, rows)
        if width:
            terms = _in_groups(gathered, width)[..., None] * _in_groups(linked, width)[..., None, :]
            return terms.sum((0, 1)).swapaxes(0, 1).reshape(width, out.shape[-1])
        return _multiply("smi,smo->io", gathered, linked, exact)

    return {"weight": jax.lax.map(of_tap, table.swapaxes(0, 1))}


def _conv_shapes(features: Any, weight: Any, order: Any, orientation: str = "", **_: Any) -> Shapes:
    return {"out": ((*order.shape, weight.shape[-2 if "T" in orientation else -1]), features.dtype)}


def _gradient_shapes(features: Any, out: Any, table: Any, width: int = 0, **_: Any) -> Shapes:
    return {"weight": ((table.shape[1], width or features.shape[2], out.shape[2]), features.dtype)}


def _most_rows(features: Any, order: Any, **_: Any) -> int:
    return len(order) * max(features.shape[1], order.shape[1])


_kernel = functools.partial(Kernel, tables=["weight"], carried=BACK_OPERANDS, indexed=_most_rows)
gather_gemm = _kernel("sparse_conv", _conv_shapes, _conv_reference, strategy=strategy)
weight_gradient = _kernel(
    "sparse_weight_gradient", _gradient_shapes, _gradient_reference, strategy=strategy
)
depthwise = _kernel("sparse_depthwise", _conv_shapes, _conv_reference, strategy=strategy)
depthwise_gradient = _kernel("sparse_depthwise_gradient", _gradient_shapes, _gradient_reference)


def _define_derivatives(conv: Kernel, gradient: Kernel) -> None:
    def contract(sig: Signature, wanted: str, known: Arrays) -> Array:
        """The gradient of the trilinear form `vdot(out, conv(features, weight))`.

        `wanted` names one of its three arguments, and `known` holds the other two.
        """
        route, back = Route.named(known), Route.named(known, BACK)
        routes = route_operands(route, back)
        options = sig.options
        orientation = options.pop("orientation", "")
        if wanted == "weight":
            operands = dict(features=known["features"], out=known["out"], **routes)
            return _oriented(gradient(operands, **options)["weight"], orientation)
        features, weight = known["features" if wanted == "out" else "out"], known["weight"]
        if wanted == "features":
            orientation = "".join(sorted(set(orientation) ^ set("FT" if back is None else "T")))
            if back is not None:
                routes = route_operands(back, route)
        if width := options.get("width"):
            weight = _oriented(weight, orientation, width)
        else:
            options["orientation"] = orientation
        return conv(dict(features=features, weight=weight, **routes), **options)["out"]

    def jvp(sig: Signature, operands: Arrays, results: Arrays, tangents: Arrays) -> Arrays:
        (result,) = results
        terms = [contract(sig, result, operands | {name: t}) for name, t in tangents.items()]
        return {result: sum(terms[1:], terms[0])}

    def transpose(sig: Signature, operands: Arrays, linear: Any, cotangents: Arrays) -> Arrays:
        return {name: contract(sig, name, operands | cotangents) for name in linear}

    for kernel in (conv, gradient):
        define_jvp(kernel)(jvp)
        define_transpose(kernel)(transpose)


_define_derivatives(gather_gemm, weight_gradient)
_define_derivatives(depthwise, depthwise_gradient)
