"""Networks with the weights of spconv and MinkowskiEngine give those libraries' values."""

import itertools

import numpy as np
import pytest
from flax import nnx

from benchmarks.sparse import workloads
from jax_ext import sparse
from jax_ext.nnx import (
    InverseConv,
    Pointwise,
    SparseBatchNorm,
    StridedConv,
    SubmanifoldConv,
    plan_capacities,
)
from tests.sparse import oracles
from tests.support import assert_close, both_paths, data_path

# OpenPCDet's VoxelBackBone8x. A strided layer has its kernel, stride and padding.
SECOND = [
    (4, 16), (16, 16),
    (16, 32, 3, 2, 1), (32, 32), (32, 32),
    (32, 64, 3, 2, 1), (64, 64), (64, 64),
    (64, 64, 3, 2, (0, 1, 1)), (64, 64), (64, 64),
    (64, 128, (3, 1, 1), (2, 1, 1), 0),
]  # fmt: skip


def our_second(state, implementation):
    """`state` is the state dict of `spconv_second`."""
    rngs, blocks = nnx.Rngs(0), []
    options = dict(use_bias=False, precision="highest", implementation=implementation, rngs=rngs)
    options["kernel_init"] = nnx.initializers.zeros
    for k, (i, o, *window) in enumerate(SECOND):
        steps = dict(zip(["kernel_size", "stride", "padding"], window, strict=False))
        conv = (StridedConv if window else SubmanifoldConv)(i, o, **steps, **options)
        norm = SparseBatchNorm(o, epsilon=1e-3, use_running_average=True, rngs=rngs)
        stride = steps.get("stride", 1)
        conv.kernel[...] = sparse.weight_from_spconv(state[f"{k}.0.weight"], stride=stride)
        names = dict(scale="weight", bias="bias", mean="running_mean", var="running_var")
        for ours, theirs in names.items():
            getattr(norm, ours)[...] = state[f"{k}.1.{theirs}"]
        blocks += [conv, norm, Pointwise(nnx.relu)]
    return nnx.Sequential(*blocks)


def spconv_second(torch, sp):
    def block(i, o, *window):
        conv = (sp.SparseConv3d if window else sp.SubMConv3d)(i, o, *window or [3], bias=False)
        return sp.SparseSequential(conv, torch.nn.BatchNorm1d(o, eps=1e-3), torch.nn.ReLU())

    return sp.SparseSequential(*(block(*layer) for layer in SECOND)).eval()


def random_state(rng):
    state = {}
    for k, (i, o, *window) in enumerate(SECOND):
        kernel = np.broadcast_to(window[0] if window else 3, 3)
        state[f"{k}.0.weight"] = rng.normal(0, (4 * i) ** -0.5, (o, *kernel, i))
        state |= {f"{k}.1.{name}": rng.normal(0, 0.1, o) for name in ("bias", "running_mean")}
        state |= {f"{k}.1.{name}": rng.uniform(0.5, 2, o) for name in ("weight", "running_var")}
    return {name: np.float32(x) for name, x in state.items()}


def run_ours(state, features, coords, shape, implementation):
    model = our_second(state, implementation)
    x = sparse.SparseTensor(features, coords, shape, on_overflow="ignore")
    plan_capacities(model, [x])
    out = nnx.jit(lambda model, x: model(x))(model, x)
    valid = np.asarray(out.valid)
    return np.asarray(out.features)[valid], np.asarray(out.coords)[valid]


@both_paths
def test_second_with_weights_in_spconvs_layout(implementation):
    rng, shape = np.random.default_rng(0), (41, 10, 12)
    state, coords = random_state(rng), oracles.random_coords(rng, 150, shape)
    x = rng.normal(size=(150, 4)).astype(np.float32)
    found = run_ours(state, x, coords, shape, implementation)
    for k, (_, _, *window) in enumerate(SECOND):
        sizes = (tuple(np.broadcast_to(n, 3).tolist()) for n in window or [3])
        layer = oracles.Layer("conv" if window else "submanifold", shape, *sizes, capacity=999)
        kernel_map, norm = layer.oracle(coords), lambda name, k=k: state[f"{k}.1.{name}"]
        x = oracles.conv(x, np.einsum("ozyxi->zyxio", state[f"{k}.0.weight"]), kernel_map)
        x = (x - norm("running_mean")) / np.sqrt(norm("running_var") + 1e-3) * norm("weight")
        x = np.maximum(x + norm("bias"), 0)[kernel_map.valid]
        coords, shape = kernel_map.coords[kernel_map.valid], layer.out_shape
    assert x.std(0).mean() > 0.1  # the input still shows through the biases
    assert_close(found, (x, coords))


