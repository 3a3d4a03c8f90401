"""What a family's sweep.py is made of: cases, seeded sizes, and inputs that are made on the device.

Each benchmarks/<family>/sweep.py has:

  KNOWN      the cases that are likeliest to be slow, which run first.
  draw(rng)  a case of each op, of random sizes. Each round of the sweep calls it again.
  LAST       optional: fixed cases that run after the rounds, if there are any.
  SMALL      the upper bounds on sizes under `--small`, by name.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks.data import DATA
from benchmarks.timing import with_grad

MOST_BYTES = 2**32  # of one operand
DTYPES = ("float32", "bfloat16")
ORDERS = ("uniform", "sorted", "skewed")


@dataclasses.dataclass(frozen=True)
class Contest:
    """An op and its plain forms, which all take the arguments that `inputs(*given)` makes.

    Attributes:
      inputs: is jitted, so that large arrays never cross the bus.
      given: arrays that are not made in that way, such as a real scan.
      differentiated: how many of the first arguments get gradients, in a case with `grad=True`.
      by_hand: more plain forms for such a case. Each returns what `with_grad` would.
      autodiff: False where differentiating `plain` is far slower than `by_hand`, and is left out.
      view: puts what ours returns in the form that `plain_view` gives the others, for comparing.
      tolerance: of that comparison, relative and in norm, for small cases in float32.
    """

    ours: Callable
    plain: Sequence[Callable]
    inputs: Callable[..., tuple]
    given: tuple = ()
    differentiated: int = 1
    by_hand: Sequence[Callable] = ()
    autodiff: bool = True
    view: Callable = lambda result: result
    plain_view: Callable = lambda result: result
    tolerance: float = 1e-4


class Case:
    """A contest and its sizes. `build(**sizes)` gives the contest, whose name is the op's.

    Two sizes mean something to the sweep: `grad`, which `build` does not get, and `width`.
    """

    def __init__(self, build: Callable[..., Contest], **sizes: Any):
        self.build, self.sizes = build, sizes
        self.op = sizes.get("op", build.__name__)
        described = (f"{name}={value}" for name, value in sizes.items() if name != "op")
        self.name = " ".join([self.op, *(text.replace(" ", "") for text in described)])

    def replace(self, **changes: Any) -> "Case":
        return Case(self.build, **self.sizes | changes)

    def within(self, bounds: Mapping[str, int]) -> "Case":
        return self.replace(
            **{n: min(x, self.sizes[n]) for n, x in bounds.items() if n in self.sizes}
        )

    def rounder(self) -> "Case | None":
        """The same at the next width that is a multiple of 16, unless this one's is."""
        width = self.sizes.get("width", 0)
        return self.replace(width=width + -width % 16) if width % 16 else None

    def contest(self) -> Contest:
        """With the backward passes added, if the case has them."""
        found = self.build(**{name: x for name, x in self.sizes.items() if name != "grad"})
        if not self.sizes.get("grad"):
            return found
        ours, *plain = (with_grad(fn, found.differentiated) for fn in (found.ours, *found.plain))
        return dataclasses.replace(
            found, ours=ours, plain=[*plain * found.autodiff, *found.by_hand]
        )


class NoData(Exception):
    """The case is skipped."""


def data(name: str) -> Path:
    if not (DATA / name).exists():
        raise NoData(f"no {name} in JAX_EXT_DATA")
    return DATA / name


def pick(rng: np.random.Generator, options: Sequence[Any]) -> Any:
    return options[rng.integers(len(options))]


def between(rng: np.random.Generator, low: float, high: float) -> int:
    """An integer that is as likely in one decade as in another."""
    return round(math.exp(rng.uniform(math.log(low), math.log(max(low, high)))))


def any_width(rng: np.random.Generator, most: int = 1024) -> int:
    """Half are powers of two, and the rest anything."""
    width = between(rng, 1, most)
    return pick(rng, [width, 1 << width.bit_length() - 1])


def any_precision(rng: np.random.Generator) -> dict[str, Any]:
    return dict(dtype=pick(rng, DTYPES), grad=pick(rng, [False, True]))


def any_table(rng: np.random.Generator, widest: int = 1024) -> dict[str, Any]:
    """`rows`, `width`, `dtype` and `grad`, for up to 4 GiB even at the rounder width."""
    width, precision = any_width(rng, widest), any_precision(rng)
    row_bytes = (width + -width % 16) * jnp.dtype(precision["dtype"]).itemsize
    return dict(rows=between(rng, 1e3, min(1e7, MOST_BYTES // row_bytes)), width=width, **precision)


def bits(seed: int, *shape: int) -> Array:
    """Scrambled uint32s. A hash of the position compiles far sooner than `jax.random` does."""
    x = jax.lax.iota(jnp.uint32, math.prod(shape)) + np.uint32((seed + 1) * 0x9E3779B9 % 2**32)
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):  # MurmurHash3's finaliser
        x = (x ^ x >> shift) * np.uint32(factor)
    return (x ^ x >> 16).reshape(shape)


def noise(seed: int, *shape: int, dtype: Any = "float32", low: float = 0, high: float = 1) -> Array:
    return (low + (bits(seed, *shape) >> 8) * ((high - low) / 2**24)).astype(dtype)


def indices(order: str, rows: int, size: int) -> Array:
    """Skewed ones follow Zipf's law, with the hot ones scattered."""
    if order == "uniform":
        return (bits(100, rows) % size).astype(jnp.int32)
    if order == "skewed":
        rank = (float(size) ** noise(100, rows)).astype(jnp.uint32)
        return (rank * np.uint32(2654435761) % size).astype(jnp.int32)
    places = (jnp.arange(rows) + noise(100, rows)) * (size / rows)
    return jnp.minimum(places.astype(jnp.int32), size - 1)


def in_float32(fn: Callable) -> Callable:
    """Half-precision arguments are widened and the results rounded, as sums need to be right."""

    def widened(*args: Any) -> Any:
        half = lambda x: x.dtype in (jnp.bfloat16, jnp.float16)
        results = fn(*jax.tree.map(lambda x: x.astype(jnp.float32) if half(x) else x, args))
        narrow = lambda y: y.astype(args[0].dtype) if y.dtype == jnp.float32 else y
        return jax.tree.map(narrow, results)

    return widened
