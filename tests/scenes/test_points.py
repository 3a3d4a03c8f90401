"""`read_points` on every format, as programs really write them, and on damaged files."""

import re

import numpy as np
import pytest
import trimesh

from jax_ext import scenes
from tests.damage import assert_survives_damage
from tests.scenes.clouds import ORIGIN, WRITERS, cloud, compressed
from tests.support import data_path

XYZ, INTENSITY, LABEL = cloud()
SPACED_NAME = b"ply\nformat ascii 1.0\nelement vertex 0\nproperty float Scan Angle\nend_header\n"
every_format = pytest.mark.parametrize("name", WRITERS)


def written(folder, name, xyz=XYZ):
    WRITERS[name](folder / name, xyz, INTENSITY[: len(xyz)], LABEL[: len(xyz)])
    return folder / name


def read_bytes(path, content, **options):
    path.write_bytes(content)
    return scenes.read_points(path, **options)


@every_format
@pytest.mark.parametrize("count", [0, 1, len(XYZ)])
def test_every_field_comes_back(name, count, tmp_path):
    found = scenes.read_points(str(written(tmp_path, name, XYZ[:count])))
    is_las = ".la" in name
    assert found["xyz"].dtype == (np.float64 if is_las else np.float32)
    np.testing.assert_array_equal(found["xyz"], XYZ[:count])
    np.testing.assert_array_equal(found["intensity"], INTENSITY[:count])
    np.testing.assert_array_equal(found["classification" if is_las else "label"], LABEL[:count])
    assert all(x.dtype.isnative and x.flags.writeable for x in found.values())


@every_format
def test_map_coordinates_keep_their_precision(name, tmp_path):
    found = scenes.read_points(written(tmp_path, name, XYZ + ORIGIN))
    np.testing.assert_array_equal(found["xyz"] - ORIGIN, XYZ)


@pytest.mark.parametrize("name", ["text.pcd", "text.ply"])
def test_map_coordinates_in_text_that_claims_float32(name, tmp_path):
    path = written(tmp_path, name, XYZ + ORIGIN)
    content = path.read_bytes().replace(b"double", b"float").replace(b"8 8 8", b"4 4 4")
    np.testing.assert_array_equal(read_bytes(path, content)["xyz"] - ORIGIN, XYZ)


@pytest.mark.parametrize("name", ["text.pcd", "text.ply"])
@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.replace(b"\n", b"\r\n"),
        lambda x: x.replace(b"\n", b" \n\n"),
        lambda x: x.replace(b" ", b"\t"),
        lambda x: b"\xef\xbb\xbf" + x.rstrip(),
        lambda x: x.replace(b"ply\n", b"ply\ncomment caf\xe9\n").replace(b"v0.7", b"caf\xe9"),
        lambda x: re.sub(rb"(COUNT|VIEWPOINT|POINTS) .*\n", b"", x).replace(b"N 0.7", b"N .5"),
    ],
)
def test_text_as_other_programs_save_it(name, change, tmp_path):
    path = written(tmp_path, name)
    np.testing.assert_array_equal(read_bytes(path, change(path.read_bytes()))["xyz"], XYZ)


def test_ply_whose_lines_end_in_carriage_returns(tmp_path):
    path = written(tmp_path, "text.ply")
    found = read_bytes(path, path.read_bytes().replace(b"\n", b"\r"))
    np.testing.assert_array_equal(found["xyz"], XYZ)


def test_pcd_with_padding_nan_and_a_field_of_several_values(tmp_path):
    xyz, histogram = np.float32([[1, 2, 3], [np.nan] * 3]), np.float32([[4, 5, 6], [7, 8, 9]])
    header = "FIELDS x y z {}h\nSIZE 4 4 4 {}4\nTYPE F F F {}F\nCOUNT 1 1 1 {}3\nPOINTS 2\nDATA "
    padded = np.hstack([xyz, xyz[:, :1], histogram]).tobytes() + bytes(4000)
    for content in (
        header.format("_ ", "1 ", "U ", "4 ").encode() + b"binary\n" + padded,
        header.format(*[""] * 4).encode() + b"binary_compressed\n" + compressed(*xyz.T, histogram),
    ):
        np.testing.assert_equal(read_bytes(tmp_path / "a.pcd", content), dict(xyz=xyz, h=histogram))


@pytest.mark.parametrize("encoding", ["ascii", "binary"])
def test_a_mesh_gives_its_vertices(encoding, tmp_path):
    box = trimesh.creation.box()
    found = read_bytes(tmp_path / "a.PLY", box.export(file_type="ply", encoding=encoding))
    np.testing.assert_array_equal(found["xyz"], box.vertices)


