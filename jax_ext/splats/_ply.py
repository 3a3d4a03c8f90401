"""The PLY files of 3D Gaussian splatting, which viewers and other trainers share."""

import os
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jax_ext._core import checks
from jax_ext.scenes import BadScene
from jax_ext.splats._gaussians import Gaussians
from jax_ext.splats._rasterize import MOST_DEGREE

_TOLERATED_ROUNDING = 0.1  # of a typical Gaussian's scale


def _numbered(prefix: str, count: int) -> list[str]:
    return [f"{prefix}_{i}" for i in range(count)]


def _columns(rest: int) -> dict[str, list[str]]:
    """The properties of each array, in the usual order of a file."""
    return dict(
        means=["x", "y", "z"],
        constant=_numbered("f_dc", 3),
        rest=_numbered("f_rest", rest),
        logit_opacities=["opacity"],
        log_scales=_numbered("scale", 3),
        quats=_numbered("rot", 4),
    )


def _vertices(path: Path) -> dict[str, Any]:
    """trimesh's record of the element "vertex": its `length`, `properties` and `data`."""
    try:
        from trimesh.exchange.ply import load_ply
    except ImportError as error:
        raise ImportError('read_ply needs trimesh: run pip install ".[scenes]"') from error
    try:
        with path.open("rb") as file:
            elements = load_ply(file, skip_materials=True)["metadata"]["_ply_raw"]
    except OSError as error:
        raise BadScene(f"{path}: {error.strerror}") from None
    except Exception as error:  # trimesh raises many kinds on a damaged file
        if "packed_position" in path.open("rb").read(4096).decode("latin-1"):
            raise BadScene(f"{path}: is a compressed PLY; export it uncompressed") from None
        raise BadScene(f"{path}: is truncated, damaged or not a PLY file ({error})") from None
    return elements.get("vertex", dict(length=0, properties={}))


def read_ply(path: str | os.PathLike[str]) -> Gaussians:
    """Reads Gaussians, by the names of their properties, from a binary or text PLY file.

    The harmonics may have any degree from 0 to 4. The arrays are NumPy's, in float32; the means are
    float64 if the file's are.

    Raises:
      jax_ext.scenes.BadScene: if the file is damaged, or holds no Gaussians.
    """
    vertices = _vertices(path := Path(path))
    count, properties = vertices["length"], vertices["properties"]
    rest = sum(name.startswith("f_rest_") for name in properties)
    columns = _columns(rest)
    if missing := [name for names in columns.values() for name in names if name not in properties]:
        raise BadScene(f"{path}: holds no Gaussians: its vertices lack {', '.join(missing[:4])}")
    if count < 1:
        raise BadScene(f"{path}: holds no Gaussians: it has no vertices")
    if rest not in [3 * degree * (degree + 2) for degree in range(MOST_DEGREE + 1)]:
        raise BadScene(f"{path}: has {rest} f_rest properties, which fit no degree from 0 to 4")

    def table(names: list[str], dtype: Any) -> np.ndarray:
        try:
            found = [np.asarray(vertices["data"][name], dtype).reshape(count) for name in names]
        except (KeyError, TypeError, ValueError):
            raise BadScene(f"{path}: is truncated or damaged: it claims {count} vertices") from None
        return np.array(found, dtype).reshape(len(names), count).T

    wide = np.float64 if properties["x"].endswith("f8") else np.float32
    x = {
        key: table(names, wide if key == "means" else np.float32) for key, names in columns.items()
    }
    by_channel = x.pop("rest").reshape(count, 3, -1).mT
    x["harmonics"] = np.concatenate([x.pop("constant")[:, None], by_channel], 1)
    x["logit_opacities"] = x["logit_opacities"][:, 0]
    return Gaussians(**x, mask=np.ones(count, np.float32))


def write_ply(path: str | os.PathLike[str], gaussians: Gaussians) -> None:
    """Writes the living Gaussians as binary PLY, in float32.

    Means in float64 that float32 would visibly round, as in map coordinates, are written as
    doubles, with a warning: some viewers cannot read those.
    """
    alive = np.asarray(gaussians.alive)
    g = jax.tree.map(lambda x: np.asarray(x)[alive], gaussians)
    count, rest = len(g.means), 3 * (g.harmonics.shape[1] - 1)
    rounding = np.nanmax(np.abs(g.means - g.means.astype(np.float32)), initial=0)
    wide = rounding > 0 and rounding > _TOLERATED_ROUNDING * np.exp(np.median(g.log_scales.max(1)))
    if wide:
        checks.warn(f"write_ply: {path} has doubles for x, y and z, which some viewers cannot read")

    arrays = vars(g) | dict(constant=g.harmonics[:, 0], rest=g.harmonics[:, 1:].mT)
    columns = _columns(rest)
    kinds = {key: "double" if wide and key == "means" else "float" for key in columns}
    codes = dict(float="<f4", double="<f8")
    rows = np.empty(count, [(key, codes[kinds[key]], (len(x),)) for key, x in columns.items()])
    header = ["ply", "format binary_little_endian 1.0", f"element vertex {count}"]
    for key, names in columns.items():
        rows[key] = arrays[key].reshape(count, len(names))
        header += [f"property {kinds[key]} {name}" for name in names]
    Path(path).write_bytes("\n".join([*header, "end_header\n"]).encode() + rows.tobytes())
