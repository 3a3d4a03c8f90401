"""Where the points of camera frustums are, and which cells they fall in. Plain jnp."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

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
    """Inverts 3 x 3 matrices by cofactors, which XLA fuses. LU would be a library call."""
    a, b, c = jnp.unstack(matrix, axis=-2)
    adjugate = jnp.stack([jnp.cross(b, c), jnp.cross(c, a), jnp.cross(a, b)], axis=-1)
    return adjugate / (a * adjugate[..., 0]).sum(-1)[..., None, None]


def _apply(matrix: Array, vectors: Array) -> Array:
    """[B, N, 3, 3] times [..., h, w, 3]. Not a matmul, which would round to TF32 on a GPU."""
    return (matrix[:, :, None, None] * vectors[..., None, :]).sum(-1)


@operation("intrinsics", "cam_to_ego", "depths", "image_transform")
def frustum_points(
    intrinsics: Annotated[ArrayLike, "batch cameras 3 3"],
    cam_to_ego: Annotated[ArrayLike, "batch cameras 4 4"],
    depths: Annotated[ArrayLike, "depths"],
    image_size: Sequence[int],
    feature_size: Sequence[int],
    image_transform: Annotated[ArrayLike, "batch cameras 3 3"] | None = None,
) -> Annotated[Array, "batch cameras depths h w 3"]:
    """Computes the position, in the ego frame, of each feature pixel at each depth.

    Cameras have OpenCV's axes: x right, y down, z forward. Feature pixels sit at
    `linspace(0, W - 1, w)` and `linspace(0, H - 1, h)`, as in Lift-Splat-Shoot (Philion and Fidler,
    2020). This is plain jnp, and differentiable.

    Args:
      intrinsics: The camera matrices of the original images.
      cam_to_ego: The transforms from each camera's frame to the ego frame.
      depths: Distances along the camera's z axis.
      image_size: The static size `(H, W)` of the images, after augmentation.
      feature_size: The static size `(h, w)` of the feature maps.
      image_transform: The image augmentation, from original homogeneous pixel coordinates to
        augmented ones.

    Returns:
      The `(x, y, z)` of each point, in at least float32.

    Raises:
      ValueError: If the shapes do not agree.

    Examples:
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
    points: Annotated[ArrayLike, "*points 3"],
    lower: Annotated[ArrayLike, "#3"] | Sequence[float],
    cell_size: Annotated[ArrayLike, "#3"] | Sequence[float],
    *,
    rounding: Literal["floor", "trunc"] = "floor",
) -> Annotated[Array, "*points 3"]:
    """Finds the grid cell of each point, by rounding `(points - lower) / cell_size`.

    The arithmetic is in at least float32. Outside `jit`, `lower` is subtracted from float64 NumPy
    points in float64, so map coordinates stay exact. `jit` rounds its arguments to float32 first,
    so subtract an origin before passing points to it.

    Args:
      points: Positions, as `(x, y, z)`.
      lower: The grid's lowest corner, as `(x, y, z)` or one number.
      cell_size: The positive size of a cell, as `(x, y, z)` or one number.
      rounding: `"floor"` rounds down. `"trunc"` rounds towards zero, so points less than one cell
        below `lower` land in cell 0. Checkpoints of BEVDepth and BEVFusion need `"trunc"`.

    Returns:
      The int32 cells. A NaN or infinite coordinate gives -1, which is outside every grid.

    Raises:
      ValueError: If a shape or option is wrong, or a concrete `cell_size` is not positive.

    Examples:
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
