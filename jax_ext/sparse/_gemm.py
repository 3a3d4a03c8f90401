"""The gather-GEMM and its weight gradient: two bilinear kernels that transpose into each other.

The weight is a table, so a `vmap` over samples neither copies it nor builds a gradient for each.
The rules therefore see a leading axis of samples on every other array.
"""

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


def _multiply(spec: str, a: Array, b: Array, exact: bool) -> Array:
    return jnp.einsum(spec, a, b, precision="highest" if exact else "default")


def _conv_reference(
    features: Array, weight: Array, table: Array, order: Array, exact: bool, **_: Any
) -> Arrays:
    features, weight = for_sums(features), for_sums(weight)

    @jax.checkpoint  # or autodiff would keep the rows gathered for every tap
    def add_tap(total: Array, tap: tuple[Array, Array]) -> tuple[Array, None]:
        matrix, rows = tap
        product = _multiply("smi,io->smo", jax.vmap(read_rows)(features, rows), matrix, exact)
        return total + jnp.where(rows[..., None] >= 0, product, 0), None

    zeros = sharding.vary_like(jnp.zeros((*order.shape, weight.shape[2]), weight.dtype), features)
    total, _ = jax.lax.scan(add_tap, zeros, (weight, table.swapaxes(0, 1)))
    return {"out": jax.vmap(to_row_order)(total, order)}


def _gradient_reference(
    features: Array, out: Array, table: Array, order: Array, exact: bool, **_: Any
) -> Arrays:
    features, out = for_sums(features), jax.vmap(read_rows)(for_sums(out), order)

    def of_tap(rows: Array) -> Array:
        linked = jnp.where(rows[..., None] >= 0, out, 0)
        return _multiply("smi,smo->io", jax.vmap(read_rows)(features, rows), linked, exact)

    return {"weight": jax.lax.map(of_tap, table.swapaxes(0, 1))}


def _conv_shapes(features: Any, weight: Any, order: Any, **_: Any) -> Shapes:
    return {"out": ((*order.shape, weight.shape[2]), features.dtype)}


def _gradient_shapes(features: Any, out: Any, table: Any, **_: Any) -> Shapes:
    return {"weight": ((table.shape[1], features.shape[2], out.shape[2]), features.dtype)}


def _most_rows(features: Any, order: Any, **_: Any) -> int:
    return len(order) * max(features.shape[1], order.shape[1])


gather_gemm = Kernel(
    "sparse_conv",
    _conv_shapes,
    _conv_reference,
    tables=["weight"],
    carried=BACK_OPERANDS,
    indexed=_most_rows,
)
weight_gradient = Kernel(
    "sparse_weight_gradient",
    _gradient_shapes,
    _gradient_reference,
    tables=["weight"],
    carried=BACK_OPERANDS,
    indexed=_most_rows,
)


def _third(sig: Signature, wanted: str, known: Arrays) -> Array:
    """The gradient of `vdot(out, conv(features, weight))` for one of the three, from the others."""
    route, back = Route.named(known), Route.named(known, BACK)
    routes = route_operands(route, back)
    if wanted == "weight":
        operands = dict(features=known["features"], out=known["out"], **routes)
        return weight_gradient(operands, **sig.options)["weight"]
    if wanted == "out":
        operands = dict(features=known["features"], weight=known["weight"], **routes)
    elif back is None:
        operands = dict(features=known["out"], weight=jnp.flip(known["weight"], -3).mT, **routes)
    else:
        operands = dict(features=known["out"], weight=known["weight"].mT)
        operands |= route_operands(back, route)
    return gather_gemm(operands, **sig.options)["out"]


def _jvp(sig: Signature, operands: Arrays, results: Arrays, tangents: Arrays) -> Arrays:
    (result,) = results
    terms = [_third(sig, result, operands | {name: t}) for name, t in tangents.items()]
    return {result: sum(terms[1:], terms[0])}


def _transpose(sig: Signature, operands: Arrays, linear: Any, cotangents: Arrays) -> Arrays:
    return {name: _third(sig, name, operands | cotangents) for name in linear}


for _kernel in (gather_gemm, weight_gradient):
    define_jvp(_kernel)(_jvp)
    define_transpose(_kernel)(_transpose)
