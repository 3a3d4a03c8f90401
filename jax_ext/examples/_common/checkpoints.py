"""A training run's checkpoints, written with Orbax in the background and verified before use.

A checkpoint is a folder such as `step_000500`. Orbax keeps the arrays in its subfolder `arrays`,
numbered in the order of the tree's leaves. Beside that, `checkpoint.json` holds the format version,
the program's name, its settings, a description of each leaf, and a checksum of every file. Orbax
alone would read some damaged files as other numbers.

Every array must be replicated. Under `jax.distributed`, process 0 writes and each process reads
for itself, so no process ever waits for another here. Resuming needs a folder that all can see.
"""

import contextlib
import dataclasses
import itertools
import json
import logging
import re
import shutil
import zlib
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp

FORMAT = 1
KEEP = 2
MANIFEST = "checkpoint.json"
UNFINISHED = ".unfinished"  # holds whatever is half written or half deleted


class BadCheckpoint(ValueError):
    """A checkpoint cannot be read or written. The message is one line, meant for the user."""


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """One checkpoint whose files have been verified."""

    path: Path
    step: int
    settings: dict[str, Any]
    leaves: list[str]  # each leaf's path, dtype and shape

    def restore(self, like: Any) -> Any:
        """The saved tree.

        Args:
            like: A tree of the same structure, of arrays or `jax.ShapeDtypeStruct`s. Each array is
                placed by the sharding of its leaf here, or on the default device if that has
                none. Where the leaf is a NumPy array, the result is one too.
        """
        pairs = itertools.zip_longest(self.leaves, _describe(like), fillvalue="nothing more")
        for held, wanted in pairs:
            if held != wanted:
                raise BadCheckpoint(f"{self.path} holds {held}, but this run needs {wanted}")
        with _orbax() as orbax:
            arrays = orbax.restore(self.path.resolve() / "arrays")
        leaves, structure = jax.tree.flatten(like)
        placed = [_place(arrays.get(str(i)), x) for i, x in enumerate(leaves)]
        return jax.tree.unflatten(structure, placed)


