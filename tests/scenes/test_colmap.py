"""The reader of COLMAP folders, in both of their forms."""

import re
import shutil

import numpy as np
import pytest
from PIL import Image

from jax_ext import scenes
from tests.scenes.captures import (
    PIXELS,
    K,
    orbit,
    read_warning,
    refusal,
    save,
    to_file,
    viewmats,
    write_colmap,
)
from tests.support import assert_close

pytestmark = pytest.mark.filterwarnings("error::jax_ext.scenes.SceneWarning")
both_forms = pytest.mark.parametrize("form", ["bin", "txt"])
POINTS = np.random.default_rng(0).uniform(-1, 1, (5, 3))


def edit(folder, name, change):
    file = folder / "sparse/0" / name
    file.write_bytes(change(file.read_bytes()))


def assert_plain_scene(scene):
    assert scene.test.names == ("000.png",) and len(scene.train) == 3
    assert_close(scene.train.cameras.viewmat, viewmats(orbit(4))[1:])
    assert_close(scene.train.cameras.K[0], K)


@both_forms
@pytest.mark.parametrize("model", ["sparse/0", "sparse", "colmap/sparse/0", "."])
def test_a_model_is_found_from_any_level(form, model, tmp_path, capfd):
    write_colmap(tmp_path, form, points=POINTS, model=model)
    for path in (tmp_path, tmp_path / model, tmp_path / model / f"images.{form}"):
        assert_plain_scene(scene := scenes.read(path))
    assert_close(to_file(scene, scene.points), POINTS)
    assert_close(scene.point_colors, np.tile([1, 0.2, 0], (5, 1)))
    assert not scenes.needs_poses(tmp_path) and capfd.readouterr().err == ""


@both_forms
def test_each_image_has_its_own_camera(form, tmp_path):
    cameras = [("PINHOLE", 10 + i, 30 - i, [20 + i, 40 + i, 5, 6]) for i in range(18)]
    scene = scenes.read(write_colmap(tmp_path, form, 18, cameras))
    kept = [i for i in range(18) if i % 8]
    assert scene.train.names == tuple(f"{i:03}.png" for i in kept)
    assert scene.train.cameras.K[:, 0, 0].tolist() == [20 + i for i in kept]
    assert [scene.train.image(v).shape[:2] for v in range(15)] == [(30 - i, 10 + i) for i in kept]


@both_forms
def test_names_with_spaces_and_folders(form, tmp_path):
    names = ["1 2 3.jpg", "cam1/0001.jpg", "cam2/0001.jpg", "x  (402).jpg", "x (403).jpg", "é.jpg"]
    scene = scenes.read(write_colmap(tmp_path, form, names))
    assert [*scene.test.names, *scene.train.names] == names


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text,
        lambda text: text.replace(b"\n\n", b"\n").rstrip(),
        lambda text: b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n"),
        lambda text: re.sub(rb"#.*\n", b"", text).replace(b" ", b"\t"),
    ],
)
def test_a_text_model_with_poses_alone(change, tmp_path):
    edit(write_colmap(tmp_path, "txt"), "images.txt", change)
    edit(tmp_path, "points3D.txt", lambda text: b"")
    assert_plain_scene(scene := scenes.read(tmp_path))
    assert scene.points.shape == (0, 3)


@both_forms
def test_a_rig_of_several_cameras(form, tmp_path):
    pycolmap = pytest.importorskip("pycolmap")
    options = pycolmap.SyntheticDatasetOptions(num_rigs=1, num_cameras_per_rig=3, num_points3D=5)
    options.num_frames_per_rig = 2
    model = pycolmap.synthesize_dataset(options)
    (model.write_binary if form == "bin" else model.write_text)(tmp_path)
    for image in model.images.values():
        save(tmp_path / "images" / image.name, np.zeros((3, 4), np.uint8))
    scene = scenes.read(tmp_path)
    eyes = [model.find_image_with_name(name).projection_center() for name in scene.train.names]
    assert_close(to_file(scene, scene.train.cameras.positions), np.array(eyes))


def test_an_exif_rotation_is_not_applied(tmp_path):
    write_colmap(tmp_path, "bin", ["a.jpg", "b.jpg"])
    before, exif = scenes.read(tmp_path).train.image(0), Image.Exif()
    exif[0x112] = 6
    save(tmp_path / "images/b.jpg", PIXELS[..., :3], exif=exif)
    np.testing.assert_array_equal(scenes.read(tmp_path).train.image(0), before)
    save(tmp_path / "images/b.jpg", np.rot90(PIXELS[..., :3]))
    assert re.search("b.jpg: is 8 x 12 as stored, but .* is 12 x 8", refusal(tmp_path))


def test_only_a_folder_of_smaller_images_that_were_rounded_up(tmp_path):
    write_colmap(tmp_path, "bin", cameras=[("SIMPLE_PINHOLE", 45, 31, [90, 22.5, 15.5])] * 4)
    shutil.rmtree(tmp_path / "images")
    assert "none of its images, such as 000.png" in refusal(tmp_path)
    for i in range(4):
        save(tmp_path / f"images_4/{i:03}.png")
        save(tmp_path / f"images_16/{i:03}.png", PIXELS[:2, :3])
    K = read_warning(tmp_path, "smaller images in .*images_4").train.cameras.K[0]
    assert_close(K, np.array([[24, 0, 6], [0, 90 * 8 / 31, 4], [0, 0, 1]]))


