"""The convolution and its weight gradient: two bilinear kernels that transpose into each other.

There is one such pair for a matrix at each tap, and one for a depthwise weight, a vector at each.
The weight is a table, so a `vmap` over samples neither copies it nor builds a gradient for each.
The rules therefore see a leading axis of samples on every other array.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_ext._core import sharding, trial
from jax_ext._core.gradients import define_jvp, define_transpose
from jax_ext._core.kernel import Arrays, Kernel, Shapes
from jax_ext._core.segments import for_sums, read_rows
from jax_ext._core.signature import Signature
from jax_ext.sparse._route import BACK, BACK_OPERANDS, Route, route_operands, to_row_order


def _multiply(spec: str, a: Array, b: Array, exact: bool) -> Array:
    return jnp.einsum(spec, a, b, precision="highest" if exact else "default")


def _conv_reference(
    features: Array, weight: Array, table: Array, order: Array, exact: bool = True, **_: Any
) -> Arrays:
    features, weight = for_sums(features), for_sums(weight)

    @jax.checkpoint  # or autodiff would keep the rows gathered for every tap
    def add_tap(total: Array, tap: tuple[Array, Array]) -> tuple[Array, None]:
        matrix, rows = tap
        gathered = jax.vmap(read_rows)(features, rows)
        if matrix.ndim == 1:
            product = gathered * matrix
        else:
            product = _multiply("smi,io->smo", gathered, matrix, exact)
        return total + jnp.where(rows[..., None] >= 0, product, 0), None

    zeros = sharding.vary_like(jnp.zeros((*order.shape, weight.shape[-1]), weight.dtype), features)
    total, _ = jax.lax.scan(add_tap, zeros, (weight, table.swapaxes(0, 1)))
    return {"out": jax.vmap(to_row_order)(total, order)}


def _gradient_reference(
    features: Array, out: Array, table: Array, order: Array, exact: bool | None = None, **_: Any
) -> Arrays:
    """A depthwise weight has no `exact`, since it never runs on tensor cores."""
    features, out = for_sums(features), jax.vmap(read_rows)(for_sums(out), order)

    def of_tap(rows: Array) -> Array:
        linked = jnp.where(rows[..., None] >= 0, out, 0)
        gathered = jax.vmap(read_rows)(features, rows)
        if exact is None:
            return (gathered * linked).sum((0, 1))
        return _multiply("smi,smo->io", gathered, linked, exact)

    return {"weight": jax.lax.map(of_tap, table.swapaxes(0, 1))}


def _conv_shapes(features: Any, weight: Any, order: Any, **_: Any) -> Shapes:
    return {"out": ((*order.shape, weight.shape[-1]), features.dtype)}


def _gradient_shapes(features: Any, out: Any, table: Any, **_: Any) -> Shapes:
    return {"weight": ((table.shape[1], features.shape[2], out.shape[2]), features.dtype)}


def _most_rows(features: Any, order: Any, **_: Any) -> int:
    return len(order) * max(features.shape[1], order.shape[1])


_kernel = functools.partial(Kernel, tables=["weight"], carried=BACK_OPERANDS, indexed=_most_rows)
gather_gemm = _kernel("sparse_conv", _conv_shapes, _conv_reference)
weight_gradient = _kernel("sparse_weight_gradient", _gradient_shapes, _gradient_reference)
depthwise = _kernel("sparse_depthwise", _conv_shapes, _conv_reference, worthwhile=trial.enabled)
depthwise_gradient = _kernel(
    "sparse_depthwise_gradient",
    lambda features, table, **_: {"weight": ((table.shape[1], features.shape[2]), features.dtype)},
    _gradient_reference,
    worthwhile=trial.enabled,
)


def _define_derivatives(conv: Kernel, gradient: Kernel, weight_axes: int) -> None:
    """`weight_axes` counts the taps' axis and those of the channels."""

    def third(sig: Signature, wanted: str, known: Arrays) -> Array:
        """The gradient of `vdot(out, conv(features, weight))` for one, from the other two."""
        route, back = Route.named(known), Route.named(known, BACK)
        routes = route_operands(route, back)
        if wanted == "weight":
            operands = dict(features=known["features"], out=known["out"], **routes)
            return gradient(operands, **sig.options)["weight"]
        features, weight = known["features" if wanted == "out" else "out"], known["weight"]
        if wanted == "features":
            if back is None:
                weight = jnp.flip(weight, -weight_axes)
            else:
                routes = route_operands(back, route)
            weight = weight.mT if weight_axes == 3 else weight
        return conv(dict(features=features, weight=weight, **routes), **sig.options)["out"]

    def jvp(sig: Signature, operands: Arrays, results: Arrays, tangents: Arrays) -> Arrays:
        (result,) = results
        terms = [third(sig, result, operands | {name: t}) for name, t in tangents.items()]
        return {result: sum(terms[1:], terms[0])}

    def transpose(sig: Signature, operands: Arrays, linear: Any, cotangents: Arrays) -> Arrays:
        return {name: third(sig, name, operands | cotangents) for name in linear}

    for kernel in (conv, gradient):
        define_jvp(kernel)(jvp)
        define_transpose(kernel)(transpose)


_define_derivatives(gather_gemm, weight_gradient, 3)
_define_derivatives(depthwise, depthwise_gradient, 2)
