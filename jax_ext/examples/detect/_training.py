"""Training the detector, and running it."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array
from tqdm import tqdm

from jax_ext.examples.detect._detector import Detector, Grid, detections, losses
from jax_ext.examples.detect._scene import Scene
from jax_ext.nnx import overflow, plan_capacities

TRIED = 100  # batches from which capacities are planned
MARGIN = 1.2  # on the rows that those need


def _planned(model: Detector, grid: Grid, batches: Sequence[Array], margin: float) -> Grid:
    """The grid with room for the voxels of these batches of points. The model is given room too."""
    voxelize = jax.jit(grid.voxelize)
    tensors = [voxelize(points)[0] for points in batches]
    plan_capacities(model, [(x, len(batches[0])) for x in tensors], margin=margin)
    most = max(int(x.valid.sum()) for x in tensors)
    return dataclasses.replace(grid, capacity=int(margin * most) + 1)


def train(
    model: Detector, grid: Grid, draw: Callable[[Array], Scene], key: Array, steps: int, batch: int
) -> list[str]:
    """Returns the parts of the model that ran out of rows in some step.

    A step is one program: it draws scenes, voxelises them, builds the maps and updates the weights.
    """
    draw_batch = jax.jit(
        lambda i: jax.vmap(draw)(jax.random.split(jax.random.fold_in(key, i), batch))
    )
    grid = _planned(model, grid, [draw_batch(i).points for i in range(min(steps, TRIED))], MARGIN)
    schedule = optax.warmup_cosine_decay_schedule(1e-3, 1e-2, steps // 10, steps + 1)
    rule = optax.chain(optax.clip_by_global_norm(5), optax.adamw(schedule, weight_decay=0.02))
    optimizer = nnx.Optimizer(model, rule, wrt=nnx.Param)
    structure, state = nnx.split((model, optimizer))

    def loss_of(model: Detector, scenes: Scene) -> tuple[Array, Array]:
        voxels, dropped = grid.voxelize(scenes.points)
        totals, objects = jax.vmap(losses)(*model(voxels, batch), scenes)
        return totals.sum() / jnp.maximum(objects.sum(), 1), dropped

    @functools.partial(jax.jit, donate_argnums=0)
    def step(state: Any, lost: Array, i: Array) -> Any:
        model, optimizer = nnx.merge(structure, state)
        (loss, dropped), gradients = nnx.value_and_grad(loss_of, has_aux=True)(model, draw_batch(i))
        optimizer.update(model, gradients)
        return nnx.state((model, optimizer)), lost | (dropped > 0), loss

    lost = jnp.array(False)
    for i in (progress := tqdm(range(steps), desc="training", unit="step", smoothing=0.02)):
        state, lost, loss = step(state, lost, i)
        if i % 20 == 0 or i == steps - 1:  # reading the loss waits for the device
            progress.set_postfix(loss=f"{loss:.3f}")
    nnx.update((model, optimizer), state)
    return ["the voxeliser"] * bool(lost) + list(overflow(model))


def detect(model: Detector, grid: Grid, points: Array) -> tuple[Array, Array]:
    """The boxes and scores of scenes `[S, P, 3]`, one scene at a time."""
    model.eval()
    batches = [scene[None] for scene in points]
    grid = _planned(model, grid, batches, 1)

    @nnx.jit
    def run(model: Detector, batch: Array) -> tuple[Array, Array]:
        return jax.vmap(detections)(*model(grid.voxelize(batch)[0], 1))

    found, scores = zip(*(run(model, batch) for batch in batches), strict=True)
    return jnp.concatenate(found), jnp.concatenate(scores)
