"""What the two ops of a proposal network share: weights over intervals along dense rays."""

import jax.numpy as jnp
from jax import Array

from jax_ext._core import checks


def check_histogram(op: str, prefix: str, edges: Array, weights: Array) -> None:
    checks.shape(op, f"{prefix}weights", weights, [..., "S"])
    wanted = (*weights.shape[:-1], weights.shape[-1] + 1)
    checks.shape(op, f"{prefix}edges", edges, wanted, f"for {prefix}weights {weights.shape}")


def count_up_to(ascending: Array, values: Array) -> Array:
    """For each of `values`, how many of `ascending` are no greater: a binary search."""
    return jnp.searchsorted(ascending, values, side="right", method="scan_unrolled")
