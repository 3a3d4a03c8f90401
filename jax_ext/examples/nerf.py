"""Train an Instant-NGP radiance field with the distortion loss.

Marching, encoding, network, rendering, loss and optimiser are one XLA program with static shapes.
Every visible device trains on its own share of the rays.
"""

import argparse
import dataclasses
import functools
import itertools
import sys
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.sharding import PartitionSpec as P
from tqdm import tqdm

import jax_ext
from jax_ext import rays
from jax_ext.examples import _nerf_report as report
from jax_ext.examples._transforms import BadScene, read_scene
from jax_ext.examples._views import BOUND, Scene, Views, built_in_scene, over

Params = dict[str, Any]
DISTORTION_WEIGHT = 1e-3


@dataclasses.dataclass(frozen=True)
class Config:
    """The defaults are the paper's sizes, for a GPU."""

    steps: int = 10_000
    rays: int = 2**14  # in a step, over all devices
    capacity: int = 2**18  # samples in a step; the rays that do not fit sit it out
    step_size: float = 0.005
    grid_resolution: int = 128
    grid_interval: int = 16  # steps between updates of the grid
    grid_decay: float = 0.95
    resolutions: tuple[int, ...] = tuple(round(16 * 2 ** (level * 0.4)) for level in range(16))
    table_rows: int = 2**19
    width: int = 64
    dtype: Any = jnp.bfloat16  # of the networks' arithmetic
    learning_rate: float = 1e-2
    orbit: tuple[int, int] = (60, 400)  # frames, and their most pixels on a side
    unbounded: bool = False


SMALL = Config(
    steps=600,
    rays=2**11,
    capacity=2**14,
    step_size=0.025,
    grid_resolution=48,
    grid_interval=8,
    grid_decay=0.7,
    resolutions=(12, 20, 34, 58, 96, 160),
    table_rows=2**15,
    width=32,
    dtype=jnp.float32,
    learning_rate=3e-2,
    orbit=(16, 100),
)


def init_field(config: Config, key: Array) -> Params:
    keys = iter(jax.random.split(key, 6))
    levels, width = len(config.resolutions), config.width

    def layers(*sizes: int) -> list[Array]:
        init = jax.nn.initializers.glorot_uniform()
        return [init(next(keys), shape) for shape in itertools.pairwise(sizes)]

    table = 1e-4 * jax.random.normal(next(keys), (levels, config.table_rows, 2))
    return dict(
        table=table, density=layers(2 * levels, width, 16), color=layers(32, width, width, 3)
    )


def mlp(config: Config, layers: list[Array], x: Array) -> Array:
    x = x.astype(config.dtype)
    for weight in layers[:-1]:
        x = jax.nn.relu(x @ weight.astype(x.dtype))
    return x @ layers[-1].astype(x.dtype)


def contract(x: Array) -> Array:
    """All of space within [-1, 1]: that cube at half its size, and the rest as a shell round it."""
    reach = jnp.abs(x).max(-1, keepdims=True).clip(1)
    return x / reach * (1 - 0.5 / reach)


def density(config: Config, params: Params, positions: Array) -> tuple[Array, Array]:
    """Densities `[N]`, and features `[N, 16]` for the colour network."""
    x = contract(positions / BOUND) if config.unbounded else positions / BOUND
    encoded = rays.hash_encode(params["table"], x / 2 + 0.5, config.resolutions)
    features = mlp(config, params["density"], encoded)
    return jnp.exp(features[:, 0].astype(jnp.float32).clip(max=15)), features


def color(config: Config, params: Params, features: Array, directions: Array) -> Array:
    waves = [wave(frequency * directions) for wave in (jnp.sin, jnp.cos) for frequency in (2, 4)]
    x = jnp.hstack([features, directions, *waves, jnp.ones_like(directions[:, :1])])
    return jax.nn.sigmoid(mlp(config, params["color"], x).astype(jnp.float32))


