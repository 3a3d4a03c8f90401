"""The sizes of a run. The defaults are Instant-NGP's, for a GPU; `SMALL` is for a CPU."""

import dataclasses
from typing import Any, Literal

import jax
import numpy as np

from jax_ext.scenes import Scene


@dataclasses.dataclass(frozen=True)
class Config:
    """Lengths are in the scene's units, in which the subject lies in [-1, 1].

    Checkpoints store these fields by name, so a new one needs a default that old ones can take.
    """

    # An object on its own is sampled through an occupancy grid, and all else by proposal fields.
    sampler: Literal["grid", "proposal"] = "grid"
    transparent: bool = False  # the photographs have nothing behind their subject
    refine_poses: bool = False

    rays: int = 2**14  # in a step, over all devices
    learning_rate: float = 1e-2
    distortion: float = 1.5e-3  # the weight of that loss
    huber: float = 0.05  # errors beyond this count linearly, so that outliers leave no floaters
    decay: float = 0.0  # pulls the entries of the table that few rays reach back to 0

    resolutions: tuple[int, ...] = tuple(round(16 * 2 ** (level * 0.4)) for level in range(16))
    max_rows: int = 2**19
    width: int = 64
    dtype: str = "bfloat16"  # of the networks' arithmetic

    capacity: int = 2**18  # samples in a step; rays that do not fit are left out of it
    step_size: float = 0.005 / 1.5
    grid_resolution: int = 128
    grid_interval: int = 16  # steps between updates of the grid
    grid_decay: float = 0.8

    samples: tuple[int, ...] = ()  # of a ray: for each proposal field, and then for the field
    proposals: tuple[tuple[int, ...], ...] = ()  # the resolutions of each proposal field

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Config":
        def tuples(x: Any) -> Any:
            return tuple(map(tuples, x)) if isinstance(x, list) else x

        return cls(**{name: tuples(value) for name, value in fields.items()})


SMALL = Config(
    rays=2**11,
    learning_rate=3e-2,
    resolutions=(12, 20, 34, 58, 96, 160),
    max_rows=2**15,
    width=32,
    dtype="float32",
    capacity=2**14,
    step_size=0.025 / 1.5,
    grid_resolution=48,
    grid_interval=8,
    grid_decay=0.7,
)
PROPOSAL = Config(
    sampler="proposal",
    rays=2**13,
    distortion=2e-3,
    huber=0.02,
    decay=1e-8,
    resolutions=tuple(round(16 * 128 ** (level / 15)) for level in range(16)),
    samples=(128, 64, 32),
    proposals=((8, 16, 32, 64), (16, 40, 100, 256)),
)
SMALL_PROPOSAL = dataclasses.replace(
    SMALL,
    sampler="proposal",
    rays=2**10,
    distortion=2e-3,
    huber=0.02,
    resolutions=(16, 28, 48, 84, 146, 256),
    max_rows=2**16,
    samples=(48, 16),
    proposals=((16, 48),),
)


def choose(scene: Scene) -> tuple[Config, int]:
    """The recipe for a scene on this hardware, and its number of steps."""
    unbounded = scene.unbounded
    # Only then is it known that the cube holds everything that the photographs show.
    alone = not unbounded and not len(scene.points)
    alone &= np.abs(scene.train.cameras.positions).max(1).min() > 1
    if jax.default_backend() == "cpu":
        config, steps = (SMALL, 1000) if alone else (SMALL_PROPOSAL, 1500)
    else:
        config, steps = Config() if alone else PROPOSAL, 10_000
    return dataclasses.replace(config, transparent=not unbounded and scene.backdrop is None), steps
