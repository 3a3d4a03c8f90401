"""CUDA kernels for 3D vision in JAX, each with a plain jnp fallback."""

from jax_ext._core.extension import default_implementation, export_checks, has_kernels

__version__ = "0.1.0"
__all__ = ["__version__", "default_implementation", "export_checks", "has_kernels"]
