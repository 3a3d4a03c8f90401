"""A pretend machine, whose PATH holds only the programs that a test gives it."""

import os
import sys
from unittest import mock

import pytest

from build_backend import toolchain


class Machine:
    def __init__(self, folder):
        self.folder, self.bin = folder, folder / "bin"

    def program(self, path, script):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)
        return str(path)

    def gpus(self, driver, *capabilities):
        self.program(
            self.bin / "nvidia-smi",
            f"for gpu in {' '.join(capabilities)}; do "
            f"case $1 in *driver_version) echo {driver}.65.06;; *) echo $gpu;; esac; done",
        )

    def nvcc(self, version="13.0.88", newest=120, error=None, path=None):
        known = " ".join(str(n) for n in (75, 80, 86, 89, 90, 100, 120) if n <= newest)
        return self.program(
            path or self.bin / "nvcc",
            f"case $1 in --version) echo 'Cuda compilation tools, V{version}';; "
            f"--list-gpu-arch) printf 'compute_%s\\n' {known};; "
            f"*) echo 'In file'; echo '{error}'; exit {int(bool(error))};; esac",
        )

    def nvidia_wheels(self):
        for name in ("nvcc", "cccl"):
            info = self.folder / f"nvidia_cuda_{name}-13.0.88.dist-info"
            info.mkdir()
            (info / "METADATA").write_text(f"Name: nvidia-cuda-{name}\nVersion: 13.0.88\n")
        return self.nvcc(path=self.folder / "nvidia/cu13/bin/nvcc")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Linux with a C++ compiler and Python's headers, but with no GPU and no nvcc."""
    if os.name != "posix":
        pytest.skip("the pretend programs are shell scripts")
    machine = Machine(tmp_path)
    machine.program(machine.bin / "c++", "")
    (tmp_path / "Python.h").touch()
    settings = ("JAX_EXT_", "CUDA", "CXX", "LIBRARY_PATH", "SKBUILD_")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(settings)}
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(toolchain, "_PYTHON_HEADER", tmp_path / "Python.h")
    monkeypatch.syspath_prepend(tmp_path)
    with mock.patch.dict(os.environ, kept | {"PATH": str(machine.bin)}, clear=True):
        yield machine
