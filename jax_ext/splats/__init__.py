"""3D Gaussian splatting: the rasteriser, densification and PLY files.

`rasterize` draws Gaussians from one camera, with gradients. `Gaussians` holds a trainable scene in
a fixed number of slots, so that a whole training step, with `adam` and with `Adaptive` or `MCMC`
densification, compiles to one program. `read_ply` and `write_ply` exchange scenes with viewers and
other trainers.
"""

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
