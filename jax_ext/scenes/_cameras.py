"""Cameras: their poses and lenses, the rays of their pixels, and the pixels of points.

Products of small matrices are written as broadcast sums. A matmul would run in TF32 on a GPU, which
is off by whole pixels.
"""

import dataclasses
from collections.abc import Sequence
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_ext.scenes import _lenses, _near, _path, _poses
from jax_ext.scenes._lenses import MODELS


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Cameras:
    """A set of cameras, as a pytree. Build them with `create` or `look_at`.

    A camera has OpenCV's axes: x is right, y is down and z is forward. Pixels are `(x, y)`, with
    their centres at +0.5.

    Attributes:
        viewmat: The rigid transform from the world to each camera.
        K: The intrinsics, with the focal lengths and the principal point in pixels, and no skew.
            For an equirectangular camera the focal lengths are pixels per radian.
        distortion: For "opencv" it is k1, k2, p1, p2, k3, k4, k5, k6, and for "fisheye" it starts
            with k1, k2, k3, k4. The other models ignore it.
        sizes: The height and width of each image.
        model: The index of each camera's model in `Cameras.MODELS`.
        models: The names of the models that may occur. It is static, and only they are compiled.
        MODELS: The names of all models: "pinhole", "opencv", "fisheye" and "equirectangular".
    """

    viewmat: Annotated[Any, "views 4 4"]
    K: Annotated[Any, "views 3 3"]
    distortion: Annotated[Any, "views 8"]
    sizes: Annotated[Any, "views 2"]
    model: Annotated[Any, "views"]
    models: tuple[str, ...] = dataclasses.field(metadata=dict(static=True))

    MODELS = MODELS

    @classmethod
    def create(
        cls,
        viewmat: Annotated[Any, "views 4 4"],
        K: Annotated[Any, "#views 3 3"],
        sizes: Annotated[Any, "#views 2"],
        *,
        distortion: Annotated[Any, "#views coefficients"] | None = None,
        model: str | Sequence[str] | None = None,
    ) -> "Cameras":
        """Cameras from arrays on the host. With three arguments they are pinholes.

        Args:
            viewmat: The rigid transform from the world to each camera.
            K: The intrinsics of each camera, or one `[3, 3]` matrix for all.
            sizes: The `(height, width)` of each image, or one pair for all.
            distortion: Up to 8 coefficients for each camera, or one row for all, in the order of
                `Cameras.distortion`. The missing ones are 0.
            model: A name in `Cameras.MODELS`, or one for each camera. The default is "opencv" if
                there is a `distortion`, and "pinhole" if not.

        Returns:
            Cameras of NumPy arrays, in JAX's default float dtype.

        Raises:
            ValueError: If a shape is wrong, a size is not a positive whole number, or a model is
                unknown.
        """
        dtype = jnp.result_type(float)
        viewmat = np.array(viewmat, dtype)
        if viewmat.shape[1:] != (4, 4) or not len(viewmat):
            raise ValueError(f"Cameras: viewmat must be [V, 4, 4] with V > 0, not {viewmat.shape}")
        if model is None:
            model = "pinhole" if distortion is None else "opencv"
        names = _for_each("model", model, len(viewmat), ()).tolist()
        if unknown := set(names) - set(MODELS):
            raise ValueError(f"Cameras: model must be one of {MODELS}, not {unknown.pop()!r}")
        given = np.atleast_1d(0 if distortion is None else distortion)
        padding = [(0, 0)] * (given.ndim - 1) + [(0, max(8 - given.shape[-1], 0))]
        return cls(
            viewmat,
            _for_each("K", K, len(viewmat), (3, 3)).astype(dtype),
            _for_each("distortion", np.pad(given, padding), len(viewmat), (8,)).astype(dtype),
            _checked_sizes(sizes, len(viewmat)),
            np.array([MODELS.index(name) for name in names], np.int32),
            tuple(name for name in MODELS if name in names),
        )

    @classmethod
    def look_at(
        cls,
        eyes: Annotated[Any, "views 3"],
        targets: Annotated[Any, "#views 3"] = (0, 0, 0),
        *,
        focal: float,
        size: tuple[int, int],
        up: Annotated[Any, "3"] = (0, 0, 1),
    ) -> "Cameras":
        """Pinhole cameras that stand at `eyes` and look at `targets`.

        Args:
            eyes: The cameras' positions, on the host.
            targets: The point at the centre of each image, or one point for all.
            focal: The focal length in pixels. The principal point is the image's centre.
            size: The `(height, width)` of the images.
            up: The direction that is up in the images.

        Returns:
            Cameras of NumPy arrays.

        Raises:
            ValueError: If an eye is at its target, or looks along `up`.
        """
        eyes = np.atleast_2d(np.asarray(eyes, np.float64))
        forward = np.asarray(targets) - eyes
        right = np.cross(forward, up)
        if not right.any(-1).all():
            raise ValueError("Cameras.look_at: an eye is at its target, or looks along `up`")
        rotations = _poses.unit(np.stack([right, np.cross(forward, right), forward], 1))
        return cls.create(_poses.viewmats(rotations, eyes), _poses.centred(focal, size), size)

    def __len__(self) -> int:
        """The number of cameras."""
        return len(self.viewmat)

    def __getitem__(self, indices: Any) -> "Cameras":
        """The cameras at a slice, a mask or an array of indices. An integer gives a set of one."""
        if isinstance(indices, int | np.integer):
            indices = [range(len(self))[indices]]
        if isinstance(indices, Array):
            return jax.tree.map(lambda x: jnp.asarray(x)[jnp.atleast_1d(indices)], self)
        if not isinstance(indices, slice):
            indices = np.atleast_1d(indices) if np.size(indices) else slice(0)
        return jax.tree.map(lambda x: x[indices], self)

    @property
    def positions(self) -> Annotated[Any, "views 3"]:
        """The cameras' centres, in the world."""
        return _poses.positions(self.viewmat)

    def rays(
        self, index: Annotated[ArrayLike, "*#batch"], pixels: Annotated[Any, "*#batch 2"]
    ) -> tuple[Annotated[Array, "*batch 3"], Annotated[Array, "*batch 3"]]:
        """The rays through pixels. They are differentiable in the cameras and in the pixels.

        Args:
            index: The camera of each pixel. An index that is out of range gives NaN.
            pixels: Positions as `(x, y)`. The centre of the first pixel is `(0.5, 0.5)`.

        Returns:
            The origins and the unit directions, in the world.

        Raises:
            TypeError: If `index` does not hold integers.
            ValueError: If the shapes do not broadcast.
        """
        return _rays(self, *_operands("rays", index, "pixels", pixels, 2))

    def project(
        self, index: Annotated[ArrayLike, "*#batch"], points: Annotated[Any, "*#batch 3"]
    ) -> Annotated[Array, "*batch 2"]:
        """The pixels at which points appear: the inverse of `rays`, and differentiable too.

        Args:
            index: The camera of each point. An index that is out of range gives NaN.
            points: Positions in the world.

        Returns:
            Pixels as `(x, y)`, which may lie outside the image. They are NaN for a point behind a
            pinhole, or so far to the side that the lens's distortion no longer describes it.

        Raises:
            TypeError: If `index` does not hold integers.
            ValueError: If the shapes do not broadcast.
        """
        return _project(self, *_operands("project", index, "points", points, 3))

    def resized(self, sizes: Annotated[Any, "#views 2"]) -> "Cameras":
        """The same cameras with their images scaled, as in `resized(cameras.sizes // 2)`.

        Args:
            sizes: The new `(height, width)` of each image, or one pair for all, on the host.

        Returns:
            Cameras whose intrinsics are scaled along each axis to match.

        Raises:
            ValueError: If a size is not a positive whole number.
        """
        sizes = _checked_sizes(sizes, len(self))
        xp = jnp if isinstance(self.sizes, Array) else np
        factors = xp.pad((sizes / self.sizes)[:, ::-1], ((0, 0), (0, 1)), constant_values=1)
        K = factors[:, :, None].astype(self.K.dtype) * self.K
        return dataclasses.replace(self, K=K, sizes=sizes)

    def moved(self, twists: Annotated[Any, "views 6"]) -> "Cameras":
        """The cameras after a rigid motion of each in its own frame, for refining poses.

        Args:
            twists: A rotation vector in radians, then a shift in the world's units. Both
                are in the camera's axes before the motion. Gradients are finite at zero.

        Returns:
            Cameras with a new `viewmat`.

        Raises:
            ValueError: If there is not one twist for each camera.
        """
        twists = jnp.asarray(twists, float)
        if twists.shape != (len(self), 6):
            raise ValueError(f"Cameras.moved: twists must be {(len(self), 6)}, not {twists.shape}")
        return dataclasses.replace(self, viewmat=_moved(self.viewmat, twists))

    def near_planes(self, points: Annotated[Any, "points 3"]) -> Annotated[np.ndarray, "views"]:
        """The distance along each camera's rays at which sampling should start.

        A field that is sampled from the lens onwards tends to explain each photograph with floaters
        just in front of it. This runs on the host.

        Args:
            points: Sparse points on the scene's surfaces, such as `Scene.points`. It may be empty.

        Returns:
            Half the distance to the nearest points in view, ignoring the nearest 2% as outliers. A
            camera that sees fewer than 10 points gets half its distance from the unit ball. No
            result is below 0.02.

        Raises:
            ValueError: If `points` has the wrong shape.
        """
        viewmat, K, sizes, model = jax.device_get((self.viewmat, self.K, self.sizes, self.model))
        if np.shape(points)[1:] != (3,):
            raise ValueError(f"Cameras.near_planes: points must be [P, 3], not {np.shape(points)}")
        return _near.planes(viewmat, K, sizes, model < _lenses.FISHEYE, np.asarray(points))

    def path(self, frames: int, *, up: Annotated[Any, "3"] | None = (0, 0, 1)) -> "Cameras":
        """Pinhole cameras for a smooth film that stays close to these cameras. It runs on the host.

        The film follows a walk from end to end, and makes a loop of a ring or a dome of cameras.

        Args:
            frames: How many cameras to return.
            up: The world's up. Cameras that were held sideways are turned upright for the
                film. None leaves them as they are.

        Returns:
            One camera for each frame, with a typical size and focal length of this set.

        Raises:
            ValueError: If `frames` is less than 1.
        """
        if frames < 1:
            raise ValueError(f"Cameras.path: frames must be at least 1, not {frames}")
        viewmat, K, sizes, model = jax.device_get((self.viewmat, self.K, self.sizes, self.model))
        viewmat, sideways = _path.upright(viewmat.astype(np.float64), up)
        sizes = np.where(sideways[:, None], sizes[:, ::-1], sizes)
        typical = np.argsort(sizes[:, 1] / K[:, 0, 0], kind="stable")[len(self) // 2]
        size, focal = sizes[typical], np.sqrt(K[typical, 0, 0] * K[typical, 1, 1])
        if model[typical] >= _lenses.FISHEYE:  # a pinhole cannot show it all, so show 90 degrees
            focal = max(focal, size.max() / 2)
        return Cameras.create(_path.film(viewmat, frames), _poses.centred(focal, size), size)


def _for_each(name: str, value: Any, count: int, shape: tuple[int, ...]) -> np.ndarray:
    value = np.asarray(value)
    if value.shape not in (shape, (count, *shape)):
        raise ValueError(f"Cameras: {name} must be {shape} or {(count, *shape)}, not {value.shape}")
    return np.broadcast_to(value, (count, *shape))


def _checked_sizes(sizes: Any, count: int) -> np.ndarray:
    sizes = _for_each("sizes", sizes, count, (2,))
    if (sizes < 1).any() or (sizes % 1).any():
        raise ValueError("Cameras: sizes must be positive whole numbers")
    return sizes.astype(np.int32)


def _operands(op: str, index: Any, name: str, rows: Any, width: int) -> tuple[Array, Array]:
    index, rows = jnp.asarray(index), jnp.asarray(rows, float)
    if not jnp.issubdtype(index.dtype, jnp.integer):
        raise TypeError(f"Cameras.{op}: index must hold integers, not {index.dtype}")
    if rows.shape[-1:] != (width,):
        raise ValueError(f"Cameras.{op}: {name} must be [..., {width}], not {rows.shape}")
    try:
        np.broadcast_shapes(index.shape, rows.shape[:-1])
    except ValueError:
        raise ValueError(
            f"Cameras.{op}: index {index.shape} does not broadcast over {name} {rows.shape}"
        ) from None
    return index, rows


def _gather(cameras: Cameras, index: Array, rows: Array) -> tuple[Cameras, Array]:
    """The cameras of `index` and the rows, with leading axes of equal rank."""
    rank = max(index.ndim, rows.ndim - 1)
    index = jax.lax.broadcast_to_rank(index, rank)
    take = lambda x: x.at[index].get(mode="fill", wrap_negative_indices=False)
    return jax.tree.map(take, cameras), jax.lax.broadcast_to_rank(rows, rank + 1)


@jax.jit
def _rays(cameras: Cameras, index: Array, pixels: Array) -> tuple[Array, Array]:
    own, pixels = _gather(cameras, index, pixels)
    x, y = ((pixels[..., i] - own.K[..., i, 2]) / own.K[..., i, i] for i in range(2))
    local = _lenses.to_direction((x, y), own.distortion, own.model, own.models)
    directions = (jnp.stack(local, -1)[..., None] * own.viewmat[..., :3, :3]).sum(-2)
    directions /= jnp.linalg.norm(directions, axis=-1, keepdims=True)
    return jnp.broadcast_to(own.positions, directions.shape), directions


@jax.jit
def _project(cameras: Cameras, index: Array, points: Array) -> Array:
    own, points = _gather(cameras, index, points)
    # Subtracting the very origin that `rays` gives keeps near points exact, far from the centre.
    local = (own.viewmat[..., :3, :3] * (points - own.positions)[..., None, :]).sum(-1)
    x, y, z = jnp.unstack(local, axis=-1)
    seen, visible = _lenses.to_plane(x, y, z, own.distortion, own.model, own.models)
    pixels = jnp.stack([seen[i] * own.K[..., i, i] + own.K[..., i, 2] for i in range(2)], -1)
    return jnp.where(visible[..., None], pixels, jnp.nan)


@jax.jit
def _moved(viewmat: Array, twists: Array) -> Array:
    turn, shift = twists[:, None, :3], twists[:, 3:]
    columns = viewmat[:, :3].at[:, :, 3].add(-shift).mT
    # Rodrigues' formula, for the inverse rotation, on each column.
    angle = jnp.sqrt((turn * turn).sum(-1, keepdims=True) + 1e-12)
    across = jnp.cross(columns, turn)
    columns += jnp.sin(angle) / angle * across
    columns += 2 * (jnp.sin(angle / 2) / angle) ** 2 * jnp.cross(across, turn)
    return jnp.concatenate([columns.mT, viewmat[:, 3:]], 1)
