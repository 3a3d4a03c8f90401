"""The reader of transforms*.json."""

import re

import numpy as np
import pytest
import trimesh

from jax_ext import scenes
from tests.scenes.captures import (
    ANGLE,
    FOCAL,
    HEIGHT,
    PIXELS,
    POSES,
    WIDTH,
    K,
    orbit,
    read_warning,
    refusal,
    save,
    to_file,
    viewmats,
    write_json,
)
from tests.support import assert_close

pytestmark = pytest.mark.filterwarnings("error::jax_ext.scenes.SceneWarning")


@pytest.mark.parametrize(
    "changes",
    [
        {},
        dict(frame=dict(file_path="./images/a")),
        dict(frame=dict(file_path=".\\images\\a.png")),
        dict(frame=dict(file_path="images/a.001"), name="a.001.png"),
        dict(name="cam1/x (402).png"),
        dict(frame=dict(file_path="images/e\u0301/e\u0301"), name="\u00e9/\u00e9.png"),
        dict(top=dict(camera_angle_x=None, fl_x=FOCAL, fl_y=FOCAL, cx=6, cy=4, w=12.0, h=8.0)),
        dict(top=dict(camera_angle_x=0.1, fl_x=4 * FOCAL, cx=24, cy=16, w=48, h=32)),
        dict(top=dict(fl_x=4 * FOCAL, w=48)),
        dict(top=dict(fl_x=1, fl_y=1), frame=dict(camera_angle_x=ANGLE)),
        dict(top=dict(camera_angle_x=None), frame=dict(fl_x=str(FOCAL))),
        dict(top=dict(camera_model="OPENCV", k1=0, k4=0, is_fisheye=False, orthographic=False)),
        dict(encoding="utf-8-sig"),
        dict(encoding="utf-16"),
        dict(file="transforms_colmap.json"),
        dict(poses=POSES * [1, 1, 1, 100] + np.outer([5, 6, 7], [0, 0, 0, 1])),
        dict(poses=POSES * [2, 3, 4, 1]),
    ],
)
def test_many_spellings_give_one_scene(changes, tmp_path):
    scene = scenes.read(write_json(tmp_path, **changes))
    test, train = scene.test.cameras, scene.train.cameras
    assert_close(np.concatenate([test.viewmat, train.viewmat]), viewmats(POSES))
    assert_close(train.K, np.tile(K, (3, 1, 1)))
    assert train.models == ("pinhole",) and scene.points.shape == scene.point_colors.shape == (0, 3)
    np.testing.assert_array_equal(scene.train.image(2), PIXELS / np.float32(255))


def test_separate_files_with_images_of_different_sizes(tmp_path):
    write_json(tmp_path, file="transforms_train.json")
    assert len(read_warning(tmp_path, "no test image").test) == 1
    write_json(tmp_path, image=PIXELS[:4, :6], name="b.png", file="transforms_test.json")
    scene = scenes.read(str(tmp_path / "transforms_train.json"), downscale=2)
    train, test = scene.train.cameras, scene.test.cameras
    assert train.sizes.tolist() == [[4, 6]] * 4 and test.sizes.tolist() == [[2, 3]] * 4
    assert_close((train.K[0, :2], test.K[0, :2]), (K[:2] / 2, K[:2] / 4))


def test_downscaling_averages_pixels(tmp_path):
    image = scenes.read(write_json(tmp_path, image=PIXELS[..., :3]), downscale=4).train.image(0)
    expected = PIXELS[..., :3].reshape(2, 4, 3, 4, 3).mean((1, 3))
    np.testing.assert_allclose(255 * image[..., :3], expected, atol=1)


def test_frames_without_images_are_counted_and_skipped(tmp_path):
    write_json(tmp_path, poses=orbit(67), name="{}.png")
    for i in range(0, 67, 4):
        (tmp_path / f"images/{i}.png").unlink()
    scene = read_warning(tmp_path, "17 of 67 frames have no image: images/0.png")
    present = tuple(f"images/{i}.png" for i in range(67) if i % 4)
    assert scene.test.names == present[::8] and len(scene.train) == 43


def test_a_test_file_whose_images_were_never_rendered(tmp_path):
    write_json(tmp_path, poses=orbit(9), name="{}.png", file="transforms_train.json")
    write_json(tmp_path, frame=dict(file_path="test/0001"), file="transforms_test.json")
    with pytest.warns(scenes.SceneWarning) as notes:
        assert scenes.read(tmp_path).test.names == ("images/0.png", "images/8.png")
    assert "4 of 4 frames have no image" in str(notes[0].message)
    assert "every eighth" in str(notes[1].message)


