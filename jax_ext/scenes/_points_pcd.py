"""The Point Cloud Library's PCD files, through pypcd4, which trusts the sizes in a header."""

import codecs
import io
import struct
from pathlib import Path
from typing import IO, Any

import numpy as np

from jax_ext.scenes._errors import BadScene, require
from jax_ext.scenes._points_text import read_rows

_MAX_VALUES = 2**14  # in one point. PCL's longest descriptor has 1,980.
_LZF_RATIO = 90  # the most that LZF can expand its input


def read(path: Path) -> dict[str, np.ndarray]:
    pypcd4 = require("pypcd4")
    with path.open("rb") as file:
        header, body = _header(file), file.read()
    meta = pypcd4.MetaData.parse_header([" ".join([key, *header[key]]) for key in header])
    if not len(meta.fields) == len(meta.size) == len(meta.type) == len(meta.count):
        raise BadScene("its FIELDS, SIZE, TYPE and COUNT differ in length")
    if sum(meta.count) > _MAX_VALUES:
        raise BadScene(f"a point has {sum(meta.count)} values, but may have up to {_MAX_VALUES}")
    dtype = meta.build_dtype()
    if meta.data == "ascii":
        rows = read_rows(body, dtype, meta.points)
    else:
        _check_size(meta, meta.points * dtype.itemsize, body)
        rows = pypcd4.PointCloud.from_fileobj(
            io.BytesIO(meta.compose_header().encode() + body)
        ).pc_data

    # pypcd4 gives each value of a field a name of its own, and each padding field too.
    fields, columns = {}, iter(rows.dtype.names or ())
    for name, count in zip(header["FIELDS"], meta.count, strict=True):
        values = [rows[next(columns)] for _ in range(count)]
        if name == "_":
            continue
        if count == 1:
            fields[name] = values[0]
        elif meta.data in ("ascii", "binary"):
            fields[name] = np.stack(values, 1)
        else:  # PCL keeps a field's values together, where pypcd4 takes them for columns
            fields[name] = np.concatenate(values).reshape(-1, count)
    return fields


def _header(file: IO[bytes]) -> dict[str, list[str]]:
    """The header's lines, with the defaults of the older versions filled in."""
    header: dict[str, list[str]] = {}
    for line in file:
        words = line.removeprefix(codecs.BOM_UTF8).decode(errors="replace").split()
        if len(words) > 1 and not words[0].startswith("#"):
            header[words[0].upper()] = words[1:]
        if "DATA" in header:
            break
    if missing := [key for key in ("FIELDS", "SIZE", "TYPE", "DATA") if key not in header]:
        raise BadScene(f"it is not a PCD file, or is cut short: its header has no {missing[0]}")
    if "POINTS" not in header:
        header["POINTS"] = [str(int(header["WIDTH"][0]) * int(header.get("HEIGHT", "1")[0]))]
    header.pop("VERSION", None)
    return {"COUNT": ["1"] * len(header["FIELDS"]), "WIDTH": header["POINTS"]} | header


def _check_size(meta: Any, needed: int, body: bytes) -> None:
    if meta.data == "binary":
        held = len(body)
        fits = held >= needed and not body[needed:].strip(b"\0\r\n")  # PCL pads with zeros
    elif needed == 0:
        return
    else:
        packed, held = struct.unpack("<II", body[:8])
        if packed > len(body) - 8 or held > _LZF_RATIO * packed:
            raise BadScene("its compressed points are cut short")
        fits = held == needed
    if not fits:
        raise BadScene(f"its header's {meta.points} points take {needed} bytes, but it has {held}")
