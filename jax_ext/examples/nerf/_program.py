"""Turn photographs into a radiance field, and that into pictures, a film and a mesh.

The field is an Instant-NGP. Photographs that have no poses get them from COLMAP first.
"""

import argparse
import contextlib
import dataclasses
import math
import sys
import time
from pathlib import Path

import jax
import numpy as np
from tqdm import tqdm

import jax_ext
from jax_ext.examples._common import capture, compile_cache, results
from jax_ext.examples._common.checkpoints import BadCheckpoint, Checkpoints
from jax_ext.examples._common.viewer import BadAddress, Viewer
from jax_ext.examples.nerf import _config
from jax_ext.examples.nerf._frames import Renderer
from jax_ext.examples.nerf._run import Run, State
from jax_ext.examples.nerf._training import Progress, Trainer
from jax_ext.scenes import BadScene, Scene

REPORT_SECONDS = 0.25  # reading a step's error makes the host wait for the device


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m jax_ext.examples.nerf", description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, help="photographs, with or without poses; by default a built-in scene")
    add("--steps", type=int, help="by default 10,000, and fewer on a CPU")
    add("--out", type=Path, default=Path("out/nerf"), help="the folder for all that is written")
    add("--downscale", type=int, help="shrink the images of --data by this factor")
    add("--seed", type=int)
    add("--refine-poses", action="store_true", help="also fit the training cameras' poses")
    add("--resume", action="store_true", help="go on from the last checkpoint in --out")
    add("--render", action="store_true", help="use the last checkpoint in --out, with no training")
    add("--save-every", type=float, default=30, metavar="SECONDS", help="between checkpoints")
    add("--view", action="store_true", help="show the scene in a browser, until Ctrl-C")
    add("--host", default="127.0.0.1", help="where --view listens; by default this machine alone")
    add("--port", type=int, default=8080, help="of --view; 0 takes any that is free")
    add("--coordinator", metavar="HOST:PORT", help="train across processes; process 0 listens here")
    add("--processes", type=int, help="how many there are, unless a cluster such as Slurm says")
    add("--process-id", type=int, help="which one this is, from 0")
    args = parser.parse_args()
    if (args.steps or 0) < 0 or (args.downscale is not None and args.downscale < 1):
        parser.error("--steps must be at least 0, and --downscale at least 1")
    if (args.steps or 0) >= 2**31:
        parser.error("--steps must be below 2**31")
    if args.coordinator is None and (args.processes, args.process_id) != (None, None):
        parser.error("--processes and --process-id need --coordinator")
    if args.coordinator and args.view:
        parser.error("--view cannot be used with --coordinator; use --render --view afterwards")
    if args.render and (args.resume or args.steps is not None):
        parser.error("--render does not train, so it takes neither --resume nor --steps")
    return args


def _say(text: str) -> None:
    if jax.process_index() == 0:
        print(text, flush=True)


def _begin(args: argparse.Namespace) -> tuple[Run, Scene]:
    source = capture.Source(args.data and args.data.absolute(), args.downscale or 1)
    scene = source.load(args.out)
    config, steps = _config.choose(scene)
    config = dataclasses.replace(config, refine_poses=args.refine_poses)
    steps = steps if args.steps is None else args.steps
    return Run(config, steps, (args.seed or 0) % 2**32, source, capture.Stage.of(scene)), scene


def _reopen(args: argparse.Namespace, store: Checkpoints) -> tuple[Run, Scene | None, State]:
    """A saved run, with its photographs unless it only renders and they are gone."""
    checkpoint = store.latest()
    run = Run.of(checkpoint)
    if args.seed is not None and args.seed % 2**32 != run.seed:
        raise BadCheckpoint(f"{checkpoint.path} was trained with --seed {run.seed}")
    if args.refine_poses and not run.config.refine_poses:
        raise BadCheckpoint(f"{checkpoint.path} was trained without --refine-poses")
    if args.steps is not None and args.steps < checkpoint.step:
        raise BadCheckpoint(f"{checkpoint.path} is already past --steps {args.steps}")
    data = args.data.absolute() if args.data else run.source.data
    source = capture.Source(data, args.downscale or run.source.downscale)
    steps = run.steps if args.steps is None else args.steps
    _say(f"opened {checkpoint.path}, at step {checkpoint.step} of {steps}")
    scene = None
    if args.render and not args.data and data and not data.exists():
        _say(f"{data} is gone, so no view is scored; --data can say where it is now")
    else:
        scene = source.load(args.out)
        if not run.stage.is_of(scene):
            raise BadCheckpoint(f"{checkpoint.path} was trained on other cameras than {source}")
    return dataclasses.replace(run, source=source, steps=steps), scene, run.restore(checkpoint)


