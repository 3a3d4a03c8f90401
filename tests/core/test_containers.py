"""Every container survives pickle, Flax, Orbax and a serialised export."""

import functools
import pickle
import subprocess
import sys

import flax.serialization
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

from jax_ext import bev, rays, scatter, sparse

COORDS = [[0, 0, 0, 0], [0, 1, 1, 1]]
GRID = functools.partial(rays.OccupancyGrid.create, -1, 1, 2)
MAKERS = {
    "Packing": lambda: rays.Packing.from_counts([1, 2]),
    "ordered Packing": lambda: rays.Packing.from_ray_ids([1, 0], 2),
    "OccupancyGrid": GRID,
    "Samples": lambda: rays.march([[0.0, 0, 0]], [[1.0, 0, 0]], GRID(), step_size=0.5, capacity=3),
    "Rendering": lambda: rays.render([[1.0]], [[[0.5]]], 1.0, 2.0),
    "scatter.Plan": lambda: scatter.plan([1, 0], 2),
    "bev.Plan": lambda: bev.plan([[[1, 0, 0]]], (2, 1, 1)),
    "submanifold KernelMap": lambda: sparse.submanifold_map(COORDS, (2, 2, 2), 1).inverse(),
    "KernelMap": lambda: sparse.conv_map(COORDS, (2, 2, 2), 2, stride=2, capacity=1),
    "Voxels": lambda: sparse.voxelize(
        [[0.5] * 3], [[1.0]], lower=0, voxel_size=1, shape=(1, 1, 1), capacity=1
    ),
}


def blank(tree):
    return jax.tree.map(jax.numpy.zeros_like, tree)


def through_pickle(tree, folder):
    return pickle.loads(pickle.dumps(tree))


def through_flax(tree, folder):
    return flax.serialization.from_bytes(blank(tree), flax.serialization.to_bytes(tree))


def through_orbax(tree, folder):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "saved", tree)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "saved", blank(tree))


def through_export(tree, folder):
    exported = jax.export.export(jax.jit(lambda tree: tree))(tree)
    return jax.export.deserialize(exported.serialize()).call(tree)


@pytest.mark.parametrize("trip", [through_pickle, through_flax, through_orbax, through_export])
def test_round_trip(trip, tmp_path):
    containers = {name: make() for name, make in MAKERS.items()}
    restored = trip(containers, tmp_path)
    assert jax.tree.structure(restored) == jax.tree.structure(containers)
    jax.tree.map(
        functools.partial(np.testing.assert_array_equal, strict=True), restored, containers
    )


def test_a_grid_that_flax_restored_can_be_updated():
    grid = through_flax(GRID(), None)
    assert grid.update(jax.random.key(0), lambda x: x[:, 0], step_size=1, fraction=0.5).mask.any()


@pytest.mark.parametrize("modules", ["jax_ext, flax", "flax, jax_ext"])
def test_flax_knows_the_containers_whichever_is_imported_first(modules):
    code = f"import {modules}; print(flax.serialization.to_state_dict(jax_ext.rays.Packing(1, 2)))"
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert printed == "{'starts': 1, 'counts': 2, 'order': None}\n"
