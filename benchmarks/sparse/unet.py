"""A training step of a U-Net, here and in spconv: maps, both passes and AdamW.

The network is the lidar example's or, if `full_size`, MinkUNet34C.
Both compute in float16 with float32 parameters, and both are timed by the wall clock.
"""

import functools
import importlib
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from benchmarks.sparse import minkunet, workloads
from benchmarks.timing import Jax, Timing, Torch
from jax_ext.examples.lidar._train import FEATURES, MARGIN
from jax_ext.examples.lidar._unet import WIDTHS, UNet
from jax_ext.nnx import plan_capacities
from jax_ext.sparse import SparseTensor

CLASSES = 23


def _inputs(batch: int, full_size: bool):
    coords, shape = workloads.voxels("lidar", batch)
    rng = np.random.default_rng(0)
    multiple = 2 ** (len(minkunet.LEVELS) if full_size else len(WIDTHS) - 1)
    features = rng.standard_normal((len(coords), FEATURES), np.float32)
    labels = rng.integers(0, CLASSES, len(coords))
    return features, labels, coords, tuple(-(-n // multiple) * multiple for n in shape)


def ours(batch: int, full_size: bool = False) -> Jax:
    features, labels, coords, shape = _inputs(batch, full_size)

    @jax.jit
    def start():
        network = minkunet.MinkUNet if full_size else functools.partial(UNet, widths=WIDTHS)
        model = network(FEATURES, CLASSES, dtype=jnp.float16, rngs=nnx.Rngs(0))
        return nnx.split((model, nnx.Optimizer(model, optax.adamw(1e-3), wrt=nnx.Param)))

    structure, state = start()
    model, optimizer = nnx.merge(structure, state)
    plan_capacities(model, [SparseTensor(features, coords, shape)], margin=MARGIN)
    structure, state = nnx.split((model, optimizer))
    leaves, tree = jax.tree.flatten(state)

    def step(leaves, features, labels, coords):
        model, optimizer = nnx.merge(structure, jax.tree.unflatten(tree, leaves))
        x = SparseTensor(features, coords, shape)

        def loss_of(model):
            logits = model(x)
            return optax.softmax_cross_entropy(logits, jax.nn.one_hot(labels, CLASSES)).mean()

        loss, gradients = nnx.value_and_grad(loss_of)(model)
        optimizer.update(model, gradients)
        return loss, jax.tree.leaves(nnx.state((model, optimizer)))

    return Jax(step, leaves, features, labels, coords)


def _torch_unet(sp):
    import torch
    from torch import nn

    def unit(kind, inputs, outputs, size, key, **options):
        conv = kind(inputs, outputs, size, bias=False, indice_key=key, fp32_accum=True, **options)
        return sp.SparseSequential(conv, nn.BatchNorm1d(outputs), nn.ReLU(inplace=True))

    class Block(nn.Module):
        def __init__(self, inputs, outputs, level):
            super().__init__()
            self.first = unit(sp.SubMConv3d, inputs, outputs, 3, f"within{level}")
            self.second = unit(sp.SubMConv3d, outputs, outputs, 3, f"within{level}")

        def forward(self, x):
            x = self.first(x)
            y = self.second(x)
            return y.replace_feature(x.features + y.features)

    class Level(nn.Module):
        def __init__(self, i):
            super().__init__()
            fine, coarse = WIDTHS[i : i + 2]
            self.down = unit(sp.SparseConv3d, fine, coarse, 2, f"down{i}", stride=2)
            self.encode = Block(coarse, coarse, i + 1)
            self.below = Level(i + 1) if i + 2 < len(WIDTHS) else nn.Identity()
            self.up = unit(sp.SparseInverseConv3d, coarse, fine, 2, f"down{i}")
            self.decode = Block(2 * fine, fine, i)

        def forward(self, x):
            y = self.up(self.below(self.encode(self.down(x))))
            return self.decode(y.replace_feature(torch.cat([x.features, y.features], 1)))

    return nn.Sequential(Block(FEATURES, WIDTHS[0], 0), Level(0)), nn.Linear(WIDTHS[0], CLASSES)


class Peer:
    def __init__(self, package: str, batch: int, full_size: bool = False):
        self.package, self.batch, self.full_size = package, batch, full_size

    def measure(self) -> Timing:
        # spconv keeps the tiling that it first tuned for a layer's channels. In this process, one
        # tuned on the small levels here would slow the single layers.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as apart:
            return apart.submit(self._measure).result()

    def _measure(self) -> Timing:
        return Torch(self._prepare, calls=3).measure()

    def _prepare(self) -> Callable:
        import torch

        sp = importlib.import_module(f"{self.package}.pytorch")
        *arrays, shape = _inputs(self.batch, self.full_size)
        features, labels, coords = (torch.from_numpy(x).cuda() for x in arrays)
        parts = minkunet.in_spconv(sp, FEATURES, CLASSES) if self.full_size else _torch_unet(sp)
        body, head = (module.cuda() for module in parts)
        optimizer = torch.optim.AdamW([*body.parameters(), *head.parameters()], 1e-3, fused=True)

        def step():
            with torch.autocast("cuda", torch.float16):
                x = sp.SparseConvTensor(features.half(), coords, list(shape), self.batch)
                loss = torch.nn.functional.cross_entropy(head(body(x).features), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

        return step
