"""Structure from motion, on photographs of a textured room that are ray-traced here."""

import numpy as np
import pytest
from PIL import Image
from scipy.ndimage import map_coordinates
from scipy.spatial import procrustes

from jax_ext import scenes
from jax_ext.scenes._reconstruct import _pairs
from tests.scenes.captures import looking, refusal, save

pytest.importorskip("pycolmap")
EYES = np.array([[0, 0, 0], [0.5, -0.4, 0.2], [1, -0.5, -0.3], [0.2, 0.6, 0.3], [-0.5, 0.9, -0.2]])


def photograph(pose, height=240, width=320):
    row, column = np.indices((height, width)) + 0.5
    local = np.stack([column - width / 2, height / 2 - row, np.full(row.shape, -350)], -1)
    directions = local @ pose[:, :3].T
    depth = ((3 * np.sign(directions) - pose[:, 3]) / directions).min(-1, keepdims=True)
    noise = np.random.default_rng(0).uniform(0, 255, (70, 70, 70))
    places = 11 * (pose[:, 3] + depth * directions + 3)
    return np.uint8(map_coordinates(noise, np.moveaxis(places, -1, 0), order=1))


def test_photographs_are_placed_and_the_model_is_reused(tmp_path, capfd):
    photos, out = tmp_path / "my photos", tmp_path / "out"
    names = ["a (1).jpg", "a (2).JPG", "b/1.jpg", "b/2.jpg", "c.jpeg"]
    for name, pose in zip(names, looking(EYES, np.full(3, 3.0)), strict=True):
        save(photos / name, photograph(pose), quality=95)
    exif = Image.Exif()
    exif[0x112] = 6
    save(photos / names[4], np.rot90(photograph(pose)), quality=95, exif=exif)
    save(photos / "lens cap.png", np.zeros((240, 320), np.uint8))
    before = sorted(photos.rglob("*"))
    assert scenes.needs_poses(photos) and "photographs but no poses" in refusal(photos)

    model = scenes.reconstruct(photos, out, progress=False)
    assert capfd.readouterr() == ("", "")
    assert sorted(photos.rglob("*")) == before and list(out.iterdir()) == [model]
    with pytest.warns(scenes.SceneWarning, match="1 of 6 photographs have no pose"):
        scene = scenes.read(model, images=photos)
    assert [*scene.test.names, *scene.train.names] == names
    eyes = np.vstack([scene.test.cameras.positions, scene.train.cameras.positions])
    assert procrustes(EYES, eyes)[2] < 0.01

    written = (model / "images.bin").stat().st_mtime_ns
    assert scenes.reconstruct(photos, out) == model
    assert "An earlier run placed 5 of 6" in capfd.readouterr().err
    assert (model / "images.bin").stat().st_mtime_ns == written

    # Other photographs under the same names do not get that model.
    for i, name in enumerate(names):
        save(photos / name, np.full((24, 32), i, np.uint8))
    with pytest.raises(scenes.BadScene, match="only 0 of 6 photographs could be placed"):
        scenes.reconstruct(photos, out)
    assert list(out.iterdir()) == [model]


@pytest.mark.parametrize(
    ("files", "out", "message"),
    [
        (["a.jpg", "._b.jpg", "masks/a.png"], "out", "holds 1 JPEG or PNG"),
        (["a.HEIC", "b.HEIC", "c.HEIC"], "out", "convert a.HEIC, b.HEIC, c.HEIC to JPEG"),
        (["a.jpg", "b.jpg", "c.jpg"], "out", "a.jpg cannot be read"),
        (["a.jpg", "b.jpg", "c.jpg"], "photos/out", "within the photographs' folder"),
        ([], "out", "is not a folder"),
    ],
)
def test_what_cannot_be_reconstructed_is_refused(files, out, message, tmp_path):
    for file in map((tmp_path / "photos").joinpath, files):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("not an image")
    with pytest.raises(scenes.BadScene, match=message):
        scenes.reconstruct(tmp_path / "photos", tmp_path / out)


def test_a_small_capture_matches_every_pair_and_a_large_one_linearly_many():
    assert len(_pairs(59)) == 59 * 58 // 2
    assert len(_pairs(1000)) < 45 * 1000 and (0, 999) in _pairs(1000)
