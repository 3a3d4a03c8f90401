"""Kernels against the reference, on random shapes, dtypes and options."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_ext import scatter
from tests.scatter.patterns import PATTERNS, draw_ids
from tests.support import FLOATS, TOLERANCE, assert_paths_agree, precision_of

pytestmark = pytest.mark.gpu


class Case:
    def __init__(self, seed):
        self.rng = rng = np.random.default_rng(seed)
        self.dtype = str(rng.choice(FLOATS))
        self.rows, self.size = (int(2 ** rng.uniform(0, 12)) for _ in range(2))
        self.before = tuple(rng.integers(1, 4, rng.integers(2)))
        self.after = [(), (3,), (4,), (2, 8), (33,), (80,), (264,)][rng.integers(7)]
        self.planned, self.hinted, deterministic = (rng.random(3) < 0.3).tolist()
        self.options = dict(axis=len(self.before), deterministic=deterministic)

    def floats(self, length):
        shape = (*self.before, length, *self.after)
        return self.rng.normal(size=shape).astype(jnp.dtype(self.dtype))

    def ids(self, size):
        return draw_ids(self.rng, self.rng.choice(PATTERNS), self.rows, size)

    def check(self, op, floats, other_ids=lambda: ()):
        """`op(*floats, ids, *other_ids)` and its gradients."""

        def run(arrays, ids, others, implementation):
            if self.planned:
                ids = scatter.plan(ids, self.size, implementation=implementation)
            call = lambda *x: op(*x, ids, *others, **self.options, implementation=implementation)
            result, pull = jax.vjp(call, *arrays)
            if not jnp.issubdtype(result.dtype, jnp.floating):
                return result
            return result, pull(
                jnp.cos(jnp.arange(result.size)).reshape(result.shape).astype(result.dtype)
            )

        draw = lambda: ([self.floats(n) for n in floats], self.ids(self.size), other_ids())
        with precision_of(self.dtype):
            assert_paths_agree(run, draw, 4 * TOLERANCE[self.dtype], floor=10)


@pytest.mark.parametrize(
    "names",
    [
        ("sum", "mean"),
        ("max", "min", "argmax", "argmin"),
        ("logsumexp", "softmax", "log_softmax"),
        ("std",),
    ],
    ids=lambda n: n[0],
)
def test_segments(seed, names):
    case = Case([seed, len(names[0]), len(names)])
    op = getattr(scatter, f"segment_{case.rng.choice(names)}")
    case.check(lambda x, ids, **options: op(x, ids, case.size, case.hinted, **options), [case.rows])


def test_products(seed):
    """Factors near 1, so that no product leaves the range of float16, and some zeros."""
    case = Case([seed, 1])
    factors = lambda x: jnp.where(x > 2.5, 0, 1 + x / 64)
    prod = lambda x, ids, **options: scatter.segment_prod(factors(x), ids, case.size, **options)
    case.check(prod, [case.rows])


def test_gather(seed):
    case = Case([seed, 0])
    case.check(scatter.gather, [case.size])


@pytest.mark.parametrize("name", ["spread", "spread_add"])
def test_spread(seed, name):
    case = Case([seed, len(name)])
    case.options["run_length"] = run_length = int(case.rng.integers(1, 4))
    length, indexed = case.rows * run_length, case.rng.random() < 0.5
    origins = lambda: (case.ids(length),) if indexed else ()
    case.check(getattr(scatter, name), [case.size, length], origins)
