"""Train a sparse U-Net to segment one lidar sweep, and test it on sectors that it never saw."""

import argparse
import dataclasses
import functools
import math
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array
from tqdm import tqdm

import jax_ext
from jax_ext import scatter, sparse
from jax_ext.examples.lidar import _sweep
from jax_ext.examples.lidar._sweep import Sweep
from jax_ext.examples.lidar._unet import WIDTHS, UNet
from jax_ext.nnx import overflow, plan_capacities

SECTORS = 20  # around the sensor; every fifth is held out
ZOOM = 1.05  # the most that augmentation scales a sweep by
MARGIN = 1.2  # of each capacity over the rows that were counted
FEATURES = 5  # height, intensity and the place within the voxel

# By the path that runs. Without kernels, a smaller job keeps the example quick.
DEFAULTS = {
    "cuda": dict(steps=1000, voxel_size=0.1, widths=WIDTHS),
    "jnp": dict(steps=60, voxel_size=0.4, widths=(16, 24, 32)),
}


@dataclasses.dataclass(frozen=True)
class Grid:
    """A cube of voxels about the sensor, and the rows that its occupied ones get."""

    voxel_size: float
    cells: int
    capacity: int

    @classmethod
    def around(cls, xyz: np.ndarray, voxel_size: float, levels: int) -> "Grid":
        """It holds `xyz` turned any way. The capacity is the count now, with a fifth to spare."""
        reach = ZOOM * np.linalg.norm(xyz.astype(np.float64), axis=1).max() / voxel_size
        cells = 2**levels * (min(int(reach), 2**29) // 2 ** (levels - 1) + 1)
        count = len(np.unique(np.floor(xyz / voxel_size), axis=0))
        return cls(voxel_size, cells, int(MARGIN * count) + 64)


@functools.partial(jax.jit, static_argnums=0)
def voxelize(grid: Grid, xyz: Array, intensity: Array) -> tuple[sparse.SparseTensor, sparse.Voxels]:
    offsets = xyz / grid.voxel_size % 1 - 0.5
    voxels = sparse.voxelize(
        xyz,
        jnp.column_stack([xyz[:, 2] / 2, intensity, offsets]),
        lower=-grid.cells / 2 * grid.voxel_size,
        voxel_size=grid.voxel_size,
        shape=(grid.cells,) * 3,
        capacity=grid.capacity,
    )
    return sparse.SparseTensor(voxels.features, voxels.coords, (grid.cells,) * 3), voxels


def segment(model: UNet, grid: Grid, xyz: Array, intensity: Array) -> tuple[Array, Array]:
    """Logits for each point, and the count of voxels that did not fit the grid's capacity."""
    x, voxels = voxelize(grid, xyz, intensity)
    return scatter.gather(model(x), voxels.point_to_voxel), voxels.dropped


def prepare(model: UNet, sweep: Sweep, voxel_size: float, matrices: Sequence[np.ndarray]) -> Grid:
    """A grid for `sweep`. It also plans the model's capacities, on the sweep under each matrix."""
    grid = Grid.around(sweep.xyz, voxel_size, len(model.levels) + 1)
    samples = [voxelize(grid, sweep.xyz @ matrix, sweep.intensity)[0] for matrix in matrices]
    plan_capacities(model, samples, margin=MARGIN)
    return grid


def report_losses(model: UNet, voxels: Array) -> None:
    losses = [f"up to {voxels} voxels did not fit"] if voxels else []
    for layer, (needed, capacity) in overflow(model).items():
        losses.append(f"{layer} needed {needed} rows, and has {capacity}")
    for loss in losses:
        print(f"warning: {loss}", file=sys.stderr)


def augmentation(rng: np.random.Generator) -> np.ndarray:
    """A random turn, mirror image and zoom, as a matrix."""
    matrix = _sweep.turn(rng.uniform(0, 2 * np.pi)) * (rng.choice([-1, 1]), 1, 1)
    return (matrix * rng.uniform(1 / ZOOM, ZOOM)).astype(np.float32)


def train(model: UNet, sweep: Sweep, voxel_size: float, steps: int, seed: int) -> None:
    """A step is one program, voxels and maps included."""
    rng = np.random.default_rng(seed)
    grid = prepare(model, sweep, voxel_size, [augmentation(rng) for _ in range(4)])
    schedule = optax.warmup_cosine_decay_schedule(1e-3, 1e-2, steps // 10, steps + 1)
    optimizer = nnx.Optimizer(model, optax.adamw(schedule, weight_decay=0.05), wrt=nnx.Param)
    structure, state = nnx.split((model, optimizer))

    def loss_of(model: UNet, xyz: Array, intensity: Array, label: Array) -> tuple[Array, Array]:
        logits, dropped = segment(model, grid, xyz, intensity)
        losses = optax.softmax_cross_entropy(logits, jax.nn.one_hot(label, logits.shape[1]))
        return losses.sum() / (label >= 0).sum(), dropped

    @functools.partial(jax.jit, donate_argnums=0)
    def step(state: Any, worst: Array, matrix: Array, xyz: Array, *rest: Array) -> Any:
        model, optimizer = nnx.merge(structure, state)
        moved = jnp.matmul(xyz, matrix, precision="highest")
        (loss, dropped), gradients = nnx.value_and_grad(loss_of, has_aux=True)(model, moved, *rest)
        optimizer.update(model, gradients)
        return nnx.state((model, optimizer)), jnp.maximum(worst, dropped), loss

    points = jax.device_put((sweep.xyz, sweep.intensity, sweep.label))
    worst = jnp.int32(0)
    for i in (progress := tqdm(range(steps), desc="training", unit="step")):
        state, worst, loss = step(state, worst, augmentation(rng), *points)
        if i % 20 == 0 or i == steps - 1:  # reading the loss waits for the device
            progress.set_postfix(loss=f"{loss:.3f}")
    nnx.update((model, optimizer), state)
    report_losses(model, worst)


def predict(model: UNet, sweep: Sweep, voxel_size: float) -> np.ndarray:
    model.eval()
    grid = prepare(model, sweep, voxel_size, [np.eye(3, dtype=np.float32)])
    points = jax.device_put((sweep.xyz, sweep.intensity))
    logits, dropped = nnx.jit(segment, static_argnums=1)(model, grid, *points)
    report_losses(model, dropped)
    return np.asarray(logits).argmax(1)


def held_out_sectors(xyz: np.ndarray) -> np.ndarray:
    """Whole sectors, because a point picked at random would lie next to one that was trained on."""
    turns = np.arctan2(xyz[:, 1], xyz[:, 0]) / (2 * np.pi) % 1
    return (turns * SECTORS).astype(int) % 5 == 2


def scores(predicted: np.ndarray, truth: np.ndarray) -> tuple[float, float]:
    """Accuracy, and the mean intersection over union of the classes that occur in `truth`."""
    pairs = ((predicted == c, truth == c) for c in np.unique(truth))
    overlaps = [(ours & true).sum() / (ours | true).sum() for ours, true in pairs]
    return float((predicted == truth).mean()), float(np.mean(overlaps))


def _positive(kind: type) -> Callable[[str], Any]:
    def positive(text: str) -> Any:
        if not 0 < (value := kind(text)) < math.inf:
            raise ValueError(text)
        return value

    return positive


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m jax_ext.examples.lidar", description=__doc__)
    add, here = parser.add_argument, " (here: %(default)s)"
    add(
        "--data",
        type=Path,
        metavar="FILE",
        help="a labelled point cloud in metres, z up: .bin, PCD, PLY, LAS, LAZ, .npy or .npz. It "
        "needs a field `label`, a LAS classification or a SemanticKITTI .label file. By default, a "
        "small made-up street",
    )
    add("--columns", nargs="+", metavar="NAME", help="of a .bin or .npy, such as x y z intensity")
    add("--out", type=Path, default=Path("out/lidar"), metavar="DIR", help="for the picture" + here)
    add("--steps", type=_positive(int), help="of training" + here)
    add("--voxel-size", type=_positive(float), help="in metres" + here)
    add("--widths", type=_positive(int), nargs="+", help="channels at each level" + here)
    add("--seed", type=int, default=0)
    parser.set_defaults(**DEFAULTS[jax_ext.default_implementation()])
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> None:
    args, path = parse(argv), jax_ext.default_implementation()
    try:
        sweep = _sweep.load(args.data, args.columns) if args.data else _sweep.street()
        held_out = held_out_sectors(sweep.xyz)
        tested, seen = held_out & (sweep.label >= 0), ~held_out
        if not tested.any() or not (sweep.label[seen] >= 0).any():
            raise ValueError("its labelled points must lie all around the origin, to be split")
        args.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        sys.exit(f"error: {error}")
    except ValueError as error:
        sys.exit(f"error: cannot use {args.data}: {error}")
    print(f"Running the {path} path on {jax.devices()[0].device_kind}")
    print(f"{len(sweep.xyz):,} points, {len(sweep.names)} classes, voxels of {args.voxel_size} m")

    dtype = jnp.bfloat16 if path == "cuda" else jnp.float32
    model = UNet(FEATURES, len(sweep.names), args.widths, dtype=dtype, rngs=nnx.Rngs(args.seed))
    training = Sweep(sweep.xyz[seen], sweep.intensity[seen], sweep.label[seen], sweep.names)
    train(model, training, args.voxel_size, args.steps, abs(args.seed))
    predicted = predict(model, sweep, args.voxel_size)

    truth, majority = sweep.label[tested], np.bincount(training.label + 1)[1:].argmax()
    print(f"Held out: {len(truth):,} points of {len(np.unique(truth))} classes")
    contenders = {"U-Net": predicted[tested], f"majority class ({sweep.names[majority]})": majority}
    for name, guess in contenders.items():
        print("  {}: accuracy {:.1%}, mIoU {:.1%}".format(name, *scores(guess, truth)))
    _sweep.picture(sweep, predicted, held_out).save(args.out / "segmentation.png")
    print(f"Wrote {args.out / 'segmentation.png'}")
