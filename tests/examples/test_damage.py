"""The examples' own readers on damaged files. test_checkpoints.py has the checkpoints."""

import json

import numpy as np
import pytest

from jax_ext.examples.detect import _sweep as detect
from jax_ext.examples.lidar import _sweep as lidar
from jax_ext.examples.panorama import _photographs
from tests.damage import assert_survives_damage, claiming_size
from tests.scenes.captures import PIXELS, save
from tests.scenes.clouds import ORIGIN, WRITERS, cloud

XYZ, INTENSITY, LABEL = cloud()
BOXES = np.c_[XYZ[:4], np.tile([4, 2, 1.5, 0.3], (4, 1))]


@pytest.mark.parametrize("name", ["text.ply", "binary.pcd", "records.npy", "a.bin", "a.label"])
def test_a_lidar_sweep(name, seed, tmp_path):
    sweep, columns = tmp_path / name, None
    if name in WRITERS:
        WRITERS[name](sweep, XYZ + ORIGIN, INTENSITY, LABEL)
    else:
        sweep, columns = tmp_path / "a.bin", ["x", "y", "z", "intensity"]
        np.c_[XYZ, INTENSITY].tofile(sweep)
        np.uint32(LABEL).tofile(tmp_path / "a.label")

    def read():
        found = lidar.load(sweep, columns)
        assert np.isfinite(found.xyz).all() and np.abs(found.intensity).max() <= 1
        assert found.label.max() < len(found.names)

    # The command puts the sweep's name before the message.
    assert_survives_damage(tmp_path / name, read, ValueError, seed, names="")


@pytest.mark.parametrize("name", ["a.npz", "a.txt"])
def test_a_sweep_with_boxes(name, seed, tmp_path):
    np.savez(tmp_path / "a.npz", xyz=XYZ, boxes=BOXES, box_label=["Car"] * 4)
    (tmp_path / "a.txt").write_text("".join(" ".join(map(str, x)) + " Car\n" for x in BOXES))

    def read():
        text = tmp_path / name if name == "a.txt" else None
        xyz, truth, names = detect.read(tmp_path / "a.npz", text, None)
        assert np.isfinite(np.float32(xyz)).all() and np.isfinite(np.float32(truth)).all()
        assert truth.shape == (len(names), 7)

    assert_survives_damage(tmp_path / name, read, ValueError, seed, names="")


def test_points_that_would_overflow_float32_are_left_out(tmp_path):
    xyz = np.vstack([XYZ[1:], [1e300, 0, 0]])
    np.savez(tmp_path / "a.npz", xyz=xyz, label=LABEL, boxes=BOXES)
    assert len(lidar.load(tmp_path / "a.npz").xyz) == len(XYZ) - 1
    assert len(detect.read(tmp_path / "a.npz", None, None)[0]) == len(XYZ) - 1


@pytest.fixture
def panorama(tmp_path):
    for name in ("a.png", "b.jpg"):
        save(tmp_path / name, PIXELS[..., :3])
    index = dict(to_a={"b.jpg": [[1, 0, 10], [0, 1, 0], [0, 0, 1]]})
    (tmp_path / "homographies.json").write_text(json.dumps(index, indent=0))
    return tmp_path


@pytest.mark.parametrize("name", ["homographies.json", "a.png", "b.jpg"])
def test_a_panorama(name, seed, panorama):
    read = lambda: _photographs.read(panorama)
    assert_survives_damage(panorama / name, read, ValueError, seed, names=panorama)


@pytest.mark.parametrize(
    "index",
    ["[" * 20_000, json.dumps(dict(to_a={"b.jpg": [10**400] * 9})), '{"to_a": {"b\\n.jpg": 1}}'],
    ids=["deep", "huge", "line break"],
)
def test_an_extreme_index_gets_one_line(index, panorama):
    (panorama / "homographies.json").write_text(index)
    with pytest.raises(ValueError, match=r"^.*homographies\.json.*\Z"):
        _photographs.read(panorama)


@pytest.mark.parametrize("name", ["a.png", "b.jpg"])
def test_a_photograph_cannot_claim_more_pixels_than_its_file_could_hold(name, panorama):
    (panorama / name).write_bytes(claiming_size((panorama / name).read_bytes(), 9000))
    with pytest.raises(ValueError, match="cannot hold 9000 x 9000 pixels"):
        _photographs.read(panorama)
