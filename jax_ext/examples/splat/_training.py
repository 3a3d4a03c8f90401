"""A training step, which is one XLA program with densification in it, and the loop round it.

Every visible device draws a photograph of its own.
"""

import functools
import sys
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from tqdm import tqdm

from jax_ext import pixels, splats
from jax_ext.examples._common import exposures
from jax_ext.examples._common.pictures import over
from jax_ext.examples._common.run import State
from jax_ext.examples.splat import _hollows
from jax_ext.examples.splat._first_points import first_points
from jax_ext.examples.splat._frames import MOST_PAIRS, draw, room_for
from jax_ext.examples.splat._run import Run, gaussians_of
from jax_ext.scenes import Cameras, Scene, Views

RATES = dict(exposure=3e-3, twists=1e-4)
POSE_DECAY = 1e-4  # keeps the cameras from drifting together, away from the held-out ones
TREES = ("params", "mu", "nu")  # of the state, which each hold Gaussians
CHECK_EVERY = 32  # steps; reading the count of pairs makes the host wait for the device


class Data(NamedTuple):
    """What a step reads. Images of several sizes are padded to the largest."""

    cameras: Cameras
    images: Any  # [V, H, W, 4], in bytes
    kept: Any  # [V, H, W]
    near: Any  # [V]
    backdrop: Any  # [3]
    hollows: Any  # [H, 4]

    @classmethod
    def of(cls, run: Run, views: Views) -> "Data":
        shape = (len(views), *views.cameras.sizes.max(0))
        images, kept = np.zeros((*shape, 4), np.uint8), np.zeros(shape, bool)
        for view, (height, width) in enumerate(views.cameras.sizes):
            images[view, :height, :width] = np.round(255 * views.image(view))
            kept[view, :height, :width] = True if views.runs is None else views.mask(view)
        near = views.cameras.near_planes(run.stage.points)
        return cls(views.cameras, images, kept, near, run.stage.backdrop, _hollows.of(run.stage))


class Progress(NamedTuple):
    error: Array  # the mean squared error of a step's pixels
    gaussians: Array

    def detail(self) -> str:
        return f"with {self.gaussians:,} Gaussians"


