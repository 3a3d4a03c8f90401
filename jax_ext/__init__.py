"""CUDA kernels for 3D vision in JAX, each with a plain jnp fallback.

`jax_ext.nnx` needs Flax, so import it by name.
"""

from jax_ext import bev, boxes, fields, pixels, points, rays, scatter, scenes, sparse, splats
from jax_ext._core.extension import default_implementation, export_checks, has_kernels

__version__ = "0.2.0"
__all__ = [
    "__version__",
    "bev",
    "boxes",
    "default_implementation",
    "export_checks",
    "fields",
    "has_kernels",
    "pixels",
    "points",
    "rays",
    "scatter",
    "scenes",
    "sparse",
    "splats",
]
