"""Cameras, posed photographs and point clouds, and the readers of their files.

`read` turns a COLMAP model or a `transforms*.json` into a `Scene`, whose `Views` give random rays
for training. `reconstruct` finds the poses of photographs that have none. `read_points` reads lidar
sweeps and other point clouds. A file that cannot be read raises `BadScene`.

The cameras need only JAX and NumPy. Reading files needs the extra `scenes`.
"""

from jax_ext.scenes._cameras import Cameras
from jax_ext.scenes._errors import BadScene, SceneWarning
from jax_ext.scenes._points import read_points
from jax_ext.scenes._read import needs_poses, read
from jax_ext.scenes._reconstruct import reconstruct
from jax_ext.scenes._views import Batch, Scene, Views

__all__ = [
    "BadScene",
    "Batch",
    "Cameras",
    "Scene",
    "SceneWarning",
    "Views",
    "needs_poses",
    "read",
    "read_points",
    "reconstruct",
]
