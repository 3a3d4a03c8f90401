"""The hooks that pip and uv call (PEP 517 and PEP 660)."""

import contextlib
import os
import sys
import tempfile
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from scikit_build_core import build
from scikit_build_core.build import build_sdist, get_requires_for_build_sdist

from build_backend import toolchain

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]

_Settings = dict[str, Any] | None
_PURE = {"wheel.cmake": "false", "wheel.py-api": "py3"}


@contextlib.contextmanager
def _errors_without_traceback() -> Iterator[None]:
    try:
        yield
    except toolchain.BuildError as error:
        sys.exit(f"error: {error}")


def _environment(settings: _Settings) -> dict[str, str]:
    """The environment, over any settings that were given as `-C cmake.define.NAME=VALUE`."""
    defines = {key.removeprefix("cmake.define."): value for key, value in (settings or {}).items()}
    return defines | dict(os.environ)


def get_requires_for_build_wheel(config_settings: _Settings = None) -> list[str]:
    with _errors_without_traceback():
        choice = toolchain.before_downloads(_environment(config_settings))
    if isinstance(choice, toolchain.NoKernels):
        return []
    needs = tomllib.loads(Path("pyproject.toml").read_text("utf-8"))["tool"]["jax-ext"]["build"]
    nvcc = needs["nvcc"] if isinstance(choice, toolchain.NeedsWheels) else []
    cmake = build.get_requires_for_build_wheel(config_settings)
    return [*cmake, *needs["bindings"], *needs["headers"], *nvcc]


def prepare_metadata_for_build_wheel(
    metadata_directory: str, config_settings: _Settings = None
) -> str:
    # An installer reads only the name, version and requirements here, and no toolchain alters them.
    settings: dict[str, Any] = (config_settings or {}) | _PURE
    return build.prepare_metadata_for_build_wheel(metadata_directory, settings)


@contextlib.contextmanager
def _configured(settings: _Settings) -> Iterator[dict[str, Any]]:
    """Decide what to build, and give the settings with which scikit-build-core will build it."""
    env, settings = _environment(settings), settings or {}
    with _errors_without_traceback():
        choice = toolchain.after_downloads(env)

    if isinstance(choice, toolchain.NoKernels):
        print(f"jax_ext: building no CUDA kernels. {choice.reason}", flush=True)
        # Installers hide a successful build's output, so the wheel carries the reason with it.
        with tempfile.TemporaryDirectory() as folder:
            note = Path(folder, "no_kernels.txt")
            note.write_text(choice.reason, "utf-8")
            place = f"${{SKBUILD_METADATA_DIR}}/{note.name}"
            yield settings | _PURE | {f"wheel.force-include.{note}": place}
        return

    architectures = ";".join(map(str, choice.architectures))
    print(f"jax_ext: building kernels for {architectures} with {choice.nvcc}", flush=True)
    # CMake keeps the first compiler and flags that it sees, so each compiler has its own folder,
    # and the flags are given every time.
    defaults = {
        "build-dir": f"build/{{wheel_tag}}-cuda{choice.version}",
        "cmake.define.CMAKE_CUDA_FLAGS": env.get("CUDAFLAGS", ""),
    }
    os.environ["CUDACXX"] = choice.nvcc  # each hook runs in a process of its own
    if choice.libraries:
        folders = filter(None, [choice.libraries, env.get("LIBRARY_PATH")])
        os.environ["LIBRARY_PATH"] = os.pathsep.join(folders)
    yield defaults | settings | {"cmake.define.JAX_EXT_ARCHITECTURES": architectures}


def build_wheel(
    wheel_directory: str, config_settings: _Settings = None, metadata_directory: str | None = None
) -> str:
    with _configured(config_settings) as settings:
        return build.build_wheel(wheel_directory, settings)


def build_editable(
    wheel_directory: str, config_settings: _Settings = None, metadata_directory: str | None = None
) -> str:
    with _configured(config_settings) as settings:
        return build.build_editable(wheel_directory, settings)


get_requires_for_build_editable = get_requires_for_build_wheel
prepare_metadata_for_build_editable = prepare_metadata_for_build_wheel
