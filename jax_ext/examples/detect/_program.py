"""Train a CenterPoint-style detector of cars in lidar sweeps, and score it on unseen ones."""

import argparse
import functools
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

import jax_ext
from jax_ext import boxes, scenes
from jax_ext.examples._common import compile_cache
from jax_ext.examples.detect import _streets, _sweep
from jax_ext.examples.detect._detector import CELL, Detector, Grid
from jax_ext.examples.detect._picture import picture
from jax_ext.examples.detect._scene import Scene
from jax_ext.examples.detect._training import detect, train

REACH = 25.6  # of a training scene, in metres
THRESHOLDS = (0.5, 0.7)

# By the path that runs. Without kernels, a smaller job keeps the example quick.
DEFAULTS = {
    "cuda": dict(steps=2000, batch=8, widths=(16, 32, 64), scenes=128),
    "jnp": dict(steps=900, batch=1, widths=(16, 32), scenes=32),
}


class Data(NamedTuple):
    draw: Callable[[Array], Scene]  # a training scene for each key
    test: Scene  # a batch
    test_reach: float
    description: str


def _generated(args: argparse.Namespace) -> Data:
    draw = functools.partial(_streets.street, reach=REACH)
    keys = jax.random.split(jax.random.key(2**31), args.scenes)  # a seed that training never has
    test = jax.jit(lambda keys: jax.lax.map(draw, keys))(keys)
    return Data(draw, test, REACH, f"{args.scenes} new streets")


def _real(args: argparse.Namespace, voxel_size: float) -> Data:
    sweep, classes = _sweep.load(args.data, args.boxes, args.classes, args.columns)
    seen, held_out = _sweep.split(sweep, voxel_size / 2)
    print(f"Training on {(~seen.ignored).sum()} boxes: {', '.join(classes) or 'of no named class'}")
    draw = functools.partial(_sweep.augmented, scene=seen, reach=REACH)
    test = jax.tree.map(lambda x: x[None], held_out)
    return Data(draw, test, _sweep.REACH, "the held-out sector")


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m jax_ext.examples.detect", description=__doc__)
    add, here = parser.add_argument, " (here: %(default)s)"
    add(
        "--data",
        type=Path,
        metavar="FILE",
        help="one sweep, in metres with z up: an .npz with xyz [P, 3], boxes [M, 7] and optionally "
        "box_label [M], or any point cloud together with --boxes. By default, generated streets",
    )
    add("--boxes", type=Path, metavar="FILE", help=f"text, with lines of {_sweep.LINE}")
    add("--classes", nargs="+", help="of the boxes to find, as one; by default the commonest")
    add("--columns", nargs="+", help="of a .bin or .npy, such as: x y z intensity")
    add(
        "--out", type=Path, default=Path("out/detect"), metavar="DIR", help="for the picture" + here
    )
    add("--steps", type=int, help="of training" + here)
    add("--batch", type=int, help="scenes in a step" + here)
    add("--scenes", type=int, help="generated streets to test on" + here)
    add(
        "--widths",
        type=int,
        nargs="+",
        help=f"channels at each level, from the finest voxels to those of {CELL} m" + here,
    )
    add("--seed", type=int, default=0)
    parser.set_defaults(**DEFAULTS[jax_ext.default_implementation()])
    args = parser.parse_args(argv)
    if min(args.steps, args.batch, args.scenes, *args.widths) < 1:
        parser.error("--steps, --batch, --scenes and --widths must be positive")
    if len(args.widths) > 6:
        parser.error("--widths takes at most six levels")
    if not args.data and (args.boxes or args.classes or args.columns):
        parser.error("--boxes, --classes and --columns need --data")
    return args


def main(argv: Sequence[str] | None = None) -> None:
    args, path = parse(argv), jax_ext.default_implementation()
    compile_cache.enable()
    print(f"Running the {path} path on {jax.devices()[0].device_kind}")
    grid = Grid(REACH, strides=len(args.widths) - 1)
    try:
        args.out.mkdir(parents=True, exist_ok=True)
        data = _real(args, grid.voxel_size) if args.data else _generated(args)
    except (OSError, scenes.BadScene) as error:
        sys.exit(f"error: {error}")
    except ValueError as error:
        sys.exit(f"error: cannot use {args.data}: {error}")

    print("Planning capacities and compiling")
    rngs = nnx.Rngs(args.seed % 2**31)
    model = Detector(args.widths, dtype=jnp.bfloat16 if path == "cuda" else jnp.float32, rngs=rngs)
    if full := train(model, grid, data.draw, rngs(), args.steps, args.batch):
        print(f"warning: some steps had more voxels than fit in {', '.join(full)}", file=sys.stderr)
    found, scores = detect(model, Grid(data.test_reach, grid.strides), data.test.points)

    print(f"Average precision on {data.description}, with {(~data.test.ignored).sum()} boxes:")
    score = functools.partial(boxes.average_precision, found, scores, data.test.truth)
    for threshold in THRESHOLDS:
        above, solid = (
            score(threshold, ignored=data.test.ignored, volume=v) for v in (False, True)
        )
        print(f"  at IoU {threshold}: {above:.3f} from above, {solid:.3f} in 3D")
    picture(data.test, found, scores).save(args.out / "detections.png")
    print(f"Wrote {args.out / 'detections.png'}")
