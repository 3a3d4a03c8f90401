"""Every op with its vmap axis sharded over devices and its shared inputs replicated."""

import jax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from tests.conformance.entry import entries, one_by_one
from tests.support import assert_close, both_paths


@pytest.mark.sampled
@both_paths
@entries()
def test_sharded_batches_stay_on_their_devices(entry, implementation):
    _, inputs, axes = entry.draw_batch()
    specs = {name: P() if axis is None else P("batch") for name, axis in axes.items()}
    mapped = jax.vmap(entry.function(implementation), (axes,))
    manual = jax.shard_map(mapped, in_specs=(specs,), out_specs=P("batch"))
    devices = jax.devices()[: 2 if jax.device_count() > 1 else 1]

    for kind, fn in [(AxisType.Auto, manual), (AxisType.Auto, mapped), (AxisType.Explicit, mapped)]:
        mesh = jax.make_mesh((len(devices),), ("batch",), (kind,), devices=devices)
        placed = {n: jax.device_put(x, NamedSharding(mesh, specs[n])) for n, x in inputs.items()}
        with jax.set_mesh(mesh):
            compiled = jax.jit(entry.with_gradients(fn)).lower(placed).compile()
            assert_close(compiled(placed), one_by_one(entry), 2 * entry.tolerance())
        assert "all-gather" not in compiled.as_text(), (kind, fn)
