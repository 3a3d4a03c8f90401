"""The host's time for one call on tiny inputs, with default options: python -m benchmarks.dispatch

Each op is timed outside `jit`, under `jit`, and in a jitted step that also carries 300 arrays, as a
training step does. An effect in an op would make that step far slower than the one with no op.

Outside `jit`, an op that checks its data must also wait for the device. The last line is the cost
of that alone.
"""

import argparse
import functools
import re

import jax
import jax.numpy as jnp

from benchmarks.timing import wall_micros
from jax_ext import bev, pixels, rays, scatter, sparse

STATE_ARRAYS = 300


def workloads():
    """`{name: (op, *arrays)}`."""
    given = functools.partial
    x, points, ids = jnp.ones(8), jnp.full((8, 3), 0.5), jnp.arange(8)
    counts, coords = jnp.array([3, 5]), jnp.zeros((8, 4), int).at[:, 3].set(ids)
    shape, grid = (1, 1, 8), rays.OccupancyGrid.create(0, 1, 2)
    voxels = dict(lower=0, voxel_size=1, shape=shape, capacity=8)
    kernel_map = sparse.submanifold_map(coords, shape, 1)
    return {
        "no op": (jnp.sin, x),
        "render": (rays.render, x, points, x, x, rays.Packing.from_counts(counts)),
        "Packing.from_counts": (rays.Packing.from_counts, counts),
        "march": (given(rays.march, step_size=0.5, capacity=32), points, points, grid),
        "hash_encode": (given(rays.hash_encode, resolutions=(2,)), jnp.ones((1, 8, 2)), points),
        "segment_mean": (given(scatter.segment_mean, num_segments=8), x, ids),
        "voxel_pool": (given(bev.voxel_pool, grid=(1, 1, 1)), points[None], coords[None, :, :3]),
        "voxelize": (given(sparse.voxelize, **voxels), points, points),
        "conv_map": (given(sparse.conv_map, shape=shape, kernel_size=1, capacity=8), coords),
        "conv": (sparse.conv, points, jnp.ones((1, 1, 1, 3, 3)), kernel_map),
        "unpack": (given(pixels.unpack, format="rgba"), ids.astype(jnp.uint32)),
    }


def times(op, *arrays):
    """Microseconds outside `jit`, under it, and in a step with a large state."""
    state = [jnp.zeros(1) for _ in range(STATE_ARRAYS)]
    jitted = jax.jit(op)
    step = jax.jit(lambda state, *arrays: (state, op(*arrays)))
    calls = lambda: op(*arrays), lambda: jitted(*arrays), lambda: step(state, *arrays)
    return [wall_micros(call, jax.block_until_ready) for call in calls]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.dispatch", description=__doc__)
    parser.add_argument("--match", default="", help="only ops that match this pattern")
    match = parser.parse_args().match
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}; microseconds for one call")
    print(f"{'':22}{'eager':>10}{'jitted':>10}{f'{STATE_ARRAYS} arrays':>12}")
    for name, workload in workloads().items():
        if re.search(match, name):
            eager, jitted, large = times(*workload)
            print(f"{name:22}{eager:10.0f}{jitted:10.0f}{large:12.0f}", flush=True)
    count, add_one = jnp.int32(0), jax.jit(lambda x: x + 1)
    waited = wall_micros(lambda: add_one(count).block_until_ready(), lambda _: None)
    print(f"{'no op, and a wait':22}{'':10}{waited:10.0f}")


if __name__ == "__main__":
    main()