def _loss(run: Run, capacity: int, params: Any, offsets: Array, step: Array, data: Data) -> Any:
    """The mean over devices, with the squared error, the pairs dropped, and this device's radii."""
    config, (count, height, width) = run.config, data.kept.shape
    turn = step * jax.lax.axis_size("devices") + jax.lax.axis_index("devices")
    key = jax.random.fold_in(jax.random.key(run.seed), turn // count)
    view = jax.random.permutation(key, count)[turn % count]
    cameras = data.cameras.moved(params["twists"]) if config.refine_poses else data.cameras
    camera = cameras.viewmat[view], cameras.K[view], data.near[view]
    sizes = dict(width=width, height=height, capacity=capacity)
    found = draw(gaussians_of(params), *camera, offsets=offsets[0], **sizes)

    # Against a random colour, only empty space can explain a transparent pixel.
    behind = data.backdrop
    if config.transparent:
        behind = jax.random.uniform(jax.random.fold_in(key, turn), (3,))
    gains = jnp.exp(exposures.log_gains(params["exposure"])[view])
    # By whole rows, since XLA is slow to sum the gradient of an array whose last axis is 3.
    color = jnp.tile(gains, (1, width)) * found.color.reshape(height, 3 * width)
    color = color.reshape(found.color.shape) + (1 - found.opacity[..., None]) * behind
    truth, kept = over(data.images[view] / np.float32(255), behind), data.kept[view]
    color = jnp.where(kept[..., None], color, truth)
    loss = (1 - config.ssim) * jnp.abs(color - truth).mean()
    loss += config.ssim * (1 - pixels.ssim(color, truth, padding="same"))
    error = ((color - truth) ** 2).mean() / kept.mean().clip(1e-6)
    loss, error = jax.lax.pmean((loss, error), "devices")
    return loss, (error, jax.lax.pmax(found.dropped, "devices"), found.radii[None])


def _strategy(run: Run) -> splats.Adaptive | splats.MCMC:
    every = max(run.steps // run.config.rounds, 10)
    shared: dict[str, Any] = dict(scene_scale=run.scene_scale, start=3 * every, every=every)
    if run.config.strategy == "mcmc":
        return splats.MCMC(run.steps, **shared)
    return splats.Adaptive(stop=run.steps // 2, reset_every=30 * every, **shared)


def _update(run: Run, state: State, gradients: Any) -> dict[str, Any]:
    """Adam, on each group of parameters. Gives `(parameters, Optax's state)` for each."""
    rates = dict(scene_scale=run.scene_scale, rate=run.config.rate, sh_every=run.steps // 7)
    updated = {}
    for name in gradients:
        trees = [tree[name] for tree in (state["params"], state["mu"], state["nu"], gradients)]
        if name == "gaussians":
            trees = [splats.Gaussians(**tree) for tree in trees]
        params, mu, nu, gradient = trees
        moments = optax.ScaleByAdamState(state["step"], mu, nu)
        if name == "gaussians":
            updates, moments = splats.adam(run.steps, **rates).update(gradient, moments)
        else:
            gradient += POSE_DECAY * params * (name == "twists")
            updates, moments = optax.scale_by_adam().update(gradient, moments)
            updates *= -RATES[name] * run.config.rate * 0.1 ** (state["step"] / run.steps)
        updated[name] = optax.apply_updates(params, updates), moments
    return updated


def _densify(run: Run, state: State) -> State:
    """What the strategy does after the update before this step."""
    strategy, done = _strategy(run), state["step"]
    key = jax.random.fold_in(jax.random.key(run.seed), -done)
    gaussians, *moments = (gaussians_of(state[name]) for name in TREES)
    statistics = splats.Statistics(**state["statistics"])
    if isinstance(strategy, splats.MCMC):
        gaussians, moments = strategy(done, key, gaussians, moments)
    else:
        gaussians, moments, statistics = strategy(done, key, gaussians, moments, statistics)
    changed = zip(TREES, (gaussians, *moments), strict=True)
    trees = {name: state[name] | dict(gaussians=vars(tree)) for name, tree in changed}
    return state | trees | dict(statistics=statistics._asdict())


def step(run: Run, capacity: int, state: State, data: Data) -> tuple[State, Progress]:
    """Call it with a mesh whose axis is named "devices"."""
    # The host waits for the GPU at each `lax.cond`. With those first, it then queues the whole rest
    # of the step, and prepares the next while the GPU works.
    state = _densify(run, state)
    strategy, each = _strategy(run), P("devices")
    mean_loss = jax.shard_map(
        functools.partial(_loss, run, capacity),
        in_specs=(P(), each, P(), P()),
        out_specs=(P(), (P(), P(), each)),
    )

    def objective(params: Any, offsets: Array) -> Any:
        loss, rest = mean_loss(params, offsets, state["step"], data)
        loss += _hollows.penalty(data.hollows, gaussians_of(params))
        if isinstance(strategy, splats.MCMC):
            loss += strategy.penalty(gaussians_of(params))
        return loss, rest

    offsets = jnp.zeros((jax.device_count(), run.config.gaussians, 2))
    both = jax.grad(objective, (0, 1), has_aux=True)
    (gradients, d_offsets), (error, dropped, radii) = both(state["params"], offsets)
    updated = _update(run, state, gradients)
    gaussians, moments = updated["gaussians"]
    updated["gaussians"] = (
        vars(gaussians),
        moments._replace(mu=vars(moments.mu), nu=vars(moments.nu)),
    )
    statistics = splats.Statistics(**state["statistics"])
    if isinstance(strategy, splats.Adaptive):
        statistics = statistics.updated(d_offsets, radii, *data.kept.shape[:0:-1])

    needed = jnp.where(dropped > 0, capacity + dropped.clip(max=MOST_PAIRS - capacity), 0)
    state = dict(
        params={name: params for name, (params, _) in updated.items()},
        mu={name: moments.mu for name, (_, moments) in updated.items()},
        nu={name: moments.nu for name, (_, moments) in updated.items()},
        statistics=statistics._asdict(),
        step=state["step"] + 1,
        pairs=state["pairs"],
        wanted=jnp.maximum(state["wanted"], needed),
    )
    return state, Progress(error, gaussians.alive.sum())


class Trainer:
    """Holds the state on the devices, and the compiled program that advances it."""

    def __init__(self, run: Run, scene: Scene, saved: State | None = None):
        self.run, self.mesh = run, Mesh(jax.devices(), "devices")
        self.everywhere = NamedSharding(self.mesh, P())
        data = Data.of(run, scene.train)
        if not saved:
            clear = data.kept & (data.images[..., 3] == 0)
            first = first_points(run, scene, data.near, data.hollows, clear)
            saved = jax.jit(run.initial_state)(*first)
        self.state, self.data = jax.device_put(jax.device_get((saved, data)), self.everywhere)
        self.steps_done = int(self.state["step"])
        self._compile()

    def _compile(self) -> None:
        self.capacity = room_for(int(self.state["pairs"]), self.run.config.gaussians)
        bound = functools.partial(step, self.run, self.capacity)
        with jax.set_mesh(self.mesh):
            jitted = jax.jit(bound, donate_argnums=0, out_shardings=self.everywhere)
            self._step = jitted.lower(self.state, self.data).compile()

    def advance(self) -> Progress:
        """Starts one step. Until the capacity has grown, a step loses its farthest Gaussians."""
        self.state, progress = self._step(self.state, self.data)
        self.steps_done += 1
        due = self.steps_done == 1 or self.steps_done % CHECK_EVERY == 0
        if due and (wanted := int(self.state["wanted"])) > self.capacity:
            if jax.process_index() == 0:
                tqdm.write(f"a view needs {wanted:,} pairs; growing the capacity", file=sys.stderr)
            self.state["pairs"] = jax.device_put(np.int32(wanted), self.everywhere)
            self._compile()
        return progress
