"""The trainable form of a scene: a fixed number of slots, some of which hold a living Gaussian."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_ext import fields
from jax_ext import points as point_clouds
from jax_ext._core import checks
from jax_ext._core.containers import container
from jax_ext.splats import _rotations
from jax_ext.splats._rasterize import MOST_DEGREE

CONSTANT_HARMONIC = 0.5 / math.sqrt(math.pi)
NEIGHBOURS = 3


@container
@dataclasses.dataclass(frozen=True, eq=False)
class Gaussians:
    """N slots for Gaussians, as a pytree of floats that `jax.grad` and Optax take as it is.

    Attributes:
      means: `[N, 3]`.
      quats: `[N, 4]`, as wxyz, of any length.
      log_scales: `[N, 3]`.
      logit_opacities: `[N]`.
      harmonics: `[N, (degree + 1)**2, 3]`.
      mask: `[N]`, 1 for the living and 0 for a free slot. Its gradient is always 0.
    """

    means: Any
    quats: Any
    log_scales: Any
    logit_opacities: Any
    harmonics: Any
    mask: Any

    @classmethod
    def from_points(
        cls,
        points: ArrayLike,
        colors: ArrayLike = 0.5,
        *,
        capacity: int | None = None,
        sh_degree: int = 3,
        opacity: float = 0.1,
    ) -> "Gaussians":
        """A round Gaussian at each point, as wide as the distance to its three nearest neighbours.

        Args:
          points: `[P, 3]`. A row with NaN or inf leaves its slot free.
          colors: `[P, 3]`, `[3]` or a number, as floats from 0 to 1.
          capacity: N, which is static and at least P. The default is P.
          sh_degree: from 0 to 4. Only the constant harmonic starts at other than 0.
          opacity: between 0 and 1.
        """
        op = "Gaussians.from_points"
        (xyz,), (rgb,) = checks.floats(op, points=points), checks.floats(op, colors=colors)
        checks.shape(op, "points", xyz, ["P", 3])
        checks.shape(op, "colors", rgb, [len(xyz), 3][2 - min(rgb.ndim, 2) :], "to match points")
        capacity = checks.static_int(op, "capacity", len(xyz) if capacity is None else capacity)
        if capacity < len(xyz):
            raise ValueError(f"{op}: capacity is {capacity}, but there are {len(xyz)} points")
        count = (checks.static_int(op, "sh_degree", sh_degree, 0, MOST_DEGREE) + 1) ** 2
        if not 0 < checks.static_float(op, "opacity", opacity) < 1:
            raise ValueError(f"{op}: opacity is {opacity}, but must be between 0 and 1")

        xyz = xyz.astype(checks.accumulator(xyz.dtype))
        squares = point_clouds.knn(xyz, xyz, NEIGHBOURS, exclude_self=True)[1]
        known = jnp.isfinite(squares) & (squares > 0)  # a duplicate says nothing of the spacing
        spacing = jnp.nan_to_num(squares.mean(-1, where=known), nan=1e-4)
        present = jnp.isfinite(xyz).all(-1)
        constant = jnp.broadcast_to((rgb - 0.5) / CONSTANT_HARMONIC, xyz.shape).astype(xyz.dtype)
        found = cls(
            jnp.where(present[:, None], xyz, 0),
            jnp.zeros((len(xyz), 4), xyz.dtype).at[:, 0].set(1),
            jnp.repeat(jnp.log(spacing)[:, None] / 2, 3, 1),
            jnp.full(len(xyz), math.log(opacity / (1 - opacity)), xyz.dtype),
            jnp.pad(constant[:, None], ((0, 0), (0, count - 1), (0, 0))),
            present.astype(xyz.dtype),
        )
        spare = lambda x: jnp.pad(x, [(0, capacity - len(x))] + [(0, 0)] * (x.ndim - 1))
        return jax.tree.map(spare, found)

    @property
    def capacity(self) -> int:
        return self.mask.shape[0]

    @property
    def sh_degree(self) -> int:
        return math.isqrt(self.harmonics.shape[1]) - 1

    @property
    def alive(self) -> Array:
        """`[N]`, as booleans."""
        return self.mask > 0

    @property
    def scales(self) -> Array:
        return jnp.exp(self.log_scales)

    @property
    def opacities(self) -> Array:
        """`[N]`, which is 0 in a free slot."""
        return jnp.where(self.alive, jax.nn.sigmoid(self.logit_opacities), 0)

    def activated(self) -> tuple[Array, Array, Array, Array, Array]:
        """The first five arguments of `rasterize`, which then needs `sh_degree`."""
        return self.means, self.quats, self.scales, self.opacities, self.harmonics

    def replace(self, **arrays: Any) -> "Gaussians":
        return dataclasses.replace(self, **arrays)

    def transformed(self, matrix: ArrayLike) -> "Gaussians":
        """The same scene in other coordinates, with its harmonics rotated. It runs on the host.

        Args:
          matrix: `[4, 4]`, which rotates, scales evenly and shifts, such as `Scene.to_world`.

        Returns:
          NumPy arrays. The means are float64, so that map coordinates stay exact.
        """
        op, matrix = "Gaussians.transformed", np.asarray(matrix, np.float64)
        checks.shape(op, "matrix", matrix, [4, 4])
        scale = np.cbrt(np.linalg.det(matrix[:3, :3]))
        rotation = matrix[:3, :3] / (scale or 1)
        if not (scale > 0 and np.allclose(rotation @ rotation.T, np.eye(3), atol=1e-4)):
            raise ValueError(f"{op}: matrix must only rotate, scale evenly and shift")
        own = jax.tree.map(np.asarray, self)
        # Each degree's harmonics rotate among themselves, so a fit on enough directions is exact.
        directions = np.random.default_rng(0).normal(size=(200, 3))
        after, before = (
            np.asarray(fields.spherical_harmonics(d, self.sh_degree), np.float64)
            for d in (directions, directions @ rotation)
        )
        mixing = np.linalg.lstsq(after, before, rcond=None)[0].astype(own.harmonics.dtype)
        return own.replace(
            means=own.means @ matrix[:3, :3].T + matrix[:3, 3],
            quats=(own.quats @ _rotations.left_product(rotation).T).astype(own.quats.dtype),
            log_scales=own.log_scales + float(np.log(scale)),
            harmonics=mixing @ own.harmonics,
        )
