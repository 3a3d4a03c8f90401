"""Reads COLMAP's text models.

pycolmap 4.2 is not used for these. It cuts an image's name at the first space, takes half of a
points3D.txt for the whole, and does not say which file or line it could not read.
"""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import numpy as np

from jax_ext.scenes._colmap_records import Camera, Model, Pose
from jax_ext.scenes._errors import BadScene

Record = TypeVar("Record")
COUNT = re.compile(r"#\s*Number of \w+: (\d{1,20})")


def read(folder: Path) -> Model:
    file = folder / "cameras.txt"
    listed = _records(file, _camera, "CAMERA_ID MODEL WIDTH HEIGHT PARAMS[]")
    if len(cameras := dict(listed)) < len(listed):
        raise BadScene(f"{file}: two cameras have the same id")
    # A cut within the last number leaves a line that parses, and a wrong lens.
    text, doubt = file.read_bytes(), f"{file}: has no final line break, so it may be truncated"
    notes = (doubt,) if text.startswith(b"# Camera list") and not text[-1:].isspace() else ()
    poses, file = _poses(folder / "images.txt"), folder / "points3D.txt"
    layout = "POINT3D_ID X Y Z R G B ERROR TRACK[]"
    points = np.array(_records(file, _point, layout) if file.exists() else []).reshape(-1, 6)
    return Model(cameras, poses, points[:, :3], points[:, 3:], notes)


def count_images(file: Path) -> int:
    return len(_poses(file))


def _poses(file: Path) -> list[Pose]:
    layout = "IMAGE_ID QW QX QY QZ TX TY TZ CAMERA_ID NAME, or a line of X Y POINT3D_ID triples"
    return _records(file, _pose, layout)


def _lines(file: Path) -> Iterator[tuple[int, str]]:
    # Names that are not UTF-8 keep their bytes, and so still match their files.
    with file.open(encoding="utf-8-sig", errors="surrogateescape") as stream:
        yield from enumerate(stream, 1)


def _records(file: Path, parse: Callable[[str], Record | None], layout: str) -> list[Record]:
    """A file's records. `parse` gives None for a line that is well formed but not needed."""
    records, promised = [], 0
    for number, line in _lines(file):
        if header := COUNT.match(line):
            promised = int(header[1])
        elif (text := line.strip()) and not text.startswith("#"):
            try:
                record = parse(text)
            except ValueError:
                raise BadScene(f"{file}: line {number} is not {layout}: {text[:60]!r}") from None
            if record is not None:
                records.append(record)
    if len(records) < promised:
        raise BadScene(
            f"{file}: is truncated: it has {len(records)} of the {promised} entries that its "
            'header counts. If the rest were removed on purpose, remove the "Number of" line too'
        )
    return records


def _camera(line: str) -> tuple[int, Camera]:
    key, model, width, height, *parameters = line.split()
    return int(key), Camera(model, (int(height), int(width)), list(map(float, parameters)))


def _pose(line: str) -> Pose | None:
    """An image's line, or None for its keypoints, whose line may be blank or left out."""
    fields = line.split()
    if len(fields) % 3 == 0 and _is_number(fields[-1]) and all(map(_is_number, fields[:12])):
        return None
    _, *pose, camera, name = line.split(maxsplit=9)
    if len(pose) != 7 or (len(fields) > 10 and _is_number(fields[-1])):
        raise ValueError
    numbers = list(map(float, pose))
    return Pose(name, int(camera), numbers[:4], numbers[4:])


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True


def _point(line: str) -> list[float]:
    fields = line.split()
    if len(fields) < 8 or len(fields) % 2:
        raise ValueError
    return list(map(float, fields[1:7]))
