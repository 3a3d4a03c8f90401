"""Deciding whether to compile the kernels, with which nvcc, and for which architectures.

This uses only the standard library, because it runs before the build's requirements are known.
"""

import importlib.metadata
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

CUDA_13_DRIVER = 580
_OLDEST_CUDA = 12
_OLDEST_GPU = 80
_EVERY_GPU = (80, 86, 89, 90, 100, 120)
_PYTHON_HEADER = Path(sysconfig.get_path("include"), "Python.h")


class BuildError(Exception):
    """The settings are wrong, or they demand kernels that cannot be built."""


@dataclass(frozen=True)
class Gpus:
    """This machine's NVIDIA GPUs: the driver's major version, and capabilities such as 86."""

    driver: int
    capabilities: tuple[int, ...]


@dataclass(frozen=True)
class Kernels:
    """Compile with this nvcc. `libraries` is a folder that the linker would not find by itself."""

    nvcc: str
    version: str
    architectures: tuple[int, ...]
    libraries: str | None = None


@dataclass(frozen=True)
class NeedsWheels:
    """Compile with the nvcc in NVIDIA's wheels, which have to be installed first."""


@dataclass(frozen=True)
class NoKernels:
    """Install pure Python. `reason` is one or two sentences: the cause, and then the remedy."""

    reason: str


def _run(*command: str) -> tuple[bool, str]:
    """Whether a program succeeded, and what it printed."""
    try:
        done = subprocess.run(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
        )
    except OSError as error:
        return False, str(error)
    return done.returncode == 0, done.stdout


def find_gpus() -> Gpus | None:
    """What nvidia-smi reports, or None if it is missing or finds no GPU."""

    def query(field: str) -> list[tuple[str, str]]:
        worked, text = _run("nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader")
        return re.findall(r"^(\d+)\.(\d+)", text, re.MULTILINE) if worked else []

    if not (drivers := query("driver_version")):
        return None
    capabilities = {int(major + minor) for major, minor in query("compute_cap")}
    return Gpus(int(drivers[0][0]), tuple(sorted(capabilities)))


def parse_architectures(text: str) -> tuple[int, ...]:
    """Read JAX_EXT_ARCHS, in the spellings of CMake (86), nvcc (sm_86) and PyTorch (8.6+PTX)."""
    if text.strip().lower() == "all":
        return _EVERY_GPU
    found = set()
    for word in re.findall(r"[^\s,;]+", text):
        match = re.fullmatch(
            r"(?:sm_?|compute_)?(\d{1,2})\.?(\d)[af]?(?:\+ptx|-real|-virtual)?", word.lower()
        )
        if not match:
            raise BuildError(
                f"JAX_EXT_ARCHS holds {word!r}, which is not a compute capability. "
                "Write one such as 86 or 8.6, a list such as 80,90, or all."
            )
        if (architecture := int(match[1] + match[2])) < _OLDEST_GPU:
            raise BuildError(
                f"JAX_EXT_ARCHS holds {word!r}, but the kernels need sm_{_OLDEST_GPU} or later."
            )
        found.add(architecture)
    return tuple(sorted(found))


def _switch(env: Mapping[str, str]) -> bool | None:
    """JAX_EXT_CUDA, in any of CMake's spellings of a boolean; None if it is not set."""
    value = env.get("JAX_EXT_CUDA", "").strip().upper()
    if value in ("ON", "1", "TRUE", "YES", "Y"):
        return True
    if value in ("OFF", "0", "FALSE", "NO", "N"):
        return False
    if value:
        raise BuildError(f"JAX_EXT_CUDA is {env['JAX_EXT_CUDA']!r}, but must be ON, OFF or unset.")
    return None


def _supported(gpus: Gpus | None) -> list[int]:
    return [found for found in gpus.capabilities if found >= _OLDEST_GPU] if gpus else []


def _missing_host_tool(env: Mapping[str, str]) -> NoKernels | None:
    if not (env.get("CXX") or shutil.which("c++") or shutil.which("g++")):
        return NoKernels("There was no C++ compiler. Install one, such as the package g++.")
    if not _PYTHON_HEADER.exists():
        package = f"python{sysconfig.get_python_version()}-dev"
        return NoKernels(f"Python's headers were missing. Install them: the package is {package}.")
    return None


def _trial_error(nvcc: str, env: Mapping[str, str]) -> str | None:
    """The first error in compiling a trivial file, such as a host compiler that nvcc refuses."""
    host = ["-ccbin", env["CUDAHOSTCXX"]] if env.get("CUDAHOSTCXX") else []
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "trial.cu")
        source.write_text("#include <cub/version.cuh>\n#include <functional>\n")
        flags = [*host, *shlex.split(env.get("CUDAFLAGS", "")), "-std=c++17"]
        worked, text = _run(nvcc, *flags, "-c", str(source), "-o", f"{source}.o")
    if worked:
        return None
    lines = text.replace(folder + os.sep, "").splitlines() or ["no message"]
    return next((line for line in lines if "error" in line), lines[0]).strip()


