"""knn and ball_query in jnp, a chunk of queries at a time so that memory stays bounded.

Both want the least keys (score, index). For knn the score is the distance, and for ball_query it
is 0 inside the ball. It is inf for a point that is not a neighbour.

Small searches try every point. A large one cuts the points into tiles and the queries into groups.
Each group picks candidates from all the tiles, and each of its queries reads the candidates that
could hold a lesser key than it has. Both take the most promising first, until none is left.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ext.points._clouds import ids_with_padding, squared_length
from jax_ext.points._tiles import Boxes, Tiles, cut

_FEW_PAIRS = 2**24  # up to which knn tries every point; ball_query's pairs cost a quarter as much
_TILE = 32  # points
_GROUP = 256  # queries
_CANDIDATES = 64  # tiles that a group picks in each of its rounds
_PROBES = 4  # candidates that a query reads in each of its own

Keys = tuple[Array, Array]


class _Query(NamedTuple):
    """One query, or several along a leading axis."""

    position: Array
    id: Array
    excluded: Array | None
    limit: Array | None

    def score(self, distances: Array) -> Array:
        if self.limit is None:
            return distances
        return jnp.where(distances < self.limit, jnp.zeros_like(distances), np.inf)

    def scores(self, points: Tiles) -> Array:
        """Of points in any layout."""
        if len(self.position) <= 3:
            pairs = zip(self.position, points.coordinates, strict=True)
            distances = squared_length(a - b for a, b in pairs)
        else:
            distances = ((self.position[:, None] - points.coordinates) ** 2).sum(0)
            distances = jnp.minimum(distances, jnp.finfo(distances.dtype).max)
        allowed = (points.ids == self.id) & (self.id >= 0)
        if self.excluded is not None:
            allowed &= points.indices != self.excluded
        return jnp.where(allowed, self.score(distances), np.inf)

    def bounds(self, own: Boxes, boxes: Boxes) -> Array:
        """The least score that a query in the one box `own` could find in each of `boxes`."""
        sides = zip(own.low, own.high, boxes.low, boxes.high, strict=True)
        gaps = (jnp.maximum(jnp.maximum(c - b, a - d), 0) for a, b, c, d in sides)
        least = jnp.maximum(own.least_id, jnp.maximum(boxes.least_id, 0))
        shares_id = least <= jnp.minimum(own.greatest_id, boxes.greatest_id)
        return jnp.where(shares_id, self.score(squared_length(gaps)), np.inf)

    def most_promising(self, bounds: Array, boxes: Boxes, count: int) -> tuple[Array, Array]:
        """The tiles to read next, and whether each is worth reading."""
        if self.limit is not None:
            bounds = jnp.where(bounds == 0, _as_float(boxes.least_index), np.inf)
        promise, chosen = _least(bounds, min(count, len(bounds)))
        return chosen, promise < np.inf


def search(
    queries: Array,
    points: Array,
    k: int,
    query_batch: Array | None = None,
    batch: Array | None = None,
    excluded: Array | None = None,
    limits: Array | None = None,
) -> dict[str, Array]:
    """`excluded` is an index that each query skips, and `limits` are the balls' squared radii."""
    queries, points, limits = lax.stop_gradient((queries, points, limits))
    (count, width), found = points.shape, min(k, len(points))
    rows = _Query(queries, ids_with_padding(queries, query_batch), excluded, limits)
    ids = ids_with_padding(points, batch)
    if found == 0:
        scores, indices = (jnp.zeros((*rows.id.shape, 0), t) for t in (points.dtype, np.int32))
    elif width > 3 or not _tiles_pay(queries.shape[0], count, found, limits is not None):
        whole = Tiles(points.T, jnp.arange(count, dtype=np.int32), ids)
        one = _nearest_of_all if limits is None else _first_of_all
        cost = count * max(width if width > 3 else 1, found // 32)
        scores, indices = _in_chunks(lambda query: one(query, whole, found), rows, cost)
    else:
        scores, indices = _through_tiles(rows, points, ids, found)
    pad = lambda x, value: jnp.pad(x, ((0, 0), (0, k - x.shape[1])), constant_values=value)
    indices = jnp.where(scores < np.inf, indices, -1)
    return {"indices": pad(indices, -1), "distances": pad(scores, np.inf)}


def _tiles_pay(queries: int, points: int, k: int, is_ball: bool) -> bool:
    if jax.export.is_symbolic_dim(queries):  # as under an exported vmap; a tree needs its size
        return False
    many = queries * points > _FEW_PAIRS * (4 if is_ball else 1)
    return many and queries > _GROUP and points > max(1024, 16 * k)


def _in_chunks(one: Callable[[_Query], Keys], rows: _Query, cost: int) -> Keys:
    """`one` for each query or group, given how many elements it works on."""
    # A chunk takes as many rounds as its hardest query, but an accelerator needs many at once.
    elements = 2**20 if jax.default_backend() == "cpu" else 2**24
    count, size = rows.id.shape[0], max(1, elements // cost)
    if not jax.export.is_symbolic_dim(count):
        if count <= size:
            return jax.vmap(one)(rows)
        size = -(-count // -(-count // size))  # so that the last chunk is nearly full too
    starts = jnp.arange((count + size - 1) // size, dtype=np.int32) * size

    def chunk(start: Array) -> Keys:
        places = start + jnp.arange(size, dtype=np.int32)
        return jax.vmap(one)(jax.tree.map(lambda x: x.at[places].get(mode="clip"), rows))

    wanted = jnp.arange(count, dtype=np.int32)  # JAX cannot tell that a symbolic slice would fit
    return jax.tree.map(lambda x: lax.collapse(x, 0, 2)[wanted], lax.map(chunk, starts))


def _least(scores: Array, k: int) -> Keys:
    """The least k scores in order, and their places. Ties go to the first."""
    places = jnp.arange(len(scores), dtype=np.int32)
    if k == 1:
        least = scores.min(keepdims=True)
        return least, jnp.where(scores == least, places, len(scores) - 1).min(keepdims=True)
    if k == len(scores) or scores.dtype != np.float32:
        # XLA sorts these in any case, and for `approx_max_k` jax 0.10 would not do so stably.
        scores, places = lax.sort((scores, places), num_keys=1)
        return scores[:k], places[:k]
    # This compiles to the exact kernel of `top_k`, for which XLA would gather a sharded batch.
    negated, places = lax.approx_max_k(-scores, k, recall_target=1.0)
    return -negated, places


def _nearest_of_all(query: _Query, points: Tiles, k: int) -> Keys:
    return _least(query.scores(points), k)


def _first_of_all(query: _Query, points: Tiles, k: int) -> Keys:
    """With no sort: the hits are packed into words, and slot n finds the n-th bit that is set."""
    scores, bits = query.scores(points), jnp.arange(32, dtype=np.uint32)
    hits = jnp.pad(scores == 0, (0, -len(scores) % 32)).reshape(-1, 32)
    words = (hits.astype(np.uint32) << bits).sum(1, dtype=np.uint32)
    count = lambda x: lax.population_count(x).astype(np.int32)
    ends, slots = count(words).cumsum(dtype=np.int32), jnp.arange(k, dtype=np.int32)
    at = (ends <= slots[:, None]).sum(1, dtype=np.int32)
    rank = slots - ends[at] + count(words[at])
    bit = (count(words[at][:, None] << (31 - bits)) <= rank[:, None]).sum(1, dtype=np.int32)
    return jnp.where(slots < ends[-1], jnp.zeros(k, scores.dtype), np.inf), at * 32 + bit


def _as_float(indices: Array) -> Array:
    """Normal floats in the same order, since XLA's fast `top_k` takes only float32."""
    return lax.bitcast_convert_type(jnp.minimum(indices, 0x7E000000) + 0x00800000, np.float32)


def _least_keys(scores: Array, indices: Array, k: int) -> Keys:
    """In no order: those below the k-th score, and those of least index among its equals."""
    last = _least(scores, k)[0].max()
    ties = jnp.where(scores == last, _as_float(indices), np.inf)
    _, places = _least(jnp.where(scores < last, -1, ties), k)
    return scores[places], indices[places]


def _through_tiles(rows: _Query, points: Array, ids: Array, k: int) -> Keys:
    tiles, groups = cut(points, ids, max(_TILE, k)), cut(rows.position, rows.id, _GROUP)
    queries = jax.tree.map(lambda x: x.at[groups.indices].get(mode="clip"), rows)
    one = functools.partial(_search_group, tiles, tiles.boxes(), k)
    fields = len(tiles.coordinates) + 1  # of each point that a query reads
    cost = len(tiles.ids) + groups.ids.shape[1] * _PROBES * tiles.ids.shape[1] * fields
    found = _in_chunks(one, queries._replace(id=groups.ids), cost)

    def in_rows(x: Array, missing: Any) -> Array:
        return jnp.full_like(x, missing, shape=(len(rows.id), k)).at[groups.indices].set(x)

    return in_rows(found[0], np.inf), in_rows(found[1], -1)


def _search_group(tiles: Tiles, boxes: Boxes, k: int, group: _Query) -> Keys:
    """Queries that lie close together share the work of picking candidates from all the tiles."""
    own = Tiles(group.position.T, group.id, group.id).boxes()
    widest = group._replace(limit=None if group.limit is None else group.limit.max())
    bounds = widest.bounds(own, boxes)

    def search_candidates(state: Any) -> Any:
        bounds, keys = state
        chosen, wanted = group.most_promising(bounds, boxes, _CANDIDATES)
        candidates = jax.tree.map(lambda x: x[..., chosen], boxes)
        candidates = candidates._replace(greatest_id=jnp.where(wanted, candidates.greatest_id, -1))
        keys = jax.vmap(functools.partial(_search_tiles, tiles, chosen, candidates))(group, keys)
        scores = jnp.where(group.id[:, None] >= 0, keys[0], -1)
        return _pruned(bounds.at[chosen].set(np.inf), boxes, (scores, keys[1])), keys

    nothing = jnp.full_like(bounds, np.inf, shape=(len(group.id), k))
    keys = _until_none_is_left(
        search_candidates, bounds, (nothing, jnp.zeros_like(nothing, np.int32))
    )
    scores, indices = lax.sort(keys, num_keys=2)
    return scores, indices


def _search_tiles(tiles: Tiles, candidates: Array, boxes: Boxes, query: _Query, keys: Keys) -> Keys:
    """Improves one query's keys with the points of the tiles numbered `candidates`."""

    def read_tiles(state: Any) -> Any:
        bounds, (scores, indices) = state
        chosen, wanted = query.most_promising(bounds, boxes, _PROBES)
        at = candidates[chosen]
        ids = jnp.where(wanted[:, None], tiles.ids[at], -1)
        read = Tiles(tiles.coordinates[:, at], tiles.indices[at], ids)
        keys = _least_keys(
            jnp.concatenate([scores, query.scores(read).ravel()]),
            jnp.concatenate([indices, read.indices.ravel()]),
            len(scores),
        )
        return _pruned(bounds.at[chosen].set(np.inf), boxes, keys), keys

    own = Boxes(query.position, query.position, query.id, query.id, query.id)
    return _until_none_is_left(read_tiles, _pruned(query.bounds(own, boxes), boxes, keys), keys)


def _pruned(bounds: Array, boxes: Boxes, keys: Keys) -> Array:
    """The bounds, with inf for the tiles that cannot hold a key below the greatest of `keys`."""
    worst = keys[0].max()
    last = jnp.where(keys[0] == worst, keys[1], -1).max()
    matters = (bounds < worst) | ((bounds == worst) & (boxes.least_index < last))
    return jnp.where(matters, bounds, np.inf)


def _until_none_is_left(step: Callable[[Any], Any], bounds: Array, keys: Keys) -> Keys:
    """`step` sets the bound of a tile to inf once it has been read, or cannot matter."""
    return lax.while_loop(lambda state: state[0].min() < np.inf, step, (bounds, keys))[1]
