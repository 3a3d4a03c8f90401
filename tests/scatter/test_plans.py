"""Plans, and what the scatter ops cost under vmap, sharding and lowering."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jax_ext import scatter
from tests.scatter import oracles
from tests.scatter.patterns import draw_ids
from tests.support import assert_close, both_paths, cuda_text, needs_kernels


@both_paths
def test_a_plan_goes_wherever_ids_go(implementation):
    rng, options = np.random.default_rng(0), dict(implementation=implementation)
    data, ids = rng.normal(size=(30, 20)).astype("f4"), draw_ids(rng, "hostile", 30, 6)

    @jax.jit
    def use(ids):
        table = scatter.segment_sum(data, ids, 6, **options)
        return (
            scatter.segment_argmax(data, ids, 6, **options),
            scatter.spread(table, data, ids, **options),
            scatter.spread_add(table, table, ids, ids, **options),
            jax.grad(lambda t: (scatter.gather(t, ids, **options) * data).sum())(table),
        )

    assert_close(use(scatter.plan(ids, 6, **options)), use(ids))


def test_a_plan_for_other_sizes_is_refused():
    plan = scatter.plan([0, 1, 1], 2)
    with pytest.raises(ValueError, match="Plan for 2 segments, but must be one for 3"):
        scatter.segment_sum(jnp.ones(3), plan, 3)
    with pytest.raises(ValueError, match="gather: indices is a Plan for 2 segments"):
        scatter.gather(jnp.ones(5), plan)
    with pytest.raises(ValueError, match=r"is a Plan for shape \(3,\).*\(4,\)"):
        scatter.segment_max(jnp.ones(4), plan)
    with pytest.raises(ValueError, match="cannot be sliced"):
        scatter.segment_sum(jnp.ones(2), jax.tree.map(lambda x: x[:2], plan))


@both_paths
@pytest.mark.parametrize("planned", [False, True])
def test_grad_of_vmap_makes_one_table_gradient(implementation, planned):
    ids, table = np.random.default_rng(0).integers(0, 1000, (64, 5)), jnp.ones((1000, 20))

    def ray(table, ids):
        ids = scatter.plan(ids, 1000, implementation=implementation) if planned else ids
        return scatter.gather(table, ids, implementation=implementation).sum()

    gradient = jax.grad(lambda table: jax.vmap(ray, (None, 0))(table, ids).sum())
    assert "64,1000" not in str(jax.make_jaxpr(gradient)(table))
    expected = np.bincount(ids.ravel(), minlength=1000)[:, None] * np.ones(20)
    assert_close(jax.jit(gradient)(table), expected)


@both_paths
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("planned", [False, True])
def test_sharded_rows_cost_one_all_reduce(implementation, kind, planned):
    if jax.device_count() < 2:
        pytest.skip("needs several devices")
    rng = np.random.default_rng(0)
    data, ids = rng.normal(size=(64, 20)).astype("f4"), draw_ids(rng, "hostile", 64, 7)
    mesh = jax.make_mesh((2,), ("rows",), (kind,), devices=jax.devices()[:2])
    where = scatter.plan(ids, 7) if planned else ids
    placed = jax.device_put((data, where), NamedSharding(mesh, P("rows")))
    reduce = functools.partial(scatter.segment_sum, num_segments=7, implementation=implementation)
    with jax.set_mesh(mesh):
        compiled = jax.jit(reduce).lower(*placed).compile()
        assert_close(compiled(*placed), oracles.segment("sum", data, ids, 7))
    assert len(re.findall(r" all-reduce(?:-start)?\(", compiled.as_text())) == 1
    assert "all-gather" not in compiled.as_text()


@needs_kernels
@pytest.mark.parametrize(
    ("name", "width", "options", "strategy"),
    [
        ("sum", 4, {}, "atomics"),
        ("sum", 4, dict(deterministic=True), "sort"),
        ("sum", 128, {}, "sort"),
        ("sum", 128, dict(indices_are_sorted=True), "presorted"),
        ("max", 4, {}, "atomics"),
        ("argmax", 4, {}, "ranks"),
        ("argmax", 128, {}, "sort"),
    ],
)
def test_default_strategy_and_workspace(name, width, options, strategy):
    rows = 2**20
    reduce = functools.partial(getattr(scatter, f"segment_{name}"), num_segments=50_000, **options)
    shapes = jax.ShapeDtypeStruct((rows, width), "f4"), jax.ShapeDtypeStruct((rows,), "i4")
    text = cuda_text(reduce, *shapes)
    assert f'strategy = "{strategy}"' in text
    assert all(int(words) < 7 * rows for words in re.findall(r"tensor<(\d+)xui32>", text))


@needs_kernels
@pytest.mark.parametrize(
    ("rows", "dtype", "options", "kernel"),
    [
        (4096, "float32", {}, False),
        (4097, "float32", {}, True),
        (100, "bfloat16", {}, True),
        (100, "float32", dict(deterministic=True), True),
        (100, "float32", dict(implementation="cuda"), True),
    ],
)
def test_only_small_plain_reductions_are_left_to_xla(rows, dtype, options, kernel):
    shapes = jax.ShapeDtypeStruct((rows, 3), dtype), jax.ShapeDtypeStruct((rows,), "i4")
    for op in (scatter.segment_sum, scatter.segment_max):
        text = cuda_text(functools.partial(op, num_segments=5, **options), *shapes)
        assert ("jax_ext_segment" in text) == kernel


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["sum", "mean", "max", "min", "argmax", "argmin"])
def test_what_is_left_to_xla_agrees_with_the_kernels(name):
    rng = np.random.default_rng(0)
    data = rng.choice(np.float32([-np.inf, -2, -1, 0, 1, 2, np.inf, np.nan]), (300, 3))
    reduce = functools.partial(
        getattr(scatter, f"segment_{name}"), data, rng.integers(-5, 99, 300), 90
    )
    assert_close(reduce(), reduce(implementation="cuda"))
