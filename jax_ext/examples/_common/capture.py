"""From `--data` to a scene, and the facts about it that outlive its photographs."""

import dataclasses
import os
import sys
import warnings
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jax_ext import scenes
from jax_ext.examples._common import balls
from jax_ext.scenes import BadScene, Cameras, Scene

IMAGE_SHARE = 0.5  # of the device's memory, or of the host's if that is less
KEPT_POINTS = 2048
CPU_SIDE = 200  # pixels of an image that suits a CPU


def _memory_bytes() -> int:
    host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if os.name == "posix" else 2**34
    device = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    return min(host, device) if device else host // 2  # a CPU holds the images twice


@dataclasses.dataclass(frozen=True)
class Source:
    """Where the photographs are. Without `data`, the scene is the built-in one."""

    data: Path | None
    downscale: int

    def __str__(self) -> str:
        return str(self.data or "the built-in scene")

    def load(self, out: Path) -> Scene:
        """Reads the scene and prints the reader's notes. Poses that it finds are kept in `out`."""
        if self.data is None:
            return balls.scene()
        model, images = self.data, None
        if scenes.needs_poses(self.data):
            if jax.process_count() > 1:
                raise BadScene(
                    f"{self.data}: has no poses, and each process would find different ones. "
                    "Find them first, with jax_ext.scenes.reconstruct"
                )
            model, images = scenes.reconstruct(self.data, out), self.data
        limit = int(IMAGE_SHARE * _memory_bytes())
        with warnings.catch_warnings(record=True, action="always") as notes:
            scene = scenes.read(model, downscale=self.downscale, max_bytes=limit, images=images)
        messages = [str(note.message) for note in notes]
        excess = int(scene.test.cameras.sizes.max()) // CPU_SIDE
        if excess > 1 and jax.default_backend() == "cpu":
            messages.append(
                "on a CPU, scoring images of this size is slow, and the field is too small for "
                f"their detail; try --downscale {excess * self.downscale}"
            )
        for message in messages if jax.process_index() == 0 else ():
            print(f"note: {message}", file=sys.stderr)
        return scene


@dataclasses.dataclass(frozen=True)
class Stage:
    """What it takes to render a trained scene and export it, without the photographs."""

    cameras: Cameras  # of the training views
    points: np.ndarray  # some of the sparse points, for `Cameras.near_planes`
    backdrop: np.ndarray  # [3], the typical colour behind the subject; white if it is transparent
    to_world: np.ndarray

    @classmethod
    def of(cls, scene: Scene) -> "Stage":
        backdrop = scene.backdrop
        if backdrop is None and scene.unbounded:
            pixels = scene.train.pixels
            backdrop = np.median(pixels[:: len(pixels) // 2**16 + 1, :3], 0) / 255
        elif backdrop is None:
            backdrop = np.ones(3)
        points = np.random.default_rng(0).permutation(scene.points)[:KEPT_POINTS]
        return cls(scene.train.cameras, points, backdrop.astype(np.float32), scene.to_world)

    def is_of(self, scene: Scene) -> bool:
        """Whether the scene has the same poses in the same coordinates, at any size of image."""
        own, other = self.cameras.viewmat, scene.train.cameras.viewmat
        return own.shape == other.shape and np.allclose(own, other, atol=1e-3)

    def refined(self, twists: Any) -> Cameras:
        """The cameras after the motions `[V, 6]` that training found, if it looked for any."""
        return self.cameras if twists is None else jax.device_get(self.cameras.moved(twists))

    def to_json(self) -> dict[str, Any]:
        cameras = self.cameras
        arrays = dict(viewmat=cameras.viewmat, K=cameras.K, sizes=cameras.sizes)
        arrays |= dict(distortion=cameras.distortion, model=np.take(Cameras.MODELS, cameras.model))
        return dict(
            cameras={name: x.tolist() for name, x in arrays.items()},
            points=self.points.tolist(),
            backdrop=self.backdrop.tolist(),
            to_world=self.to_world.tolist(),
        )

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Stage":
        return cls(
            Cameras.create(**saved["cameras"]),
            np.array(saved["points"], np.float32).reshape(-1, 3),
            np.array(saved["backdrop"], np.float32),
            np.array(saved["to_world"]),
        )