def render_rays(
    config: Config,
    params: Params,
    grid: rays.OccupancyGrid,
    origins: Array,
    directions: Array,
    background: Any,
    key: Array | None = None,
) -> tuple[rays.Rendering, Array]:
    """One device's rays, and which of them are complete."""
    samples = rays.march(
        origins,
        directions,
        grid,
        step_size=config.step_size,
        capacity=config.capacity // jax.lax.axis_size("devices"),
        near=0.1,
        cone_angle=config.step_size / 2 if config.unbounded else 0.0,
        key=key,
        on_overflow="ignore",
    )
    sigmas, features = density(config, params, samples.positions)
    colors = color(config, params, features, samples.directions)
    along = (samples.deltas, samples.ts, samples.packing)
    found = rays.render(sigmas, colors, *along, background=background, min_transmittance=1e-4)
    return found, samples.complete


def loss_fn(
    config: Config,
    params: Params,
    grid: rays.OccupancyGrid,
    views: Views,
    backdrop: Any,
    key: Array,
) -> tuple[Array, Array]:
    """The loss and the squared error, as means over the complete rays of all devices."""
    keys = jax.random.split(jax.random.fold_in(key, jax.lax.axis_index("devices")), 3)
    origins, directions, rgba = views.draw(keys[0], config.rays // jax.lax.axis_size("devices"))
    # Against a random background, only empty space can explain a transparent pixel.
    background = jax.random.uniform(keys[1], origins.shape) if backdrop is None else backdrop
    found, complete = render_rays(config, params, grid, origins, directions, background, keys[2])
    errors = ((found.color - over(rgba, background)) ** 2).mean(-1)
    total = lambda x: jax.lax.psum(jnp.sum(x, where=complete), "devices")
    count = total(jnp.ones_like(errors)).clip(1)
    return total(errors + DISTORTION_WEIGHT * found.distortion) / count, total(errors) / count


def optimizer(config: Config) -> optax.GradientTransformation:
    schedule = optax.cosine_decay_schedule(config.learning_rate, max(config.steps, 1), alpha=0.03)
    return optax.adam(schedule, b2=0.99, eps=1e-15)


def train_step(
    config: Config, state: Any, grid: Any, views: Views, backdrop: Any, key: Array
) -> Any:
    params, moments = state
    loss = jax.shard_map(functools.partial(loss_fn, config), in_specs=P(), out_specs=P())
    gradients, error = jax.grad(loss, has_aux=True)(params, grid, views, backdrop, key)
    updates, moments = optimizer(config).update(gradients, moments)
    return (optax.apply_updates(params, updates), moments), error


def train(config: Config, scene: Scene, seed: int = 0, quiet: bool = False) -> tuple[Params, Any]:
    """The trained parameters and grid. Call it with a mesh whose axis is named "devices"."""

    @jax.jit
    def start() -> Any:
        params = init_field(config, jax.random.key(seed))
        levels = 4 if config.unbounded else 1
        grid = rays.OccupancyGrid.create(-BOUND, BOUND, config.grid_resolution, levels)
        return (params, optimizer(config).init(params)), grid

    def advance(state: Any, grid: Any, data: Any, step: Array) -> Any:
        views, backdrop = data
        key = jax.random.fold_in(jax.random.key(seed + 1), step)
        return train_step(config, state, grid, views, backdrop, key)

    def refresh(params: Params, grid: rays.OccupancyGrid, step: Array) -> rays.OccupancyGrid:
        key = jax.random.fold_in(jax.random.key(seed + 2), step)
        sigmas = lambda positions: density(config, params, positions)[0]
        return grid.update(key, sigmas, step_size=config.step_size, decay=config.grid_decay)

    began = time.perf_counter()
    state, grid = start()
    data = jax.device_put((scene.train, scene.backdrop), P())
    run_step = jax.jit(advance, donate_argnums=0).lower(state, grid, data, 0).compile()
    run_refresh = jax.jit(refresh).lower(state[0], grid, 0).compile()
    compiled = time.perf_counter()
    for step in (bar := tqdm(range(1, config.steps + 1), "train", unit="step", disable=quiet)):
        state, error = run_step(state, grid, data, step)
        if step % config.grid_interval == 0:
            grid = run_refresh(state[0], grid, step)
            bar.set_postfix_str(f"{-10 * np.log10(float(error) + 1e-10):.1f} dB", refresh=False)
    jax.block_until_ready(state)
    if not quiet:
        seconds = time.perf_counter() - compiled
        print(
            f"compiled in {compiled - began:.1f} s, trained {config.steps} steps in {seconds:.1f} s"
        )
    return state[0], grid


def renderer(config: Config, params: Params, grid: Any, background: Any) -> report.Renderer:
    """Renders a batch of rays over all devices, and gives every process the whole result."""

    def local(params: Params, grid: Any, origins: Array, directions: Array) -> Any:
        found, complete = render_rays(config, params, grid, origins, directions, background)
        return jnp.column_stack([found.color, found.opacity, found.depth]), complete

    split = P("devices")
    shared = jax.shard_map(local, in_specs=(P(), P(), split, split), out_specs=split)
    return functools.partial(jax.jit(shared, out_shardings=P()), params, grid)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m jax_ext.examples.nerf", description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, help="a folder with transforms*.json; by default, a built-in scene")
    add("--steps", type=int, help=f"by default {Config.steps}, or {SMALL.steps} on a CPU")
    add("--out", type=Path, default=Path("out/nerf"), help="where to write the pictures")
    add("--downscale", type=int, default=1, help="shrink the images of --data by this factor")
    add("--seed", type=int, default=0)
    add("--coordinator", metavar="HOST:PORT", help="train across processes; process 0 listens here")
    add("--processes", type=int, help="how many there are, unless a cluster such as Slurm says")
    add("--process-id", type=int, help="which one this is, from 0")
    args = parser.parse_args()
    if (args.steps or 0) < 0 or args.downscale < 1:
        parser.error("--steps must be at least 0, and --downscale at least 1")
    if args.coordinator is None and (args.processes, args.process_id) != (None, None):
        parser.error("--processes and --process-id need --coordinator")
    return args


def main() -> None:
    args = parse_arguments()
    if args.coordinator:
        jax.distributed.initialize(args.coordinator, args.processes, args.process_id)
    devices, quiet = jax.device_count(), jax.process_index() > 0
    try:
        scene = read_scene(args.data, args.downscale) if args.data else built_in_scene()
        args.out.mkdir(parents=True, exist_ok=True)
    except (BadScene, OSError) as error:
        sys.exit(f"error: {error}")
    config = SMALL if jax.default_backend() == "cpu" else Config()
    steps = config.steps if args.steps is None else args.steps
    config = dataclasses.replace(config, steps=steps, unbounded=scene.unbounded)
    if not quiet:
        path = {"cuda": "CUDA kernels", "jnp": "jnp fallback"}[jax_ext.default_implementation()]
        print(f"path: {path}, on {devices} x {jax.devices()[0].device_kind}")
        kind = "an unbounded" if scene.unbounded else "a bounded"
        print(f"{kind} scene: {len(scene.train.sizes)} views, and {len(scene.test.sizes)} to test")

    with jax.set_mesh(jax.sharding.Mesh(jax.devices(), "devices")):
        params, grid = train(config, scene, args.seed, quiet)
        render = renderer(config, params, grid, 1.0 if scene.backdrop is None else scene.backdrop)
        batch = config.rays // devices * devices
        psnr, picture = report.score(render, batch, scene, quiet)
        frames = report.film(render, batch, scene.train, *config.orbit, quiet)
    if not quiet:
        report.save(args.out, picture, frames)
    print(f"test PSNR {psnr:.2f} dB")


if __name__ == "__main__":
    main()
