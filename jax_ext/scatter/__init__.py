"""Gather, spread and segment reductions whose speed depends little on the pattern of the indices.

The `segment_*` ops reduce the rows that share an id, and take the arguments of `jax.ops`. `gather`
reads slices by index, and `spread` and `spread_add` write them. An index that is negative or too
large is dropped, never wrapped. Wherever ids or indices go, a `Plan` may go instead, so that ids
that are used many times are sorted only once.

The annotations give the shapes for `axis=0` and ids with one axis. With another `axis`, the axes
before it are kept in the result. Ids with several axes stand for that many axes of the data, from
`axis` on.
"""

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