class Checkpoints:
    """The checkpoints in one folder. Use it in a `with` block, whose end waits for the last save.

    Args:
        folder: Where they are kept. The first save makes it.
        program: The program's name. Another program's checkpoints are refused.
    """

    def __init__(self, folder: str | Path, program: str):
        self.folder, self.program = Path(folder), program
        self._writer = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None
        self._current: int | None = None  # the step that was last saved or opened

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.wait()

    def steps(self) -> list[int]:
        """The steps that have a checkpoint, in increasing order."""
        names = (re.fullmatch(r"step_(\d{6,})", path.name) for path in self.folder.glob("step_*"))
        return sorted(int(name[1]) for name in names if name)

    def start_fresh(self) -> Path | None:
        """Move any checkpoints into a new subfolder. Prints which one, and returns it."""
        if jax.process_index() > 0 or not (steps := self.steps()):
            return None
        names = (self.folder / f"earlier_run_{n}" for n in itertools.count(1))
        aside = next(path for path in names if not path.exists())
        aside.mkdir()
        for path in map(self._path, steps):
            path.rename(aside / path.name)
        self._current = None
        print(f"moved the checkpoints of an earlier run to {aside}")
        return aside

    def latest(self) -> Checkpoint:
        """The newest checkpoint. Raises `BadCheckpoint` if there is none, or it cannot be used."""
        self.wait()
        if not (steps := self.steps()):
            raise BadCheckpoint(f"{self.folder} holds no checkpoint")
        try:
            checkpoint = self._open(steps[-1])
        except BadCheckpoint as error:
            raise BadCheckpoint(f"{error}; {self._alternative(steps[:-1])}") from None
        self._current = checkpoint.step
        return checkpoint

    def save(self, step: int, tree: Any, settings: dict[str, Any]) -> None:
        """Copy `tree` to the host and write it in the background. It may be donated at once.

        This first waits for the previous save, and raises `BadCheckpoint` if that one failed.

        Args:
            step: Later than every step in the folder. Repeating the step that was last saved or
                opened does nothing.
            tree: A pytree of arrays, which may include random keys.
            settings: Anything that JSON can hold. Tuples come back as lists.
        """
        if jax.process_index() > 0:
            return
        self.wait()
        if (step := int(step)) == self._current:
            return
        if step <= (newest := max(self.steps(), default=-1)):
            raise BadCheckpoint(f"cannot save step {step}: {self.folder} has reached step {newest}")
        manifest = dict(format=FORMAT, program=self.program, step=step, leaves=_describe(tree))
        manifest["settings"] = json.loads(json.dumps(settings))
        arrays = [_host_copy(leaf) for leaf in jax.tree.leaves(tree)]
        self._writing = self._writer.submit(self._write, step, arrays, manifest)
        self._current = step

    def wait(self) -> None:
        """Wait until the last save is on disk. Raises `BadCheckpoint` if it failed."""
        writing, self._writing = self._writing, None
        try:
            if writing:
                writing.result()
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError
            self._current = None
            cause = str(error).partition("\n")[0].partition(" [source locations")[0]
            raise BadCheckpoint(f"cannot write a checkpoint in {self.folder}: {cause}") from error

    def _path(self, step: int) -> Path:
        return self.folder / f"step_{step:06d}"

    def _write(self, step: int, arrays: list[np.ndarray], manifest: dict[str, Any]) -> None:
        """A checkpoint appears and disappears by a rename, so a kill never leaves part of one."""
        scratch = self.folder.resolve() / UNFINISHED
        shutil.rmtree(scratch, ignore_errors=True)
        (draft := scratch / "new").mkdir(parents=True)
        with _orbax() as orbax:  # which refuses arrays of size 0
            orbax.save(draft / "arrays", {str(i): x for i, x in enumerate(arrays) if x.size})
        files = sorted(path for path in draft.rglob("*") if path.is_file())
        manifest["files"] = {x.relative_to(draft).as_posix(): _file_checksum(x) for x in files}
        manifest["checksum"] = _checksum(manifest)
        (draft / MANIFEST).write_text(json.dumps(manifest, indent=1))
        draft.rename(self._path(step))
        for path in map(self._path, self.steps()[:-KEEP]):
            path.rename(scratch / path.name)
        shutil.rmtree(scratch)

    def _open(self, step: int) -> Checkpoint:
        path = self._path(step)
        try:
            manifest = json.loads((path / MANIFEST).read_bytes())
            newer = manifest["format"] > FORMAT
            intact = manifest.pop("checksum", None) == _checksum(manifest)
        except OSError as error:
            raise BadCheckpoint(f"{path} is damaged: {MANIFEST}: {error.strerror}") from None
        except (ValueError, KeyError, TypeError, RecursionError):
            newer = intact = False
        if newer:
            raise BadCheckpoint(
                f"{path} has format {manifest['format']}, which needs a newer jax_ext: "
                f"this one reads format {FORMAT}"
            )
        if not intact:
            raise BadCheckpoint(f"{path} is damaged: {MANIFEST} has changed since it was written")
        if manifest["program"] != self.program:
            raise BadCheckpoint(f"{path} was written by {manifest['program']}, not {self.program}")
        for name, checksum in manifest["files"].items():
            try:
                if _file_checksum(path / name) != checksum:
                    raise BadCheckpoint(f"{path} is damaged: {name} fails its checksum")
            except OSError as error:
                raise BadCheckpoint(f"{path} is damaged: {name}: {error.strerror}") from None
        return Checkpoint(path, manifest["step"], manifest["settings"], manifest["leaves"])

    def _alternative(self, older: list[int]) -> str:
        for step in reversed(older):
            with contextlib.suppress(BadCheckpoint):
                return f"{self._open(step).path} is intact: move later ones away to use it"
        return "there is no older checkpoint to use instead"


def _orbax() -> ocp.Checkpointer:
    """A checkpointer that involves this process alone."""
    logging.getLogger("absl").setLevel(logging.CRITICAL)  # Orbax raises its failures as well
    me = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=me, active_processes={me})
    # In its OCDBT layout, Orbax writes a broken checkpoint if the path holds square brackets.
    handler = ocp.PyTreeCheckpointHandler(use_ocdbt=False, multiprocessing_options=alone)
    return ocp.Checkpointer(handler, multiprocessing_options=alone)


def _checksum(manifest: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True).encode())


def _file_checksum(path: Path) -> int:
    return zlib.crc32(path.read_bytes())


def _typed(leaf: Any) -> Any:
    """A Python number as the array that `jit` would make of it; any other leaf as it is."""
    return leaf if hasattr(leaf, "dtype") else jnp.asarray(leaf)


def _is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _describe(tree: Any) -> list[str]:
    leaves = [(path, _typed(leaf)) for path, leaf in jax.tree.leaves_with_path(tree)]
    return [f"tree{jax.tree_util.keystr(path)} as {x.dtype}{list(x.shape)}" for path, x in leaves]


def _host_copy(leaf: Any) -> np.ndarray:
    leaf = _typed(leaf)
    # On a CPU, np.asarray would share the buffer that the next step is about to reuse.
    return np.array(jax.random.key_data(leaf) if _is_key(leaf) else leaf)


def _place(stored: Any, like: Any) -> Any:
    like = _typed(like)
    value = np.zeros(like.shape, like.dtype) if stored is None else np.asarray(stored)
    if isinstance(like, np.ndarray | np.generic):
        return value
    if like.sharding is None or not getattr(like, "committed", True):
        array = jnp.asarray(value)
    else:
        array = jax.make_array_from_callback(value.shape, like.sharding, lambda index: value[index])
    return jax.random.wrap_key_data(array) if _is_key(like) else array
