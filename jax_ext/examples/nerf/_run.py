"""The state of a field in training."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ext import rays
from jax_ext.examples._common.run import SceneRun, State
from jax_ext.examples.nerf import _field, _prior
from jax_ext.examples.nerf._config import Config


class Run(SceneRun[Config]):
    """Its state has "params", Adam's "mu" and "nu", "step", and for the grid sampler "grid"."""

    config_of = staticmethod(Config.from_json)

    def initial_state(self, seed: Any, prior: Any) -> State:
        params = _field.initial(self.config, jax.random.key(seed), len(self.stage.cameras), prior)
        zeros = lambda: jax.tree.map(jnp.zeros_like, params)
        state = dict(params=params, mu=zeros(), nu=zeros(), step=jnp.zeros((), np.int32))
        if self.config.sampler == "grid":
            state["grid"] = vars(rays.OccupancyGrid.create(-1, 1, self.config.grid_resolution))
        return state

    def state_types(self) -> State:
        return jax.eval_shape(self.initial_state, 0, np.empty(_prior.SHAPE, np.float32))


def grid_of(state: State) -> rays.OccupancyGrid:
    """The state holds the grid as a dict, so that checkpoints do not depend on the class."""
    return rays.OccupancyGrid(**state["grid"])
