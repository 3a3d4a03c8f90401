"""Point clouds from files: `read_points`, and the form that all the formats' readers share."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jax_ext.scenes import _points_arrays, _points_las, _points_pcd, _points_ply
from jax_ext.scenes._errors import BadScene

Fields = dict[str, np.ndarray]

_SUFFIXES = ".bin, .pcd, .ply, .las, .laz, .npy or .npz"
# The formats that a file's first bytes give away, whatever it is called.
_SIGNATURES = {
    b"LASF": ".las",
    b"PK\x03\x04": ".npz",
    b"\x93NUMPY": ".npy",
    b"ply\n": ".ply",
    b"ply\r": ".ply",
    b"# .PCD": ".pcd",
}


def read_points(
    path: str | os.PathLike[str], *, columns: Sequence[str] | None = None
) -> dict[str, np.ndarray]:
    """Reads a point cloud: KITTI or nuScenes `.bin`, PCD, PLY, LAS, LAZ, `.npy` or `.npz`.

    Every point is kept, in the file's order, those with NaN too. Map coordinates come back in
    float64. `jit` would round them to float32, so subtract an origin in NumPy first.

    Args:
      path: the file.
      columns: the names of the columns of a table that has no header, such as
        `("x", "y", "z", "intensity")`. That is a `.bin` of float32, a `.npy`, or the array
        `points` of an `.npz`. A `.bin` needs them unless it is plainly KITTI's or nuScenes'.

    Returns:
      A dict of NumPy arrays. `xyz` is `[points, 3]`, in float64 where the file has that precision
      and otherwise in float32. The file's other fields are under their own names.

    Raises:
      BadScene: if the file is missing or damaged, or its columns are ambiguous.
      ValueError: if `columns` are not distinct names that include x, y and z.
      ImportError: if the format needs the extra `scenes`, and that is not installed.
    """
    path, names = Path(path), _column_names(columns)
    try:
        with np.errstate(all="ignore"):
            return _with_xyz(_fields(path, names))
    except ImportError:
        raise
    except OSError as error:
        raise BadScene(f"{path}: {error.strerror or error}") from error
    except BadScene as error:
        raise BadScene(f"{path}: {str(error)[:400]}") from None  # it may quote the file
    except BaseException as error:
        # The libraries raise errors of every kind. A panic in lazrs is not even an Exception.
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        cause = f"{type(error).__name__}: {error}"[:200]
        raise BadScene(f"{path}: it is damaged or cut short ({cause})") from error


def _column_names(columns: Sequence[str] | None) -> tuple[str, ...] | None:
    if columns is None:
        return None
    names = () if isinstance(columns, str) or not np.iterable(columns) else tuple(columns)
    distinct = all(isinstance(name, str) for name in names) and len(set(names)) == len(names)
    if not distinct or not {"x", "y", "z"} <= set(names):
        raise ValueError(
            f"read_points: columns is {columns!r}, but must be distinct names that include x, y "
            'and z, such as ("x", "y", "z", "intensity")'
        )
    return names


def _fields(path: Path, columns: tuple[str, ...] | None) -> Fields:
    if path.exists() and not path.is_file():
        raise BadScene(f"it is not a file; give one {_SUFFIXES} file")
    with path.open("rb") as file:
        start = file.read(8)
    if not start:
        raise BadScene("it is empty")
    signed = (kind for signature, kind in _SIGNATURES.items() if start.startswith(signature))
    kind = next(signed, path.suffix.lower())
    tables = {
        ".bin": _points_arrays.read_bin,
        ".npy": _points_arrays.read_npy,
        ".npz": _points_arrays.read_npz,
    }
    described = {
        ".las": _points_las.read,
        ".laz": _points_las.read,
        ".pcd": _points_pcd.read,
        ".ply": _points_ply.read,
    }
    if kind in tables:
        return tables[kind](path, columns)
    if kind not in described:
        raise BadScene(f"it is not a {_SUFFIXES} file")
    _points_arrays.refuse_columns(columns)
    return described[kind](path)


def _with_xyz(fields: Fields) -> Fields:
    """The fields as arrays that JAX takes, with the coordinates as one of them."""
    if "xyz" in fields:
        xyz = fields.pop("xyz")
    elif axes := next((a for a in ("xyz", "XYZ") if set(a) <= fields.keys()), None):
        xyz = np.stack([fields.pop(axis) for axis in axes], -1)
    else:
        raise BadScene(f"it has no xyz, nor x, y and z, among its fields {list(fields)[:12]}")
    if xyz.ndim != 2 or xyz.shape[1] != 3 or xyz.dtype.kind not in "iuf":
        raise BadScene(f"xyz is {xyz.dtype} {xyz.shape}, but must be numbers of shape [N, 3]")
    xyz = xyz.astype(np.float32 if np.can_cast(xyz.dtype, np.float32) else np.float64, copy=False)
    return {
        name: np.require(x, x.dtype.newbyteorder("="), ["C", "W", "A"])
        for name, x in ({"xyz": xyz} | fields).items()
    }
