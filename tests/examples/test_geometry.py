"""Meshes and point clouds from exact depth maps of spheres."""

import hypothesis
import numpy as np
import pytest
import trimesh
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from jax_ext.examples._common import geometry
from jax_ext.scenes import Cameras

SPHERES = [((0.3, 0.1, -0.1), 0.45), ((-0.55, -0.3, 0.3), 0.25)]
BOX = dict(lower=(-1, -0.8, -0.7), upper=(1, 0.7, 0.8))
RESOLUTION, CELL = 51, 0.04
SIZES = [(60, 80), (72, 54)]


def paint(points):
    return 0.5 + 0.5 * points


def photograph(eyes, spheres=SPHERES, sizes=SIZES):
    """Images, distances and cameras of pinholes that look at the origin, traced in float64."""
    images, distances, poses, lenses = [], [], [], []
    for view, eye in enumerate(np.asarray(eyes, np.float64)):
        height, width = sizes[view % len(sizes)]
        forward, focal = -eye / np.linalg.norm(eye), 1.3 * min(height, width)
        right = np.cross(forward, [0.01, 0.02, 1])
        right /= np.linalg.norm(right)
        pose = np.eye(4)
        pose[:3] = np.stack([right, np.cross(forward, right), forward, eye], 1)
        K = np.array([[focal, 0, width / 2], [0, focal, height / 2], [0, 0, 1]])
        y, x = np.mgrid[:height, :width] + 0.5
        rays = np.stack([x, y, np.ones_like(x)], -1) @ (pose[:3, :3] @ np.linalg.inv(K)).T
        rays /= np.linalg.norm(rays, axis=-1, keepdims=True)
        depth = np.full((height, width), np.nan)
        for centre, radius in spheres:
            along = rays @ (centre - eye)
            with np.errstate(invalid="ignore"):
                half = np.sqrt(along**2 - np.sum((centre - eye) ** 2) + radius**2)
            depth = np.fmin(depth, np.where(along > half, along - half, along + half))
        images.append(paint(eye + rays * depth[..., None]))
        distances.append(depth)
        poses.append(pose)
        lenses.append(K)
    shapes = np.array([depth.shape for depth in distances])
    return images, distances, Cameras.create(np.linalg.inv(poses), lenses, shapes)


def all_round(count=20, distance=3.0):
    z, turn = np.linspace(-0.95, 0.95, count), 2.4 * np.arange(count)
    ring = np.sqrt(1 - z**2)
    return distance * np.stack([ring * np.cos(turn), ring * np.sin(turn), z], 1)


def error(points, spheres=SPHERES):
    return np.min([abs(np.linalg.norm(points - c, axis=1) - r) for c, r in spheres], axis=0)


def mesh_of(views, to_world=None):
    to_world = np.eye(4) if to_world is None else to_world
    result = geometry.mesh(*views, **BOX, to_world=to_world, resolution=RESOLUTION)
    return trimesh.Trimesh(result.xyz, result.faces, process=False)


@pytest.fixture(scope="module")
def views():
    return photograph(all_round())


def test_files_hold_the_spheres_at_map_coordinates(views, tmp_path, capsys):
    to_world = np.eye(4)
    to_world[:3, :3] = 2.5 * Rotation.from_rotvec([0.3, -1.0, 0.5]).as_matrix()
    to_world[:3, 3] = 500000.02, 4649776.02, 10.02
    options = dict(resolution=RESOLUTION, to_world=to_world, max_points=5000)
    paths = geometry.export(tmp_path / "a b", *views, **BOX, **options)
    assert [path.name for path in paths] == ["mesh.ply", "points.ply"]
    assert capsys.readouterr().out.count("wrote") == 2
    mesh, cloud = (trimesh.load(path, process=False) for path in paths)
    for shape in (mesh, cloud):
        shape.apply_transform(np.linalg.inv(to_world))

    assert mesh.is_watertight and mesh.body_count == 2
    assert error(mesh.vertices).max() < CELL and error(mesh.vertices).mean() < CELL / 6
    assert mesh.volume == pytest.approx(sum(4 / 3 * np.pi * r**3 for _, r in SPHERES), rel=0.05)
    assert abs(mesh.visual.vertex_colors[:, :3] / 255 - paint(mesh.vertices)).max() < 0.04

    assert 4950 < len(cloud.vertices) <= 5000 and error(cloud.vertices).max() < 1e-5
    assert abs(cloud.colors[:, :3] / 255 - paint(cloud.vertices)).max() < 0.003


