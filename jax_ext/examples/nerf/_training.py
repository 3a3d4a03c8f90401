"""A training step, which is one XLA program with static shapes, and the loop round it.

Every visible device trains on its own share of the rays.
"""

import dataclasses
import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jax_ext.examples._common import exposures
from jax_ext.examples._common.pictures import over
from jax_ext.examples._common.run import State
from jax_ext.examples.nerf import _field, _prior, _sampling
from jax_ext.examples.nerf._config import Config
from jax_ext.examples.nerf._field import Params
from jax_ext.examples.nerf._run import Run, grid_of
from jax_ext.scenes import Scene, Views

FINAL_RATE = 0.03  # of the first learning rate
EXPOSURE_RATE, POSE_RATE = 0.1, 0.1  # of the field's
POSE_DECAY = 1e-4  # keeps the cameras from drifting together, away from the held-out ones


class Data(NamedTuple):
    """What a step reads. These are arguments, so that JAX's cache of programs serves any run."""

    views: Views
    near: Any  # [V]
    backdrop: Any  # [3]
    seed: Any
    steps: Any

    @classmethod
    def of(cls, run: Run, views: Views) -> "Data":
        near = views.cameras.near_planes(run.stage.points)
        return cls(views, near, run.stage.backdrop, np.uint32(run.seed), np.int32(run.steps))

    def key(self, step: Array) -> Array:
        return jax.random.fold_in(jax.random.key(self.seed), step + 1)


class Progress(NamedTuple):
    error: Array  # the mean squared error of a step's rays
    rays: Array  # how many it trained on

    def detail(self) -> str:
        return f"on {self.rays:,.0f} rays a step"


def _loss(config: Config, params: Params, state: State, data: Data) -> tuple[Array, Progress]:
    """The mean over the complete rays of all devices."""
    key = jax.random.fold_in(data.key(state["step"]), jax.lax.axis_index("devices"))
    pixel_key, sample_key, color_key = jax.random.split(key, 3)
    views = data.views
    if config.refine_poses:
        views = dataclasses.replace(views, cameras=views.cameras.moved(params["twists"]))
    drawn = views.draw(pixel_key, config.rays // jax.lax.axis_size("devices"))
    batch = _sampling.Rays(drawn.origins, drawn.directions, data.near[drawn.view])
    if config.sampler == "grid":
        found = _sampling.by_grid(config, params, grid_of(state), batch, sample_key)
    else:
        found = _sampling.by_proposal(config, params, batch, sample_key)

    # Against a random colour, only empty space can explain a transparent pixel.
    behind = _field.background(config, params, data.backdrop, drawn.directions)
    if config.transparent:
        behind = jax.random.uniform(color_key, behind.shape)
    gains = jnp.exp(exposures.log_gains(params["exposure"]))[drawn.view]
    color = exposed(config, found, behind, gains)
    truth = over(drawn.colors, jax.lax.stop_gradient(behind))
    errors = (jnp.where(truth < 1, color, color.clip(max=1)) - truth) ** 2  # white is clipped
    losses = 2 * config.huber * (jnp.sqrt(errors + config.huber**2) - config.huber)

    sums = [jnp.ones_like(found.penalty), errors.mean(-1), losses.mean(-1) + found.penalty]
    count, error, loss = jax.lax.psum(jnp.stack(sums).sum(1, where=found.complete), "devices")
    return loss / count.clip(1), Progress(error / count.clip(1), count)


def exposed(config: Config, found: Any, behind: Array, gains: Array) -> Array:
    """A ray's colour in a photograph. Only a learned background was photographed with it."""
    if config.sampler == "proposal" and not config.transparent:
        behind *= gains
    return gains * found.color + (1 - found.opacity[:, None]) * behind


def step(config: Config, state: State, data: Data) -> tuple[State, Progress]:
    """One step of Adam. Call it with a mesh whose axis is named "devices"."""
    params = state["params"]
    loss = jax.shard_map(functools.partial(_loss, config), in_specs=P(), out_specs=P())
    gradients, progress = jax.grad(loss, has_aux=True)(params, state, data)
    for name, decay in dict(table=config.decay, twists=POSE_DECAY).items():
        if decay and name in params:
            gradients[name] += decay * params[name]

    moments = optax.ScaleByAdamState(state["step"], state["mu"], state["nu"])
    updates, moments = optax.scale_by_adam(b2=0.99, eps=1e-15).update(gradients, moments)
    schedule = optax.cosine_decay_schedule(config.learning_rate, 1, alpha=FINAL_RATE)
    rate = schedule(state["step"] / data.steps)
    factors = dict(exposure=EXPOSURE_RATE, twists=POSE_RATE)
    for name in updates:
        updates[name] = optax.tree.scale(-rate * factors.get(name, 1), updates[name])
    params = optax.apply_updates(params, updates)
    return state | dict(params=params, mu=moments.mu, nu=moments.nu, step=moments.count), progress


def refresh_grid(config: Config, state: State, data: Data) -> dict[str, Array]:
    grid = grid_of(state).update(
        data.key(-state["step"] - 2),
        lambda positions: _field.density(config, state["params"], positions)[0],
        step_size=config.step_size,
        decay=config.grid_decay,
    )
    return vars(grid)


class Trainer:
    """Holds the state on the devices, and the compiled programs that advance it."""

    def __init__(self, run: Run, scene: Scene, saved: State | None = None):
        self.config, self.mesh = run.config, Mesh(jax.devices(), "devices")
        everywhere = NamedSharding(self.mesh, P())
        self.data = jax.device_put(Data.of(run, scene.train), everywhere)
        placed = lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=everywhere)
        start = jax.jit(run.initial_state, out_shardings=everywhere)
        needs_prior = run.config.sampler == "proposal" and not saved
        prior = _prior.table(run.stage) if needs_prior else np.zeros(_prior.SHAPE, np.float32)
        types = jax.tree.map(placed, start.eval_shape(self.data.seed, prior))

        def compiled(function: Any, **options: Any) -> Any:
            with jax.set_mesh(self.mesh):
                jitted = jax.jit(function, static_argnums=0, out_shardings=everywhere, **options)
                return jitted.lower(self.config, types, self.data).compile()

        with ThreadPoolExecutor() as pool:  # XLA compiles them side by side
            stepping = pool.submit(compiled, step, donate_argnums=1)
            refreshing = pool.submit(compiled, refresh_grid) if "grid" in types else None
            self.state = (
                jax.device_put(saved, everywhere) if saved else start(self.data.seed, prior)
            )
        self._step, self._refresh = stepping.result(), refreshing and refreshing.result()
        self.steps_done = int(self.state["step"])

    def advance(self) -> Progress:
        """Starts one step, and does not wait for it."""
        self.state, progress = self._step(self.state, self.data)
        self.steps_done += 1
        if self._refresh and self.steps_done % self.config.grid_interval == 0:
            self.state["grid"] = self._refresh(self.state, self.data)
        return progress
