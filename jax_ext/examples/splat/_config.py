"""The sizes of a run. The defaults are for a GPU; `SMALL` is for a CPU."""

import dataclasses
from typing import Any, Literal

import jax
import numpy as np

from jax_ext.scenes import Scene

MOST_GAUSSIANS = 2**26


@dataclasses.dataclass(frozen=True)
class Config:
    """Checkpoints store these fields by name, so a new one needs a default for old ones."""

    gaussians: int = 2**18  # the most that there may be
    strategy: Literal["mcmc", "adaptive"] = "mcmc"
    transparent: bool = False  # the photographs have nothing behind their subject
    refine_poses: bool = False

    sh_degree: int = 3
    rate: float = 1.0  # multiplies the usual learning rates
    rounds: int = 70  # of densification, if it went on for the whole run
    ssim: float = 0.2  # its share of the loss; the rest is L1


SMALL = Config(gaussians=2**12, sh_degree=2, rate=2.0, rounds=40)


def choose(scene: Scene, **given: Any) -> tuple[Config, int]:
    """The recipe for a scene on this hardware, and its number of steps."""
    if jax.default_backend() == "cpu":
        config, steps = SMALL, 1000
    else:
        pixels = scene.train.cameras.sizes.prod(1).max()
        config, steps = Config(gaussians=int(np.clip(pixels // 2, 2**16, 2**20))), 7000
    transparent = not scene.unbounded and scene.backdrop is None
    return dataclasses.replace(config, transparent=transparent, **given), steps
