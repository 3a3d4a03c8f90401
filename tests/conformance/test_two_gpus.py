"""What XLA's GPU compiler makes of each op on two devices. None of this needs a GPU."""

import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from jax_ext import fields, scatter
from jax_ext._core import sharding
from tests import gpu_compiler
from tests.conformance.entry import all_entries

ENTRIES = {f"{family}.{entry.name}": entry for family, entry in all_entries() if entry.kernels}
ONE_OF_EACH_FAMILY = list({name.split(".")[0]: name for name in reversed(ENTRIES)}.values())

ROWS = 2**13
TABLE, IDS = np.ones((2, 64, 2), np.float32), np.zeros(ROWS, np.int32)
# Ops whose rows are sharded over one table: the kernel that sums it, the program and its arguments.
TABLES = {
    "segment_sum": (
        "segment_sum",
        lambda data, ids: scatter.segment_sum(data, ids, 64),
        {"data": (np.ones((ROWS, 4), np.float32), P("x")), "ids": (IDS, P("x"))},
    ),
    "gather": (
        "segment_sum",
        jax.grad(lambda table, ids: jnp.sin(scatter.gather(table, ids)).sum()),
        {"table": (TABLE[0], P()), "ids": (IDS, P("x"))},
    ),
    "mlp": (
        "mlp_backward",
        jax.grad(
            lambda w, x: jnp.sin(fields.mlp([w], x, dtype="bfloat16", implementation="cuda")).sum()
        ),
        {"w": (TABLE[0], P()), "x": (np.ones((ROWS, 64), np.float32), P("x"))},
    ),
    "hash_encode": (
        "hash_spread",
        jax.grad(lambda table, x: jnp.sin(fields.hash_encode(table, x, (2, 9))).sum()),
        {"table": (TABLE, P()), "x": (np.ones((ROWS, 3), np.float32), P("x"))},
    ),
}


def compile_batch(name, axis_type):
    entry = ENTRIES[name]
    _, inputs, axes = entry.draw_batch()
    specs = {name: P() if axis is None else P("x") for name, axis in axes.items()}
    fn = entry.with_gradients(jax.vmap(entry.function("cuda"), (axes,)))
    return gpu_compiler.compiled(fn, (inputs,), (specs,), axis_type=axis_type)


def compile_table(name, axis_type):
    _, fn, arguments = TABLES[name]
    args, specs = zip(*arguments.values(), strict=True)
    return gpu_compiler.compiled(fn, args, specs, axis_type=axis_type)


def compile_everything():
    auto, explicit = AxisType.Auto, AxisType.Explicit
    texts = {f"batch {name} Auto": compile_batch(name, auto) for name in ENTRIES}
    texts |= {
        f"batch {name} Explicit": compile_batch(name, explicit) for name in ONE_OF_EACH_FAMILY
    }
    texts |= {f"rows {n} {t.name}": compile_table(n, t) for n in TABLES for t in (auto, explicit)}
    divided = jax.vmap(lambda x: scatter.segment_max(x, x, 9, implementation="cuda") // 2)
    texts["divided"] = gpu_compiler.compiled(divided, (IDS.reshape(4, -1),), (P("x"),))
    jax.clear_caches()
    with mock.patch.object(sharding, "batch_attributes", lambda *_: {}):
        texts |= {f"batch {name} broken": compile_batch(name, auto) for name in ONE_OF_EACH_FAMILY}
        texts |= {f"rows {name} broken": compile_table(name, auto) for name in TABLES}
    return texts


@pytest.fixture(scope="module")
def programs():
    return gpu_compiler.run(compile_everything)


def kernels(text):
    return set(re.findall(r'custom_call_target="jax_ext_(\w+)"', text))


def count(collective, text):
    return len(re.findall(rf" {collective}(?:-start)?\(", text))


def check_batch(name, text):
    entry = ENTRIES[name]
    assert kernels(text) == set(entry.kernels)
    for collective in ("all-gather", "all-to-all", "collective-permute"):
        assert count(collective, text) == 0, collective
    shared_gradients = len(set(entry.shared) & set(entry.wrt))
    loops = count("while", text) if entry.loops else 0  # each asks twice whether any device goes on
    assert bool(shared_gradients) <= count("all-reduce", text) <= shared_gradients + 2 * loops


def check_table(name, text):
    assert TABLES[name][0] in kernels(text)
    assert count("all-gather", text) == 0, "all-gather"
    assert count("all-reduce", text) == 1


@pytest.mark.parametrize(
    ("name", "mode"),
    [(name, "Auto") for name in ENTRIES] + [(name, "Explicit") for name in ONE_OF_EACH_FAMILY],
)
def test_a_sharded_batch_stays_on_its_devices(programs, name, mode):
    check_batch(name, programs[f"batch {name} {mode}"])


@pytest.mark.parametrize("mode", ["Auto", "Explicit"])
@pytest.mark.parametrize("name", TABLES)
def test_a_shared_table_costs_one_all_reduce(programs, name, mode):
    check_table(name, programs[f"rows {name} {mode}"])


@pytest.mark.parametrize("name", ONE_OF_EACH_FAMILY)
def test_the_batch_check_fails_without_the_sharding_attributes(programs, name):
    with pytest.raises(AssertionError, match="all-gather"):
        check_batch(name, programs[f"batch {name} broken"])


@pytest.mark.parametrize("name", TABLES)
def test_the_table_check_fails_without_the_sharding_attributes(programs, name):
    with pytest.raises(AssertionError, match="all-gather"):
        check_table(name, programs[f"rows {name} broken"])


def test_a_result_can_go_straight_into_nested_functions(programs):
    assert kernels(programs["divided"]) == {"segment_extremum"}