def test_numpy_tables(tmp_path):
    table = np.c_[XYZ, INTENSITY]
    np.save(tmp_path / "a.npy", table)
    np.savez(tmp_path / "a.npz", points=table, pose=np.eye(4), notes={"a": 1})
    np.testing.assert_equal(
        scenes.read_points(tmp_path / "a.npy"), dict(xyz=XYZ, features=table[:, 3:])
    )
    with pytest.warns(scenes.SceneWarning, match="left out notes"):
        found = scenes.read_points(tmp_path / "a.npz", columns=["x", "y", "z", "i"])
    np.testing.assert_equal(found, dict(xyz=XYZ, i=INTENSITY, pose=np.eye(4)))


def test_no_name_is_ignored_or_overwritten(tmp_path):
    with pytest.raises(scenes.BadScene, match="leave out `columns`"):
        scenes.read_points(written(tmp_path, "records.npy"), columns=list("zyxil"))
    np.savez(tmp_path / "a.npz", points=np.c_[XYZ, INTENSITY], features=LABEL)
    with pytest.raises(scenes.BadScene, match="features is both an array and a column"):
        scenes.read_points(tmp_path / "a.npz")


@pytest.mark.parametrize("count", [59, 60])  # 60 rows of 4 would also fill rows of 3, 5 or 6
def test_kitti_and_nuscenes_are_recognised(count, tmp_path):
    table = np.c_[XYZ, INTENSITY / 200, LABEL][:count]
    kitti = dict(xyz=table[:, :3], intensity=table[:, 3])
    np.testing.assert_equal(read_bytes(tmp_path / "a.bin", table[:, :4].tobytes()), kitti)
    for name in ("a.bin", "a.pcd.bin"):
        found = read_bytes(tmp_path / name, table.tobytes())
        np.testing.assert_equal(found, kitti | dict(ring=table[:, 4]))


@pytest.mark.parametrize("width", range(3, 11))
def test_the_real_sweep_as_a_bin_is_never_misread(width, tmp_path):
    sweep = scenes.read_points(data_path("pandaset_001_00.npz"))
    extra = [sweep["intensity"], sweep["label"], *np.random.default_rng(0).random((5, 169171))]
    table = np.float32(np.column_stack([sweep["xyz"], *extra]))[:168_000, :width]
    path, names = tmp_path / "a.bin", [*"xyzabcdefg"][:width]
    found = read_bytes(path, table.tobytes(), columns=names)
    np.testing.assert_array_equal(np.column_stack(list(found.values())), table)
    if width in (4, 5):
        np.testing.assert_array_equal(scenes.read_points(path)["xyz"], table[:, :3])
    else:
        with pytest.raises(scenes.BadScene, match=r"Name the columns, as in .*columns=\('x'"):
            scenes.read_points(path)


@pytest.mark.parametrize(
    ("name", "content", "columns", "pattern"),
    [
        ("a.bin", None, None, "No such file"),
        ("", None, None, "not a file"),
        ("a.bin", b"", None, "it is empty"),
        ("a.bin", bytes(18), None, "18 bytes are not a whole number"),
        ("a.bin", bytes(80), None, "could be rows of 4 or 5 columns"),
        ("a.bin", bytes(80), "xyz", "20 float32 values do not fill rows of 3"),
        ("a.bin", np.float64(XYZ / 7).tobytes(), None, "Name the columns"),
        ("a.csv", b"1,2,3", None, r"not a \.bin, \.pcd"),
        ("a.las", b"<html>", None, "not a LAS"),
        ("a.pcd", b"<html>", None, "not a PCD"),
        ("a.ply", b"<html>", None, "not a PLY"),
        ("a.ply", SPACED_NAME, None, "'property float Scan Angle' must declare one number"),
        ("a.ply", b"ply\n", "xyz", "leave out `columns`"),
        ("a.pcd", b"FIELDS u\nSIZE 4\nTYPE F\nPOINTS 1\nDATA ascii\n1", None, r"no xyz.*\['u'\]"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_bad_file_gets_its_cause(name, content, columns, pattern, tmp_path):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(scenes.BadScene, match=f"^{re.escape(str(tmp_path / name))}: .*{pattern}"):
        scenes.read_points(tmp_path / name, columns=columns and list(columns))


@pytest.mark.parametrize("columns", [4, "xyzi", ["x", "y"], ["x", "y", "z", "z"]])
def test_bad_columns_are_named(columns):
    with pytest.raises(ValueError, match="read_points: columns is"):
        scenes.read_points("a.bin", columns=columns)


@every_format
def test_a_file_that_is_cut_short_is_refused(name, tmp_path):
    path = written(tmp_path, name)
    content = path.read_bytes()
    for length in np.linspace(1, len(content) - 20, 40).astype(int):
        with pytest.raises(scenes.BadScene):
            read_bytes(path, content[:length])


@pytest.mark.parametrize("name", [*WRITERS, "kitti.bin"])
def test_a_damaged_file_reads_or_gets_one_line(name, seed, tmp_path):
    path = written(tmp_path, name) if name in WRITERS else tmp_path / name
    if name not in WRITERS:
        np.c_[XYZ, INTENSITY].tofile(path)

    def read():
        assert scenes.read_points(path)["xyz"].shape[1:] == (3,)

    assert_survives_damage(path, read, scenes.BadScene, seed)
