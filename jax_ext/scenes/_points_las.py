"""LAS and LAZ files, through laspy and lazrs.

Both allocate whatever a file claims to hold, and lazrs ends the process if it cannot. So each size
is checked against the file first.
"""

import struct
from pathlib import Path
from typing import IO, Any

import numpy as np

from jax_ext.scenes._errors import BadScene, require

_BYTES_AT_ONCE = 2**24
_RECORD_HEADER = 54  # the bytes before each variable-length record
# From LAS 1.4 on, LAZ stores each item of a point in layers. Extra bytes have one layer each.
_LAYERS = {10: 9, 11: 1, 12: 2, 13: 1}
_EXTRA_BYTES = 14


def read(path: Path) -> dict[str, np.ndarray]:
    laspy, size = require("laspy"), path.stat().st_size
    with path.open("rb") as file:
        if file.read(4) != b"LASF":
            raise BadScene("it is not a LAS or LAZ file")
        start, records = _numbers(file, 96, "<II")
        if not records * _RECORD_HEADER < start <= size:
            raise BadScene("its header is damaged or cut short")
        file.seek(0)
        header = laspy.LasHeader.read_from(file)
        count, each = header.point_count, header.point_format.size
        if not header.are_points_compressed and count * each > size - start:
            raise BadScene(
                f"its header counts {count} points, but it holds {(size - start) // each}"
            )
        if header.are_points_compressed and count:
            _check_chunks(file, header, size)
        file.seek(0)
        options = dict(closefd=False, read_evlrs=False, laz_backend=laspy.LazBackend.Lazrs)
        with laspy.open(file, **options) as reader:
            chunks = reader.chunk_iterator(_BYTES_AT_ONCE // each) if count else []
            parts = [_fields(chunk) for chunk in chunks]
    parts = parts or [_fields(laspy.ScaleAwarePointRecord.zeros(0, header=header))]
    return {name: np.concatenate([part.pop(name) for part in parts]) for name in list(parts[0])}


def _fields(points: Any) -> dict[str, np.ndarray]:
    """Each dimension, with its scale and offset applied."""
    names = [n.lower() if n in ("X", "Y", "Z") else n for n in points.point_format.dimension_names]
    return {name: np.array(points[name]) for name in names}


def _numbers(file: IO[bytes], offset: int, form: str) -> tuple[int, ...]:
    file.seek(offset)
    data = file.read(struct.calcsize(form))
    if len(data) < struct.calcsize(form):
        raise BadScene("it is cut short")
    return struct.unpack(form, data)


def _check_chunks(file: IO[bytes], header: Any, size: int) -> None:
    """Checks a LAZ file's table of chunks, and the sizes of the layers in each chunk."""
    lazrs, start, each = require("lazrs"), header.offset_to_point_data, header.point_format.size
    damaged = BadScene("its compressed points are damaged or cut short")
    record = header.vlrs.get("LasZipVlr")[0].record_data
    (compressor,), items = struct.unpack_from("<H", record), record[34:]
    kinds = [(kind, length) for kind, length, _ in struct.iter_unpack("<HHH", items)]
    usual = lazrs.LazVlr.new_for_compression(
        header.point_format.id, header.point_format.num_extra_bytes
    )
    if kinds != [item[:2] for item in struct.iter_unpack("<HHH", usual.record_data()[34:])]:
        raise damaged
    layers = sum(n if kind == _EXTRA_BYTES else _LAYERS.get(kind, 0) for kind, n in kinds)
    if compressor == 1 and not layers:  # the first form of LAZ, which has no chunks
        return
    (table,) = _numbers(file, start, "<q")
    if table == -1:  # from a writer that could not seek back
        (table,) = _numbers(file, size - 8, "<q")
    if not start < table < size or _numbers(file, table, "<II")[1] * each > size:
        raise damaged
    file.seek(start)
    chunks, place = lazrs.read_chunk_table(file, lazrs.LazVlr(record)), start + 8
    if sum(points for points, _ in chunks) < header.point_count:
        raise damaged
    for _, length in chunks:
        if place + length > table:
            raise damaged
        if layers and length:
            _, *lengths = _numbers(file, place + each, f"<{1 + layers}I")
            if each + 4 + 4 * layers + sum(lengths) != length:
                raise damaged
        place += length
