"""Turn photographs into 3D Gaussians, and those into a PLY file, pictures, a film and a mesh.

Photographs that have no poses get them from COLMAP first. `--view FILE.ply` shows anyone's file.
"""

import argparse
import dataclasses
from pathlib import Path

import jax
import numpy as np

from jax_ext import splats
from jax_ext.examples._common import program
from jax_ext.examples._common.run import State
from jax_ext.examples._common.viewer import Viewer
from jax_ext.examples.splat import _config, _pinholes
from jax_ext.examples.splat._frames import Painter, Renderer
from jax_ext.examples.splat._run import Run, gaussians_of
from jax_ext.examples.splat._training import Trainer
from jax_ext.scenes import Cameras

UPS = dict(zip(["x", "y", "z", "-x", "-y", "-z"], [*np.eye(3), *-np.eye(3)], strict=True))


def _export(out: Path, run: Run, state: State) -> None:
    gaussians = gaussians_of(jax.device_get(state["params"])).transformed(run.stage.to_world)
    splats.write_ply(out / "splats.ply", gaussians)
    print(f"wrote {out / 'splats.ply'}: {gaussians.alive.sum():,} Gaussians")


def _upright(gaussians: splats.Gaussians, up: np.ndarray) -> splats.Gaussians:
    """With +z up, and most of them in the unit ball."""
    means = np.ma.masked_invalid(gaussians.means.astype(np.float64))
    centre = np.ma.median(means, 0).filled(0)
    radius = np.percentile(np.linalg.norm((means - centre).filled(0), axis=1), 70) or 1
    side, matrix = np.roll(np.abs(up), 1), np.eye(4)
    matrix[:3, :3] = np.array([side, np.cross(up, side), up]) / radius
    matrix[:3, 3] = -matrix[:3, :3] @ centre
    return gaussians.transformed(matrix)


def _show_file(example: program.Example, args: argparse.Namespace, viewer: Viewer) -> None:
    gaussians = _upright(splats.read_ply(args.view), UPS[args.up])
    print(f"{args.view}: {gaussians.capacity:,} Gaussians of degree {gaussians.sh_degree}")
    viewer.show(Cameras.look_at([[0, -3, 1]], focal=1, size=(1, 1)))
    viewer.serve_until_interrupted(Painter(jax.device_put(gaussians), np.zeros(3, np.float32)))


def main() -> None:
    parts = _config.choose, Run, Trainer, Renderer, _pinholes.undistorted, _export
    example = program.Example("splat", *parts)
    parser = program.parser(example, __doc__, steps="7,000")
    add = parser.add_argument
    add(
        "--gaussians", type=int, help="the most that a new run may have; by default from its images"
    )
    add("--strategy", choices=["mcmc", "adaptive"], help="how a new run densifies; by default mcmc")
    add("--view", nargs="?", const=True, type=Path, metavar="FILE.ply", help="show it in a browser")
    add("--up", choices=UPS, default="-y", help="the axis that is up in FILE.ply, as in --up=-y")
    args = program.arguments(parser)
    given = {name: x for name in ("gaussians", "strategy") if (x := vars(args)[name]) is not None}
    if given and (args.resume or args.render):
        parser.error("--gaussians and --strategy are fixed when a run begins")
    if not 0 < given.get("gaussians", 1) <= _config.MOST_GAUSSIANS:
        parser.error(f"--gaussians must be from 1 to {_config.MOST_GAUSSIANS:,}")
    if not isinstance(args.view, Path):
        choose = lambda scene: _config.choose(scene, **given)
        program.main(dataclasses.replace(example, choose=choose), args)
    elif args.data or args.resume or args.render:
        parser.error("--view FILE.ply only shows that file; use --view alone to watch a run")
    else:
        program.main(example, args, _show_file)
