"""Frustums and cells, against projection in NumPy and on a real lidar sweep."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from jax_ext import bev
from tests.support import assert_close, data_path

# Half size, turned a little, flipped left to right and cropped.
AUGMENTATION = np.array([[-0.5, 0.03, 900.0], [0.03, 0.5, -40.0], [0, 0, 1]])


def project(points, intrinsics, cam_to_ego, image_transform):
    """The augmented pixel and the depth of each point."""
    camera = (points - cam_to_ego[:3, 3]) @ cam_to_ego[:3, :3]
    pixels = camera @ (image_transform @ intrinsics).T
    return pixels[..., 0] / pixels[..., 2], pixels[..., 1] / pixels[..., 2], camera[..., 2]


@pytest.mark.parametrize(
    ("transform", "size"),
    [(None, (1080, 1920)), (AUGMENTATION, (480, 880))],
    ids=["plain", "augmented"],
)
def test_lidar_points_are_lifted_back(transform, size):
    sweep = np.load(data_path("pandaset_001_00.npz"))
    xyz, lenses, poses = sweep["xyz"].astype(np.float64), sweep["cam_K"], sweep["cam2world"]
    depths, features = np.arange(1.0, 61.0), (16, 44)
    transforms = None if transform is None else np.tile(transform, (1, 2, 1, 1))
    frustums = bev.frustum_points(lenses[None], poses[None], depths, size, features, transforms)
    for frustum, lens, pose in zip(frustums[0], lenses, poses, strict=True):
        u, v, z = project(xyz, lens, pose, np.eye(3) if transform is None else transform)
        places = np.stack([(z - 1) / 59, v / (size[0] - 1), u / (size[1] - 1)], -1)
        seen = ((places >= 0) & (places <= 1)).all(-1)
        assert seen.sum() > 5000
        # A position is linear in each of depth, row and column, so interpolation is exact.
        at = list((places[seen] * (np.array(frustum.shape[:3]) - 1)).T)
        sample = lambda axis, at=at: jax.scipy.ndimage.map_coordinates(axis, at, 1)
        lifted = jax.jit(jax.vmap(sample, -1, -1))(frustum)
        assert np.abs(lifted - xyz[seen]).max() < 1e-3


def test_frustum_points_project_to_their_pixels():
    rng = np.random.default_rng(0)
    lens, pose = np.array([[500, 2, 350], [0, 480, 130], [0, 0, 1]]), np.eye(4)
    pose[:3] = np.c_[np.linalg.qr(rng.normal(size=(3, 3)))[0], rng.normal(size=3)]
    warp = AUGMENTATION + np.array([[0, 0, 0], [0, 0, 0], [1e-5, 2e-5, 0]])
    lenses, poses, warps = (x[None, None] for x in (lens, pose, warp))
    points = bev.frustum_points(lenses, poses, [2, 30], (256, 704), (3, 5), warps)
    z, v, u = np.meshgrid([2, 30], np.linspace(0, 255, 3), np.linspace(0, 703, 5), indexing="ij")
    assert_close(project(np.asarray(points[0, 0], np.float64), lens, pose, warp), (u, v, z))


@pytest.mark.parametrize(("rounding", "expected"), [("floor", 0), ("trunc", 1)])
def test_a_point_just_below_the_grid(rounding, expected):
    cells = bev.to_cells([[[-0.5, 0, 0]]], (0, 0, 0), (1, 1, 1), rounding=rounding)
    assert bev.voxel_pool([[[1.0]]], cells, (1, 1, 1)).item() == expected


@pytest.mark.parametrize("rounding", ["floor", "trunc"])
@given(points=arrays(np.float32, (9, 3), elements=st.integers(-999, 999).map(lambda n: n / 8)))
def test_cells_round_as_numpy_does(rounding, points):
    lower, size = np.array([-3, 0.5, 2]), np.array([0.5, 2, 4])
    expected = getattr(np, rounding)((points - lower) / size)
    assert_close(bev.to_cells(points, lower, size, rounding=rounding), expected)


@pytest.mark.parametrize("rounding", ["floor", "trunc"])
def test_wild_points_are_outside(rounding):
    wild = np.float32([np.nan, np.inf, -np.inf, 2.0**32, -(2.0**32), 3e38])
    cells = bev.to_cells(np.stack([wild] * 3, -1), 0, 0.5, rounding=rounding)
    assert ((cells < 0) | (cells > 2**30)).all()


def test_half_precision_points_are_placed_in_float32():
    assert bev.to_cells(jnp.full(3, 40, jnp.bfloat16), -51.25, 0.25).tolist() == [365] * 3


def test_bad_arguments_are_named():
    lens, pose = np.eye(3)[None, None], np.eye(4)[None, None]
    with pytest.raises(ValueError, match=r"cam_to_ego has shape \(1, 1, 3, 3\)"):
        bev.frustum_points(lens, lens, [1], (4, 4), (2, 2))
    with pytest.raises(ValueError, match=r"image_size is 4, but must be \(H, W\)"):
        bev.frustum_points(lens, pose, [1], 4, (2, 2))
    with pytest.raises(ValueError, match="rounding is 'round'"):
        bev.to_cells([0, 0, 0], 0, 1, rounding="round")
    with pytest.raises(ValueError, match=r"cell_size is \(1, 0, 1\), but must be positive"):
        bev.to_cells([0, 0, 0], 0, (1, 0, 1))
    with pytest.raises(ValueError, match=r"lower has shape \(2,\)"):
        bev.to_cells([0, 0, 0], (0, 0), 1)