def _describe(progress: Progress) -> str:
    error, count = map(float, jax.device_get(progress))
    if not math.isfinite(error):
        sys.exit("error: training has diverged, and the loss is not finite")
    return f"{-10 * np.log10(error + 1e-10):.1f} dB on {count:,.0f} rays a step"


def _train(
    run: Run, trainer: Trainer, store: Checkpoints, save_every: float, viewer: Viewer | None
) -> None:
    first, settings, progress, status = trainer.steps_done, run.settings(), None, ""
    store.save(first, trainer.state, settings)
    began = saved = reported = time.perf_counter()
    quiet = jax.process_index() > 0
    with tqdm(desc="train", initial=first, total=run.steps, unit="step", disable=quiet) as bar:
        while trainer.steps_done < run.steps:
            progress, now = trainer.advance(), time.perf_counter()
            if now - reported > REPORT_SECONDS:
                status, reported = _describe(progress), now
                bar.set_postfix_str(status, refresh=False)
            bar.update()
            if now - saved >= save_every:
                _describe(progress)  # so that a diverged field never replaces a good one
                store.save(trainer.steps_done, trainer.state, settings)
                saved = time.perf_counter()
            if viewer:
                text = f"step {trainer.steps_done:,} of {run.steps:,}: {status}"
                viewer.serve(lambda camera: Renderer(run, trainer.state)(camera), text)
    if progress:
        status, seconds = _describe(progress), time.perf_counter() - began
        _say(f"trained {run.steps - first} steps in {seconds:.1f} s, ending at {status}")
    store.save(trainer.steps_done, trainer.state, settings)


def _run(args: argparse.Namespace, viewer: Viewer | None) -> None:
    args.out.mkdir(parents=True, exist_ok=True)
    with Checkpoints(args.out / "checkpoints", "nerf") as store:
        if args.resume or args.render:
            run, scene, state = _reopen(args, store)
        else:
            (run, scene), state = _begin(args), {}
            store.start_fresh()
        path = {"cuda": "CUDA kernels", "jnp": "jnp fallback"}[jax_ext.default_implementation()]
        _say(f"path: {path}, on {jax.device_count()} x {jax.devices()[0].device_kind}")
        if viewer:
            viewer.show(run.stage.cameras)
        if scene and not args.render:
            kind = "a bounded" if run.config.sampler == "grid" else "an unbounded"
            _say(f"{kind} scene: {len(scene.train)} views, and {len(scene.test)} to test")
            began = time.perf_counter()
            trainer = Trainer(run, scene.train, state)
            _say(f"compiled in {time.perf_counter() - began:.1f} s")
            _train(run, trainer, store, args.save_every, viewer)
            state = trainer.state
        render = Renderer(run, state)
        if not (viewer and args.render):
            results.report(args.out, render, render.training_cameras(), run.stage, scene)
    if viewer:
        viewer.serve_until_interrupted(render)


def main() -> None:
    args = _arguments()
    if args.coordinator:
        jax.distributed.initialize(args.coordinator, args.processes, args.process_id)
    compile_cache.enable()
    try:
        with Viewer(args.host, args.port) if args.view else contextlib.nullcontext() as viewer:
            _run(args, viewer)
    except (BadScene, BadCheckpoint, BadAddress, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        print("interrupted; --resume goes on from the last checkpoint", file=sys.stderr)
        sys.exit(130)
