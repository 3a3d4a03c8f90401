"""Point clouds stored as bare arrays: a lidar dataset's `.bin`, and NumPy's `.npy` and `.npz`."""

import io
import math
import warnings
import zipfile
from pathlib import Path
from typing import IO

import numpy as np

from jax_ext.scenes._errors import BadScene, SceneWarning

KITTI = ("x", "y", "z", "intensity")
NUSCENES = (*KITTI, "ring")
_USUAL_WIDTHS = range(3, 8)
_DEFLATE_RATIO = 1040  # the most that deflate can expand its input

Columns = tuple[str, ...] | None


def refuse_columns(columns: Columns) -> None:
    if columns is not None:
        raise BadScene("it names its own fields, so leave out `columns`")


def read_bin(path: Path, columns: Columns) -> dict[str, np.ndarray]:
    size = path.stat().st_size
    if size % 4:
        raise BadScene(f"its {size} bytes are not a whole number of float32 values")
    values = np.fromfile(path, "<f4")
    columns = columns or _recognise(values, path.name.lower())
    if len(values) % len(columns):
        raise BadScene(
            f"its {len(values)} float32 values do not fill rows of {len(columns)} columns; "
            "it is cut short, or has other columns"
        )
    return _split(values.reshape(-1, len(columns)), columns)


def _recognise(values: np.ndarray, name: str) -> tuple[str, ...]:
    """KITTI's columns or nuScenes', where the values leave no doubt."""
    widths = [width for width in _USUAL_WIDTHS if len(values) % width == 0]
    fitting = [c for c in (KITTI, NUSCENES) if len(c) in widths and _fits(values, len(c))]
    if NUSCENES in fitting and name.endswith(".pcd.bin"):
        return NUSCENES
    # Read at a wrong width, the negative y of a sweep would turn up among the intensities.
    if len(fitting) == 1 and (len(widths) == 1 or (values[1 :: len(fitting[0])] < 0).any()):
        return fitting[0]
    could = " or ".join(map(str, widths))
    doubt = f"could be rows of {could} columns" if widths else "fill no rows of 3 to 7 columns"
    raise BadScene(
        f"its {len(values)} float32 values {doubt}, and are not plainly KITTI's or nuScenes'. "
        f"Name the columns, as in read_points(path, columns={KITTI})"
    )


def _fits(values: np.ndarray, width: int) -> bool:
    """Whether rows of this width hold positions, then an intensity, and then perhaps a ring."""
    rows = values.reshape(-1, width)
    rows = rows[np.isfinite(rows).all(1)]
    xyz, rest, rings = np.abs(rows[:, :3]), rows[:, 3:], rows[:, 4:]
    if not len(rows) or xyz.max() > 1e7 or rest.min() < 0 or rest.max() > 255 or (rings % 1).any():
        return False
    if len(rows) < 64:
        return True
    # If the true rows are twice as wide, every other one of these holds no position.
    even, odd = np.median(xyz[::2].sum(1)), np.median(xyz[1::2].sum(1))
    return bool(max(even, odd) <= 3 * min(even, odd))


def _split(table: np.ndarray, columns: Columns) -> dict[str, np.ndarray]:
    if table.dtype.names:
        refuse_columns(columns)
        return {name: table[name] for name in table.dtype.names}
    if table.ndim != 2 or table.shape[1] < 3:
        raise BadScene(f"its points have shape {table.shape}, but must be [N, 3] or wider")
    width = table.shape[1]
    if columns is None:
        return {"xyz": table[:, :3]} | ({"features": table[:, 3:]} if width > 3 else {})
    if len(columns) != width:
        raise BadScene(f"it has {width} columns, but `columns` names {len(columns)}")
    return dict(zip(columns, table.T, strict=True))


def _array(file: IO[bytes], size: int) -> np.ndarray | None:
    """The array in a `.npy` of `size` bytes, or None if it is pickled."""
    npy, start = np.lib.format, io.BytesIO(file.read(2**16))  # a header claims its own length too
    first_version = npy.read_magic(start) == (1, 0)
    header = npy.read_array_header_1_0 if first_version else npy.read_array_header_2_0
    shape, _, dtype = header(start)
    if dtype.hasobject:
        return None
    if math.prod(shape) * max(dtype.itemsize, 1) > size - start.tell():
        raise BadScene(f"it is cut short: {size} bytes cannot hold an array of shape {shape}")
    file.seek(0)
    return npy.read_array(file)


def read_npy(path: Path, columns: Columns) -> dict[str, np.ndarray]:
    with path.open("rb") as file:
        table = _array(file, path.stat().st_size)
    if table is None:
        raise BadScene("it holds pickled objects, but must hold an array of numbers")
    return _split(table, columns)


def read_npz(path: Path, columns: Columns) -> dict[str, np.ndarray]:
    if not zipfile.is_zipfile(path):
        raise BadScene("it is not an .npz archive, or is cut short")
    fields, most = {}, _DEFLATE_RATIO * path.stat().st_size
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            name, array = member.filename.removesuffix(".npy"), None
            if name != member.filename:
                with archive.open(member) as file:
                    array = _array(file, min(member.file_size, most))
            if array is None:
                message = f"{path}: left out {name}, which is not a plain array"
                warnings.warn(message, SceneWarning, stacklevel=4)
            else:
                fields[name] = array
    if "points" in fields and not {"xyz", "x"} & fields.keys():
        table = _split(fields.pop("points"), columns)
        if both := table.keys() & fields.keys():
            raise BadScene(
                f"{min(both)} is both an array and a column of `points`; give other `columns`"
            )
        return table | fields
    refuse_columns(columns)
    return fields
