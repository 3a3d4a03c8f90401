"""`read` on captures of which one file is damaged. test_points.py has `read_points`."""

import json

import jax
import numpy as np
import pytest
from PIL import Image

from jax_ext import scenes
from tests.damage import assert_survives_damage, claiming_size
from tests.scenes.captures import PIXELS, read_warning, refusal, save, write_colmap, write_json
from tests.scenes.clouds import WRITERS, cloud

POINTS = np.random.default_rng(0).uniform(-1, 1, (5, 3))
LENS = dict(fl_x=24.0, fl_y=24.0, cx=6, cy=4, w=12, h=8, k1=0.01, camera_model="OPENCV")
MODEL_FILES = [
    f"{name}.{form}" for name in ("cameras", "images", "points3D") for form in ("bin", "txt")
]


def assert_scene_survives(folder, name, seed):
    """A fault in one file can show in another, so a message need only name one in the folder."""

    def read():
        scene = scenes.read(folder)
        assert all(np.isfinite(x).all() for x in jax.tree.leaves(scene))
        assert ((scene.point_colors >= 0) & (scene.point_colors <= 1)).all()

    assert_survives_damage(folder / name, read, scenes.BadScene, seed, names=folder, cases=12)


@pytest.mark.parametrize("name", [*MODEL_FILES, "rigs.bin", "frames.bin"])
def test_a_colmap_model(name, seed, tmp_path, capfd):
    cameras = [("OPENCV", 12, 8, [24, 24, 6, 4, 0.01, 0, 0, 0])] * 3
    write_colmap(tmp_path, name[-3:], 3, cameras, POINTS)
    assert_scene_survives(tmp_path, f"sparse/0/{name}", seed)
    assert capfd.readouterr().err == ""


def test_sparse_colours_stay_finite_and_within_range(tmp_path):
    file = write_colmap(tmp_path, "txt", points=POINTS) / "sparse/0/points3D.txt"
    file.write_text(file.read_text().replace(" 255 ", " nan ", 1).replace(" 255 ", " 999 "))
    colors = read_warning(tmp_path, "1 points are not finite").point_colors
    assert colors[:, 0].tolist() == [1] * 4


@pytest.mark.parametrize("top", [{}, LENS], ids=["nerf", "nerfstudio"])
def test_transforms_json(top, seed, tmp_path):
    file = write_json(tmp_path, top) / "transforms.json"
    file.write_text(json.dumps(top | json.loads(file.read_text()), indent=0))
    assert_scene_survives(tmp_path, file.name, seed)


@pytest.mark.parametrize("name", ["text.ply", "little.ply"])
def test_the_sparse_points_of_transforms_json(name, seed, tmp_path):
    WRITERS[name](tmp_path / name, *cloud())
    assert_scene_survives(write_json(tmp_path, dict(ply_file_path=name)), name, seed)


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "mask.png", "mask.jpg"])
def test_photographs_and_masks(name, seed, tmp_path):
    exif = Image.Exif()
    exif[0x112], exif[0x10F], exif[0x8769] = 6, "Maker", {0x920A: 4.5}
    own = dict(mask_path=f"images/{name}") if "mask" in name else dict(file_path=f"images/{name}")
    write_json(tmp_path, frame=lambda i: own if i == 1 else {}, name="other.png")
    save(tmp_path / "images" / name, PIXELS[..., :3], exif=exif)
    assert_scene_survives(tmp_path, f"images/{name}", seed)


@pytest.mark.parametrize("name", ["a.png", "a.jpg"])
def test_an_image_cannot_claim_more_pixels_than_its_file_could_hold(name, tmp_path):
    image = write_json(tmp_path, image=PIXELS[..., :3], name=name) / "images" / name
    image.write_bytes(claiming_size(image.read_bytes(), 9000))
    assert "cannot hold 9000 x 9000 pixels" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("name", "options"), [("a.png", {}), ("a.jpg", dict(optimize=True, progressive=True))]
)
def test_a_blank_image_at_the_best_compression_is_read(name, options, tmp_path):
    write_json(tmp_path, name=name, image=PIXELS[..., 0])
    save(tmp_path / "images" / name, np.zeros((2000, 2000), bool), **options)
    assert scenes.read(tmp_path, downscale=100).test.image(0).shape == (20, 20, 4)
