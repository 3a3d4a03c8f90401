"""Whole frames of a field, on one device."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ext import rays
from jax_ext.examples._common import exposures
from jax_ext.examples._common.pictures import Frame
from jax_ext.examples._common.run import State
from jax_ext.examples.nerf import _field, _sampling
from jax_ext.examples.nerf._config import Config
from jax_ext.examples.nerf._run import Run, grid_of
from jax_ext.examples.nerf._training import exposed
from jax_ext.scenes import Cameras


def _sizes() -> tuple[int, int]:
    """The rays of one call, and the samples that the field gets at once."""
    return (2**14, 2**14) if jax.default_backend() == "cpu" else (2**20, 2**20)


@jax.jit
def _pixel_rays(camera: Cameras, first: Array) -> tuple[Array, Array]:
    """A fixed number of rays from pixel `first` on, so that every image size shares one program.

    Those past the end of the image have no direction.
    """
    height, width = camera.sizes[0]
    y, x = jnp.divmod(first + jnp.arange(_sizes()[0]), width)
    origins, directions = camera.rays(0, jnp.stack([x, y], -1) + 0.5)
    return origins, jnp.where(y[:, None] < height, directions, 0)


@functools.partial(jax.jit, static_argnums=0)
def _render(
    config: Config, model: State, origins: Array, directions: Array, view: dict[str, Array]
) -> Array:
    """`[R, 5]`: colour, opacity and distance. The first `view["count"]` rays are rendered."""
    params, capacity = model["params"], _sizes()[1]

    def finish(found: Any, distance: Array, directions: Array) -> Array:
        behind = _field.background(config, params, view["backdrop"], directions)
        color = exposed(config, found, behind, view["gains"])
        return jnp.column_stack([color, found.opacity, distance])

    if config.sampler == "grid":
        field = functools.partial(_field.radiance, config, params)
        steps: dict[str, Any] = dict(step_size=config.step_size, capacity=capacity)
        traced = rays.trace(field, origins, directions, grid_of(model), **steps)
        return finish(traced, traced.depth / traced.opacity.clip(1e-6), directions)

    # Every ray has as many samples, so a loop over equal chunks does what `trace` does.
    chunk = capacity // config.samples[-1]

    def add_chunk(index: Array, results: Array) -> Array:
        own = [jax.lax.dynamic_slice_in_dim(x, index * chunk, chunk) for x in (origins, directions)]
        found = _sampling.by_proposal(
            config, params, _sampling.Rays(own[0], own[1], jnp.full(chunk, view["near"]))
        )
        rows = finish(found, found.distance, own[1])
        return jax.lax.dynamic_update_slice_in_dim(results, rows, index * chunk, 0)

    chunks = -(-view["count"] // chunk)
    return jax.lax.fori_loop(0, chunks, add_chunk, jnp.zeros((len(origins), 5)))


class Renderer:
    """Called with one camera, it gives that camera's `Frame`. It shares the state's arrays."""

    def __init__(self, run: Run, state: State):
        self.config, self.stage = run.config, run.stage
        local = lambda x: x.addressable_data(0) if isinstance(x, jax.Array) else jax.device_put(x)
        self.model = jax.tree.map(local, {k: state[k] for k in ("params", "grid") if k in state})

    def training_cameras(self) -> Cameras:
        return self.stage.refined(self.model["params"].get("twists"))

    def start(self, camera: Cameras, exposure: np.ndarray | None = None) -> list[Array]:
        """The frame's pixels on the device, in pieces of `[R, 5]`.

        `exposure` `[V]` mixes those of the photographs. By default it is their mean.
        """
        gains = exposures.mixed(self.model["params"]["exposure"], exposure)
        near = camera.near_planes(self.stage.points)[0]
        view = dict(near=np.float32(near), gains=gains, backdrop=self.stage.backdrop)
        count, batch, pieces = int(camera.sizes.prod()), _sizes()[0], []
        for first in range(0, count, batch):
            own = view | dict(count=np.int32(min(count - first, batch)))
            pieces.append(_render(self.config, self.model, *_pixel_rays(camera, first), own))
        return pieces

    def __call__(self, camera: Cameras, exposure: np.ndarray | None = None) -> Frame:
        height, width = camera.sizes[0]
        pixels = np.concatenate(jax.device_get(self.start(camera, exposure)))
        pixels = pixels[: height * width].reshape(height, width, 5)
        return Frame(pixels[..., :3].clip(0, 1), pixels[..., 3], pixels[..., 4])
