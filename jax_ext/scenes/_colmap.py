"""Reads a COLMAP folder: finds its model, photographs and masks, and interprets its cameras."""

import itertools
import os
from pathlib import Path

import numpy as np

from jax_ext.scenes import _colmap_binary, _colmap_text, _images, _poses
from jax_ext.scenes._capture import Capture, Frame, Lens, some
from jax_ext.scenes._colmap_records import Camera, Pose
from jax_ext.scenes._errors import BadScene

# The models that can be read, with COLMAP's order of their parameters.
PARAMETERS = {
    "SIMPLE_PINHOLE": "f cx cy",
    "PINHOLE": "fx fy cx cy",
    "SIMPLE_RADIAL": "f cx cy k1",
    "RADIAL": "f cx cy k1 k2",
    "OPENCV": "fx fy cx cy k1 k2 p1 p2",
    "FULL_OPENCV": "fx fy cx cy k1 k2 p1 p2 k3 k4 k5 k6",
    "OPENCV_FISHEYE": "fx fy cx cy k1 k2 k3 k4",
    "EQUIRECTANGULAR": "w h",
}
FISHEYES = ("OPENCV_FISHEYE",)
FILES = ("cameras", "images", "points3D")
FORMATS = {".bin": _colmap_binary, ".txt": _colmap_text}


def find(folder: Path) -> list[Path]:
    """The folders of the models in a COLMAP folder, or that folder if it is a model itself."""
    for parent in (folder, folder / "sparse", folder / "colmap" / "sparse", folder / "colmap"):
        if _suffix(parent):
            return [parent]
        if models := sorted(child for child in parent.glob("[0-9]*/") if _suffix(child)):
            return models
    return []


def _suffix(model: Path) -> str | None:
    """The form of the model in a folder: the one with the most files, and binary on a tie."""
    counts = {s: sum(os.path.isfile(model / f"{name}{s}") for name in FILES) for s in FORMATS}
    suffix = max(counts, key=counts.__getitem__)
    return suffix if counts[suffix] >= 2 else None


def read(models: list[Path], images: Path | None, notes: list[str]) -> Capture:
    model, suffix = _largest(models, notes)
    cameras_file, images_file = model / f"cameras{suffix}", model / f"images{suffix}"
    cameras, poses, points, colors, doubts = FORMATS[suffix].read(model)
    notes += doubts
    if not poses:
        raise BadScene(f"{images_file}: holds no image")
    poses = sorted(poses, key=lambda pose: pose.name)
    names = [pose.name.replace("\\", "/") for pose in poses]
    if twice := [a for a, b in itertools.pairwise(names) if a == b]:
        raise BadScene(f"{images_file}: lists {twice[0]} twice")
    folder, files = _locate(images_file, names, images, notes)
    masks = _masks(folder, names, notes)

    frames = []
    for pose, name, file, mask in zip(poses, names, files, masks, strict=True):
        if file is None:
            continue
        if pose.camera not in cameras:
            raise BadScene(f"{cameras_file}: has no camera {pose.camera}, which {name} uses")
        lens = _lens(cameras[pose.camera], f"{cameras_file}: camera {pose.camera}")
        photograph = _images.inspect(file)
        if not _images.same_shape(photograph.size, lens.size):
            raise BadScene(
                f"{file}: is {photograph.size[1]} x {photograph.size[0]} as stored, but its camera "
                f"in {cameras_file} is {lens.size[1]} x {lens.size[0]}"
            )
        frames.append(Frame(name, photograph, mask, *_pose(pose, images_file), lens))
    return Capture(model, frames, [], points, colors)


def _largest(models: list[Path], notes: list[str]) -> tuple[Path, str]:
    """COLMAP writes a model for each group of photographs that it could not join to the others."""
    suffixes = {model: str(_suffix(model)) for model in models}
    best = models[0]
    if len(models) > 1:
        counts = {m: FORMATS[s].count_images(m / f"images{s}") for m, s in suffixes.items()}
        best = max(counts, key=counts.__getitem__)
        notes.append(f"{best}: using the largest of {len(models)} models, of {counts[best]} images")
    return best, suffixes[best]


