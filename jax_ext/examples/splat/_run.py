"""The state of Gaussians in training."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ext import splats
from jax_ext.examples._common.run import SceneRun, State
from jax_ext.examples.splat._config import Config


class Run(SceneRun[Config]):
    """Its state has "params", Adam's "mu" and "nu", "step", "statistics", "pairs" and "wanted".

    The capacity is sized for "pairs", which catches up with "wanted", the most that any step has
    lacked room for. There are only dicts and arrays, so checkpoints do not depend on any class.
    """

    @staticmethod
    def config_of(fields: dict[str, Any]) -> Config:
        return Config(**fields)

    @property
    def scene_scale(self) -> float:
        eyes = self.stage.cameras.positions
        return max(1.0, 1.1 * float(np.linalg.norm(eyes - eyes.mean(0), axis=1).max()))

    def initial_state(self, points: Array, colors: Array) -> State:
        sizes = dict(capacity=self.config.gaussians, sh_degree=self.config.sh_degree)
        gaussians, views = splats.Gaussians.from_points(points, colors, **sizes), self.stage.cameras
        params = dict(gaussians=vars(gaussians), exposure=jnp.zeros((len(views), 3)))
        if self.config.refine_poses:
            params["twists"] = jnp.zeros((len(views), 6))
        zeros = lambda: jax.tree.map(jnp.zeros_like, params)
        statistics = splats.Statistics.zeros(gaussians.capacity)
        counts = {name: jnp.zeros((), np.int32) for name in ("step", "pairs", "wanted")}
        return dict(
            params=params, mu=zeros(), nu=zeros(), statistics=statistics._asdict(), **counts
        )

    def state_types(self) -> State:
        return jax.eval_shape(self.initial_state, *np.zeros((2, 1, 3), np.float32))


def gaussians_of(params: dict[str, Any]) -> splats.Gaussians:
    return splats.Gaussians(**params["gaussians"])
