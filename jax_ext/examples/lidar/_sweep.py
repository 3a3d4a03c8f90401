"""Labelled lidar sweeps: reading one, making one up, and drawing one from above."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageColor, ImageDraw

from jax_ext import scenes

LARGEST = 1e18  # a larger number is damage, and its square would overflow float32


@dataclasses.dataclass
class Sweep:
    xyz: np.ndarray  # [P, 3] in metres, with z up
    intensity: np.ndarray  # [P], scaled to at most 1
    label: np.ndarray  # [P], an index into `names`, or -1 for a point without one
    names: list[str]


def _fields(path: Path, columns: Sequence[str] | None) -> dict[str, np.ndarray]:
    """The file's fields, under names that do not depend on the program that wrote it."""
    try:
        fields = scenes.read_points(path, columns=columns)
    except scenes.BadScene as error:  # the caller names the file, and has a flag for the columns
        cause = str(error).removeprefix(f"{path}: ").replace("`columns`", "--columns")
        cause = re.sub(r"read_points\(.*\)", "--columns x y z intensity", cause)
        raise ValueError(cause) from None
    # CloudCompare writes "scalar_Label" for "label".
    return {name.lower().removeprefix("scalar_"): x for name, x in fields.items()} | fields


def _labels(path: Path, fields: dict[str, np.ndarray]) -> np.ndarray:
    """The class of each point, which is negative where it has none."""
    for name in ("label", "labels", "class"):
        if name in fields:
            return fields[name]
    if "classification" in fields:  # in LAS, 0 and 1 mean that a point has not been classified
        classes = fields["classification"].astype(np.float64)
        if (classes > 1).any():
            return np.where(classes > 1, classes, -1)
    beside, folder = path.with_suffix(".label"), path.absolute().parent.parent / "labels"
    for file in (beside, folder / beside.name):  # SemanticKITTI's, in which 0 is unlabelled
        if file.is_file():
            if file.stat().st_size != 4 * len(fields["xyz"]):
                raise ValueError(f"{file} must hold {len(fields['xyz'])} labels of 4 bytes each")
            classes = np.fromfile(file, "<i4") & 0xFFFF
            return np.where(classes > 0, classes, -1)
    raise ValueError(
        "it has no array called label, and training needs the class of each point: a field "
        f"`label`, a LAS classification above 1, or a SemanticKITTI file {beside.name} beside it "
        "or in ../labels"
    )


def _per_point(name: str, values: np.ndarray, count: int) -> np.ndarray:
    if values.shape not in ((count,), (count, 1)) or values.dtype.kind not in "biuf":
        raise ValueError(f"{name} is {values.dtype} {values.shape}, but must be {count} numbers")
    with np.errstate(invalid="ignore"):  # a signalling NaN would warn
        return values.ravel().astype(np.float64)


def load(path: Path, columns: Sequence[str] | None = None) -> Sweep:
    """Read any file that `scenes.read_points` does. A ValueError says what is wrong with it."""
    arrays = _fields(path, columns)
    xyz = arrays["xyz"]
    label = _per_point("label", _labels(path, arrays), len(xyz))
    if ((label != np.round(label)) | (label > LARGEST)).any():
        raise ValueError("label must hold whole numbers, negative for a point without a class")
    intensity = _per_point("intensity", arrays.get("intensity", np.zeros(len(xyz))), len(xyz))

    returned = (np.abs(xyz) <= LARGEST).all(1)  # sensors write NaN for a beam that hit nothing
    xyz, label, intensity = xyz[returned], label[returned], np.nan_to_num(intensity[returned])
    classes = np.unique(label[label >= 0]).astype(np.int64)
    if not len(classes):
        raise ValueError("it has no point with both a position and a label")
    known = arrays.get("class_names", np.array([])).ravel().astype(str)
    names = [str(known[c]) if c < len(known) and known[c] else f"class {c}" for c in classes]
    # A sweep in a map's frame is moved to the origin here, before float32 can round it.
    if np.abs(middle := np.median(xyz, axis=0)).max() > 50:
        xyz = xyz - middle
    label = np.where(label >= 0, np.searchsorted(classes, label), -1).astype(np.int32)
    intensity /= np.abs(intensity).max() or 1
    return Sweep(xyz.astype(np.float32), intensity.astype(np.float32), label, names)


