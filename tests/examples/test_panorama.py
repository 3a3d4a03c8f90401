"""The panorama example."""

import json

import numpy as np
import pytest
from PIL import Image

from jax_ext.examples import panorama
from jax_ext.examples.panorama import _photographs, _stitch

SHIFT = [[1, 0, 10], [0, 1, 0], [0, 0, 1]]


def folder_with(path, index):
    scene = np.random.default_rng(0).integers(0, 256, (12, 26, 3), np.uint8)
    Image.fromarray(scene[:, :16]).save(path / "a.png")
    Image.fromarray(scene[:, 10:]).save(path / "b.png")
    text = index if isinstance(index, str) else json.dumps(index)
    (path / "homographies.json").write_text(text, encoding="utf-8-sig")
    return scene


def test_blending_hides_the_seams_of_the_made_up_picture(tmp_path, capsys):
    panorama.main(["--out", str(tmp_path), "--levels", "4"])
    assert "3 photographs" in capsys.readouterr().out
    masks = np.asarray(_stitch.align(_photographs.invent())[1])
    hard, soft = (np.asarray(Image.open(tmp_path / f"{n}.png")) for n in ("hard_seams", "panorama"))
    assert _stitch.seam_step(hard, masks) > 15 and _stitch.seam_step(soft, masks) < 1.5
    np.testing.assert_array_equal(soft[..., 3], masks.max(0))
    solid = masks.any(0)
    assert soft[solid, :3].sum(-1).min() > 0.9 * hard[solid, :3].sum(-1).min()  # no dark halo


def test_crops_of_a_picture_join_up_again(tmp_path):
    scene = folder_with(tmp_path, {"to_a": {"b.png": SHIFT}})
    panorama.main(["--data", str(tmp_path), "--out", str(tmp_path), "--levels", "0"])
    np.testing.assert_array_equal(np.asarray(Image.open(tmp_path / "panorama.png"))[..., :3], scene)


def test_rotated_and_sixteen_bit_files_are_read_as_shown(tmp_path):
    scene = folder_with(tmp_path, {"to_a.png": {"a.png": np.eye(3).tolist(), "b.png": SHIFT}})
    exif = Image.Exif()
    exif[0x0112] = 6  # to be shown a quarter turn clockwise
    Image.fromarray(np.rot90(scene)).save(tmp_path / "a.png", exif=exif)
    Image.fromarray(scene[..., 0] * np.uint16(257)).save(tmp_path / "b.png")
    a, b = _photographs.read(tmp_path)
    np.testing.assert_array_equal(a.rgba[..., :3], scene)
    np.testing.assert_array_equal(b.rgba[..., 1], scene[..., 0])


@pytest.mark.parametrize(
    ("index", "pattern"),
    [
        ("{", "not valid JSON"),
        ('{"to_a": {"b.png": 1, "b.png": 2}}', "appears twice"),
        ([], 'needs one entry "to_<reference>"'),
        ({"to_c": {}}, "one picture named c"),
        ({"to_a": {"c.png": SHIFT}}, "cannot read .*c.png"),
        ({"to_a": {"homographies.json": SHIFT}}, "cannot read"),
        ({"to_a": {"b.png": SHIFT[:2]}}, "b.png must be an invertible 3 x 3"),
        ({"to_a": {"b.png": [[1, 0, 0], [0, 1, 0], [-0.1, 0, 1]]}}, "to infinity"),
        ({"to_a": {"b.png": [[1e4, 0, 0], [0, 1e4, 0], [0, 0, 1]]}}, "at most"),
    ],
)
def test_a_bad_folder_gets_one_line(tmp_path, index, pattern):
    folder_with(tmp_path, index)
    with pytest.raises(SystemExit, match=f"^panorama: .*{pattern}.*$"):
        panorama.main(["--data", str(tmp_path), "--out", str(tmp_path)])
