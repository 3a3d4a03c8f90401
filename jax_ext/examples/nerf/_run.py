"""What a run is made of, and its form in a checkpoint."""

import dataclasses
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ext import rays
from jax_ext.examples._common.capture import Source, Stage
from jax_ext.examples._common.checkpoints import Checkpoint
from jax_ext.examples.nerf import _field, _prior
from jax_ext.examples.nerf._config import Config

# "params", Adam's "mu" and "nu", "step", and with the grid sampler the "grid" of `grid_of`.
State = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Run:
    """All that stays the same while a field trains."""

    config: Config
    steps: int
    seed: int
    source: Source
    stage: Stage

    def initial_state(self, seed: Any, prior: Any) -> State:
        params = _field.initial(self.config, jax.random.key(seed), len(self.stage.cameras), prior)
        zeros = lambda: jax.tree.map(jnp.zeros_like, params)
        state = dict(params=params, mu=zeros(), nu=zeros(), step=jnp.zeros((), np.int32))
        if self.config.sampler == "grid":
            state["grid"] = vars(rays.OccupancyGrid.create(-1, 1, self.config.grid_resolution))
        return state

    def settings(self) -> dict[str, Any]:
        return dict(
            config=dataclasses.asdict(self.config),
            steps=self.steps,
            seed=self.seed,
            data=self.source.data and str(self.source.data),
            downscale=self.source.downscale,
            stage=self.stage.to_json(),
        )

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Run":
        saved = checkpoint.settings
        return cls(
            Config.from_json(saved["config"]),
            saved["steps"],
            saved["seed"],
            Source(saved["data"] and Path(saved["data"]), saved["downscale"]),
            Stage.from_json(saved["stage"]),
        )

    def restore(self, checkpoint: Checkpoint) -> State:
        """The saved state, on the host."""
        types = jax.eval_shape(self.initial_state, 0, np.empty(_prior.SHAPE, np.float32))
        return checkpoint.restore(jax.tree.map(lambda x: np.empty(x.shape, x.dtype), types))


def grid_of(state: State) -> rays.OccupancyGrid:
    """The state holds the grid as a dict, so that checkpoints do not depend on the class."""
    return rays.OccupancyGrid(**state["grid"])