@both_paths
def test_second_equals_spconv_on_a_real_scan(implementation):
    """spconv's build for the CPU is enough."""
    torch, sp = pytest.importorskip("torch"), pytest.importorskip("spconv.pytorch")
    data_path(workloads.CLOUDS["lidar"][0])
    coords, shape = workloads.voxels("lidar", 1)
    coords, rng = np.ascontiguousarray(coords[:5000]), np.random.default_rng(0)
    state, features = random_state(rng), rng.standard_normal((len(coords), 4), np.float32)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.set_num_threads(1)  # with more, spconv 2.3.8 on a CPU gets a few rows wrong at random
    model = spconv_second(torch, sp)
    loaded = model.load_state_dict({k: torch.from_numpy(x) for k, x in state.items()}, strict=False)
    assert not loaded.unexpected_keys
    given = (torch.from_numpy(x).to(device) for x in (features, coords))
    with torch.no_grad():
        theirs = model.to(device)(sp.SparseConvTensor(*given, list(shape), 1))
    rows, cells = theirs.features.cpu().numpy(), theirs.indices.cpu().numpy()
    order = np.lexsort(cells.T[::-1])
    found = run_ours(state, features, coords, shape, implementation)
    assert_close(found, (rows[order], cells[order]))


def minkowski_links(fine, coarse, size, tensor_stride):
    """(fine cell, tap, coarse cell) by the rule of MinkowskiEngine's src/kernel_region.hpp.

    Its coords keep the units of the input. An odd kernel is centred, an even one starts at the
    cell, and the first axis runs fastest.
    """
    for cell, tap in itertools.product(coarse, range(np.prod(size))):
        steps = np.array(np.unravel_index(tap, size, order="F")) - [k // 2 * (k % 2) for k in size]
        if (source := (cell[0], *(cell[1:] + steps * tensor_stride).tolist())) in fine:
            yield source, tap, cell


@pytest.mark.parametrize("size", [(2, 2, 2), (3, 2, 5), (3, 3), (2, 1, 3, 2)])
def test_minkowski_engines_strides_and_taps_with_negative_coords(size):
    rng, rank, taps = np.random.default_rng(0), len(size), np.prod(size)
    coords = np.unique(rng.integers((0, *[-4] * rank), (2, *[3] * rank), (200, 1 + rank)), axis=0)
    features = rng.normal(size=(len(coords), 2)).astype(np.float32)
    kernels = rng.normal(size=(2, taps, 2, 2)).astype(np.float32)

    fine = dict(zip(map(tuple, coords.tolist()), features, strict=True))
    coarse = {(b, *(c // 2 * 2 for c in cell)): np.zeros(2) for b, *cell in fine}
    back, links = dict.fromkeys(fine, np.zeros(2)), list(minkowski_links(fine, coarse, size, 1))
    for source, tap, cell in links:
        coarse[cell] = coarse[cell] + fine[source] @ kernels[0, tap]
    for source, tap, cell in links:
        back[source] = back[source] + coarse[cell] @ kernels[1, tap]

    options = dict(use_bias=False, precision="highest", rngs=nnx.Rngs(0))
    window = dict(stride=2, padding=[k // 2 * (k % 2) for k in size])
    down = StridedConv(2, 2, size, **window, expand=False, **options)
    ups = InverseConv(2, 2, size, **options), InverseConv(2, 2, size, **window, **options)
    for layer, kernel in zip([down, *ups], kernels[[0, 1, 1]], strict=True):
        layer.kernel[...] = sparse.weight_from_minkowski(kernel, size)

    @nnx.jit
    def run(down, ups, features, coords):
        x = sparse.SparseTensor(features, coords, (7,) * rank, offset=4)
        y = down(x)
        return y.features, y.coords, [up(y, x).features for up in ups]

    rows, cells, returned = run(down, ups, features, coords)
    cells = np.asarray(cells)[: len(coarse)] * (1, *[2] * rank) - (0, *[4] * rank)
    assert list(map(tuple, cells.tolist())) == sorted(coarse)
    assert_close(rows[: len(coarse)], np.array([coarse[cell] for cell in sorted(coarse)]))
    assert_close(returned, [np.array(list(back.values()))] * 2)


def test_the_shapes_of_other_weights():
    matrix = np.arange(54.0).reshape(27, 2)
    assert_close(sparse.weight_from_minkowski(matrix, 1), matrix[None, None, None])
    depthwise = sparse.weight_from_minkowski(matrix, 3)
    assert depthwise.shape == (3, 3, 3, 1, 2) and depthwise[1, 0, 2, 0].tolist() == [38, 39]
    assert sparse.weight_from_spconv(np.zeros((5, 3, 2, 4))).shape == (3, 2, 4, 5)
    with pytest.raises(ValueError, match=r"weight_from_minkowski: kernel .* \[8, Cin, Cout\]"):
        sparse.weight_from_minkowski(np.zeros((27, 4, 4)), 2)
