"""Proposal sampling, marching and a whole training step, on a briefly trained chair."""

import functools
import math
import types
from unittest import mock

import jax
import numpy as np

from benchmarks.data import DATA
from benchmarks.fields.plain_jax import HASH_FORMS
from benchmarks.rays import plain_sampling as plain_jax
from benchmarks.timing import Jax, Torch, with_grad
from jax_ext import rays
from jax_ext.examples import nerf
from jax_ext.examples._transforms import read_scene
from jax_ext.examples._views import BOUND

CONFIG = nerf.Config(steps=1024)
MOST_STEPS = math.ceil(2 * BOUND * math.sqrt(3) / CONFIG.step_size)  # along the box's diagonal
STEPS_PER_CALL = 16  # in one loop, which updates the state in place as the example does


def run(report):
    proposal(report)
    if not report.wants("march chair", "march chair x10", "ngp training step"):
        return
    if not (DATA / "chair").exists() or report.implementation != "cuda":
        print("march and the training step need a GPU, and the chair in JAX_EXT_DATA")
        return
    scene = read_scene(DATA / "chair")
    with jax.set_mesh(jax.sharding.Mesh(jax.devices()[:1], "devices")):
        params, grid = nerf.train(CONFIG, scene, quiet=True)
        views = jax.device_put(scene.train)
        march(report, views, grid)
        training_step(report, views, params, grid)


def proposal(report):
    """Nerfacto's first level: 256 proposal intervals resampled to 96."""
    coarse, fine = 256, 96

    def histogram(seed, count, bins):
        edges, weights = jax.random.uniform(jax.random.key(seed), (2, count, bins + 1))
        return weights[:, 1:] ** 4 * 5 / bins, edges.cumsum(1) / edges.sum(1, keepdims=True)

    def sample(edges, weights):
        return rays.importance_sample(edges, weights, fine, implementation=report.implementation)

    def loss(proposal_weights, proposal_edges, weights, edges):
        given = (edges, weights, proposal_edges, proposal_weights)
        return rays.interlevel_loss(*given, implementation=report.implementation)

    for suffix, count in [("", 2**16), (" x10", 10 * 2**16)]:
        names = f"importance_sample{suffix}", f"interlevel_loss{suffix}"
        if not report.wants(*names):
            continue
        args = (*histogram(0, count, coarse), *histogram(1, count, fine))
        plain = Jax(functools.partial(plain_jax.importance_sample, fine), args[1], args[0])
        peers, floor = {} if suffix else {"plain JAX": plain}, 4 * count * (2 * coarse + fine)
        report.compare(names[0], Jax(sample, args[1], args[0]), peers, floor)
        plain = Jax(with_grad(plain_jax.interlevel_loss, 1), *args)
        peers, floor = {} if suffix else {"plain JAX": plain}, 4 * count * (3 * coarse + 2 * fine)
        report.compare(names[1], Jax(with_grad(loss, 1), *args), peers, floor)


def _nerfacc(origins, directions, grid):
    import nerfacc
    import torch

    box = np.append(grid.lower, grid.upper)[None]
    args = [torch.from_numpy(np.array(x)).cuda() for x in (origins, directions, grid.mask, box)]
    return lambda: nerfacc.traverse_grids(*args, step_size=CONFIG.step_size)


def march(report, views, grid):
    """Random training rays, with room for all their samples and a little more."""
    for workload, count in [("march chair", 2**16), ("march chair x10", 10 * 2**16)]:
        if not report.wants(workload):
            continue
        args = (*jax.jit(lambda views, n=count: views.draw(jax.random.key(0), n))(views)[:2], grid)
        ours = functools.partial(rays.march, step_size=CONFIG.step_size, implementation="cuda")
        samples = int(jax.jit(functools.partial(ours, capacity=1))(*args).dropped) + 1
        capacity = -(-samples // 2**16) * 2**16
        print(f"{workload}: {samples} samples, {float(grid.mask.mean()):.1%} of cells occupied")
        plain = functools.partial(
            plain_jax.march, step_size=CONFIG.step_size, capacity=capacity, most_steps=MOST_STEPS
        )
        peers = {
            "nerfacc": Torch(functools.partial(_nerfacc, *args)),
            "plain JAX": Jax(lambda *args, plain=plain: vars(plain(*args)), *args),
        }
        floor = 37 * capacity + 33 * count + grid.mask.size
        report.compare(
            workload,
            Jax(functools.partial(ours, capacity=capacity), *args),
            {} if "x10" in workload else peers,
            floor,
        )


def training_step(report, views, params, grid):
    """The example's own step, and the same with plain JAX in place of this library's three ops."""
    state = (params, nerf.optimizer(CONFIG).init(params))

    def timed(ops):
        def steps(state, grid, views):
            def step(state, key):
                return nerf.train_step(CONFIG, state, grid, views, None, key)

            with mock.patch.object(nerf, "rays", ops):
                return jax.lax.scan(
                    step, state, jax.random.split(jax.random.key(0), STEPS_PER_CALL)
                )

        return Jax(steps, state, grid, views, iterations=STEPS_PER_CALL)

    plain = dict(
        march=functools.partial(plain_jax.march, most_steps=MOST_STEPS), render=plain_jax.render
    )
    forms = [timed(types.SimpleNamespace(hash_encode=form, **plain)) for form in HASH_FORMS]
    report.compare("ngp training step", timed(rays), {"plain JAX": forms})
