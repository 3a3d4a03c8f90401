"""Finds the poses of photographs with COLMAP's structure from motion, on the CPU."""

import collections
import functools
import hashlib
import itertools
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

from jax_ext.scenes import _colmap_binary, _images
from jax_ext.scenes._capture import some
from jax_ext.scenes._errors import BadScene, require

MAX_SIDE = 1600  # features are found in copies no larger than this; poses are for the originals
MAX_FEATURES = 4096
MAX_THREADS = 16  # each takes some 500 MB while it finds features
NEIGHBOURS = 10  # a photograph is matched with this many that follow it by name
ANCHORS = 30  # and with at least this many that are spread over the whole capture
MIN_PLACED = 3
MIN_SHARE = 0.25  # of the photographs; a smaller model is only a fragment of the scene


def reconstruct(
    images: str | os.PathLike[str], out: str | os.PathLike[str], *, progress: bool = True
) -> Path:
    """Finds the poses of photographs, for `read(model, images=images)`.

    This runs COLMAP's incremental structure from motion (Schönberger and Frahm, 2016) on the CPU.

    Args:
        images: A folder of JPEG or PNG photographs, which may be in subfolders. It is only read.
        out: A folder outside `images` in which to keep the model. A finished model of the same
            photographs is reused, and one of other photographs is left alone.
        progress: Whether to show progress, and how many photographs were placed, on stderr.

    Returns:
        The folder of the COLMAP model.

    Raises:
        BadScene: If fewer than three photographs, or than a quarter of them, could be placed;
            if one cannot be read; or if `out` is inside `images` or cannot be written.
        ImportError: If pycolmap is not installed.
    """
    images, out = Path(images), Path(out)
    if out.resolve().is_relative_to(images.resolve()):
        raise BadScene(f"{out}: is within the photographs' folder; choose an output folder outside")
    names = _names(images)
    try:
        model = out / f"colmap-{_fingerprint(images, names)}"
        reused = model.is_dir()
        if not reused:
            out.mkdir(parents=True, exist_ok=True)
            # The model gets its name only when it is whole, so an interrupted run is never reused.
            scratch = tempfile.TemporaryDirectory(prefix=".colmap-", dir=out)
            with scratch as work, _colmap_binary.quiet_pycolmap() as pycolmap:
                _Pipeline(pycolmap, images, names, Path(work), progress).run().rename(model)
        placed = _colmap_binary.count_images(model / "images.bin")
    except OSError as error:
        raise BadScene(f"{error.filename or out}: {error.strerror}") from None
    if progress:
        report = f"placed {placed} of {len(names)} photographs; the model is in {model}"
        print(f"An earlier run {report}" if reused else f"COLMAP {report}", file=sys.stderr)
    return model


def _names(images: Path) -> list[str]:
    if not images.is_dir():
        raise BadScene(f"{images}: is not a folder")
    names = _images.photographs(images)
    stems = {os.path.splitext(name)[0] for name in names}
    others = _images.photographs(images, _images.UNREADABLE)
    if lost := [name for name in others if os.path.splitext(name)[0] not in stems]:
        raise BadScene(f"{images}: convert {some(lost)} to JPEG; only JPEG and PNG can be read")
    if len(names) < MIN_PLACED:
        raise BadScene(
            f"{images}: holds {len(names)} JPEG or PNG photographs, but poses need {MIN_PLACED}"
        )
    return names


def _fingerprint(images: Path, names: list[str]) -> str:
    digest = hashlib.sha256()
    for name in names:
        digest.update(os.fsencode(name) + hashlib.sha256((images / name).read_bytes()).digest())
    return digest.hexdigest()[:12]


