"""The trainable form of a scene: a fixed number of slots, some of which hold a living Gaussian."""

import dataclasses
import math
from typing import Annotated, Any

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
    """A trainable scene, as a pytree of floats that `jax.grad` and Optax take as it is.

    It has a fixed number of slots, so that densification changes no shape. A slot is either alive
    or free, and a free slot is never drawn.

    Attributes:
      means: the centres.
      quats: the rotations, as wxyz quaternions. They need not be normalised.
      log_scales: the logarithms of the standard deviations along each Gaussian's own axes.
      logit_opacities: the opacities before the sigmoid.
      harmonics: `(degree + 1)**2` coefficients of spherical harmonics for red, green and blue.
      mask: 1 for a slot that is alive and 0 for a free one. Its gradient is always 0.
    """

    means: Annotated[Any, "slots 3"]
    quats: Annotated[Any, "slots 4"]
    log_scales: Annotated[Any, "slots 3"]
    logit_opacities: Annotated[Any, "slots"]
    harmonics: Annotated[Any, "slots coefficients 3"]
    mask: Annotated[Any, "slots"]

    @classmethod
    def from_points(
        cls,
        points: Annotated[ArrayLike, "points 3"],
        colors: Annotated[ArrayLike, "#points #3"] = 0.5,
        *,
        capacity: int | None = None,
        sh_degree: int = 3,
        opacity: float = 0.1,
    ) -> "Gaussians":
        """A round Gaussian at each point, as wide as the distance to its three nearest neighbours.

        Args:
          points: the centres. A row with NaN or inf leaves its slot free.
          colors: RGB from 0 to 1, for each point or for all, or one grey level.
          capacity: the static number of slots. It is at least the number of points, which is the
            default.
          sh_degree: from 0 to 4. The harmonics above degree 0 start at zero.
          opacity: the initial opacity, between 0 and 1.

        Returns:
          Gaussians in at least float32, with the free slots after the points.

        Raises:
          ValueError: if a shape is wrong, or an option is out of range.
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
        """The number of slots, alive or free."""
        return self.mask.shape[0]

    @property
    def sh_degree(self) -> int:
        """The degree of the spherical harmonics."""
        return math.isqrt(self.harmonics.shape[1]) - 1

    @property
    def alive(self) -> Annotated[Array, "slots"]:
        """Whether each slot holds a Gaussian."""
        return self.mask > 0

    @property
    def scales(self) -> Annotated[Array, "slots 3"]:
        """The standard deviations along each Gaussian's own axes."""
        return jnp.exp(self.log_scales)

    @property
    def opacities(self) -> Annotated[Array, "slots"]:
        """The opacities from 0 to 1, with 0 in a free slot."""
        return jnp.where(self.alive, jax.nn.sigmoid(self.logit_opacities), 0)

    def activated(
        self,
    ) -> tuple[
        Annotated[Array, "slots 3"],
        Annotated[Array, "slots 4"],
        Annotated[Array, "slots 3"],
        Annotated[Array, "slots"],
        Annotated[Array, "slots coefficients 3"],
    ]:
        """The means, quats, scales, opacities and colors for `rasterize`. Pass `sh_degree` too."""
        return self.means, self.quats, self.scales, self.opacities, self.harmonics

    def replace(self, **arrays: Any) -> "Gaussians":
        """A copy in which the named fields are replaced."""
        return dataclasses.replace(self, **arrays)

    def transformed(self, matrix: Annotated[ArrayLike, "4 4"]) -> "Gaussians":
        """The same scene in other coordinates, with its harmonics rotated. It runs on the host.

        Args:
          matrix: a similarity transform, such as `Scene.to_world`.

        Returns:
          Gaussians of NumPy arrays. The means are float64, so that map coordinates stay exact.

        Raises:
          ValueError: if `matrix` shears, mirrors or scales unevenly.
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
