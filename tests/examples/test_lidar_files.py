"""The lidar example's loader on the files that `scenes.read_points` takes."""

import numpy as np
import pytest

from jax_ext.examples import lidar
from jax_ext.examples.lidar import _sweep
from tests.scenes.clouds import ORIGIN, WRITERS, cloud

XYZ, INTENSITY, LABEL = cloud()


@pytest.mark.parametrize("name", WRITERS)
def test_a_map_is_moved_to_the_origin_before_it_is_rounded(name, tmp_path):
    WRITERS[name](tmp_path / name, XYZ + ORIGIN, INTENSITY, LABEL)
    sweep = _sweep.load(tmp_path / name)
    np.testing.assert_array_equal(sweep.xyz, XYZ - np.median(XYZ, axis=0))
    np.testing.assert_allclose(sweep.intensity, INTENSITY / INTENSITY.max())
    assert [sweep.names[i] for i in sweep.label] == [f"class {c}" for c in LABEL]


def test_semantic_kitti(tmp_path):
    scan, labels = tmp_path / "velodyne/000000.bin", tmp_path / "labels/000000.label"
    scan.parent.mkdir(), labels.parent.mkdir()
    np.c_[XYZ, INTENSITY].tofile(scan)
    with pytest.raises(ValueError, match=r"needs the class of each point.*000000\.label"):
        _sweep.load(scan)
    (np.uint32(LABEL - 2) | 40_000 << 16).tofile(labels)  # the upper half is the instance
    assert _sweep.load(scan).label.tolist() == (LABEL.astype(int) - 3).tolist()
    labels.write_bytes(bytes(8))
    with pytest.raises(ValueError, match="must hold 60 labels"):
        _sweep.load(scan)


def test_a_bin_with_named_columns(tmp_path):
    np.c_[LABEL, XYZ].tofile(tmp_path / "a.bin")
    sweep = _sweep.load(tmp_path / "a.bin", ["label", "x", "y", "z"])
    np.testing.assert_array_equal(sweep.xyz, XYZ)
    assert sweep.label.tolist() == (LABEL - 2).tolist()


def test_the_command_asks_for_columns_and_then_for_labels(tmp_path):
    np.c_[LABEL, XYZ, XYZ].tofile(tmp_path / "a.bin")
    flags = ["--data", str(tmp_path / "a.bin"), "--out", str(tmp_path)]
    with pytest.raises(SystemExit, match=r"^error: .*as in --columns x y z intensity$"):
        lidar.main(flags)
    with pytest.raises(SystemExit, match=r"^error: .*training needs the class of each point"):
        lidar.main([*flags, "--columns", *["kind", "x", "y", "z", "u", "v", "w"]])


def test_an_unclassified_las_file_says_what_it_needs(tmp_path):
    WRITERS["old.las"](tmp_path / "a.las", XYZ, INTENSITY, LABEL % 2)
    with pytest.raises(ValueError, match="a LAS classification above 1"):
        _sweep.load(tmp_path / "a.las")
