"""Proposal sampling, and marching on a briefly trained chair."""

import functools

import jax
import numpy as np

from benchmarks.nerf.suite import CONFIG, MOST_STEPS, trained
from benchmarks.rays import plain_sampling as plain_jax
from benchmarks.timing import Jax, Torch, with_grad
from jax_ext import rays


def run(report):
    proposal(report)
    if report.wants("march chair", "march chair x10") and (chair := trained(report, "chair")):
        grid = rays.OccupancyGrid(**chair.trainer.state["grid"])
        march(report, chair.trainer.data.views, grid)


def proposal(report):
    """Nerfacto's first level: 256 proposal intervals resampled to 96."""
    coarse, fine = 256, 96

    def histogram(seed, count, bins):
        edges, weights = jax.random.uniform(jax.random.key(seed), (2, count, bins + 1))
        return weights[:, 1:] ** 4 * 5 / bins, edges.cumsum(1) / edges.sum(1, keepdims=True)

    def sample(edges, weights):
        return rays.importance_sample(edges, weights, fine)

    def loss(proposal_weights, proposal_edges, weights, edges):
        return rays.interlevel_loss(edges, weights, proposal_edges, proposal_weights)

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
        ours = functools.partial(rays.march, step_size=CONFIG.step_size)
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
