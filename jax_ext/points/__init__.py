"""Point clouds: exact neighbour searches, sampling, Chamfer distance and space-filling curves.

Each op takes one cloud. For a batch, use `jax.vmap`, or concatenate the clouds and pass integer ids
as `batch`. A row with NaN or inf is padding. Distances are squared, ties go to the lower index, and
a missing neighbour has index -1 and distance inf.
"""

from jax_ext.points._curves import curve_order
from jax_ext.points._farthest import farthest_points
from jax_ext.points._search import ball_query, chamfer, knn

__all__ = ["ball_query", "chamfer", "curve_order", "farthest_points", "knn"]
