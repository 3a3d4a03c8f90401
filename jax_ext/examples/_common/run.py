"""What stays the same while a scene trains, and its form in a checkpoint."""

import abc
import dataclasses
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

import jax
import numpy as np

from jax_ext.examples._common.capture import Source, Stage
from jax_ext.examples._common.checkpoints import Checkpoint

Config = TypeVar("Config")  # a dataclass, with `refine_poses` among its fields
State = dict[str, Any]  # all that changes, with "step" among it


@dataclasses.dataclass(frozen=True)
class SceneRun(abc.ABC, Generic[Config]):
    config: Config
    steps: int
    seed: int
    source: Source
    stage: Stage

    @staticmethod
    @abc.abstractmethod
    def config_of(fields: dict[str, Any]) -> Config:
        """From the fields as JSON gives them back."""

    @abc.abstractmethod
    def state_types(self) -> State: ...

    def settings(self) -> dict[str, Any]:
        return dict(
            config=vars(self.config),
            steps=self.steps,
            seed=self.seed,
            data=self.source.data and str(self.source.data),
            downscale=self.source.downscale,
            stage=self.stage.to_json(),
        )

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> Self:
        saved = checkpoint.settings
        return cls(
            cls.config_of(saved["config"]),
            saved["steps"],
            saved["seed"],
            Source(saved["data"] and Path(saved["data"]), saved["downscale"]),
            Stage.from_json(saved["stage"]),
        )

    def restore(self, checkpoint: Checkpoint) -> State:
        """The saved state, on the host."""
        blank = lambda x: np.empty(x.shape, x.dtype)
        return checkpoint.restore(jax.tree.map(blank, self.state_types()))
