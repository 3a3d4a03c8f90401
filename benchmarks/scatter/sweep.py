"""The sweep's cases for the segment reductions, gather and the spreads."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp

from benchmarks.sweep_cases import (
    MOST_BYTES,
    ORDERS,
    Case,
    Contest,
    any_table,
    between,
    in_float32,
    indices,
    noise,
    pick,
)
from jax_ext import scatter


class Plain:
    """The reductions with `jax.ops`, which is told when the ids are sorted."""

    def __init__(self, size, is_sorted):
        ops = jax.ops.segment_sum, jax.ops.segment_max, jax.ops.segment_min, jax.ops.segment_prod
        self.sum, self.max, self.min, self.scatter_prod = (
            partial(op, num_segments=size, indices_are_sorted=is_sorted) for op in ops
        )

    def _counts(self, ids):
        return jnp.maximum(self.sum(jnp.ones_like(ids), ids), 1)[:, None]

    def _shifted(self, x, ids):
        top = self.max(jax.lax.stop_gradient(x), ids)
        return top, x - top[ids]

    def mean(self, x, ids):
        return self.sum(x, ids) / self._counts(ids)

    def std(self, x, ids):
        variance = self.mean((x - jax.lax.stop_gradient(self.mean(x, ids))[ids]) ** 2, ids)
        return jnp.where(variance > 0, jnp.sqrt(jnp.where(variance > 0, variance, 1)), 0)

    def prod(self, x, ids):
        """JAX cannot differentiate its own. This derivative is wrong at zeros, which costs less."""
        product = jax.custom_jvp(lambda x, ids: self.scatter_prod(x, ids))
        product.defjvps(lambda change, y, x, ids: y * self.sum(change / x, ids), None)
        return product(x, ids)

    def argmax(self, x, ids):
        rows = jnp.where(x == self.max(x, ids)[ids], jnp.arange(len(x))[:, None], len(x))
        first = self.min(rows, ids)
        return jnp.where(first < len(x), first, -1)

    def logsumexp(self, x, ids):
        top, shifted = self._shifted(x, ids)
        return top + jnp.log(self.sum(jnp.exp(shifted), ids))

    def softmax(self, x, ids):
        terms = jnp.exp(self._shifted(x, ids)[1])
        return terms / self.sum(terms, ids)[ids]

    def log_softmax(self, x, ids):
        shifted = self._shifted(x, ids)[1]
        return shifted - jnp.log(self.sum(jnp.exp(shifted), ids))[ids]

    def max_both_ways(self, x, ids):
        """Every row of a tie gets the whole gradient, which costs less."""
        top = in_float32(self.max)(x, ids)
        return top, (jnp.where(x == top[ids], jax.lax.optimization_barrier(top)[ids], 0),)

    def softmax_both_ways(self, x, ids):
        y = jax.lax.optimization_barrier(self.softmax(x, ids))
        return y, (y * (y - self.sum(y * y, ids)[ids]),)


def segment(op, rows, width, size, order, dtype):
    name, forms = op.removeprefix("segment_"), Plain(size, order == "sorted")
    span = dict(low=0.99, high=1.01) if name == "prod" else dict(low=-4, high=4)
    by_hand = dict(max=[forms.max_both_ways], softmax=[in_float32(forms.softmax_both_ways)])
    return Contest(
        partial(getattr(scatter, op), num_segments=size, indices_are_sorted=order == "sorted"),
        [in_float32(getattr(forms, name))],
        lambda: (noise(0, rows, width, dtype=dtype, **span), indices(order, rows, size)),
        by_hand=by_hand.get(name, []),
    )


def gather(rows, width, size, order, dtype):
    read = lambda x, ids: x.at[ids].get(
        mode="promise_in_bounds", indices_are_sorted=order == "sorted"
    )
    inputs = lambda: (noise(0, size, width, dtype=dtype), indices(order, rows, size))
    return Contest(scatter.gather, [in_float32(read)], inputs)


def _spread_inputs(rows, width, size, dtype, ids):
    return lambda: (noise(0, size, width, dtype=dtype), noise(1, rows, width, dtype=dtype), ids())


def spread_add(rows, width, size, order, dtype):
    add = lambda table, x, ids: table.at[ids].add(x, indices_are_sorted=order == "sorted")
    inputs = _spread_inputs(rows, width, size, dtype, partial(indices, order, rows, size))
    return Contest(scatter.spread_add, [in_float32(add)], inputs, differentiated=2)


def spread(rows, width, size, order, dtype):
    """With repeated indices, of which the last must win. `.at[].set` alone lets any win."""

    def last_wins(table, x, ids):
        last = jax.ops.segment_max(jnp.arange(rows), ids, size)
        return table.at[jnp.where(last[ids] == jnp.arange(rows), ids, size + jnp.arange(rows))].set(
            x, mode="drop", unique_indices=True
        )

    inputs = _spread_inputs(rows, width, size, dtype, partial(indices, order, rows, size))
    return Contest(scatter.spread, [last_wins], inputs, differentiated=2)


def spread_unique(rows, width, dtype):
    """Into a table of up to twice the rows. Both are told that no index repeats."""
    size = 1 << (rows - 1).bit_length()
    ids = lambda: jnp.arange(rows) * 1_234_567_891 & size - 1
    plain = lambda table, x, ids: table.at[ids].set(
        x, mode="promise_in_bounds", unique_indices=True
    )
    inputs = _spread_inputs(rows, width, size, dtype, ids)
    return Contest(partial(scatter.spread, unique_indices=True), [plain], inputs, differentiated=2)


REDUCTIONS = ("sum", "mean", "max", "argmax", "logsumexp", "softmax", "log_softmax", "prod", "std")
SMALL = dict(rows=200, size=90, width=5)


def _known(op, rows, width, size, order="uniform", dtype="float32", grad=False):
    sizes = dict(rows=rows, width=width, size=size, order=order, dtype=dtype, grad=grad)
    copies = dict(gather=gather, spread=spread)
    return Case(copies[op], **sizes) if op in copies else Case(segment, op=f"segment_{op}", **sizes)


KNOWN = [
    *(_known(op, 10**7, 1, 10**6) for op in ("softmax", "argmax", "prod", "std", "spread")),
    *(_known(op, 10**7, 1, 10**6, grad=True) for op in ("max", "log_softmax")),
    *(_known(op, 10**6, 128, 50_000, grad=True) for op in ("max", "prod", "std", "log_softmax")),
    *(_known("logsumexp", 4 * 10**6, width, 10**5, "sorted") for width in (1, 16)),
    *(_known(op, 10**6, 127, 50_000, dtype="bfloat16") for op in ("sum", "gather", "softmax")),
    *(_known(op, 5000, 4, 500, grad=True) for op in ("softmax", "max")),
    _known("softmax", 2 * 10**6, 8, 10**5, "skewed", "bfloat16", True),
    _known("max", 10**7, 16, 10**4),
]

# The extremes of both sizes, which `draw` seldom reaches. They come after the random rounds.
LAST = [
    _known(op, rows, width, size)
    for width, *counts in itertools.product(
        (1, 3, 16, 80, 1024), (10**3, 10**5, 10**7), (10, 10**4, 10**7)
    )
    for rows, size in [[n if 4 * n * width <= MOST_BYTES else 10**6 for n in counts]]
    for op in ("sum", "max", "gather")
]


def _sizes(rng):
    sizes = any_table(rng)
    most = min(2 * sizes["rows"], MOST_BYTES // 4 // (sizes["width"] + 15))
    return sizes | dict(size=between(rng, max(10, most / 10**4), most), order=pick(rng, ORDERS))


def draw(rng):
    for name in REDUCTIONS:
        sizes = _sizes(rng) | (dict(grad=False) if name == "argmax" else {})
        yield Case(segment, op=f"segment_{name}", **sizes)
    for build in (gather, spread, spread_add):
        yield Case(build, **_sizes(rng))
    sizes = any_table(rng)
    yield Case(spread_unique, **sizes | dict(rows=sizes["rows"] // 2))
