"""3D Gaussian splatting: the rasteriser, densification and PLY files."""

from jax_ext.splats._adaptive import Adaptive, Statistics, densify, reset_opacities
from jax_ext.splats._gaussians import Gaussians
from jax_ext.splats._mcmc import MCMC, perturb, relocate
from jax_ext.splats._optimizer import adam
from jax_ext.splats._ply import read_ply, write_ply
from jax_ext.splats._rasterize import Rasterized, rasterize

__all__ = [
    "MCMC",
    "Adaptive",
    "Gaussians",
    "Rasterized",
    "Statistics",
    "adam",
    "densify",
    "perturb",
    "rasterize",
    "read_ply",
    "relocate",
    "reset_opacities",
    "write_ply",
]
