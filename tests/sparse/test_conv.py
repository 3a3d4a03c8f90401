"""`conv` against the dense convolution, and its options."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from benchmarks.sparse import workloads
from jax_ext import sparse
from tests.sparse import oracles
from tests.sparse.checks import check_conv
from tests.sparse.oracles import Layer
from tests.support import assert_close, both_paths, cuda_text, data_path, needs_kernels

LINE = Layer("submanifold", (1, 1, 9), (1, 1, 3))
LINE_COORDS = np.array([[0, 0, 0, x] for x in (0, 1, 2, 3, 7, -1)])


def dense_conv(layer, grid, weight):
    spans = [d * (k - 1) for d, k in zip(layer.dilation, layer.kernel, strict=True)]
    options = dict(rhs_dilation=layer.dilation, dimension_numbers=("NZYXC", "ZYXIO", "NZYXC"))
    conv = functools.partial(lax.conv_general_dilated, precision="highest", **options)
    if layer.kind == "transposed":
        sides = zip(spans, layer.padding, layer.extra, strict=True)
        padding = [(span - p, span - p + extra) for span, p, extra in sides]
        return conv(grid, weight[::-1, ::-1, ::-1], (1, 1, 1), padding, layer.stride)
    padding = layer.padding if layer.kind == "conv" else [span // 2 for span in spans]
    return conv(grid, weight, layer.stride, [(p, p) for p in padding])


@both_paths
@pytest.mark.parametrize("kind", ["submanifold", "conv", "transposed"])
def test_values_and_gradients_equal_the_dense_convolution(kind, seed, implementation):
    rng = np.random.default_rng(seed)
    layer = oracles.random_layer(rng, kind, largest_kernel=7 if seed % 2 else 3)
    layer = dataclasses.replace(layer, capacity=2 * int(np.prod(layer.out_shape)))
    coords = np.array(
        list(oracles.first_rows(oracles.random_coords(rng, 30, layer.shape), layer.shape))
    )
    shapes = (len(coords), 3), (*layer.kernel, 3, 2)
    features, weight = (rng.normal(size=s).astype("f") for s in shapes)

    def ours(features, weight):
        kernel_map = layer.ours(coords, implementation)
        out = sparse.conv(
            features, weight, kernel_map, precision="highest", implementation=implementation
        )
        return jnp.zeros((2, *kernel_map.shape, 2)).at[*kernel_map.coords.T].add(out)

    def dense(features, weight):
        place = lambda rows: jnp.zeros((2, *layer.shape, rows.shape[1])).at[*coords.T].set(rows)
        out = dense_conv(layer, place(features), weight)
        return place(out[*coords.T]) if kind == "submanifold" else out

    def with_gradients(fn):
        out, pull = jax.vjp(fn, features, weight)
        return out, pull(jnp.cos(out))

    assert_close(*jax.jit(lambda: (with_gradients(ours), with_gradients(dense)))())


@both_paths
@pytest.mark.parametrize(
    ("inputs", "outputs", "dtype", "precision"),
    [
        (1024, 1024, "float16", None),
        (1031, 1100, "bfloat16", None),
        (2049, 130, "float32", None),
        (1, 4097, "float32", "highest"),
        (1025, 67, "float64", None),
    ],
)
def test_a_thousand_channels_and_more(inputs, outputs, dtype, precision, implementation):
    rng, layer = np.random.default_rng(0), Layer("submanifold", (2, 3, 20), (1, 3, 3))
    coords = oracles.random_coords(rng, 150, layer.shape)
    check_conv(layer, coords, inputs, outputs, dtype, precision, implementation)


@both_paths
def test_nan_stays_in_its_receptive_field_and_out_of_padding(implementation):
    line = LINE.ours(LINE_COORDS, implementation)
    conv = functools.partial(sparse.conv, kernel_map=line, implementation=implementation)
    features, weight = np.ones((6, 1), "f"), np.ones((1, 1, 3, 1, 1), "f")
    assert conv(features, weight * np.nan)[5] == 0
    features[0] = np.nan
    np.testing.assert_array_equal(conv(features, weight)[:, 0], [np.nan, np.nan, 3, 2, 1, 0])


@both_paths
def test_half_precision_sums_in_float32(implementation):
    count = 4096
    coords = np.pad(np.arange(count)[:, None], [(0, 0), (3, 0)])

    def total(weight, bias):
        same = sparse.submanifold_map(coords, (1, 1, count), 1, implementation=implementation)
        features = jnp.ones((count, 1), jnp.bfloat16)
        out = sparse.conv(features, weight, same, bias=bias, implementation=implementation)
        return out.sum(dtype=jnp.float32)

    ones = np.ones((1,) * 5, jnp.bfloat16), np.ones(1, jnp.bfloat16)
    assert [g.item() for g in jax.jit(jax.grad(total, (0, 1)))(*ones)] == [count, count]


@both_paths
def test_per_sample_gradients_and_forward_mode(implementation):
    rng = np.random.default_rng(0)
    features, weight = (rng.normal(size=s).astype("f") for s in [(4, 6, 3), (1, 1, 3, 3, 2)])
    line, expected = LINE.ours(LINE_COORDS, implementation), LINE.oracle(LINE_COORDS)
    conv = lambda w, x: sparse.conv(x, w, line, precision="highest", implementation=implementation)
    wanted = [oracles.conv_gradients(x, weight, expected, np.ones((6, 2)))[1] for x in features]
    for mode in (jax.grad, jax.jacfwd):
        each = jax.jit(jax.vmap(mode(lambda w, x: conv(w, x).sum()), (None, 0)))(weight, features)
        assert_close(each, np.stack(wanted))


def lowered(precision=None, transform=lambda fn: fn, features=(6, 3)):
    line = LINE.ours(LINE_COORDS, None)
    conv = lambda x, w: sparse.conv(x, w, line, precision=precision, implementation="cuda")
    return cuda_text(transform(conv), np.ones(features, "f"), np.ones((1, 1, 3, 3, 2), "f"))


@needs_kernels
def test_vmap_never_copies_the_weight_or_its_gradient():
    gradient = lambda fn: jax.grad(lambda *x: jax.vmap(fn, (0, None))(*x).sum(), (0, 1))
    text = lowered(transform=gradient, features=(17, 6, 3))
    assert "17x6x2x" in text
    assert not re.search("17x3x(3x2|2x3)x", text)


@needs_kernels
@pytest.mark.parametrize(
    ("precision", "default", "exact"),
    [
        (None, None, False),
        (None, "highest", True),
        (None, "float32", True),
        (None, "tensorfloat32", False),
        (None, "F32_F32_F32", True),
        ("default", "highest", False),
        ("high", None, False),
        (lax.Precision.HIGHEST, None, True),
        (("default", "highest"), None, True),
        (lax.DotAlgorithmPreset.TF32_TF32_F32, None, False),
        (lax.DotAlgorithmPreset.TF32_TF32_F32_X3, None, True),
    ],
)
def test_precision_follows_lax(precision, default, exact):
    with jax.default_matmul_precision(default):
        assert f"exact = {int(exact)}" in lowered(precision)


def test_bad_options_are_named():
    with pytest.raises(ValueError, match="conv: precision is 'best'"):
        lowered("best")
    with pytest.raises(TypeError, match="conv: kernel_map is a ndarray"):
        sparse.conv(np.ones((6, 3)), np.ones((1, 1, 3, 3, 2)), LINE_COORDS)


def test_weight_from_spconv():
    weight = np.arange(6.0).reshape(2, 1, 1, 1, 3)
    assert sparse.weight_from_spconv(weight).squeeze().tolist() == [[0, 1], [2, 3], [4, 5]]
    assert sparse.weight_from_spconv(weight, stride=2).squeeze().tolist() == [
        [0, 3],
        [1, 4],
        [2, 5],
    ]


@pytest.mark.gpu
@pytest.mark.parametrize(("size", "stride"), [(3, 1), (1, 1), (3, 2), (2, 2)])
def test_values_equal_spconv_on_a_real_scan(size, stride):
    torch, sp = pytest.importorskip("torch"), pytest.importorskip("spconv.pytorch")
    data_path(workloads.CLOUDS["lidar"][0])
    coords, shape = workloads.voxels("lidar", 1)
    features = np.random.default_rng(0).standard_normal((len(coords), 16), np.float32)
    torch.manual_seed(0)
    if stride == 1:
        layer = sp.SubMConv3d(16, 32, size)
        kernel_map = sparse.submanifold_map(coords, shape, size, implementation="cuda")
    else:
        layer = sp.SparseConv3d(16, 32, size, stride, 1)
        options = dict(stride=stride, padding=1, capacity=2 * len(coords), implementation="cuda")
        kernel_map = sparse.conv_map(coords, shape, size, **options)
    weight, bias = (p.detach().numpy().copy() for p in (layer.weight, layer.bias))
    given = (torch.from_numpy(x).cuda() for x in (features, coords))
    theirs = layer.cuda()(sp.SparseConvTensor(*given, list(shape), 1))
    weight = sparse.weight_from_spconv(weight, stride=stride)
    ours = sparse.conv(
        features, weight, kernel_map, bias=bias, precision="highest", implementation="cuda"
    )

    def in_order(rows, coords):
        order = np.lexsort(coords.T)
        return rows[order], coords[order]

    valid = np.asarray(kernel_map.valid)
    assert_close(
        in_order(np.asarray(ours)[valid], np.asarray(kernel_map.coords)[valid]),
        in_order(theirs.features.detach().cpu().numpy(), theirs.indices.cpu().numpy()),
    )
