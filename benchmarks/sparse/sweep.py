"""The sweep's cases for sparse maps, convolution and pooling, on real scans, fine and coarse."""

import functools
import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.sparse import plain_jax, workloads
from benchmarks.sweep_cases import (
    MOST_BYTES,
    Case,
    Contest,
    any_precision,
    any_width,
    between,
    data,
    in_float32,
    noise,
    pick,
)
from jax_ext import sparse

MOST_PRODUCTS = 2**42  # of a convolution as plain JAX does it, which takes tens of milliseconds


@functools.cache
def _scan(cloud, coarser, rows):
    """At most `rows` cells, each `coarser` times as wide, as in the deep layers of a U-Net."""
    data(workloads.CLOUDS[cloud][0])
    coords, _ = workloads.voxels(cloud, batch=1 if coarser > 1 else 4)
    if coarser > 1:
        coords = np.unique(coords // (1, coarser, coarser, coarser), axis=0).astype(np.int32)
    coords = coords[:rows] - coords[:rows].min(0)
    return coords, tuple((coords.max(0)[1:] + 1).tolist())


class Geometry:
    """A submanifold layer at stride 1, and else an ordinary one, as plain JAX would map it."""

    def __init__(self, shape, kernel, stride):
        self.shape, self.kernel, self.stride = shape, kernel, stride
        self.padding = (kernel - 1) // 2
        self.taps = np.int32([(0, *tap) for tap in np.ndindex(kernel, kernel, kernel)])
        self.taps -= np.int32([0, 1, 1, 1]) * self.padding
        self.steps = np.int32([1, stride, stride, stride])
        self.limits = [(n + 2 * self.padding - kernel) // stride + 1 for n in shape]

    def ours(self, coords, capacity):
        if self.stride == 1:
            return sparse.submanifold_map(coords, self.shape, self.kernel)
        options = dict(stride=self.stride, padding=self.padding, capacity=capacity)
        return sparse.conv_map(coords, self.shape, self.kernel, **options)

    def _keys(self, cells, xp=jnp):
        """The largest int32 for a cell that is outside the grid, or is padding."""
        b, z, y, x = xp.moveaxis(cells, -1, 0)
        inside = (cells >= 0).all(-1) & (cells[..., 1:] < np.int32(self.shape)).all(-1)
        keys = ((b * self.shape[0] + z) * self.shape[1] + y) * self.shape[2] + x
        return xp.where(inside, keys, 2**31 - 1)

    def reached(self, coords, xp=jnp):
        """The key of each output cell that each input feeds."""
        reach = -(-self.kernel // self.stride)
        backs = np.int32([(0, *back) for back in np.ndindex(reach, reach, reach)])
        shifted = coords[:, None] - self.taps[0]
        cells = shifted // self.steps - backs
        fed = (shifted - cells * self.steps < self.kernel).all(-1)
        fed &= (cells[..., 1:] < np.int32(self.limits)).all(-1)
        return self._keys(xp.where(fed[..., None], cells, -1), xp)

    def outputs(self, coords, capacity):
        if self.stride == 1:
            return coords
        keys = jnp.unique(self.reached(coords), size=capacity, fill_value=2**31 - 1)
        batch, rest = divmod(keys, math.prod(self.shape))
        cells = jnp.stack([batch, *jnp.unravel_index(rest, self.shape)], 1)
        return jnp.where(keys[:, None] < 2**31 - 1, cells, -1)

    def table(self, coords, outputs):
        """For each output and tap, the row of its input, or N where there is none."""
        keys, wanted = self._keys(coords), self._keys(outputs[:, None] * self.steps + self.taps)
        keys, order = jax.lax.sort_key_val(keys, jnp.arange(len(keys)))
        at = jnp.searchsorted(keys, wanted, method="scan_unrolled").clip(max=len(keys) - 1)
        return jnp.where(keys[at] == wanted, order[at], len(keys))

    def plain(self, coords, capacity):
        if (self.kernel, self.stride) == (3, 1):
            return plain_jax.neighbours(coords, self.shape)
        return self.table(coords, self.outputs(coords, capacity))


@functools.cache
def _layout(cloud, coarser, rows, kernel, stride):
    """The coords, their geometry, and a capacity with a tenth to spare."""
    coords, shape = _scan(cloud, coarser, rows)
    geometry = Geometry(tuple(max(n, kernel) for n in shape), kernel, stride)
    count = len(np.unique(geometry.reached(coords, np))) * 11 // 10 if stride > 1 else len(coords)
    return jax.device_put(coords), geometry, count


@functools.cache
def _links(*layout):
    """Our map, the plain table, and the table that leads back."""
    coords, geometry, capacity = _layout(*layout)

    @jax.jit
    def link(coords):
        table = geometry.plain(coords, capacity)
        back = jnp.full((len(coords), table.shape[1]), capacity)
        back = back.at[table, jnp.arange(table.shape[1])].set(
            jnp.arange(capacity)[:, None], mode="drop"
        )
        return geometry.ours(coords, capacity), table, back

    return link(coords)


def kernel_map(cloud, coarser, rows, kernel, stride):
    coords, geometry, capacity = _layout(cloud, coarser, rows, kernel, stride)

    def as_table(found):
        """Convolving the rows' numbers with one tap for each channel reads the links out."""
        numbers = jnp.arange(-len(coords), 0.0)[:, None]
        taps = jnp.eye(kernel**3).reshape(kernel, kernel, kernel, 1, -1)
        return len(coords) + sparse.conv(numbers, taps, found, precision="highest").astype(int)

    ours, plain = (partial(fn, capacity=capacity) for fn in (geometry.ours, geometry.plain))
    return Contest(ours, [plain], lambda coords: (coords,), (coords,), view=as_table)


def _by_taps(x, w, table):
    """One tap at a time, for where all the patches would not fit in memory."""
    step = lambda y, tap: (
        y + jnp.dot(plain_jax.patches(x, tap[0]), tap[1], preferred_element_type=y.dtype),
        None,
    )
    zeros = jnp.zeros((len(table), w.shape[-1]), jnp.float32)
    return jax.lax.scan(step, zeros, (table.T, w))[0].astype(x.dtype)


def conv(cloud, coarser, rows, kernel, stride, width, dtype, outputs=None):
    links, outputs = _links(cloud, coarser, rows, kernel, stride), outputs or width
    count, taps = links[2].shape
    fits = (
        max(count, len(links[1])) * taps * max(width, outputs) * jnp.dtype(dtype).itemsize
        <= 3 * MOST_BYTES
    )
    form = plain_jax.conv if fits else _by_taps

    def inputs(*links):
        weight = noise(1, kernel, kernel, kernel, width, outputs, low=-1) / width**0.5
        return noise(0, count, width, dtype=dtype, low=-1), weight.astype(dtype), *links

    def plain(x, w, _, table, back):
        return form(x, w.reshape(taps, width, outputs), table)

    def by_hand(x, w, _, table, back):
        """With gathers alone, where autodiff would scatter."""
        matrices = w.reshape(taps, width, outputs)
        y = form(x, matrices, table)
        outer = lambda rows: jnp.einsum("n...i,no->...io", plain_jax.patches(x, rows), y)
        d_w = outer(table) if fits else jax.lax.map(outer, table.T)
        return y, (form(y, matrices.mT, back), d_w.reshape(w.shape))

    ours = lambda x, w, found, *_: sparse.conv(x, w, found)
    return Contest(
        ours, [plain], inputs, links, differentiated=2, by_hand=[by_hand], autodiff=False
    )


def depthwise(cloud, coarser, rows, kernel, stride, width, dtype):
    links = _links(cloud, coarser, rows, kernel, stride)

    def inputs(*links):
        weight = noise(1, kernel, kernel, kernel, 1, width, dtype=dtype, low=-1)
        return noise(0, len(links[2]), width, dtype=dtype, low=-1), weight, *links

    def weigh(x, w, table):
        terms = plain_jax.patches(x, table) * w.reshape(-1, width)
        return terms.sum(1, jnp.float32).astype(x.dtype)

    def by_hand(x, w, _, table, back):
        y = weigh(x, w, table)
        d_w = (plain_jax.patches(x, table) * y[:, None]).sum(0, jnp.float32)
        return y, (weigh(y, w, back), d_w.astype(w.dtype).reshape(w.shape))

    ours = lambda x, w, found, *_: sparse.conv(x, w, found, feature_group_count=width)
    plain = lambda x, w, _, table, back: weigh(x, w, table)
    return Contest(
        ours, [plain], inputs, links, differentiated=2, by_hand=[by_hand], autodiff=False
    )


def pool(op, cloud, coarser, rows, kernel, stride, width, dtype):
    links = _links(cloud, coarser, rows, kernel, stride)

    def plain(x, _, table, back):
        count = (table < len(x)).sum(1, keepdims=True)
        if op == "avg_pool":
            return plain_jax.patches(x, table).sum(1) / jnp.maximum(count, 1)
        return jnp.where(count > 0, x.at[table].get(mode="fill", fill_value=-np.inf).max(1), 0)

    inputs = lambda *links: (noise(0, len(links[2]), width, dtype=dtype, low=-1), *links)
    ours = lambda x, found, *_: getattr(sparse, op)(x, found)
    return Contest(ours, [in_float32(plain)], inputs, links)


def to_dense(cloud, coarser, rows, width, dtype):
    coords, shape = _scan(cloud, coarser, rows)
    zeros = lambda: jnp.zeros((1, *shape, width), dtype)
    plain = lambda x, coords: zeros().at[*coords.T].set(x, mode="drop", unique_indices=True)
    inputs = lambda coords: (noise(0, len(coords), width, dtype=dtype), coords)
    ours = partial(sparse.to_dense, shape=shape, batch_size=1)
    return Contest(ours, [plain], inputs, (jax.device_put(coords),))


def voxelize(cloud, coarser, rows, width, dtype):
    """The centres of a scan's finest cells, merged into coarser ones."""
    coords, shape = _scan(cloud, 1, rows)
    shape = tuple(-(-n // coarser) for n in shape)
    keys = np.ravel_multi_index((coords[:, 0], *(coords[:, 1:] // coarser).T), (4, *shape))
    capacity = len(np.unique(keys)) * 11 // 10

    def ours(x, points, batch):
        options = dict(lower=(0.0, 0.0, 0.0), voxel_size=float(coarser), shape=shape, batch=batch)
        return sparse.voxelize(points, x, capacity=capacity, **options).features

    def plain(x, points, batch):
        cells = jnp.floor(points / coarser).astype(int)[:, ::-1]
        keys = jnp.ravel_multi_index((batch, *cells.T), (4, *shape), mode="clip")
        _, ids, counts = jnp.unique(keys, return_inverse=True, return_counts=True, size=capacity)
        return jax.ops.segment_sum(x, ids, capacity) / jnp.maximum(counts, 1)[:, None]

    inputs = lambda coords: (
        noise(0, len(coords), width, dtype=dtype),
        coords[:, :0:-1] + 0.5,
        coords[:, 0],
    )
    return Contest(ours, [in_float32(plain)], inputs, (jax.device_put(coords),))


SMALL = dict(rows=60, width=5, outputs=3, kernel=5)
ALL = 10**6  # rows, which is more than any scan has


def _known(coarser, width, kernel=3, stride=1, grad=False, **more):
    sizes = dict(cloud="lidar", coarser=coarser, rows=ALL, kernel=kernel, stride=stride)
    return Case(conv, **sizes, width=width, **more, dtype="bfloat16", grad=grad)


KNOWN = [
    _known(32, 256),
    _known(32, 512, grad=True),
    _known(1, 65),
    _known(1, 160),
    _known(8, 256),
    _known(4, 3, kernel=5, grad=True, outputs=32),
    _known(8, 48, kernel=7, grad=True),
    _known(16, 128, kernel=2, stride=2, grad=True),
    Case(to_dense, cloud="lidar", coarser=4, rows=ALL, width=1, dtype="float32", grad=False),
    Case(to_dense, cloud="lidar", coarser=8, rows=ALL, width=128, dtype="bfloat16", grad=True),
]


def _cloud(rng, finest=1):
    coarser = pick(rng, [n for n in (1, 2, 4, 8, 16, 32) if n >= finest])
    return dict(cloud=pick(rng, list(workloads.CLOUDS)), coarser=coarser, rows=ALL)


def _most_rows(sizes):
    return 450_000 if sizes["coarser"] == 1 else 150_000 // sizes["coarser"]


def _layer(rng, kernel, stride):
    sizes = _cloud(rng, finest=2 if kernel > 3 else 1) | dict(kernel=kernel, stride=stride)
    widest = min(1024, math.isqrt(MOST_PRODUCTS // (_most_rows(sizes) * kernel**3)))
    outputs = pick(rng, [{}, dict(outputs=between(rng, 16, widest))])
    return Case(conv, **sizes, width=any_width(rng, widest), **outputs, **any_precision(rng))


def draw(rng):
    strided = lambda: (pick(rng, (2, 3, 3, 5)), 2)
    for kernel, stride in [(3, 1), (pick(rng, (5, 7)), 1), strided()]:
        yield _layer(rng, kernel, stride)
    kernel, stride = pick(rng, [(3, 1), (5, 1), (7, 1), strided(), strided()])
    yield Case(kernel_map, **_cloud(rng), kernel=kernel, stride=stride)
    features = lambda most: dict(width=any_width(rng, most), **any_precision(rng))
    window = dict(kernel=pick(rng, (2, 3)), stride=2)
    yield Case(
        pool, op=pick(rng, ("max_pool", "avg_pool")), **_cloud(rng), **window, **features(256)
    )
    yield Case(
        depthwise, **_cloud(rng, finest=2), kernel=pick(rng, (3, 5, 7)), stride=1, **features(256)
    )
    yield Case(to_dense, **_cloud(rng, finest=4), **features(128))
    yield Case(voxelize, **_cloud(rng), **features(64))