def test_only_a_folder_of_smaller_images_that_were_rounded_up(tmp_path):
    write_json(tmp_path, top=dict(fl_x=90, cx=22.5, cy=15.5, w=45, h=31))
    (tmp_path / "images").rename(tmp_path / "images_4")
    K = read_warning(tmp_path, "smaller images in .*images_4").train.cameras.K[0]
    assert_close(K, np.array([[24, 0, 6], [0, 90 * 8 / 31, 4], [0, 0, 1]]))
    assert len(scenes.read(tmp_path, images=tmp_path / "images_4").train) == 3


@pytest.mark.parametrize(
    ("lists", "train", "test"),
    [
        (dict(train=[0, 3], val=[1], test=[2]), [0, 3], [2]),
        (dict(train=[3, 0], val=[1]), [0, 3], [1]),
        (dict(test=[2, 3]), [0, 1], [2, 3]),
        (dict(train=[1, 2, 3]), [2, 3], [1]),
    ],
)
def test_nerfstudios_lists_of_file_names(lists, train, test, tmp_path):
    top = {f"{k}_filenames": [f"./images/{i}.png" for i in v] for k, v in lists.items()}
    scene = scenes.read(write_json(tmp_path, top, name="{}.png"))
    for views, expected in ((scene.train, train), (scene.test, test)):
        assert views.names == tuple(f"images/{i}.png" for i in expected)


def test_masks_shrink_to_the_pixels_that_are_wholly_kept(tmp_path):
    mask = np.ones((HEIGHT, WIDTH), np.uint8)
    mask[:, :3] = 0
    save(tmp_path / "masks/a.png", mask)
    write_json(tmp_path, frame=lambda i: dict(mask_path="masks/a.png") if i == 1 else {})
    np.testing.assert_array_equal(scenes.read(tmp_path).train.mask(0), mask)
    train = scenes.read(tmp_path, downscale=2).train
    assert train.mask(0).tolist() == [[False] * 2 + [True] * 4] * 4 and train.mask(1).all()
    save(tmp_path / "masks/a.png", mask.T)
    assert re.search("masks/a.png.*is 8 x 12, but a.png is 12 x 8", refusal(tmp_path))
    (tmp_path / "masks/a.png").unlink()
    assert read_warning(tmp_path, "1 masks are missing").train.mask(0) is None
    save(tmp_path / "masks/a.png", 0 * mask)
    assert "no pixel" in refusal(write_json(tmp_path, frame=dict(mask_path="masks/a.png")))


@pytest.mark.parametrize("form", ["ascii", "binary_little_endian"])
def test_sparse_points_from_a_ply_file_keep_their_digits(form, tmp_path):
    pytest.importorskip("trimesh")
    origin = np.array([500000.02, 4649776.02, 10])
    points = origin + np.random.default_rng(0).uniform(-1, 1, (40, 3))
    fields = [f"double {x}" for x in "xyz"] + [f"uchar {x}" for x in ("red", "green", "blue")]
    header = ["ply", f"format {form} 1.0", "element vertex 40", *(f"property {f}" for f in fields)]
    if form == "ascii":
        rows = [f"{x} {y} {z} 255 51 0\n".encode() for x, y, z in points]
    else:
        rows = [point.tobytes() + bytes([255, 51, 0]) for point in points]
    write_json(tmp_path, dict(ply_file_path="a.ply"), poses=POSES + np.outer(origin, [0, 0, 0, 1]))
    assert len(read_warning(tmp_path, "a.ply, are missing").points) == 0

    write = lambda rows: (tmp_path / "a.ply").write_bytes(
        "\n".join([*header, "end_header\n"]).encode() + b"".join(rows)
    )
    write(rows)
    scene = scenes.read(tmp_path)
    np.testing.assert_allclose(to_file(scene, scene.points), points, rtol=0, atol=1e-5)
    assert_close(scene.point_colors, np.tile([1, 0.2, 0], (40, 1)))
    write(rows[:20])
    assert re.search("a.ply: its header.* 40 points.*, but it", refusal(tmp_path))
    trimesh.PointCloud(points).export(tmp_path / "a.ply")  # with no colours
    assert_close(scenes.read(tmp_path).point_colors, np.full((40, 3), 128 / 255))


@pytest.mark.parametrize(
    ("keys", "model", "distortion"),
    [
        (dict(k1=1, k2=2, k3=3, p1=4, p2=5), "opencv", [1, 2, 4, 5, 3]),
        (dict(distortion_params=[1, 2, 3, 0, 4, 5]), "opencv", [1, 2, 4, 5, 3]),
        (dict(camera_model="FULL_OPENCV", k4=1), "opencv", [0, 0, 0, 0, 0, 1]),
        (dict(camera_model="OPENCV_FISHEYE", k1=1, k2=2, k3=3, k4=4), "fisheye", [1, 2, 3, 4]),
        (dict(is_fisheye=True, distortion_params=[1, 2, 3, 4, 0, 0]), "fisheye", [1, 2, 3, 4]),
        (dict(camera_model="EQUIRECTANGULAR"), "equirectangular", []),
        (dict(latlong=True), "equirectangular", []),
    ],
)
def test_each_lens_is_read_by_its_own_meaning(keys, model, distortion, tmp_path):
    for place in ("top", "frame"):
        cameras = scenes.read(write_json(tmp_path, **{place: keys})).train.cameras
        assert cameras.models == (model,)
        assert cameras.distortion[0].tolist() == distortion + [0] * (8 - len(distortion))