@both_forms
def test_the_largest_model_is_used(form, tmp_path):
    write_colmap(write_colmap(tmp_path, form, 3), form, 306, model="sparse/1")
    scene = read_warning(tmp_path, "sparse/1: using the largest of 2 models, of 306 images")
    assert len(scene.train) + len(scene.test) == 306


def test_photographs_without_poses_and_poses_without_photographs(tmp_path):
    write_colmap(tmp_path, "bin", 64)
    for i in range(8):
        save(tmp_path / f"images/extra{i}.png")
    assert len(read_warning(tmp_path, "8 of 72 photographs have no pose").train) == 56
    for file in [*tmp_path.glob("images/extra*"), tmp_path / "images/005.png"]:
        file.unlink()
    assert len(read_warning(tmp_path, "1 of 64 frames have no image: 005.png").train) == 55


def test_photographs_in_a_folder_of_their_own(tmp_path):
    write_colmap(tmp_path, "bin").joinpath("images").rename(tmp_path / "my photos")
    assert_plain_scene(scenes.read(tmp_path / "sparse/0", images=str(tmp_path / "my photos")))


def test_a_folder_of_masks(tmp_path):
    write_colmap(tmp_path, "bin", ["a.jpg", "b.jpg", "c.jpg", "d.jpg"])
    mask = np.tile(np.arange(12) >= 8, (8, 1))
    save(tmp_path / "masks/b.jpg.png", mask)
    save(tmp_path / "masks/c.png", np.uint8(255 * np.dstack([mask | True] * 3 + [mask])))
    save(tmp_path / "masks/d.jpg", np.uint8(255 * mask))
    train = read_warning(tmp_path, "1 of 4 images have no mask.*a.jpg").train
    np.testing.assert_array_equal([train.mask(i) for i in range(3)], [mask] * 3)


@both_forms
def test_other_camera_models_are_refused_by_name(form, tmp_path):
    write_colmap(tmp_path, form, cameras=[("FOV", 12, 8, [24, 24, 6, 4, 0.1])] * 4)
    assert re.search(rf"cameras\.{form}: camera \d+ is FOV", refusal(tmp_path))


@pytest.mark.parametrize("name", ["cameras", "images", "points3D", "rigs", "frames"])
def test_a_binary_file_cut_anywhere_or_with_a_false_count_is_named(name, tmp_path):
    file = write_colmap(tmp_path, "bin", points=POINTS) / f"sparse/0/{name}.bin"
    whole = file.read_bytes()
    cuts = [whole[:end] for end in [*range(0, len(whole), 7), len(whole) - 1]]
    for damaged in [*cuts, whole + b"\0", b"\xff" * 8 + whole[8:], whole[:8] + b"\xff" * 200]:
        file.write_bytes(damaged)
        assert f"{name}.bin: is truncated or damaged" in refusal(tmp_path)


def test_binary_files_of_different_models_are_named(tmp_path, capfd):
    write_colmap(write_colmap(tmp_path, "bin", 2, model="other"), "bin")
    shutil.copy(tmp_path / "other/cameras.bin", tmp_path / "sparse/0")
    assert re.search("sparse/0: cameras.bin, .* do not agree", refusal(tmp_path))
    assert capfd.readouterr().err == ""
    (tmp_path / "sparse/0/points3D.bin").unlink()
    assert "points3D.bin: No such file" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("cameras", lambda text: b"", "has no camera 5001"),
        ("cameras", lambda text: text.replace(b" 6 4\n", b" 6\n"), "needs 3 finite parameters"),
        ("cameras", lambda text: text.replace(b" 24 ", b" 0 "), "positive size and focal"),
        ("cameras", lambda text: text.replace(b" 24 ", b" 24,0 "), "line 4 is not CAMERA_ID"),
        ("cameras", lambda text: text.replace(b" 12 ", b" %d " % 10**400), "side of more than"),
        ("cameras", lambda text: text + text, "two cameras have the same id"),
        ("images", lambda text: b"", "holds no image"),
        ("images", lambda text: text[: text.index(b".png") + 5], "it has 1 of the 4 entries"),
        ("images", lambda text: text[: text.index(b".png") - 30], "line 5 is not|truncated"),
        ("images", lambda text: text + b"1 0 0 0 0 1 2 3 5001 000\n", "quaternion"),
        ("images", lambda text: text + b"1 1 0 0 0 1 2 3 5001 000.png\n", "000.png twice"),
        ("points3D", lambda text: text[: text.rindex(b"\n5 ")], "it has 4 of the 5 entries"),
        ("points3D", lambda text: text[:-3], "line 8 is not POINT3D_ID"),
    ],
)
def test_a_bad_text_file_gets_one_line_that_names_it(name, change, message, tmp_path):
    edit(write_colmap(tmp_path, "txt", points=POINTS), f"{name}.txt", change)
    assert re.search(rf"{name}\.txt: .*({message})", refusal(tmp_path))


def test_points_that_are_not_finite_are_counted_and_skipped(tmp_path):
    write_colmap(tmp_path, "bin", points=[*POINTS, [np.nan, 0, 0], [0, 1e300, 0]])
    assert len(read_warning(tmp_path, "2 points are not finite").points) == 5


def test_a_camera_file_that_stops_within_a_line_is_doubted(tmp_path):
    edit(write_colmap(tmp_path, "txt"), "cameras.txt", bytes.rstrip)
    assert_plain_scene(read_warning(tmp_path, "cameras.txt: .* may be truncated"))
