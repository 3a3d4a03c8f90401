"""The vertices of a PLY file.

trimesh interprets the declarations of their properties. It is not given the data, since it trusts
the counts in a header and refuses faces of mixed sizes.
"""

import codecs
import io
import re
from pathlib import Path

import numpy as np

from jax_ext.scenes._errors import BadScene, require
from jax_ext.scenes._points_text import read_rows


def read(path: Path) -> dict[str, np.ndarray]:
    content = path.read_bytes().removeprefix(codecs.BOM_UTF8)
    end = re.search(rb"[\r\n]end_header[ \t]*(\r\n?|\n)", content)
    if not content.startswith(b"ply") or end is None:
        raise BadScene("it is not a PLY file, or its header is cut short")
    header = b"\n".join(content[: end.start()].splitlines()).decode(errors="replace")
    body = memoryview(content)[end.end() :]  # not a copy: splats can take gigabytes
    form = re.search(r"^format\s+(ascii|binary_little_endian|binary_big_endian)\b", header, re.M)
    _, *elements = re.split(r"^element\s+", header, flags=re.M)
    vertices = re.match(r"vertex\s+(\d+)\s", elements[0]) if elements else None
    if re.search(r"^property\s+\w+\s+packed_position", header, re.M):
        raise BadScene("it is a compressed PLY of Gaussians; export it uncompressed")
    if form is None or vertices is None:
        raise BadScene("its header must state a format, and vertices as the first element")
    count, alone = int(vertices[1]), len(elements) == 1
    properties = [line.strip() for line in re.findall(r"^property\s.*", elements[0], re.M)]
    if not properties:
        raise BadScene("its vertices have no properties")
    if odd := [line for line in properties if len(line.split()) != 3]:
        raise BadScene(f"{odd[0][:80]!r} must declare one number, with a name of one word")

    is_text = form[1] == "ascii"
    dtype = _dtype("binary_little_endian" if is_text else form[1], properties)
    if len(dtype.names or ()) != len(properties):
        raise BadScene("two properties of its vertices have the same name")
    if is_text:
        lines = [line for line in bytes(body).splitlines() if line.strip()]
        rows = read_rows(b"\n".join(lines if alone else lines[:count]), dtype, count)
    else:
        needed = count * dtype.itemsize
        if len(body) < needed or (alone and bytes(body[needed:]).strip(b"\0\r\n")):
            raise BadScene(
                f"its header's {count} points take {needed} bytes, but it has {len(body)}"
            )
        rows = np.frombuffer(body, dtype, count)
    return {name: rows[name] for name in dtype.names or ()}


def _dtype(form: str, properties: list[str]) -> np.dtype:
    """The dtype of a binary record. trimesh leaves an element that it does not know as it is."""
    lines = ["ply", f"format {form} 1.0", "element point 0", *properties, "end_header\n"]
    file = io.BytesIO("\n".join(lines).encode())
    loaded = require("trimesh.exchange.ply").load_ply(file, skip_materials=True)
    return loaded["metadata"]["_ply_raw"]["point"]["data"].dtype
