"""Where the points of camera frustums are, and which cells they fall in. Plain jnp."""

from collections.abc import Sequence
from typing import Any, Literal

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_ext._core import checks, grids
from jax_ext._core.operation import operation
from jax_ext.bev._cells import static_sizes

# Past every grid, and exact in float32.
_FAR = 2.0**31 - 128


def _coordinates(op: str, **values: Any) -> list[Array]:
    """Arrays in one dtype of at least float32: half precision would misplace points by metres."""
    arrays = {name: checks.array(op, name, value) for name, value in values.items()}
    wide = {n: x.astype(jnp.promote_types(x.dtype, jnp.float32)) for n, x in arrays.items()}
    return checks.floats(op, **wide)


def _inverse(matrix: Array) -> Array:
    """Of 3 x 3 matrices, by cofactors, which XLA fuses; an LU decomposition needs a library."""
    a, b, c = jnp.unstack(matrix, axis=-2)
    adjugate = jnp.stack([jnp.cross(b, c), jnp.cross(c, a), jnp.cross(a, b)], axis=-1)
    return adjugate / (a * adjugate[..., 0]).sum(-1)[..., None, None]


def _apply(matrix: Array, vectors: Array) -> Array:
    """[B, N, 3, 3] times [..., h, w, 3]. Not a matmul, which would round to TF32 on a GPU."""
    return (matrix[:, :, None, None] * vectors[..., None, :]).sum(-1)


@operation("intrinsics", "cam_to_ego", "depths", "image_transform")
def frustum_points(
    intrinsics: ArrayLike,
    cam_to_ego: ArrayLike,
    depths: ArrayLike,
    image_size: Sequence[int],
    feature_size: Sequence[int],
    image_transform: ArrayLike | None = None,
) -> Array:
    """The ego position of each feature pixel at each depth: `[B, N, D, h, w, 3]`.

    Cameras have OpenCV's axes: x right, y down, z forward. Feature pixels sit at
    `linspace(0, W - 1, w)` and `linspace(0, H - 1, h)`, as in Lift-Splat-Shoot. The result is in at
    least float32, and differentiable.

    Args:
      intrinsics: `[B, N, 3, 3]`, of the original images.
      cam_to_ego: `[B, N, 4, 4]`.
      depths: `[D]`, along the camera's z.
      image_size: static (H, W), after augmentation.
      feature_size: static (h, w).
      image_transform: `[B, N, 3, 3]`, from original homogeneous pixels to augmented ones.

    >>> intrinsics, cam_to_ego = jnp.eye(3)[None, None], jnp.eye(4)[None, None]
    >>> frustum_points(intrinsics, cam_to_ego, [2.0], (1, 4), (1, 2))[0, 0, 0, 0]
    Array([[0., 0., 2.],
           [6., 0., 2.]], dtype=float32)
    """
    op = "frustum_points"
    given = dict(intrinsics=intrinsics, cam_to_ego=cam_to_ego, depths=depths)
    if image_transform is not None:
        given["image_transform"] = image_transform
    lens, pose, z, *augmentation = _coordinates(op, **given)
    checks.shape(op, "intrinsics", lens, ["B", "N", 3, 3])
    why = f"to match intrinsics, of shape {lens.shape}"
    checks.shape(op, "cam_to_ego", pose, [*lens.shape[:2], 4, 4], why)
    checks.shape(op, "depths", z, ["D"])
    height, width = static_sizes(op, "image_size", image_size, "HW")
    rows, columns = static_sizes(op, "feature_size", feature_size, "hw")

    u, v = jnp.meshgrid(
        jnp.linspace(0, width - 1, columns, dtype=z.dtype),
        jnp.linspace(0, height - 1, rows, dtype=z.dtype),
    )
    pixels = jnp.stack([u, v, jnp.ones_like(u)], axis=-1)
    if augmentation:
        checks.shape(op, "image_transform", augmentation[0], lens.shape, why)
        pixels = _apply(_inverse(augmentation[0]), pixels)
    rays = _apply(_inverse(lens), pixels)
    rays = _apply(pose[..., :3, :3], rays / rays[..., 2:])
    return pose[:, :, None, None, None, :3, 3] + z[:, None, None, None] * rays[:, :, None]


def _on_host(points: Any = None, lower: Any = None, cell_size: Any = 1, **_: Any) -> dict[str, Any]:
    grids.require_positive("to_cells", "cell_size", cell_size)
    return grids.from_corner(points, lower)


@operation("points", "lower", "cell_size", on_host=_on_host)
def to_cells(
    points: ArrayLike,
    lower: ArrayLike | Sequence[float],
    cell_size: ArrayLike | Sequence[float],
    *,
    rounding: Literal["floor", "trunc"] = "floor",
) -> Array:
    """The int32 cell `(points - lower) / cell_size` of points `[..., 3]`, in at least float32.

    `lower` is the grid's corner and `cell_size` is positive; each is a number or (x, y, z). A
    coordinate that is NaN or infinite gives -1, which is outside every grid.

    `lower` is subtracted from float64 NumPy points in float64, so map coordinates stay exact.
    `jit` rounds its arguments to float32 first: subtract the origin before passing points to it.

    "trunc" rounds towards zero, so points up to one cell below `lower` land in cell 0. BEVDepth
    and BEVFusion do that, and their checkpoints need it.

    >>> to_cells([-0.5, 2.5, jnp.nan], 0, 1)
    Array([-1,  2, -1], dtype=int32)
    >>> to_cells([-0.5, 2.5, jnp.nan], 0, 1, rounding="trunc")
    Array([ 0,  2, -1], dtype=int32)
    """
    op = "to_cells"
    checks.one_of(op, "rounding", rounding, ("floor", "trunc"))
    xyz, corner, step = _coordinates(op, points=points, lower=lower, cell_size=cell_size)
    checks.shape(op, "points", xyz, [..., 3])
    for name, x in dict(lower=corner, cell_size=step).items():
        if x.ndim > 0:
            checks.shape(op, name, x, [3], "or a number")
    scaled = grids.in_cells(xyz - corner, step)
    rounded = jnp.floor(scaled) if rounding == "floor" else jnp.trunc(scaled)
    return jnp.where(jnp.isfinite(scaled), rounded.clip(-_FAR, _FAR), -1).astype(jnp.int32)
