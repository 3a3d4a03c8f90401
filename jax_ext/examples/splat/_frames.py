"""Drawing Gaussians through any pinhole, with a capacity that grows to fit."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jax_ext
from jax_ext import splats
from jax_ext.examples._common import exposures
from jax_ext.examples._common.pictures import Frame
from jax_ext.examples._common.run import State
from jax_ext.examples.splat._run import Run, gaussians_of
from jax_ext.scenes import Cameras

MOST_PAIRS = 2**31 - 1


def draw(
    gaussians: splats.Gaussians, viewmat: Array, K: Array, near: Array, **options: Any
) -> splats.Rasterized:
    """Each camera has its own near plane, which keeps floaters from forming in front of it."""
    depths = (gaussians.means * viewmat[2, :3]).sum(-1) + viewmat[2, 3]
    shown = gaussians.replace(mask=jnp.where(depths < near, 0, gaussians.mask))
    return splats.rasterize(*shown.activated(), viewmat, K, sh_degree=shown.sh_degree, **options)


def room_for(pairs: int, gaussians: int) -> int:
    """A capacity with room to spare. It is a power of two, since each new one means compiling."""
    kernels = jax_ext.default_implementation() == "cuda"
    spare = 16 if kernels else 2  # pairs for each Gaussian; only jnp pays for unused ones
    return min(1 << math.ceil(math.log2(max(1.2 * pairs, spare * gaussians))), MOST_PAIRS)


def _padded(side: int) -> int:
    """The viewer asks for every size. Only 16, 32, 48, 64, 96, 128, 192 and so on are compiled."""
    step = max(16, 1 << (side - 1).bit_length() >> 2)
    return -(-side // step) * step


@functools.partial(jax.jit, static_argnames=("width", "height", "capacity"))
def _frame(*args: Any, gains: Array, backdrop: Array, **sizes: Any) -> tuple[Frame, Array]:
    found, K = draw(*args, **sizes), args[2]
    y, x = jnp.mgrid[: sizes["height"], : sizes["width"]] + 0.5
    slant = jnp.sqrt(1 + ((x - K[0, 2]) / K[0, 0]) ** 2 + ((y - K[1, 2]) / K[1, 1]) ** 2)
    color = gains * found.color + (1 - found.opacity[..., None]) * backdrop
    frame: Any = color.clip(0, 1), found.opacity, found.expected_depth * slant
    return Frame(*frame), found.dropped


class Painter:
    """Called with one camera, it gives that camera's `Frame`."""

    def __init__(self, gaussians: splats.Gaussians, backdrop: np.ndarray, pairs: int = 0):
        self.gaussians, self.backdrop, self.pairs = gaussians, backdrop, pairs

    def __call__(self, camera: Cameras) -> Frame:
        return self.paint(camera, 0.0, np.ones(3))

    def paint(self, camera: Cameras, near: float, gains: np.ndarray) -> Frame:
        height, width = camera.sizes[0].tolist()
        while True:
            capacity = room_for(self.pairs, self.gaussians.capacity)
            frame, dropped = _frame(
                self.gaussians,
                camera.viewmat[0],
                camera.K[0],
                np.float32(near),
                gains=gains,
                backdrop=self.backdrop,
                width=_padded(width),
                height=_padded(height),
                capacity=capacity,
            )
            if not dropped or capacity == MOST_PAIRS:
                return Frame(*(np.asarray(plane)[:height, :width] for plane in frame))
            self.pairs = capacity + int(dropped)


class Renderer:
    """A run's Gaussians, with its exposures and near planes. It shares the state's arrays."""

    def __init__(self, run: Run, state: State):
        local = lambda x: x.addressable_data(0) if isinstance(x, jax.Array) else jax.device_put(x)
        self.stage, self.params = run.stage, jax.tree.map(local, state["params"])
        self._painter = Painter(gaussians_of(self.params), run.stage.backdrop, int(state["pairs"]))

    def training_cameras(self) -> Cameras:
        return self.stage.refined(self.params.get("twists"))

    def __call__(self, camera: Cameras, exposure: np.ndarray | None = None) -> Frame:
        gains = exposures.mixed(self.params["exposure"], exposure)
        return self._painter.paint(camera, camera.near_planes(self.stage.points)[0], gains)
