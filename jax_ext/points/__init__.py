"""Point clouds: exact neighbour searches, sampling, Chamfer distance and space-filling curves."""

from jax_ext.points._curves import curve_order
from jax_ext.points._farthest import farthest_points
from jax_ext.points._search import ball_query, chamfer, knn

__all__ = ["ball_query", "chamfer", "curve_order", "farthest_points", "knn"]
