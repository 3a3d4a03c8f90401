"""Gather, spread and segment reductions that stay fast and right on any pattern of indices."""

from jax_ext.scatter._deviation import segment_std
from jax_ext.scatter._extremum import segment_argmax, segment_argmin, segment_max, segment_min
from jax_ext.scatter._plan import Plan, plan
from jax_ext.scatter._product import segment_prod
from jax_ext.scatter._softmax import segment_log_softmax, segment_logsumexp, segment_softmax
from jax_ext.scatter._spread import spread, spread_add
from jax_ext.scatter._sum import gather, segment_mean, segment_sum

__all__ = [
    "Plan",
    "gather",
    "plan",
    "segment_argmax",
    "segment_argmin",
    "segment_log_softmax",
    "segment_logsumexp",
    "segment_max",
    "segment_mean",
    "segment_min",
    "segment_prod",
    "segment_softmax",
    "segment_std",
    "segment_sum",
    "spread",
    "spread_add",
]
