"""What `scripts/run` installs, and when."""

import subprocess
import types

import pytest

from build_backend import checkout, toolchain


@pytest.fixture
def installed(monkeypatch):
    """The versions of the packages in the current Python. Any that is not named is recent."""
    versions = {"jax": "0.11.2"}
    monkeypatch.setattr(checkout, "_version", lambda name: versions.get(name, "99"))
    return versions


@pytest.fixture
def installs(machine, installed, monkeypatch):
    """The calls of pip, as its arguments and JAX_EXT_CUDA, in a checkout of one file."""
    calls = []

    def pip(command, env, stdout):
        calls.append((command, env.get("JAX_EXT_CUDA")))
        (machine.folder / "build/site").mkdir(parents=True, exist_ok=True)
        return subprocess.CompletedProcess(command, 0)

    (machine.folder / "cuda").mkdir()
    machine.program(machine.folder / "bin/cmake", "")
    monkeypatch.setattr(checkout, "_ROOT", machine.folder)
    monkeypatch.setattr(checkout, "subprocess", types.SimpleNamespace(run=pip))
    monkeypatch.setattr(checkout, "_virtual_environment", lambda: machine.folder)
    return calls


def test_requirements_come_from_the_nested_extras(installed):
    installed.update(jax="0.9.0", trimesh=None, pytest=None)
    assert checkout.missing_to_run("examples", None) == ["jax>=0.10.2", "trimesh"]
    assert checkout.missing_to_run("test", None) == ["jax>=0.10.2", "trimesh", "pytest"]


@pytest.mark.parametrize(
    ("driver", "gpu", "plugin"), [(580, 86, "cuda13"), (550, 86, "cuda12"), (580, 70, "cuda12")]
)
def test_a_gpu_needs_a_plugin_that_its_driver_can_run(installed, driver, gpu, plugin):
    installed.update({"jax-cuda12-plugin": None, f"jax-{plugin}-plugin": None})
    assert checkout.missing_to_run("test", toolchain.Gpus(driver, (gpu,))) == [f"jax[{plugin}]"]


def test_the_network_is_used_only_for_what_is_missing(machine, installed, installs):
    machine.gpus(580, "9.0")
    checkout.prepare("examples")  # nvcc has to be downloaded
    machine.nvcc()
    checkout.prepare("examples")
    installed["flax"] = None
    checkout.prepare("examples")
    assert ["--no-index" in command for command, _ in installs] == [False, True, False]
    assert installs[-1][0][-1] == f"{machine.folder}[examples,cuda13]"


def test_kernels_are_rebuilt_only_when_they_change(machine, installs):
    machine.nvcc()
    for extra in ("examples", "examples", "test", "test", "examples"):
        checkout.prepare(extra)
    assert [switch for _, switch in installs] == ["OFF", None]  # with no GPU, only for the tests

    stale = machine.folder / "build/site/_jax_ext_kernels.cpython-312.so"
    stale.touch()
    (machine.folder / "cuda/new.cu").touch()
    checkout.prepare("test")
    assert len(installs) == 3 and not stale.exists()
