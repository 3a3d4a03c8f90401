"""PLY files, as this library writes them and as other programs do."""

import jax
import numpy as np
import pytest
import trimesh

from jax_ext import splats
from jax_ext.scenes import BadScene
from tests.damage import assert_survives_damage
from tests.splats import scenes
from tests.support import assert_close

FORMATS = ["binary_little_endian", "binary_big_endian", "ascii"]


def sample(degree=1):
    return scenes.trainable(np.random.default_rng(0), 5, degree)[0]


def properties(g):
    """As the original trainer writes them, with its unused normals."""
    columns = dict(zip("xyz", g.means.T, strict=True)) | dict.fromkeys(
        ["nx", "ny", "nz"], 0 * g.mask
    )
    higher = [g.harmonics[:, k, c] for c in range(3) for k in range(1, g.harmonics.shape[1])]
    groups = dict(f_dc=g.harmonics[:, 0].T, f_rest=higher, scale=g.log_scales.T, rot=g.quats.T)
    for prefix, group in groups.items():
        columns |= {f"{prefix}_{i}": x for i, x in enumerate(group)}
    return columns | dict(opacity=g.logit_opacities)


def contents(columns, format=FORMATS[0], newline="\n"):
    table = np.stack(list(columns.values()), 1)
    header = ["ply", f"format {format} 1.0", "comment by a test", f"element vertex {len(table)}"]
    header += [f"property float {name}" for name in columns] + ["end_header", ""]
    if format == "ascii":
        body = "".join(" ".join(map(str, row)) + newline for row in table).encode()
    else:
        body = table.astype("<f4" if "little" in format else ">f4").tobytes()
    return newline.join(header).encode() + body


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("ply") / "my splats.ply"


@pytest.mark.parametrize("degree", range(5))
def test_what_is_written_has_the_fields_names_and_reads_back(degree, path):
    g = sample(degree)
    splats.write_ply(path, g.replace(mask=np.float32([1, 0, 1, 1, 1])))
    living = jax.tree.map(lambda x: np.delete(x, 1, 0), g)
    assert_close(splats.read_ply(str(path)), living, 0)
    rows = trimesh.load(path).metadata["_ply_raw"]["vertex"]["data"]
    wanted = {name: x for name, x in properties(living).items() if name[0] != "n"}
    assert_close({name: rows[name] for name in rows.dtype.names}, wanted, 0)


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("format", FORMATS)
def test_others_files_are_read_by_name(format, newline, path):
    g = sample(3)
    path.write_bytes(contents(dict(sorted(properties(g).items())), format, newline))
    assert_close(splats.read_ply(path), g, 0)


def test_map_coordinates_stay_exact(path):
    shift = np.eye(4)
    shift[1, 3] = 5e6
    far = sample().transformed(shift)
    with pytest.warns(RuntimeWarning, match="doubles"):
        splats.write_ply(path, far)
    np.testing.assert_array_equal(splats.read_ply(path).means, far.means)


def without(*names):
    return contents({name: x for name, x in properties(sample()).items() if name not in names})


WHOLE, TEXT = without(), contents(properties(sample()), "ascii")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "it is empty"),
        (b"<html>", "not a PLY file"),
        (WHOLE[:-1], "5 points take 520 bytes, but it has 519"),
        (WHOLE[:90], "header is cut short"),
        (TEXT[:-30], "cut short"),
        (TEXT[: TEXT.rindex(b"\n", 0, -1) + 1], "counts 5 points, but it holds 4"),
        (WHOLE.replace(b"vertex 5", b"vertex 5000000000000"), "but it has 520"),
        (TEXT.replace(b"vertex 5", b"vertex 5000000000000"), "but it holds 5"),
        (TEXT.replace(b"vertex 5", b"vertex 4"), "counts 4 points, but it holds 5"),
        (TEXT.replace(b"float nx", b"float ny"), "the same name"),
        (trimesh.creation.box().export(file_type="ply"), "holds no Gaussians: .* lack f_dc_0"),
        (without("scale_2"), "holds no Gaussians: .* lack scale_2"),
        (without("f_rest_8"), "8 f_rest properties"),
        (contents({name: x[:0] for name, x in properties(sample()).items()}), "holds no Gaussians"),
        (contents(dict(packed_position=np.ones(2))), "compressed"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_bad_file_gets_one_line(data, message, path):
    path.write_bytes(data)
    with pytest.raises(BadScene, match=rf"^.*my splats.ply: .*{message}.*\Z"):
        splats.read_ply(path)


def test_a_missing_file_gets_one_line(tmp_path):
    with pytest.raises(BadScene, match=r"gone\.ply: No such file"):
        splats.read_ply(tmp_path / "gone.ply")


@pytest.mark.parametrize("data", [WHOLE, TEXT], ids=["binary", "text"])
def test_a_damaged_file_reads_or_gets_one_line(data, seed, path):
    def read():
        g = splats.read_ply(path)
        assert g.means.shape == (g.capacity, 3) and len(g.harmonics) == g.capacity

    path.write_bytes(data)
    assert_survives_damage(path, read, BadScene, seed)
