"""Products in which a zero hides NaN or inf, as it does in the kernels."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_ext._core import _jax, sharding


@jax.custom_jvp
def times(a: Array, b: Array) -> Array:
    """`a * b`, where 0 * inf is 0, for a zero cotangent too."""
    return jnp.where((a == 0) | (b == 0), 0, a * b)


def _finite(x: Array) -> Array:
    return jnp.where(jnp.isinf(x), jnp.sign(x) * jnp.finfo(x.dtype).max, x)


times.defjvps(lambda da, _, a, b: da * _finite(b), lambda db, _, a, b: db * _finite(a))


def weigh(weights: Array, values: Array) -> Array:
    """The plain product of `[N]` and `[N, C]`. A zero cotangent gives the weight gradient 0."""
    return _weigh(*_alike(jnp.broadcast_to(weights[:, None], values.shape), values))


def _alike(a: Array, b: Array) -> list[Array]:
    return sharding.align([a, b], [a.ndim, b.ndim])


@jax.custom_jvp
def _weigh(weights: Array, values: Array) -> Array:
    return weights * values


_weigh.defjvps(lambda dw, _, w, v: _scale(dw, v), lambda dv, _, w, v: w * dv)


def _scale(change: Array, factor: Array) -> Array:
    """`change * factor`, or 0 where `change` is 0. As a primitive, since JAX must transpose it."""
    return _scaled.bind(*_alike(change, factor))[0]


def _run(change: Array, factor: Array) -> list[Array]:
    return [jnp.where(change == 0, 0, change * factor)]


def _batch(axis: Any, arrays: Any, dims: Any) -> tuple[Any, Any]:
    if all(dim is None for dim in dims):
        return _scaled.bind(*arrays), [None]
    return [_scale(*(_jax.batch_first(x, d, axis) for x, d in zip(arrays, dims, strict=True)))], [0]


def _jvp(arrays: Any, tangents: Any) -> tuple[Any, Any]:
    (change, factor), (d_change, d_factor) = arrays, tangents
    terms = [] if isinstance(d_change, _jax.Zero) else [_scale(d_change, factor)]
    terms += [] if isinstance(d_factor, _jax.Zero) else [change * d_factor]
    return _scaled.bind(*arrays), [sum(terms[1:], terms[0])]


def _transpose(cotangents: Any, change: Any, factor: Array) -> list[Any]:
    return [None if isinstance(cotangents[0], _jax.Zero) else _scale(cotangents[0], factor), None]


_scaled = _jax.primitive("jax_ext_scale", _run, lambda change, factor: [factor])
_jax.define_lowering(_scaled, _jax.lower_function(_run))
_jax.define_batching(_scaled, _batch)
_jax.define_jvp(_scaled, _jvp)
_jax.define_transpose(_scaled, _transpose)
