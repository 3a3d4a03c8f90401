"""The PLY files of 3D Gaussian splatting, which viewers and other trainers share."""

import os
from pathlib import Path

import jax
import numpy as np

from jax_ext._core import checks
from jax_ext.scenes import BadScene, read_points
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


def read_ply(path: str | os.PathLike[str]) -> Gaussians:
    """Reads Gaussians, by the names of their properties, from a binary or text PLY file.

    Properties that the format does not define, such as normals, are ignored.

    Args:
      path: the file. Its spherical harmonics may have any degree from 0 to 4.

    Returns:
      `Gaussians` of NumPy arrays, with every slot alive. They are float32, except that the means
      are float64 if the file has that precision.

    Raises:
      jax_ext.scenes.BadScene: if the file is missing, damaged or compressed, or holds no Gaussians.
      ImportError: if the extra `scenes` is not installed.
    """
    if Path(path).suffix.lower() != ".ply":
        raise BadScene(f"{path}: is not a PLY file: its name does not end in .ply")
    properties = read_points(path)
    means, count = properties["xyz"], len(properties["xyz"])
    rest = sum(name.startswith("f_rest_") for name in properties)
    columns = {key: names for key, names in _columns(rest).items() if key != "means"}
    if missing := [name for names in columns.values() for name in names if name not in properties]:
        raise BadScene(f"{path}: holds no Gaussians: its vertices lack {', '.join(missing[:4])}")
    if count < 1:
        raise BadScene(f"{path}: holds no Gaussians: it has no vertices")
    if rest not in [3 * degree * (degree + 2) for degree in range(MOST_DEGREE + 1)]:
        raise BadScene(f"{path}: has {rest} f_rest properties, which fit no degree from 0 to 4")

    def table(names: list[str]) -> np.ndarray:
        if odd := [name for name in names if properties[name].shape != (count,)]:
            raise BadScene(f"{path}: holds no Gaussians: {odd[0]} is not one number a vertex")
        with np.errstate(over="ignore"):  # inf makes a Gaussian unseen
            found = np.array([properties.pop(name) for name in names], np.float32)
        return found.reshape(len(names), count).T

    x = {key: table(names) for key, names in columns.items()}
    by_channel = x.pop("rest").reshape(count, 3, -1).mT
    x["harmonics"] = np.concatenate([x.pop("constant")[:, None], by_channel], 1)
    x["logit_opacities"] = x["logit_opacities"][:, 0]
    return Gaussians(means=means, **x, mask=np.ones(count, np.float32))


def write_ply(path: str | os.PathLike[str], gaussians: Gaussians) -> None:
    """Writes the living Gaussians as binary PLY, in float32.

    Means in float64 that float32 would visibly round, as in map coordinates, are written as
    doubles, with a warning: some viewers cannot read those.

    Args:
      path: the file, which is replaced if it exists.
      gaussians: the scene. Free slots are left out.

    Raises:
      OSError: if the file cannot be written.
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