def street(seed: int = 0) -> Sweep:
    """A small scene in which only shape tells the classes apart."""
    rng = np.random.default_rng(seed)

    def box(count: int, *size: float) -> np.ndarray:
        points = rng.uniform(-1, 1, (count, 3))
        return (points / np.abs(points).max(1, keepdims=True) + (0, 0, 1)) * size / 2

    def tree() -> np.ndarray:
        crown = rng.normal(size=(150, 3)) * 0.6 + (0, 0, 3.2)
        return np.concatenate([box(30, 0.2, 0.2, 2.2), crown])

    makers = (lambda: box(600, 4.5, 0.3, 4.5), lambda: box(300, 3.8, 1.7, 1.4), tree)
    parts, labels = [rng.uniform(-15, 15, (9000, 3)) * (1, 1, 0)], [0]
    for place, (i, j) in enumerate(np.ndindex(6, 6)):
        kind, spot = (place + i) % 3, (5 * i - 12.5, 5 * j - 12.5, 0)
        parts.append(makers[kind]() @ turn(rng.uniform(0, np.pi)) + spot)
        labels.append(kind + 1)
    xyz = np.concatenate(parts)
    xyz += rng.normal(0, 0.02, xyz.shape)
    label = np.repeat(labels, [len(part) for part in parts]).astype(np.int32)
    names = ["Ground", "Wall", "Car", "Tree"]
    return Sweep(xyz.astype(np.float32), np.zeros(len(xyz), np.float32), label, names)


def turn(yaw: float) -> np.ndarray:
    """A rotation about z."""
    return np.array([[np.cos(yaw), np.sin(yaw), 0], [-np.sin(yaw), np.cos(yaw), 0], [0, 0, 1]])


def _palette(label: np.ndarray, classes: int) -> tuple[np.ndarray, np.ndarray]:
    """Classes from the commonest down, and a colour for each class; the last is for no class."""
    ranked = np.argsort(-np.bincount(label[label >= 0], minlength=classes), kind="stable")
    colours = np.full((classes + 1, 3), 90, np.uint8)
    for rank, index in enumerate(ranked):
        hue, saturation = (210 + 137 * rank) % 360, 90 - 28 * (rank // 8 % 3)
        colours[index] = ImageColor.getrgb(f"hsv({hue}, {saturation}%, 100%)")
    return ranked, colours


def picture(
    sweep: Sweep, predicted: np.ndarray, held_out: np.ndarray, size: int = 700
) -> Image.Image:
    """Prediction beside truth, from above. Points that were trained on are dimmed."""
    ranked, colours = _palette(sweep.label, len(sweep.names))
    low, high = np.percentile(sweep.xyz[:, :2], [1, 99], axis=0)
    scale = (size - 2) / (1.05 * (high - low).max() or 1)
    pixels = ((sweep.xyz[:, :2] - (low + high) / 2) * (scale, -scale) + size / 2).astype(int)
    upwards = np.argsort(sweep.xyz[:, 2])
    shown = upwards[((pixels >= 0) & (pixels < size - 1)).all(1)[upwards]]
    brightness = np.where(held_out[shown], 1.0, 0.4)[:, None]

    image = Image.new("RGB", (2 * size + 240, size))
    draw = ImageDraw.Draw(image)
    for panel, (title, label) in enumerate({"prediction": predicted, "truth": sweep.label}.items()):
        canvas = np.zeros((size, size, 3), np.uint8)
        for dx, dy in np.ndindex(2, 2):
            canvas[pixels[shown, 1] + dy, pixels[shown, 0] + dx] = (
                colours[label[shown]] * brightness
            )
        image.paste(Image.fromarray(canvas), (panel * size, 0))
        draw.text((panel * size + 8, 6), f"{title} (bright: held out)", "white", font_size=16)
    for row, index in enumerate(ranked):
        colour = tuple(colours[index].tolist())
        draw.text((2 * size + 8, 8 + 18 * row), sweep.names[index], colour, font_size=12)
    return image
