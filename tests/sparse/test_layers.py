"""The layers on tensors, and their capacities."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

from jax_ext import sparse
from jax_ext.nnx import (
    InverseConv,
    Pointwise,
    Prune,
    SparseAvgPool,
    SparseBatchNorm,
    SparseMaxPool,
    StridedConv,
    SubmanifoldConv,
    TransposedConv,
    Union,
    _capacities,
    overflow,
    plan_capacities,
)
from tests.sparse import oracles
from tests.sparse.oracles import Layer
from tests.support import assert_close, both_paths, cuda_text, needs_kernels

SHAPE = (6, 8, 10)
DOWN = Layer("conv", SHAPE, (3, 3, 3), (2, 2, 2), (1, 1, 1), capacity=130)
call = nnx.jit(lambda model, *inputs: model(*inputs))


def tensor(seed=0, rows=40):
    rng = np.random.default_rng(seed)
    features, coords = rng.normal(size=(rows, 2)), oracles.random_coords(rng, rows, SHAPE)
    return sparse.SparseTensor(np.float32(features), coords, SHAPE, on_overflow="ignore")


def down(**options):
    return StridedConv(2, 2, 3, stride=2, padding=1, **options, rngs=nnx.Rngs(0))


def rows_after_down(x):
    return int(DOWN.oracle(np.asarray(x.coords)).valid.sum())


@both_paths
def test_each_layer_equals_its_oracle(implementation):
    x, path = tensor(), dict(implementation=implementation)
    options = dict(precision="highest", bias_init=nnx.initializers.ones, rngs=nnx.Rngs(0), **path)
    window = dict(stride=2, padding=1, capacity=130)
    layers = dict(
        same=SubmanifoldConv(2, 3, (1, 3, 3), dilation=2, **options),
        down=StridedConv(2, 3, 3, **window, **options),
        up=TransposedConv(2, 3, 2, stride=2, output_padding=1, capacity=330, **options),
        most=SparseMaxPool(3, **window, **path),
        mean=SparseAvgPool(3, **window, **path),
    )
    back = InverseConv(3, 2, 3, **options)

    @nnx.jit
    def run(layers, back, x):
        outs = {name: layer(x) for name, layer in layers.items()}
        outs["back"] = back(outs["down"], x)
        return {name: (y.features, y.coords, y.valid) for name, y in outs.items()}

    coords, features, found = np.asarray(x.coords), np.asarray(x.features), run(layers, back, x)
    maps = dict(
        same=Layer("submanifold", SHAPE, (1, 3, 3), dilation=(2, 2, 2)),
        up=Layer("transposed", SHAPE, (2, 2, 2), (2, 2, 2), extra=(1, 1, 1), capacity=330),
    )
    for name, layer in layers.items():
        kernel_map = maps.get(name, DOWN).oracle(coords)
        if reduce := dict(most=np.max, mean=np.mean).get(name):
            wanted = oracles.pool(reduce, features, kernel_map)
        else:
            wanted = oracles.conv(features, layer.kernel[...], kernel_map, 1)
        assert_close(found[name], (wanted, kernel_map.coords, kernel_map.valid))
    wanted = oracles.conv(found["down"][0], back.kernel[...], DOWN.oracle(coords).inverse(), 1)
    assert_close(found["back"], (wanted, coords, x.valid))


class Small(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        same = lambda: SubmanifoldConv(2, 2, 3, rngs=rngs)
        self.stem = nnx.Sequential(same(), SparseBatchNorm(2, rngs=rngs), Pointwise(nnx.relu))
        self.body = nnx.Sequential(down(), same(), Pointwise(nnx.Linear(2, 2, rngs=rngs)), same())
        self.up, self.last = InverseConv(2, 2, 3, rngs=rngs), same()

    def __call__(self, x):
        x = self.stem(x)
        return self.last(x + self.up(self.body(x), x))


def test_a_planned_model_trains_and_a_new_batch_does_not_recompile():
    model, samples, traces = Small(), [tensor(0), tensor(1, rows=25)], []
    before = jax.device_get(nnx.state(model))
    capacities = plan_capacities(model, samples, margin=1.5)
    assert capacities == {"body.layers.0": np.ceil(1.5 * max(map(rows_after_down, samples)))}
    assert_close(nnx.state(model), before, 0)

    @nnx.jit
    def gradients(model, x):
        traces.append(x)
        return nnx.grad(lambda model: (model(x).features ** 2).sum())(model)

    for seed in range(3):
        found = gradients(model, tensor(seed))
    assert len(traces) == 1 and overflow(model) == {}
    assert all(np.isfinite(g).all() and g.any() for g in jax.tree.leaves(found))


@needs_kernels
def test_layers_on_the_same_rows_build_one_map():
    model = Small()
    model.body.layers[0].capacity = 99
    text = cuda_text(lambda model, x: model(x).features, model, tensor())
    assert text.count("@jax_ext_sparse_link(") == 3  # two levels, and the step between them


def test_planning_counts_again_behind_a_layer_that_outgrew_its_guess(monkeypatch):
    monkeypatch.setattr(_capacities, "_LEAST_GUESS", 1)
    up = lambda: TransposedConv(1, 1, (2, 2), stride=2, rngs=nnx.Rngs(0))
    seed = sparse.SparseTensor([[1.0]], [[0, 0, 0]], (1, 1))
    planned = plan_capacities(nnx.Sequential(up(), up(), up()), [seed], margin=1)
    assert list(planned.values()) == [4, 16, 64]


def test_prune_and_union_are_planned_from_several_arguments():
    class Merge(nnx.Module):
        def __init__(self):
            self.prune, self.union, self.unused = Prune(), Union(), Prune(capacity=3)

        def __call__(self, a, b, channel):
            return self.union(self.prune(a, a.features[:, [0, 1][channel]] > 0), b)

    model, a, b = Merge(), tensor(0), tensor(1)
    kept = np.asarray(a.coords)[np.asarray(a.features)[:, 1] > 0]
    both = len(oracles.first_rows(np.concatenate([kept, b.coords]), SHAPE))
    assert plan_capacities(model, [(a, b, 1)], margin=1) == dict(prune=len(kept), union=both)
    assert model.unused.capacity == 3
    model.union.capacity -= 2
    assert nnx.jit(lambda model, a, b: model(a, b, 1).dropped)(model, a, b) == 2
    assert overflow(model) == {"union": (both, both - 2)}


def stacked(*tensors):
    return jax.tree.map(lambda *xs: jnp.stack(xs), *tensors)


def sharded(model, xs):
    mesh = jax.make_mesh((2,), ("scans",), (jax.sharding.AxisType.Auto,), devices=jax.devices()[:2])
    one = lambda model, x: model(jax.tree.map(lambda a: a[0], x)).dropped[None]
    return nnx.shard_map(one, mesh=mesh, in_specs=(P(), P("scans")), out_specs=P("scans"))(
        model, xs
    )


@pytest.mark.parametrize("how", ["in turn", "vmap", "shard_map"])
def test_overflow_names_the_layer_and_its_worst_call(how):
    if how == "shard_map" and jax.device_count() < 2:
        pytest.skip("needs two devices")
    xs = sorted([tensor(0), tensor(1)], key=rows_after_down, reverse=True)
    most, fewer = map(rows_after_down, xs)
    model = nnx.Sequential(down(capacity=fewer))
    if how == "in turn":
        dropped = [call(model, x).dropped for x in xs]
    else:
        mapped = nnx.vmap(lambda model, x: model(x).dropped, in_axes=(None, 0))
        dropped = nnx.jit(mapped if how == "vmap" else sharded)(model, stacked(*xs))
    assert most > fewer and list(map(int, dropped)) == [most - fewer, 0]
    assert overflow(model) == {"layers.0": (most, fewer)}


def test_a_model_that_jit_closes_over_runs_and_says_that_it_kept_no_record():
    model, x = nnx.Sequential(down(capacity=5)), tensor()
    assert jax.jit(lambda x: model(x).dropped)(x) == rows_after_down(x) - 5
    with pytest.warns(RuntimeWarning, match="overflow: layers.0 ran in a .* closed over it"):
        overflow(model)
    with pytest.warns(RuntimeWarning, match="output rows did not fit capacity=5"):
        model(x)


def test_a_shortcut_that_does_not_expand_has_the_rows_of_the_main_path():
    options = dict(stride=2, expand=False, rngs=nnx.Rngs(0))
    main, short = StridedConv(2, 2, 3, padding=1, **options), StridedConv(2, 2, 1, **options)
    total, *parts = nnx.jit(lambda f, g, x: (f(x) + g(x), f(x), g(x)))(main, short, tensor())
    assert_close(total.features, sum(part.features for part in parts))


def new(kind, *sizes, **options):
    return kind(*sizes, **options, rngs=nnx.Rngs(0))


def halve(x):
    return new(StridedConv, 2, 2, 2, stride=2)(x)


@pytest.mark.parametrize(
    ("mistake", "pattern"),
    [
        (lambda x: x + halve(x), "must have the same rows, but one is .* as it was built"),
        (lambda x: halve(x) + down(capacity=40)(x), r"after strided\(kernel_size=\(2, 2, 2\)"),
        (lambda x: new(InverseConv, 2, 2, 2)(halve(halve(x)), x), "one strided layer on"),
        (lambda x: new(InverseConv, 2, 2, 3)(halve(x), x), r"that it undoes has \(2, 2, 2\)"),
        (lambda x: new(InverseConv, 2, 2, 3, stride=3)(halve(x), x), r"grid of \(3, 4, 5\), but"),
        (lambda x: down()(x), "StridedConv: .* no capacity yet. Call .*plan_capacities"),
        (lambda x: new(SubmanifoldConv, 2, 2)(x.features), "x is a .* must be a SparseTensor"),
        (lambda x: new(SubmanifoldConv, 5, 2)(x), r"SubmanifoldConv: x.features .* \[N, 5\]"),
        (lambda x: new(SubmanifoldConv, 2, 2, (3, 3))(x), "give the layer a size for each axis"),
        (lambda x: new(SubmanifoldConv, 2, 2, 2), "SubmanifoldConv: .* must be odd"),
        (lambda x: new(SubmanifoldConv, 2, 3, feature_group_count=2), "feature_group_count is 2"),
        (lambda x: SparseMaxPool((2, 2))(x), r"SparseMaxPool: kernel_size is \(2, 2\)"),
        (lambda x: overflow(down()), "overflow: model is traced"),
    ],
)
def test_mistakes_are_named_while_tracing(mistake, pattern):
    with pytest.raises((ValueError, TypeError), match=pattern):
        jax.eval_shape(mistake, tensor())


@pytest.mark.parametrize(
    ("samples", "margin", "pattern"),
    [(tensor, 1.25, "must be a list"), (list, 1.25, "is empty"), (list, 0.25, "margin is 0.25")],
)
def test_bad_arguments_to_planning_are_named(samples, margin, pattern):
    with pytest.raises((ValueError, TypeError), match=f"plan_capacities: .*{pattern}"):
        plan_capacities(down(), samples(), margin=margin)
