"""Cameras, posed photographs, and readers of COLMAP models, transforms*.json and point clouds.

Importing this needs only JAX and NumPy. Reading files needs the extra `scenes`.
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