@pytest.mark.parametrize(
    ("image", "name", "unbounded", "backdrop"),
    [
        (PIXELS * np.uint8([1, 1, 1, 0]), "a.png", False, None),
        (np.full((HEIGHT, WIDTH, 3), 255, np.uint8), "a.JPG", False, [1, 1, 1]),
        (np.full((HEIGHT, WIDTH), 0x3333, np.uint16), "a.png", False, [0.2, 0.2, 0.2]),
        (PIXELS[..., :3], "a.jpeg", True, None),
    ],
)
def test_the_borders_tell_what_surrounds_the_subject(image, name, unbounded, backdrop, tmp_path):
    write_json(tmp_path, frame=dict(file_path="images/a"), image=image, name=name)
    scene = scenes.read(tmp_path)
    assert scene.unbounded == unbounded
    assert scene.backdrop is None if backdrop is None else np.allclose(scene.backdrop, backdrop)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(frame=dict(file_path="images/b")), "images/b (.png or .jpg) is missing"),
        (dict(frame=dict(file_path="transforms.json")), "cannot be read"),
        (dict(frame=dict(file_path=None)), 'frame 0: needs "file_path"'),
        (dict(frame=dict(transform_matrix=[[1, 2], [3]])), 'needs "transform_matrix"'),
        (dict(frame=dict(transform_matrix=viewmats(POSES)[0].T.tolist())), "is transposed"),
        (dict(poses=POSES * np.nan), "finite numbers"),
        (dict(top=dict(fl_x=1e300)), "has a number above"),
        (dict(top=dict(fl_x=1e-320)), "almost 0"),
        (dict(poses=POSES * 0), "holds no rotation"),
        (dict(poses=POSES[:1]), "has one frame"),
        (dict(top=dict(frames=[])), 'needs "frames"'),
        (dict(top=dict(frames=[3])), "frame 0: must be an object"),
        (dict(top=dict(camera_angle_x=None)), 'needs "camera_angle_x" or "fl_x"'),
        (dict(top=dict(camera_angle_x=40)), '"camera_angle_x" is 40'),
        (dict(top=dict(fl_x="wide")), "\"fl_x\" is 'wide'"),
        (dict(top=dict(w=8, h=12)), 'is 12 x 8, but "w" x "h" is 8 x 12'),
        (dict(top=dict(camera_model="FISHEYE624")), "is 'FISHEYE624', not one of"),
        (dict(top=dict(orthographic=True)), '"orthographic" is not supported'),
        (dict(top=dict(equirectangular=True)), '"equirectangular" is not supported'),
        (dict(top=dict(k4=0.1)), '"k4" is ambiguous'),
        (dict(top=dict(is_fisheye=True, p1=0.1)), '"p1" is not 0'),
        (dict(top=dict(distortion_params=[0.1])), '"distortion_params" must be six'),
        (dict(top=dict(test_filenames="images/a.png")), "must be a list"),
        (dict(top=dict(test_filenames=["images/a.png"])), "no image to train on"),
        (dict(image=np.ones((HEIGHT, WIDTH), np.float32), name="a.tif"), "a float TIFF"),
    ],
)
def test_a_bad_file_gets_one_line_that_names_it(changes, message, tmp_path):
    line = refusal(write_json(tmp_path, **changes))
    assert re.search(rf"transforms\.json: .*{re.escape(message)}", line)


def test_paths_that_hold_no_scene(tmp_path):
    assert "absent: No such file" in refusal(tmp_path / "absent")
    assert "holds neither" in refusal(tmp_path)
    (tmp_path / "transforms.json").write_text('{"frames": [')
    assert "transforms.json: is not valid JSON" in refusal(tmp_path)


def test_images_that_are_too_large_are_refused_before_they_are_decoded(tmp_path):
    image = write_json(tmp_path) / "images/a.png"
    limit = 4 * 4 * (HEIGHT // 3) * (WIDTH // 3)
    assert scenes.read(tmp_path, downscale=3, max_bytes=limit).train.pixels.nbytes < limit
    image.write_bytes(image.read_bytes()[:100])
    assert "(--downscale 3)" in refusal(tmp_path, max_bytes=limit)
    assert "no downscale fits" in refusal(tmp_path, max_bytes=1)
    assert "a.png cannot be read" in refusal(tmp_path)


def test_more_pixels_than_int32_can_index_are_refused(tmp_path):
    write_json(tmp_path, poses=orbit(140))
    save(tmp_path / "images/a.png", np.zeros((4000, 4000), bool))
    assert "(--downscale 2)" in refusal(tmp_path)
