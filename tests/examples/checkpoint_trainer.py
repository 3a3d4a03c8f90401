"""A stand-in for a training program, for tests that need a process of their own.

Usage: checkpoint_trainer.py FOLDER LAST_STEP [COORDINATOR PROCESS_ID]
"""

import sys

import jax
import jax.numpy as jnp
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jax_ext.examples._common.checkpoints import Checkpoints

SIZE = 50_000


def initial():
    return dict(weights=jnp.arange(SIZE), key=jax.random.key(7))


def total_after(step):
    return SIZE * (SIZE - 1) // 2 + SIZE * step


def main(folder, last, coordinator=None, process_id=None):
    if coordinator:
        jax.distributed.initialize(
            coordinator, 2, int(process_id), coordinator_bind_address=coordinator
        )
    replicated = NamedSharding(Mesh(jax.devices(), "rays"), PartitionSpec())
    advance = jax.jit(lambda state: state | dict(weights=state["weights"] + 1), donate_argnums=0)
    state, first = jax.jit(initial, out_shardings=replicated)(), 0
    with Checkpoints(folder, "trainer") as checkpoints:
        if checkpoints.steps():
            saved = checkpoints.latest()
            state, first = saved.restore(state), saved.step
        multihost_utils.sync_global_devices("every process has read the folder")
        for step in range(first + 1, int(last) + 1):
            state = advance(state)
            checkpoints.save(step, state, dict(step=step))
            print(step, int(state["weights"].sum()), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
