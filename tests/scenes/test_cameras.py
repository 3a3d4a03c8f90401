"""Rays and projections, against pycolmap's float64 camera models."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.test_util import check_grads
from scipy.spatial.transform import Rotation

from jax_ext import scenes
from jax_ext.scenes import Cameras
from tests.scenes.captures import POSES, K, unit, viewmats, write_colmap
from tests.support import assert_close, data_path

W, H = 1920, 1080
LENSES = {
    "SIMPLE_PINHOLE": [1000, 950, 530],
    "PINHOLE": [3000, 3100, 950, 530],
    "SIMPLE_RADIAL": [1400, 960, 540, -0.15],
    "RADIAL": [1000, 960, 540, 0.2, 0.1],
    "OPENCV": [900, 910, 950, 530, -0.28, 0.07, 0.002, -0.003],
    "FULL_OPENCV": [900, 910, 950, 530, 0.6, -2.7, 1e-3, -2e-3, 1.6, 0.5, -2.5, 1.5],
    "OPENCV_FISHEYE": [750, 760, 950, 530, 0.05, -0.02, 0.01, -0.002],
    "EQUIRECTANGULAR": [W, H],
}
GRID = np.stack(np.meshgrid(np.linspace(0.5, W - 0.5, 33), np.linspace(0.5, H - 0.5, 19)), -1)
VIEWMATS = viewmats(POSES)
WIDE = np.array([[1000.0, 0, 960], [0, 1000, 540], [0, 0, 1]])


def mixed():
    distortion = [0.1, 0.02, 0.003, -0.002]
    return Cameras.create(VIEWMATS, K, (8, 12), distortion=distortion, model=Cameras.MODELS)


@pytest.fixture(scope="module")
def every_lens(tmp_path_factory):
    lenses = [(name, W, H, values) for name, values in LENSES.items()]
    folder = write_colmap(tmp_path_factory.mktemp("lenses"), "bin", 8, lenses)
    scene = scenes.read(folder)
    return [*scene.test.cameras, *scene.train.cameras]


@pytest.mark.parametrize(("index", "name"), list(enumerate(LENSES)))
def test_every_model_agrees_with_colmap_to_a_hundredth_of_a_pixel(index, name, every_lens):
    import pycolmap

    cameras = every_lens[index]
    oracle = pycolmap.Camera(model=name, width=W, height=H, params=LENSES[name])
    pixels = (GRID[1:-1] if name == "EQUIRECTANGULAR" else GRID).reshape(-1, 2)  # not the poles
    origins, directions = cameras.rays(0, pixels)
    local = np.float64(directions) @ cameras.viewmat[0, :3, :3].T
    assert np.abs(oracle.img_from_cam(local) - pixels).max() < 0.01
    assert np.abs(cameras.project(0, origins + 2 * directions) - pixels).max() < 0.01
    assert_close(np.linalg.norm(directions, axis=1), np.ones(len(pixels)))


@given(st.floats(-0.1, 0.5), st.floats(0, 0.2), st.floats(-0.01, 0.01), st.booleans())
def test_project_inverts_rays_through_random_lenses(k1, k2, p, fisheye):
    model = "fisheye" if fisheye else "opencv"
    cameras = Cameras.create(VIEWMATS, WIDE, (H, W), distortion=[k1, k2, p, -p], model=model)
    index = np.arange(4)[:, None, None]
    origins, directions = cameras.rays(index, GRID)
    assert origins.shape == (4, *GRID.shape[:2], 3)
    assert np.abs(cameras.project(index, origins + 3 * directions) - GRID).max() < 0.01


def test_a_fisheye_sees_behind_itself():
    cameras = Cameras.create([np.eye(4)], WIDE / [[2], [2], [1]], (H, W), model="fisheye")
    assert_close(cameras.project(0, [np.sin(2), 0, np.cos(2)]), np.array([480 + 1000.0, 270]))


def test_what_a_camera_cannot_see_is_nan_and_spoils_no_gradient():
    cameras = Cameras.create([np.eye(4)], WIDE, (H, W), distortion=[-0.1])
    # The polynomial folds the third point back to near the image's centre.
    points = np.array([[0, 0, -1], [0, 0, 0], [3.1, 0, 1], [1, 0, 1e-9], [1.5, 0, 1]])
    pixels = cameras.project(0, points)
    assert np.isnan(pixels[:4]).all()
    assert_close(pixels[4], np.array([960 + 1500 * (1 - 0.225), 540]))
    total = lambda c: jnp.nansum(c.project(0, points))
    gradient = jax.grad(total, allow_int=True)(cameras)
    assert all(np.isfinite(x).all() for x in (gradient.viewmat, gradient.K, gradient.distortion))


def test_pixels_that_a_bad_lens_never_reaches_have_finite_rays():
    cameras = Cameras.create([np.eye(4)], WIDE, (H, W), distortion=[-0.5])
    total = lambda c: c.rays(0, GRID)[1].sum()
    value, gradient = jax.value_and_grad(total, allow_int=True)(cameras)
    assert np.isfinite(value) and np.isfinite(gradient.distortion).all()
    assert (cameras.rays(0, GRID)[1][:, -1, 0] > 0.4).all()


def test_an_index_out_of_range_gives_nan():
    _, directions = mixed().rays(np.array([-1, 4, 3]), [1.0, 2.0])
    assert np.isnan(directions).all(1).tolist() == [True, True, False]


def test_gradients_in_poses_and_lenses_match_finite_differences():
    with jax.enable_x64():
        cameras, index = mixed(), np.arange(4)[:, None]
        pixels, points = np.array([[6, 4], [1, 7.5]]), np.array([[0.1, 0.2, 0.3], [1, -1, 0]])

        @jax.jit
        def both(twists, K, distortion):
            own = dataclasses.replace(cameras, K=K, distortion=distortion).moved(twists)
            return own.rays(index, pixels), own.project(index, points)

        check_grads(both, (np.zeros((4, 6)), cameras.K, cameras.distortion), 1, ["rev"], eps=1e-6)


def test_a_pinhole_compiles_no_loop_and_nothing_uses_a_matmul():
    def text(cameras):
        use = lambda c: c.project(0, c.moved(jnp.zeros((4, 6))).rays(0, jnp.ones((5, 2)))[1])
        with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
            return jax.jit(use).lower(cameras).as_text()

    assert "while" not in text(Cameras.create(VIEWMATS, K, (8, 12)))
    assert "while" in text(mixed()) and "dot_general" not in text(mixed())


@pytest.mark.parametrize("scale", [0, 1e-4, 1])
def test_moved_turns_and_shifts_each_camera_in_its_own_frame(scale):
    twists = scale * np.random.default_rng(0).normal(size=(4, 6))
    motion = np.tile(np.eye(4), (4, 1, 1))
    motion[:, :3, :3] = Rotation.from_rotvec(twists[:, :3]).as_matrix()
    motion[:, :3, 3] = twists[:, 3:]
    assert_close(mixed().moved(twists).viewmat, np.linalg.inv(motion) @ VIEWMATS, 1e-6)


def test_resized_cameras_see_the_same_rays():
    cameras = mixed()
    for own in (cameras, jax.device_put(cameras)):
        smaller = own.resized((4, 3))
        assert smaller.sizes.tolist() == [[4, 3]] * 4
        assert_close(smaller.rays(np.arange(4), [1, 3]), cameras.rays(np.arange(4), [4, 6]))


def test_indexing_and_look_at():
    cameras = Cameras.look_at(POSES[:, :, 3], focal=24, size=(8, 12))
    assert_close((cameras.viewmat, cameras.K[0]), (VIEWMATS, K))
    for indices in ([1, 3], slice(1, None, 2), np.arange(4) % 2 == 1, jnp.array([1, 3])):
        assert_close(cameras[indices].positions, POSES[1::2, :, 3])
    assert [len(one) for one in cameras] == [1] * 4
    assert_close(jax.jit(lambda c, i: c[i].positions)(cameras, 3), cameras[-1].positions)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Cameras.create(np.eye(4), K, (8, 12)), "viewmat must be"),
        (lambda: Cameras.create(VIEWMATS, K[:2], (8, 12)), "K must be"),
        (lambda: Cameras.create(VIEWMATS, K, (0, 12)), "sizes must be positive"),
        (lambda: Cameras.create(VIEWMATS, K, (8, 12), model="FOV"), "not 'FOV'"),
        (lambda: Cameras.look_at([[0, 0, 1]], focal=1, size=(1, 1)), "looks along"),
        (lambda: mixed().rays(0, np.ones(3)), "pixels must be"),
        (lambda: mixed().rays(0.5, np.ones(2)), "must hold integers"),
        (lambda: mixed().project([0, 1], np.ones((3, 3))), "does not broadcast"),
        (lambda: mixed().moved(np.ones(6)), "twists must be"),
        (lambda: mixed().path(0), "at least 1"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.filterwarnings("ignore::jax_ext.scenes.SceneWarning")
@pytest.mark.parametrize("name", ["skull", "lund"])
def test_rays_through_keypoints_pass_their_points_within_the_models_error(name):
    pycolmap = pytest.importorskip("pycolmap")
    scene, model = (
        scenes.read(data_path(name)),
        pycolmap.Reconstruction(data_path(name) / "sparse/0"),
    )
    row = {key: i for i, key in enumerate(sorted(model.points3D))}
    seen = []
    for view, file in enumerate(scene.train.names):
        image = model.find_image_with_name(file)
        for keypoint in image.get_observation_points2D():
            error = image.project_point(model.points3D[keypoint.point3D_id].xyz) - keypoint.xy
            seen.append((view, keypoint.xy.copy(), row[keypoint.point3D_id], error))
    index, pixels, rows, errors = map(np.array, zip(*seen, strict=True))
    cameras, points = scene.train.cameras, scene.points[rows]
    assert np.abs(cameras.project(index, points) - pixels - errors).max() < 0.01
    origins, directions = jax.device_get(cameras.rays(index, pixels))
    misses = np.linalg.norm(unit(points - origins) - directions, axis=1) * cameras.K[index, 0, 0]
    assert (misses < 1.01 * np.linalg.norm(errors, axis=1) + 0.01).all()
