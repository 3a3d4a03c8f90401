"""The lidar example."""

import re

import numpy as np
import pytest
from PIL import Image

from jax_ext.examples import lidar
from jax_ext.examples.lidar import _sweep, _train
from tests.support import data_path

XYZ = np.float32([[1, 1, 0], [-1, 2, 0], [0, -3, 1]])
LABEL = np.uint8([7, 2, 7])


def test_a_short_run_beats_the_majority_class(tmp_path, capsys):
    lidar.main(f"--steps 40 --widths 8 8 --voxel-size 0.7 --out {tmp_path}".split())
    ours, majority = map(float, re.findall(r"mIoU ([\d.]+)%", capsys.readouterr().out))
    assert ours > 2 * majority
    assert len(Image.open(tmp_path / "segmentation.png").getcolors(2**16)) > 8


def test_scores():
    accuracy, overlap = _train.scores(np.array([0, 0, 1, 2]), np.array([0, 1, 1, 1]))
    assert (accuracy, overlap) == (0.5, pytest.approx((1 / 2 + 1 / 3) / 2))


def test_the_real_sweep_loads():
    sweep = _sweep.load(data_path("pandaset_001_00.npz"))
    assert (len(sweep.xyz), len(sweep.names)) == (169171, 23)
    assert sweep.names[np.bincount(sweep.label).argmax()] == "Road"


def test_other_ways_to_store_a_sweep(tmp_path):
    xyz = np.concatenate([XYZ + np.array([5e5, 4e6, 0]), [[np.nan] * 3, [5e5, 4e6, 0]]])
    label, names = np.float64([[7], [2], [7], [3], [-1]]), np.array([b"", b"", b"Car"])
    np.savez_compressed(tmp_path / "a.npz", xyz=xyz, label=label, class_names=names)
    sweep = _sweep.load(tmp_path / "a.npz")
    assert (sweep.label.tolist(), sweep.names) == ([1, 0, 1, -1], ["Car", "class 7"])
    np.testing.assert_array_equal(sweep.xyz[:3] - sweep.xyz[3], XYZ)


@pytest.mark.parametrize(
    ("content", "pattern"),
    [
        (None, "No such file"),
        (b"x,y,z", "not an .npz archive"),
        (dict(xyz=XYZ), "no array called label"),
        (dict(xyz=XYZ[:, :2], label=LABEL), r"xyz is float32 \(3, 2\)"),
        (dict(xyz=XYZ, label=LABEL[:2]), "must be 3 numbers"),
        (dict(xyz=XYZ, label=LABEL / 2), "whole numbers"),
        (dict(xyz=XYZ[:0], label=LABEL[:0]), "no point"),
        (dict(xyz=XYZ[1:], label=LABEL[1:]), "all around the origin"),
    ],
)
def test_a_bad_file_gets_one_line(content, pattern, tmp_path):
    path = tmp_path / "a.npz"
    if isinstance(content, dict):
        np.savez(path, **content)
    elif content:
        path.write_bytes(content)
    with pytest.raises(SystemExit, match=f"^error: .*{pattern}.*$"):
        lidar.main(["--data", str(path), "--out", str(tmp_path)])