def _try_nvcc(
    nvcc: str, env: Mapping[str, str], gpus: Gpus | None, libraries: str | None = None
) -> Kernels | NoKernels:
    worked, text = _run(nvcc, "--version")
    if not (worked and (match := re.search(r"V((\d+)\.\d+\.\d+)", text))):
        return NoKernels(f"{nvcc} did not run as nvcc. Set CUDACXX to the path of one that does.")
    version, major = match[1], int(match[2])
    # CUDACXX is taken at its word: the build may be for another machine, or the container may have
    # NVIDIA's forward-compatibility libraries.
    if not env.get("CUDACXX"):
        if major < _OLDEST_CUDA:
            return NoKernels(
                f"{nvcc} is CUDA {version}, which is too old. "
                f"Put the nvcc of CUDA {_OLDEST_CUDA} or later on the PATH."
            )
        if major >= 13 and gpus and gpus.driver < CUDA_13_DRIVER:
            return _old_driver(gpus, f"{nvcc} is CUDA {version}")
    if error := _trial_error(nvcc, env):
        first = "Check CUDAFLAGS, or set" if env.get("CUDAFLAGS") else "Set"
        return NoKernels(
            f"{nvcc} could not compile a trivial file ({error}). "
            f"{first} CXX and CUDAHOSTCXX to a C++ compiler that CUDA {version} accepts."
        )

    known = {int(n) for n in re.findall(r"compute_(\d+)", _run(nvcc, "--list-gpu-arch")[1])}
    architectures = parse_architectures(env.get("JAX_EXT_ARCHS", ""))
    if unknown := [str(asked) for asked in architectures if asked not in known]:
        raise BuildError(
            f"JAX_EXT_ARCHS asks for {', '.join(unknown)}, which {nvcc} (CUDA {version}) cannot "
            f"compile. It knows {', '.join(str(n) for n in sorted(known) if n >= _OLDEST_GPU)}."
        )
    # A GPU that is newer than nvcc, or not known at all, runs the PTX of an earlier one.
    nearest = {max(n for n in known if n <= found) for found in _supported(gpus) or [_OLDEST_GPU]}
    return Kernels(nvcc, version, architectures or tuple(sorted(nearest)), libraries)


def _old_driver(gpus: Gpus, compiler: str) -> NoKernels:
    return NoKernels(
        f"The NVIDIA driver was {gpus.driver}, and {compiler}, which needs driver "
        f"{CUDA_13_DRIVER}. Upgrade the driver, or install a CUDA 12 toolkit and put its nvcc on "
        "the PATH."
    )


def _installed_nvcc(env: Mapping[str, str]) -> str | None:
    toolkit = env.get("CUDA_PATH") and shutil.which("nvcc", path=Path(env["CUDA_PATH"], "bin"))
    return env.get("CUDACXX") or shutil.which("nvcc") or toolkit or None


def _choose(env: Mapping[str, str]) -> Kernels | NeedsWheels | NoKernels:
    if _switch(env) is False:
        return NoKernels("JAX_EXT_CUDA was OFF.")
    if sys.platform != "linux":
        return NoKernels("The kernels need Linux. On Windows, use WSL 2.")
    parse_architectures(env.get("JAX_EXT_ARCHS", ""))  # refuse a mistake before any download

    gpus, nvcc = find_gpus(), _installed_nvcc(env)
    worth_a_download = _switch(env) or _supported(gpus)
    if not (nvcc or worth_a_download):
        if gpus and gpus.capabilities:
            return NoKernels(
                f"The GPU was sm_{gpus.capabilities[-1]}, and the kernels need sm_{_OLDEST_GPU} "
                "or later."
            )
        return NoKernels("nvidia-smi showed no GPU, and there was no nvcc on the PATH.")
    if missing := _missing_host_tool(env):
        return missing

    wheels_can_run = not gpus or gpus.driver >= CUDA_13_DRIVER
    if nvcc:
        choice = _try_nvcc(nvcc, env, gpus)
        wheels_instead = worth_a_download and wheels_can_run and not env.get("CUDACXX")
        if isinstance(choice, Kernels) or not wheels_instead:
            return choice
    if gpus and not wheels_can_run:
        return _old_driver(gpus, "the only nvcc that can be downloaded is CUDA 13")
    return NeedsWheels()


def _from_wheels(env: Mapping[str, str]) -> Kernels | NoKernels:
    try:
        wheel = importlib.metadata.distribution("nvidia-cuda-nvcc")
        importlib.metadata.distribution(
            "nvidia-cuda-cccl"
        )  # JAX brings nvcc, but may not bring CUB
    except importlib.metadata.PackageNotFoundError:
        return NoKernels(
            "There was no usable nvcc on the PATH, and a build without isolation cannot download "
            "one. Leave out --no-build-isolation."
        )
    root = Path(str(wheel.locate_file("nvidia/cu13")))
    return _try_nvcc(str(root / "bin/nvcc"), env, find_gpus(), libraries=str(root / "lib"))


def _insist(choice: object, env: Mapping[str, str]) -> None:
    if isinstance(choice, NoKernels) and _switch(env):
        raise BuildError(f"JAX_EXT_CUDA is ON, but the kernels cannot be built. {choice.reason}")


def before_downloads(env: Mapping[str, str]) -> Kernels | NeedsWheels | NoKernels:
    """The decision that says which requirements the build has."""
    choice = _choose(env)
    _insist(choice, env)
    return choice


def after_downloads(env: Mapping[str, str]) -> Kernels | NoKernels:
    """The final decision, once those requirements are installed."""
    choice = _choose(env)
    final = _from_wheels(env) if isinstance(choice, NeedsWheels) else choice
    _insist(final, env)
    return final
