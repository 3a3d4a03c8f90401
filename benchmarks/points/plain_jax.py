"""The best plain-JAX forms that we found. All subtract first, since |a|^2 - 2ab + |b|^2 cancels."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def _distances(query, columns):
    if len(query) > 3:
        return ((query.reshape(-1, *[1] * (columns.ndim - 1)) - columns) ** 2).sum(0)
    return sum((x - column) ** 2 for x, column in zip(query, columns, strict=True))


def _least(distances, k):
    if k == 1:
        return distances.argmin(keepdims=True), distances.min(keepdims=True)
    negated, indices = lax.top_k(-distances, k)
    return indices, -negated


def _tiles(points, size):
    padded = jnp.pad(points, ((0, -len(points) % size), (0, 0)), constant_values=np.inf)
    return padded.T.reshape(points.shape[1], -1, size)


def _chunked(one, queries, chunk):
    if len(queries) <= chunk:
        return jax.vmap(one)(queries)
    padded = jnp.pad(queries, ((0, -len(queries) % chunk), (0, 0)))
    found = lax.map(jax.vmap(one), padded.reshape(-1, chunk, queries.shape[1]))
    return jax.tree.map(lambda x: lax.collapse(x, 0, 2)[: len(queries)], found)


def knn_brute(queries, points, k):
    """What most users write: every distance, then top_k."""
    return _chunked(lambda query: _least(_distances(query, points.T), k), queries, 4096)


def knn_two_level(queries, points, k, size=128):
    """The k nearest lie in the k tiles of least minimum. That pass fuses, and stores no matrix."""
    tiles = _tiles(points, size)

    def one(query):
        first = _distances(query, tiles)
        chosen, _ = _least(first.min(1), min(k, tiles.shape[1]))
        # Wide features cost more to gather again than their distances do to store.
        again = first[chosen] if len(query) > 3 else _distances(query, [x[chosen] for x in tiles])
        at, distances = _least(again.ravel(), k)
        return chosen[at // size] * size + at % size, distances

    return _chunked(one, queries, 8192)


def knn_small_tiles(queries, points, k):
    """For small clouds. It avoids XLA's top_k kernel, which is slow on many rows of 1,024."""
    return knn_two_level(queries, points, k, size=8)


def chamfer(a, b, knn=knn_two_level):
    """Only the matched pairs are differentiated."""

    def one_way(x, y):
        nearest = knn(*lax.stop_gradient((x, y)), 1)[0][:, 0]
        return ((x - y[nearest]) ** 2).sum(1).mean()

    return one_way(a, b) + one_way(b, a)


def ball_query(queries, points, radius, k):
    """With no sort: slot n finds the n-th set bit among the hits, which are packed into words."""
    tiles, bits, slots = _tiles(points, 32), jnp.arange(32, dtype=np.uint32), jnp.arange(k)
    ones = lambda words: lax.population_count(words).astype(np.int32)

    def one(query):
        words = ((_distances(query, tiles) < radius**2).astype(np.uint32) << bits).sum(1)
        totals = ones(words).cumsum()
        word = (totals <= slots[:, None]).sum(1)
        rank = slots - totals[word] + ones(words[word])
        bit = (ones(words[word][:, None] << (31 - bits)) <= rank[:, None]).sum(1)
        return jnp.where(slots < totals[-1], 32 * word + bit, -1)

    return _chunked(one, queries, 8192)


def farthest_points(points, n):
    """It may pick equal points twice, which costs less."""

    def step(state, _):
        nearest, pick = state
        nearest = jnp.minimum(nearest, _distances(points.T[:, pick], points.T))
        return (nearest, nearest.argmax()), pick

    return lax.scan(step, (jnp.full(len(points), np.inf), jnp.int32(0)), length=n, unroll=16)[1]


def hilbert_order(cells):
    """Skilling's transform for three axes of 16 bits, then two sorts that XLA can hand to CUB."""
    x = list(cells.astype(np.uint32).T)
    for bit in range(15, 0, -1):
        below = np.uint32(2**bit - 1)
        for axis in range(3):
            reflect = (x[axis] >> bit & 1) == 1
            swap = jnp.where(reflect, 0, (x[0] ^ x[axis]) & below)
            x[axis] ^= swap
            x[0] ^= jnp.where(reflect, below, swap)
    x = [x[0], x[0] ^ x[1], x[0] ^ x[1] ^ x[2]]
    flip = x[2] >> 1
    for shift in (1, 2, 4, 8):
        flip ^= flip >> shift

    def spread(byte):
        for shift, mask in ((8, 0x00F00F), (4, 0x0C30C3), (2, 0x249249)):
            byte = (byte | byte << shift) & mask
        return byte

    word = lambda at: sum(spread((v ^ flip) >> at & 255) << 2 - axis for axis, v in enumerate(x))
    order = jnp.argsort(word(0))
    return lax.sort_key_val(word(8)[order], order)[1]
