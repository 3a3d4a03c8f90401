"""Preparing a checkout for `scripts/run`: its requirements, and a compiled module that is current.

The Python sources run from the checkout, so a change to them needs no new install.
"""

import argparse
import hashlib
import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path

from build_backend import toolchain

_ROOT = Path(__file__).resolve().parents[1]
_PYPROJECT = tomllib.loads((_ROOT / "pyproject.toml").read_text("utf-8"))


def _version(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None


def _missing(requirements: Iterable[str]) -> list[str]:
    """Those of the requirements that this Python lacks, following the project's own extras."""
    if not importlib.util.find_spec("packaging"):  # scikit-image and pytest both bring it
        return list(requirements)
    from packaging.requirements import Requirement

    missing = []
    for requirement in map(Requirement, requirements):
        if requirement.marker and not requirement.marker.evaluate():
            continue
        if requirement.name == _PYPROJECT["project"]["name"]:
            for extra in sorted(requirement.extras):
                missing += _missing(_PYPROJECT["project"]["optional-dependencies"][extra])
        elif not (version := _version(requirement.name)) or not requirement.specifier.contains(
            version, prereleases=True
        ):
            missing.append(str(requirement))
    return missing


def missing_to_run(extra: str, gpus: toolchain.Gpus | None) -> list[str]:
    """What this Python lacks to run the checkout with an extra, on the GPU if there is one."""
    missing = _missing([*_PYPROJECT["project"]["dependencies"], f"jax-ext[{extra}]", "pip"])
    if gpus and not (_version("jax-cuda12-plugin") or _version(f"jax-{_plugin(gpus)}-plugin")):
        missing.append(f"jax[{_plugin(gpus)}]")
    return missing


def _plugin(gpus: toolchain.Gpus) -> str:
    # CUDA 13 also dropped the GPUs before sm_75.
    recent = gpus.driver >= toolchain.CUDA_13_DRIVER and min(gpus.capabilities, default=75) >= 75
    return "cuda13" if recent else "cuda12"


def _fingerprint(*facts: object) -> str:
    """A digest of the facts, and of every file that goes into the compiled module."""
    digest = hashlib.sha256(repr(facts).encode())
    for pattern in ("pyproject.toml", "CMakeLists.txt", "build_backend/*.py", "cuda/**/*.*"):
        for path in sorted(_ROOT.glob(pattern)):
            digest.update(bytes(path.relative_to(_ROOT)) + path.read_bytes())
    return digest.hexdigest()


def _call(*command: str, env: Mapping[str, str]) -> None:
    if subprocess.run(command, env=env, stdout=sys.stderr).returncode:  # stdout is for the result
        sys.exit("error: the install failed. BUILD_NOTES.md lists causes and remedies.")


def _virtual_environment() -> Path:
    """`.venv`, or a folder beside it if that belongs to another version of Python."""
    home, version = _ROOT / ".venv", sysconfig.get_python_version()
    if home.exists() and not (home / f"lib/python{version}").exists():
        home = _ROOT / f".venv-{version}"
    if not (home / "bin/pip").exists():
        _call(sys.executable, "-m", "venv", str(home), env=os.environ)
    return home


def prepare(extra: str) -> tuple[Path, list[Path]]:
    """Install what is out of date. Returns the interpreter to run, and folders for its path."""
    gpus, choice = toolchain.find_gpus(), toolchain.before_downloads(os.environ)
    facts = [gpus, choice, os.getenv("JAX_EXT_CUDA"), os.getenv("JAX_EXT_ARCHS"), sys.version]
    facts.append(os.getenv("CUDAFLAGS"))

    if missing := missing_to_run(extra, gpus):
        home = _virtual_environment()
        python, path = home / "bin/python", [_ROOT]
        arguments = [f"{_ROOT}[{extra},{_plugin(gpus)}]" if gpus else f"{_ROOT}[{extra}]"]
        news = f"Installing into {home}, because {sys.executable} lacks {', '.join(missing)}."
    else:
        home = _ROOT / "build/site"
        python, path = Path(sys.executable), [_ROOT, home]
        arguments = ["--no-deps", "--target", str(home), str(_ROOT)]
        news = f"Installing into {home}."
        facts.append(_version("jaxlib"))
        tools = _PYPROJECT["build-system"]["requires"]
        if isinstance(choice, toolchain.Kernels):
            tools = tools + _PYPROJECT["tool"]["jax-ext"]["build"]["bindings"]
            tools += ["cmake"] * (not shutil.which("cmake"))
        if not isinstance(choice, toolchain.NeedsWheels) and not _missing(tools):
            arguments += ["--no-build-isolation", "--no-index"]  # so that no network is needed

    stamp, state = home / "installed", _fingerprint(*facts)
    if stamp.exists() and stamp.read_text() in (f"{extra} {state}", f"test {state}"):
        return python, path

    env = dict(os.environ)
    # With no GPU, only the tests have a use for the kernels: they check what lowers to them.
    if not (gpus or extra == "test" or env.get("JAX_EXT_CUDA")):
        env["JAX_EXT_CUDA"] = "OFF"
    elif not isinstance(choice, toolchain.NoKernels):
        news += " Compiling the kernels takes minutes."
    print(news, file=sys.stderr)
    stamp.unlink(missing_ok=True)
    if not missing and home.exists():
        shutil.rmtree(home)  # pip would leave an earlier module there, to hide the new one
    pip = [str(python), "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    _call(*pip, *arguments, env=env)
    stamp.write_text(f"{extra} {state}")
    return python, path


def _main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("extra", choices=_PYPROJECT["project"]["optional-dependencies"])
    parser.add_argument("--check", action="store_true", help="only fail if a package is missing")
    args = parser.parse_args()
    if args.check:
        sys.exit(bool(missing_to_run(args.extra, toolchain.find_gpus())))
    try:
        python, path = prepare(args.extra)
    except toolchain.BuildError as error:
        sys.exit(f"error: {error}")
    print(python, os.pathsep.join(map(str, path)), sep="\n")


if __name__ == "__main__":
    _main()