@hypothesis.given(
    centre=st.tuples(*[st.floats(-0.2, 0.2)] * 3), radius=st.floats(0.2, 0.4), mirror=st.booleans()
)
def test_any_sphere_faces_outwards(centre, radius, mirror):
    to_world = np.diag([1.0, 1.0, -1.0 if mirror else 1.0, 1.0])
    mesh = mesh_of(photograph(all_round(), [(centre, radius)]), to_world)
    centre = to_world[:3, :3] @ centre
    assert mesh.is_watertight and error(mesh.vertices, [(centre, radius)]).max() < CELL
    assert (np.sum(mesh.face_normals * (mesh.triangles_center - centre), 1) >= 0).all()


def test_no_surface_is_invented_where_no_camera_looked():
    sphere = [((0.0, 0.0, 0.0), 0.6)]
    mesh = mesh_of(photograph([[3, 0, 0]], sphere))
    assert mesh.vertices[:, 0].min() > -0.1 and not mesh.is_watertight
    assert np.median(error(mesh.vertices, sphere)) < CELL / 20


def test_a_room_faces_its_cameras():
    room = [((0.0, 0.0, 0.0), 0.65)]
    mesh = mesh_of(photograph(all_round(distance=0.3), room))
    assert mesh.area > 0.9 * 4 * np.pi * 0.65**2 and error(mesh.vertices, room).max() < CELL / 4
    assert (np.sum(mesh.face_normals * mesh.triangles_center, 1) <= 0).all()


def test_empty_rays_carve_a_floater_away(views):
    images, distances, cameras = views
    haunted = photograph(all_round(), [*SPHERES, ((-0.5, 0.45, -0.4), 0.15)])
    mesh = mesh_of((haunted[0][:2] + images[2:], haunted[1][:2] + distances[2:], cameras))
    assert error(mesh.vertices).max() < CELL


def test_the_cloud_keeps_to_the_box_and_takes_bytes(views):
    images = [np.full(image.shape, 77, np.uint8) for image in views[0]]
    cloud = geometry.point_cloud(images, *views[1:], (0, -1, -1), 1, np.eye(4), 10**6)
    assert error(cloud.xyz, SPHERES[:1]).max() < 1e-5 and (cloud.colors == 77).all()


@pytest.mark.parametrize("spheres", [[], [((0.0, 0.0, 0.0), 9.0)]])
def test_an_empty_result_gets_a_message(spheres, tmp_path, capsys):
    views = photograph(all_round(), spheres)
    assert geometry.export(tmp_path, *views, **BOX, resolution=RESOLUTION, to_world=np.eye(4)) == []
    assert capsys.readouterr().out.count("no surface") == 2 and not list(tmp_path.iterdir())


def test_bad_arguments_are_named(views):
    images, distances, cameras = views
    with pytest.raises(ValueError, match="19 images, 20 depth maps"):
        mesh_of((images[1:], distances, cameras))
    with pytest.raises(ValueError, match=r"view 0 .* 60 rows and 80 columns"):
        mesh_of((images[::-1], distances[::-1], cameras))
    with pytest.raises(ValueError, match="have a volume"):
        geometry.mesh(*views, 1, -1, np.eye(4), 16)
    with pytest.raises(ValueError, match="resolution is 4096"):
        geometry.mesh(*views, -1, 1, np.eye(4), 4096)
