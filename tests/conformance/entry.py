"""An op joins the conformance suite with one `Entry` in `ENTRIES` of tests/<family>/entries.py."""

import dataclasses
import functools
import importlib
import os
from collections.abc import Callable, Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support import FLOATS, TOLERANCE

BATCH = 4


@dataclasses.dataclass(frozen=True, eq=False)
class Entry:
    """One op with one choice of options.

    Attributes:
      inputs: `rng -> {name: NumPy array}`, small and of the same shapes for any rng. Floats are
        float64; the suite rounds them to each dtype.
      call: `(**inputs, implementation) -> pytree of arrays`, with the default `on_overflow`.
      oracle: `(**inputs) -> the same leaves`, in obvious float64 NumPy. Gradients are checked
        against its finite differences, so inputs must keep clear of kinks and ties.
      kernels: the custom calls, less `jax_ext_`, that the value and gradient must lower to.
      wrt: the inputs that have gradients.
      shared: the inputs left unmapped by a partial vmap, and replicated over devices.
      parameters: shared inputs, such as a table, whose gradient a vmap must not build many times.
      loses: matches the warning about data that the op drops from these inputs, if it does.
      empty: each maps the inputs to replacements, of which some have no elements.
      padding: maps the inputs to `{name: mask}`, true where a value must not matter.
      errors: `(inputs -> replacements, exception, pattern)`.
      geometry: float inputs that stay float32 when the rest are half precision.
      slack: multiplies the tolerance.
      arithmetic: the dtype that the op computes in, where its inputs' is wider.
      loops: whether the op is a loop round its kernels.
    """

    name: str
    inputs: Callable
    call: Callable
    oracle: Callable
    kernels: Sequence[str]
    wrt: Sequence[str] = ()
    shared: Sequence[str] = ()
    parameters: Sequence[str] = ()
    loses: str | None = None
    empty: Sequence[Callable] = ()
    padding: Callable | None = None
    errors: Sequence[tuple] = ()
    dtypes: Sequence[str] = FLOATS
    geometry: Sequence[str] = ()
    slack: float = 1.0
    arithmetic: str = "float64"
    loops: bool = False

    def draw(self, seed=0, dtype="float32"):
        return self.cast(self.inputs(np.random.default_rng(seed)), dtype)

    def cast(self, inputs, dtype):
        def one(name, x):
            x, half = np.asarray(x), dtype in ("float16", "bfloat16")
            if not jnp.issubdtype(x.dtype, jnp.floating):
                return x
            return x.astype(jnp.dtype("float32" if half and name in self.geometry else dtype))

        return {name: one(name, x) for name, x in inputs.items()}

    def draw_batch(self):
        """Sets of inputs that agree on the shared ones, the same stacked, and their vmap axes."""
        first = self.draw()
        common = {name: first[name] for name in self.shared}
        examples = [self.draw(seed) | common for seed in range(BATCH)]
        return examples, stack(examples) | common, {n: None if n in common else 0 for n in first}

    def expected(self, inputs):
        with np.errstate(all="ignore"):
            return [
                np.asarray(y) for y in jax.tree.leaves(self.oracle(**self.cast(inputs, "float64")))
            ]

    def function(self, implementation):
        """`inputs -> list of results`."""
        return lambda inputs: jax.tree.leaves(self.call(**inputs, implementation=implementation))

    def with_gradients(self, fn):
        """`inputs -> (results of fn, {name: gradient of their score})`."""

        def both(inputs):
            def scored(moving):
                results = fn(inputs | moving)
                return score(results, jnp), results

            gradients, results = jax.grad(scored, has_aux=True)({n: inputs[n] for n in self.wrt})
            return results, gradients

        return both if self.wrt else lambda inputs: (fn(inputs), {})

    def tolerance(self, dtype="float32"):
        return max(TOLERANCE[dtype], TOLERANCE[self.arithmetic]) * self.slack


def stack(trees):
    return jax.tree.map(lambda *xs: np.stack(xs), *trees)


def score(results, xp=np):
    """A weighted sum of the finite float results. Every dtype holds the weights exactly."""
    total = 0.0
    for k, y in enumerate(results):
        if jnp.issubdtype(y.dtype, jnp.floating):
            weights = np.random.default_rng(k).integers(1, 9, y.shape) / 4 - 0.625
            y = y.astype(xp.promote_types(y.dtype, "float32"))
            total += (xp.where(xp.isinf(y), 0, y) * weights.astype(y.dtype)).sum()
    return total


@functools.cache
def one_by_one(entry):
    """Results and gradients of `entry.draw_batch()`, with no vmap."""
    fn, examples = entry.function(None), entry.draw_batch()[0]
    results = stack([entry.expected(inputs) for inputs in examples])
    if not entry.wrt:
        return results, {}

    @jax.jit
    def pull(inputs, cotangents):
        floats = lambda moving: [y for y in fn(inputs | moving) if y.dtype == np.float32]
        return jax.vjp(floats, {name: inputs[name] for name in entry.wrt})[1](cotangents)[0]

    weights = jax.grad(lambda ys: score(ys, jnp), allow_int=True)(results)
    weights = [np.asarray(w) for w in weights if w.dtype == np.float32]
    each = stack([pull(inputs, [w[k] for w in weights]) for k, inputs in enumerate(examples)])
    return results, {name: g.sum(0) if name in entry.shared else g for name, g in each.items()}


def all_entries():
    files = sorted(Path(__file__).parents[1].glob("*/entries.py"))
    only = os.environ.get("JAX_EXT_TEST_FAMILIES")
    families = [f.parent.name for f in files if not only or f.parent.name in only.split(",")]
    return [(f, e) for f in families for e in importlib.import_module(f"tests.{f}.entries").ENTRIES]


def entries(where=lambda entry: True):
    """Parametrizes `entry`, with ids such as rays.render."""
    chosen = [pytest.param(e, id=f"{family}.{e.name}") for family, e in all_entries() if where(e)]
    return pytest.mark.parametrize("entry", chosen)
