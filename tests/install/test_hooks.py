"""What the backend asks an installer for, and the wheels that it makes."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from build_backend import hooks

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def _in_the_checkout(monkeypatch):
    monkeypatch.chdir(ROOT)


def test_requirements_follow_the_machine(machine):
    def asked():
        needs = " ".join(hooks.get_requires_for_build_wheel())
        return [name for name in ("nanobind", "jaxlib", "cuda-toolkit") if name in needs]

    assert hooks.get_requires_for_build_wheel() == []
    machine.gpus(550, "8.6")
    assert hooks.get_requires_for_build_wheel() == []
    machine.gpus(580, "8.6")
    assert asked() == ["nanobind", "jaxlib", "cuda-toolkit"]
    machine.nvcc()
    assert asked() == ["nanobind", "jaxlib"]


def test_demanding_the_impossible_fails_before_any_download(machine):
    machine.gpus(550, "8.6")
    with pytest.raises(SystemExit, match=r"error: JAX_EXT_CUDA is ON.*driver was 550"):
        hooks.get_requires_for_build_wheel({"cmake.define.JAX_EXT_CUDA": "ON"})


def test_cmake_is_given_the_wheels_nvcc_and_libraries(machine, monkeypatch):
    machine.gpus(580, "8.6", "9.0")
    nvcc = machine.nvidia_wheels()
    monkeypatch.setattr(hooks.build, "build_wheel", lambda folder, settings: settings)
    settings = hooks.build_wheel("dist", {"build-dir": "mine"})
    assert settings["cmake.define.JAX_EXT_ARCHITECTURES"] == "86;90"
    assert settings["build-dir"] == "mine"
    assert os.environ["CUDACXX"] == nvcc
    assert os.environ["LIBRARY_PATH"] == str(machine.folder / "nvidia/cu13/lib")


def test_a_wheel_without_kernels_is_pure_and_says_why(machine):
    machine.gpus(550, "8.6")
    build = "import sys; from build_backend import hooks; hooks.build_wheel(sys.argv[1])"
    subprocess.run([sys.executable, "-c", build, machine.folder], check=True)
    (wheel,) = machine.folder.glob("*.whl")
    assert wheel.name.endswith("-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        (note,) = (name for name in archive.namelist() if name.endswith("-info/no_kernels.txt"))
        assert "driver was 550" in archive.read(note).decode()
        assert {name.split("/")[0] for name in archive.namelist()} == {
            "jax_ext",
            note.split("/")[0],
        }