def _pairs(count: int) -> list[tuple[int, int]]:
    """The photographs to match: all pairs of a small capture, and linearly many of a large one."""
    stride = max(count // ANCHORS, 1)
    return [
        (a, b)
        for a, b in itertools.combinations(range(count), 2)
        if b - a <= NEIGHBOURS or a % stride == 0 or b % stride == 0
    ]


class _Pipeline:
    """One run of COLMAP in the scratch folder `work`. It works in batches, to show progress."""

    def __init__(
        self, pycolmap: Any, images: Path, names: list[str], work: Path, progress: bool
    ) -> None:
        self.pycolmap, self.images, self.names, self.work = pycolmap, images, names, work
        self.bar = functools.partial(require("tqdm").tqdm, disable=not progress, leave=False)
        self.database, self.links = work / "database.db", work / "links"
        # COLMAP's list of pairs cannot hold a name with a space, so it sees numbered links.
        self.aliases = [f"{i:06}{Path(name).suffix}" for i, name in enumerate(names)]
        affinity = getattr(os, "sched_getaffinity", None)
        self.threads = min(len(affinity(0)) if affinity else os.cpu_count() or 1, MAX_THREADS)

    def run(self) -> Path:
        self.add_images()
        self.find_features()
        self.match()
        model = self.place()
        placed = model.num_reg_images() if model else 0
        if placed < max(MIN_PLACED, MIN_SHARE * len(self.names)):
            raise BadScene(
                f"{self.images}: only {placed} of {len(self.names)} photographs could be placed. "
                "They must be sharp, show a still and textured scene, overlap by more than half, "
                "and be taken from different places"
            )
        originals = dict(zip(self.aliases, self.names, strict=True))
        for image in model.images.values():
            image.name = originals[image.name]
        (folder := self.work / "model").mkdir()
        model.write_binary(folder)
        return folder

    def add_images(self) -> None:
        """Photographs of one size, from one device at one zoom, share a camera."""
        self.links.mkdir()
        groups = collections.defaultdict(list)
        for name, alias in zip(self.names, self.aliases, strict=True):
            photograph = _images.inspect(self.images / name)
            (self.links / alias).symlink_to(photograph.path.resolve())
            groups[photograph.size, photograph.device].append(alias)
        self.pycolmap.Database.open(self.database).close()
        for group in groups.values():
            self.pycolmap.import_images(
                self.database, self.links, self.pycolmap.CameraMode.SINGLE, group
            )

    def find_features(self) -> None:
        options = self.pycolmap.FeatureExtractionOptions(
            max_image_size=MAX_SIDE, num_threads=self.threads
        )
        options.sift.max_num_features = MAX_FEATURES
        for batch in self.batches(self.aliases, 2 * self.threads, "Finding features", "photo"):
            self.pycolmap.extract_features(
                self.database,
                self.links,
                batch,
                extraction_options=options,
                device=self.pycolmap.Device.cpu,
            )

    def match(self) -> None:
        lines = [f"{self.aliases[a]} {self.aliases[b]}\n" for a, b in _pairs(len(self.names))]
        listing = self.work / "pairs.txt"
        for batch in self.batches(lines, 64 * self.threads, "Matching", "pair"):
            listing.write_text("".join(batch))
            self.pycolmap.match_image_pairs(
                self.database,
                self.pycolmap.FeatureMatchingOptions(num_threads=self.threads),
                self.pycolmap.ImportedPairingOptions(match_list_path=listing),
                device=self.pycolmap.Device.cpu,
            )

    def place(self) -> Any:
        """The largest model, or None."""
        options = self.pycolmap.IncrementalPipelineOptions(
            num_threads=self.threads, random_seed=0, min_model_size=MIN_PLACED
        )
        with self.bar(total=len(self.names), desc="Placing", unit="photo") as bar:

            def start_model() -> None:
                bar.reset()
                bar.update(2)

            models = self.pycolmap.incremental_mapping(
                self.database,
                self.links,
                self.work / "models",
                options,
                initial_image_pair_callback=start_model,
                next_image_callback=lambda: bar.update() and None,
            )
        return max(models.values(), key=lambda model: model.num_reg_images(), default=None)

    def batches(self, items: list[str], size: int, stage: str, unit: str) -> Any:
        with self.bar(total=len(items), desc=stage, unit=unit) as bar:
            for start in range(0, len(items), size):
                yield (batch := items[start : start + size])
                bar.update(len(batch))
