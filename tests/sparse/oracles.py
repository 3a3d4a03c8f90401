"""Sparse convolution in obvious NumPy: dictionaries of cells, and loops over the links."""

import dataclasses
import itertools

import numpy as np

from jax_ext import sparse


def first_rows(coords, shape):
    """`{cell: the first row that holds it}` for the cells inside the grid."""
    rows = {}
    for row, cell in enumerate(map(tuple, np.asarray(coords).tolist())):
        if all(0 <= c < n for c, n in zip(cell, (2**31 - 1, *shape), strict=True)):
            rows.setdefault(cell, row)
    return rows


@dataclasses.dataclass
class Map:
    coords: np.ndarray
    valid: np.ndarray
    in_coords: np.ndarray
    in_valid: np.ndarray
    links: list  # (input row, tap, output row)
    dropped: int
    duplicates: int

    def inverse(self):
        links = [(o, tap, i) for i, tap, o in self.links]
        sides = self.in_coords, self.in_valid, self.coords, self.valid
        return Map(*sides, links, self.dropped, self.duplicates)


def public(kernel_map):
    """What a map, ours or the oracle's, tells its user."""
    return [kernel_map.coords, kernel_map.valid, kernel_map.dropped, kernel_map.duplicates]


@dataclasses.dataclass(frozen=True)
class Layer:
    """One geometry, which builds either our map or the oracle's."""

    kind: str  # "submanifold", "conv" or "transposed"
    shape: tuple
    kernel: tuple
    stride: tuple = (1, 1, 1)
    padding: tuple = (0, 0, 0)
    dilation: tuple = (1, 1, 1)
    extra: tuple = (0, 0, 0)
    capacity: int = 0
    expand: bool = True

    def __post_init__(self):
        for name in ("stride", "padding", "dilation", "extra"):  # the defaults are for three axes
            if len(value := getattr(self, name)) != len(self.shape):
                object.__setattr__(self, name, value[:1] * len(self.shape))

    def ours(self, coords, implementation, on_overflow="ignore"):
        options = dict(
            dilation=self.dilation, on_overflow=on_overflow, implementation=implementation
        )
        if self.kind != "submanifold":
            options |= dict(stride=self.stride, padding=self.padding, capacity=self.capacity)
        if self.kind == "conv":
            options |= dict(expand=self.expand)
        if self.kind == "transposed":
            options |= dict(output_padding=self.extra)
        return getattr(sparse, f"{self.kind}_map")(coords, self.shape, self.kernel, **options)

    @property
    def out_shape(self):
        fields = self.shape, self.kernel, self.stride, self.padding, self.dilation, self.extra
        n, k, s, p, d, e = np.array(fields, np.int64)
        shapes = {
            "submanifold": n,
            "conv": (n + 2 * p - d * (k - 1) - 1) // s + 1 if self.expand else -(-n // s),
            "transposed": (n - 1) * s - 2 * p + d * (k - 1) + 1 + e,
        }
        return tuple(shapes[self.kind].clip(0).tolist())

    def _reached(self, axis, i, size):
        """The (tap, output) pairs of input `i` along one axis."""
        k, s, p, d = (v[axis] for v in (self.kernel, self.stride, self.padding, self.dilation))
        if self.kind == "submanifold":
            pairs = [(t, i - (t - k // 2) * d) for t in range(k)]
        elif self.kind == "transposed":
            pairs = [(t, i * s - p + t * d) for t in range(k)]
        else:
            pairs = [(t, (i + p - t * d) // s) for t in range(k) if (i + p - t * d) % s == 0]
        return [(t, o) for t, o in pairs if 0 <= o < size]

    def oracle(self, coords):
        inputs, sizes, reached = first_rows(coords, self.shape), self.out_shape, []
        for (batch, *cell), row in inputs.items():
            for pairs in itertools.product(*map(self._reached, range(len(cell)), cell, sizes)):
                tap, out = zip(*pairs, strict=True)
                reached.append((row, tap, (batch, *out)))
        in_valid = np.isin(np.arange(len(coords)), list(inputs.values()))
        if self.kind == "submanifold":
            outputs, out_coords, valid, dropped = inputs, coords, in_valid, 0
        else:
            cells = sorted({cell for *_, cell in reached})
            if not self.expand:
                cells = sorted({tuple(np.array(cell) // (1, *self.stride)) for cell in inputs})
            outputs = {cell: row for row, cell in enumerate(cells[: self.capacity])}
            out_coords = np.full((self.capacity, 1 + len(sizes)), -1)
            out_coords[: len(outputs)] = np.reshape(list(outputs), (-1, 1 + len(sizes)))
            valid, dropped = out_coords[:, 0] >= 0, len(cells) - len(outputs)
        links = [(row, tap, outputs[cell]) for row, tap, cell in reached if cell in outputs]
        inside = ((coords >= 0) & (coords < (2**31 - 1, *self.shape))).all(1).sum()
        return Map(out_coords, valid, coords, in_valid, links, dropped, inside - len(inputs))


def ungrouped(weight, groups):
    """A grouped weight as the blocks on the diagonal of a full one."""
    *kernel, inputs, outputs = weight.shape
    owners = np.arange(inputs * groups)[:, None] // inputs == np.arange(outputs) * groups // outputs
    return np.tile(np.float64(weight), (*[1] * len(kernel), groups, 1)) * owners


def conv(features, weight, kernel_map, bias=None, groups=1):
    features, weight = np.float64(features), ungrouped(weight, groups)
    out = np.zeros((len(kernel_map.valid), weight.shape[-1]))
    for i, tap, o in kernel_map.links:
        out[o] += features[i] @ weight[tap]
    return out if bias is None else np.where(kernel_map.valid[:, None], out + bias, 0)


def conv_gradients(features, weight, kernel_map, cotangent, groups=1):
    features, cotangent = np.float64(features), np.float64(cotangent)
    full = ungrouped(weight, groups)
    d_features, d_full = np.zeros_like(features), np.zeros_like(full)
    for i, tap, o in kernel_map.links:
        d_features[i] += full[tap] @ cotangent[o]
        d_full[tap] += np.outer(features[i], cotangent[o])
    d_full *= ungrouped(np.ones(weight.shape), groups)
    return d_features, sum(np.split(d_full, groups, -2))


def pool(reduce, features, kernel_map):
    out, sources = np.zeros((len(kernel_map.valid), features.shape[1])), {}
    for i, _, o in kernel_map.links:
        sources.setdefault(o, []).append(i)
    for o, rows in sources.items():
        out[o] = reduce(np.float64(features[rows]), axis=0)
    return out


def random_coords(rng, count, shape, batches=2):
    """Cells in no order, some repeated, with a tenth of the rows outside the grid."""
    coords = rng.integers(0, (batches, *shape), (count, 1 + len(shape)))
    spoilt = rng.permutation(count)[: -(-count // 10)]
    coords[spoilt, rng.integers(1, 1 + len(shape), len(spoilt))] = rng.choice(
        [-1, -(2**31), max(shape), 2**31 - 1], len(spoilt)
    )
    coords[spoilt[::2], 0] = -1
    return coords.astype(np.int32)


def random_layer(rng, kind, largest_kernel=3, rank=3):
    """Each axis has a geometry of its own. The capacity may be too small."""
    draw = lambda low, high: tuple(rng.integers(low, high + 1, rank).tolist())
    shape, kernel, dilation = draw(5, 9), draw(1, largest_kernel), draw(1, 2)
    if kind == "submanifold":
        return Layer(kind, shape, tuple(k | 1 for k in kernel), dilation=dilation)
    padding = tuple(int(rng.integers(k // 2, k)) for k in kernel)
    capacity = int(rng.integers(50, 600))
    return Layer(kind, shape, kernel, draw(1, 3), padding, dilation, draw(0, 1), capacity)


def voxelize(points, features, batch, lower, size, shape, capacity, reduce=np.mean, most=None):
    cells = np.floor((points - lower) / size)[:, ::-1]
    kept = ((cells >= 0) & (cells < shape)).all(1) & (batch >= 0)
    cells = np.column_stack([batch, np.where(kept[:, None], cells, -1)]).astype(int)
    distinct = sorted(set(map(tuple, cells[kept])))
    merged, coords = (
        np.zeros((capacity, features.shape[1])),
        np.full((capacity, cells.shape[1]), -1),
    )
    rows = np.full(len(points), -1)
    for row, cell in enumerate(distinct[:capacity]):
        members = (cells == cell).all(1)
        merged[row], coords[row], rows[members] = (
            reduce(np.float64(features[members][:most]), 0),
            cell,
            row,
        )
    return merged, coords, coords[:, 0] >= 0, rows, max(len(distinct) - capacity, 0)


def to_dense(features, coords, shape, batch_size):
    dense = np.zeros((batch_size, *shape, features.shape[1]))
    for cell, row in first_rows(coords, shape).items():
        if cell[0] < batch_size:
            dense[cell] = features[row]
    return dense


def from_dense(dense, capacity):
    active = np.argwhere((dense != 0).any(-1))
    features, coords = (
        np.zeros((capacity, dense.shape[-1])),
        np.full((capacity, dense.ndim - 1), -1),
    )
    for row, cell in enumerate(active[:capacity]):
        features[row], coords[row] = dense[tuple(cell)], cell
    return features, coords, max(len(active) - capacity, 0)


def cells_of(features, coords, shape):
    """`{cell: its features}`, in the order of the rows."""
    return {cell: np.float64(features[row]) for cell, row in first_rows(coords, shape).items()}


def as_rows(cells, capacity, rank, channels):
    """The features, coords, valid and dropped of a tensor that holds `cells` in their order."""
    features, coords = np.zeros((capacity, channels)), np.full((capacity, 1 + rank), -1)
    for row, (cell, values) in enumerate(list(cells.items())[:capacity]):
        features[row], coords[row] = values, cell
    return features, coords, coords[:, 0] >= 0, max(len(cells) - capacity, 0)


def arrays_of(x):
    return x.features, x.coords, x.valid, x.dropped


def prune(features, coords, shape, keep, capacity):
    rows = first_rows(coords, shape)
    kept = {cell: features[row] for cell, row in rows.items() if keep[row]}
    return as_rows(kept, capacity, len(shape), features.shape[1])


def union(a, b, shape, capacity):
    """`a` and `b` are each features and coords."""
    first, second = cells_of(*a, shape), cells_of(*b, shape)
    total = {cell: first.get(cell, 0) + second.get(cell, 0) for cell in sorted(first | second)}
    return as_rows(total, capacity, len(shape), a[0].shape[1])


def interpolate(features, coords, shape, positions, normalize=False):
    """Each cell spreads its features under a tent, which falls to 0 at its neighbours."""
    out, totals = np.zeros((len(positions), features.shape[1])), np.zeros((len(positions), 1))
    for (batch, *cell), values in cells_of(features, coords, shape).items():
        tents = np.fmax(1 - np.abs(positions[:, 1:] - cell), 0).prod(1)
        weights = (tents * (np.floor(positions[:, 0]) == batch))[:, None]
        out, totals = out + weights * values, totals + weights
    return out / np.where(totals > 0, totals, 1) if normalize else out