def _locate(
    source: Path, names: list[str], images: Path | None, notes: list[str]
) -> tuple[Path, list[Path | None]]:
    """The folder that holds most of the named photographs, and each one's file."""
    # A model is at most three levels down, in colmap/sparse/0. Only such levels are climbed.
    roots = [Path(os.path.abspath(source.parent))]
    while len(roots) < 4 and (len(roots) == 1 or roots[-1].name.startswith(("sparse", "colmap"))):
        roots.append(roots[-1].parent)
    smaller = [folder for root in roots for folder in _images.reduced(root / "images")]
    candidates = [images] if images else [*(root / "images" for root in roots), *smaller, *roots]
    folder = candidates[0]
    files: list[Path | None] = [None] * len(names)
    for candidate in filter(os.path.isdir, candidates):
        found: list = [_images.find(candidate / name) for name in names]
        if found.count(None) < files.count(None):
            folder, files = candidate, found
        if all(files):
            break
    if not any(files):
        where = images or "a folder named images beside the model"
        raise BadScene(f"{source}: none of its images, such as {names[0]}, is in {where}")

    if folder in smaller and not images:
        notes.append(f"{source}: using the smaller images in {folder}")
    if lost := [name for name, file in zip(names, files, strict=True) if file is None]:
        notes.append(f"{source}: {len(lost)} of {len(names)} frames have no image: {some(lost)}")
    present, posed = _images.photographs(folder), {file.absolute() for file in files if file}
    if unposed := [name for name in present if folder.absolute() / name not in posed]:
        notes.append(
            f"{folder}: {len(unposed)} of {len(present)} photographs have no pose, and are "
            f"skipped: {some(unposed)}"
        )
    return folder, list(files)


def _masks(images: Path, names: list[str], notes: list[str]) -> list[Path | None]:
    """Each image's mask. COLMAP names that of a.jpg a.jpg.png, and other tools a.png."""
    usual = (images.parent if images.name.startswith("images") else images) / "masks"
    folder = next(filter(os.path.isdir, [usual, *_images.reduced(usual)]), None)
    if folder is None:
        return [None] * len(names)
    masks = [_images.find(folder / name) for name in names]
    if lost := [name for name, mask in zip(names, masks, strict=True) if mask is None]:
        notes.append(
            f"{folder}: {len(lost)} of {len(names)} images have no mask, and are used whole: "
            + some(lost)
        )
    return masks


def _lens(camera: Camera, where: str) -> Lens:
    if camera.model not in PARAMETERS:
        raise BadScene(
            f"{where} is {camera.model}, but must be one of {', '.join(PARAMETERS)}; "
            "COLMAP's image_undistorter converts it"
        )
    names = PARAMETERS[camera.model].split()
    if len(camera.parameters) != len(names) or not np.isfinite(camera.parameters).all():
        raise BadScene(f"{where} needs {len(names)} finite parameters: {', '.join(names)}")
    values = dict(zip(names, camera.parameters, strict=True))
    if "f" in values:
        values["fx"] = values["fy"] = values["f"]
    if min(*camera.size, values.get("fx", 1), values.get("fy", 1)) <= 0:
        raise BadScene(f"{where} needs a positive size and focal length")
    if max(camera.size) >= 2**31:
        raise BadScene(f"{where} has a side of more than 2**31 - 1 pixels")
    if camera.model == "EQUIRECTANGULAR":
        return Lens.equirectangular(camera.size)
    return Lens.of(values, camera.size, camera.model in FISHEYES)


def _pose(pose: Pose, source: Path) -> tuple[np.ndarray, np.ndarray]:
    """The rotation and the position."""
    if not np.isfinite([*pose.quaternion, *pose.translation]).all() or not any(pose.quaternion):
        raise BadScene(
            f"{source}: {pose.name} needs a finite pose, with a quaternion that is not 0"
        )
    w, *vector = _poses.unit(np.array(pose.quaternion) / np.abs(pose.quaternion).max())
    cross = np.cross(np.eye(3), vector)
    rotation = np.eye(3) + 2 * w * cross + 2 * cross @ cross
    return rotation, -rotation.T @ pose.translation
