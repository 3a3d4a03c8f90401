"""The command line of the examples that fit a scene to photographs: train, resume, render, view."""

import argparse
import contextlib
import dataclasses
import math
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import jax
import numpy as np
from tqdm import tqdm

import jax_ext
from jax_ext.examples._common import capture, compile_cache, results
from jax_ext.examples._common.checkpoints import BadCheckpoint, Checkpoints
from jax_ext.examples._common.run import SceneRun, State
from jax_ext.examples._common.viewer import BadAddress, Viewer
from jax_ext.scenes import BadScene, Cameras, Scene

REPORT_SECONDS = 0.25  # reading a step's error makes the host wait for the device


class Trainer(Protocol):
    state: State
    steps_done: int

    def advance(self) -> Any:
        """Starts a step. It gives a pytree with the step's squared `error`, and `detail()`."""


class Renderer(results.Render, Protocol):
    def training_cameras(self) -> Cameras:
        """Those of the photographs, after any refinement."""


@dataclasses.dataclass(frozen=True)
class Example:
    name: str
    choose: Callable[[Scene], tuple[Any, int]]  # the config, and the number of steps
    run: type[SceneRun]
    trainer: Callable[[Any, Scene, State], Trainer]  # from a run, and any saved state
    renderer: Callable[[Any, State], Renderer]
    prepare: Callable[[Scene, capture.Source], Scene] = lambda scene, source: scene
    export: Callable[[Path, Any, State], None] = lambda out, run, state: None


def parser(example: Example, description: str, steps: str) -> argparse.ArgumentParser:
    command = f"python -m jax_ext.examples.{example.name}"
    parser = argparse.ArgumentParser(command, description=description, conflict_handler="resolve")
    add = parser.add_argument
    add("--data", type=Path, help="photographs, with or without poses; by default a built-in scene")
    add("--steps", type=int, help=f"by default {steps}, and fewer on a CPU")
    add("--out", type=Path, default=Path("out", example.name), help="the folder for all output")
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
    return parser


def arguments(parser: argparse.ArgumentParser) -> argparse.Namespace:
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


def _begin(example: Example, args: argparse.Namespace) -> tuple[SceneRun, Scene]:
    source = capture.Source(args.data and args.data.absolute(), args.downscale or 1)
    scene = example.prepare(source.load(args.out), source)
    config, steps = example.choose(scene)
    config = dataclasses.replace(config, refine_poses=args.refine_poses)
    steps = steps if args.steps is None else args.steps
    seed = (args.seed or 0) % 2**32
    return example.run(config, steps, seed, source, capture.Stage.of(scene)), scene


def _reopen(
    example: Example, args: argparse.Namespace, store: Checkpoints
) -> tuple[SceneRun, Scene | None, State]:
    """A saved run, with its photographs unless it only renders and they are gone."""
    checkpoint = store.latest()
    run = example.run.of(checkpoint)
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
        scene = example.prepare(source.load(args.out), source)
        if not run.stage.is_of(scene):
            raise BadCheckpoint(f"{checkpoint.path} was trained on other cameras than {source}")
    return dataclasses.replace(run, source=source, steps=steps), scene, run.restore(checkpoint)


def _describe(progress: Any) -> str:
    progress = jax.device_get(progress)
    if not math.isfinite(progress.error):
        sys.exit("error: training has diverged, and the loss is not finite")
    return f"{-10 * np.log10(progress.error + 1e-10):.1f} dB {progress.detail()}"


def _train(
    example: Example,
    run: SceneRun,
    trainer: Trainer,
    store: Checkpoints,
    save_every: float,
    viewer: Viewer | None,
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
                _describe(progress)  # so that a diverged scene never replaces a good one
                store.save(trainer.steps_done, trainer.state, settings)
                saved = time.perf_counter()
            if viewer:
                text = f"step {trainer.steps_done:,} of {run.steps:,}: {status}"
                viewer.serve(lambda camera: example.renderer(run, trainer.state)(camera), text)
    if progress:
        status, seconds = _describe(progress), time.perf_counter() - began
        _say(f"trained {run.steps - first} steps in {seconds:.1f} s, ending at {status}")
    store.save(trainer.steps_done, trainer.state, settings)


def _run(example: Example, args: argparse.Namespace, viewer: Viewer | None) -> None:
    args.out.mkdir(parents=True, exist_ok=True)
    with Checkpoints(args.out / "checkpoints", example.name) as store:
        if args.resume or args.render:
            run, scene, state = _reopen(example, args, store)
        else:
            (run, scene), state = _begin(example, args), {}
            store.start_fresh()
        path = {"cuda": "CUDA kernels", "jnp": "jnp fallback"}[jax_ext.default_implementation()]
        _say(f"path: {path}, on {jax.device_count()} x {jax.devices()[0].device_kind}")
        if viewer:
            viewer.show(run.stage.cameras)
        if scene and not args.render:
            kind = "an unbounded" if scene.unbounded or len(scene.points) else "a bounded"
            _say(f"{kind} scene: {len(scene.train)} views, and {len(scene.test)} to test")
            began = time.perf_counter()
            trainer = example.trainer(run, scene, state)
            _say(f"compiled in {time.perf_counter() - began:.1f} s")
            _train(example, run, trainer, store, args.save_every, viewer)
            state = trainer.state
        render = example.renderer(run, state)
        if not (viewer and args.render):
            if jax.process_index() == 0:
                example.export(args.out, run, state)
            results.report(args.out, render, render.training_cameras(), run.stage, scene)
    if viewer:
        viewer.serve_until_interrupted(render)


def main(example: Example, args: argparse.Namespace, job: Callable[..., None] = _run) -> None:
    """Runs `job(example, args, viewer)`, and turns the user's mistakes into one line."""
    if args.coordinator:
        jax.distributed.initialize(args.coordinator, args.processes, args.process_id)
    compile_cache.enable()
    try:
        with Viewer(args.host, args.port) if args.view else contextlib.nullcontext() as viewer:
            job(example, args, viewer)
    except (BadScene, BadCheckpoint, BadAddress, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        print("interrupted; --resume goes on from the last checkpoint", file=sys.stderr)
        sys.exit(130)
