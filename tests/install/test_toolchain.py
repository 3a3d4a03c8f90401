"""Which machines get kernels, from which nvcc, and what the others are told."""

import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from build_backend import toolchain
from build_backend.toolchain import BuildError, Kernels, NeedsWheels, NoKernels

ON = {"JAX_EXT_CUDA": "ON"}


def assert_refused(reason):
    """The install goes on without kernels and gives this reason, unless they were demanded."""
    choice = toolchain.before_downloads({})
    assert isinstance(choice, NoKernels) and reason in choice.reason
    with pytest.raises(BuildError, match="JAX_EXT_CUDA is ON") as error:
        toolchain.before_downloads(ON)
    assert reason in str(error.value)


def test_a_laptop_downloads_nvcc_only_on_demand(machine):
    assert "no GPU" in toolchain.before_downloads({}).reason
    assert toolchain.before_downloads(ON) == NeedsWheels()


def test_a_driver_that_does_not_answer_is_no_gpu(machine):
    machine.program(machine.bin / "nvidia-smi", "echo 'Driver/library version mismatch'; exit 18")
    assert toolchain.find_gpus() is None


def test_a_gpu_with_no_toolkit_gets_the_wheels(machine):
    machine.gpus(580, "9.0", "8.6", "8.6")
    assert toolchain.before_downloads({}) == NeedsWheels()
    nvcc = machine.nvidia_wheels()
    libraries = str(machine.folder / "nvidia/cu13/lib")
    assert toolchain.after_downloads({}) == Kernels(nvcc, "13.0.88", (86, 90), libraries)


def test_a_build_without_isolation_says_that_it_has_no_wheels(machine, monkeypatch):
    machine.gpus(580, "8.6")
    monkeypatch.setattr(sys, "path", [])
    assert "--no-build-isolation" in toolchain.after_downloads({}).reason
    with pytest.raises(BuildError, match="--no-build-isolation"):
        toolchain.after_downloads(ON)


def test_an_installed_nvcc_is_used_even_with_no_gpu(machine):
    nvcc = machine.nvcc()
    assert toolchain.before_downloads({}) == Kernels(nvcc, "13.0.88", (80,))
    assert "OFF" in toolchain.before_downloads({"JAX_EXT_CUDA": "off"}).reason


def test_an_old_driver_gets_cuda_12_or_nothing(machine):
    machine.gpus(550, "8.9")
    assert_refused("driver was 550")
    machine.nvcc("13.0.88")
    assert_refused("is CUDA 13.0.88, which needs driver 580")
    nvcc = machine.nvcc("12.4.131")
    assert toolchain.before_downloads({}) == Kernels(nvcc, "12.4.131", (89,))


def test_cudacxx_is_taken_at_its_word(machine):
    machine.gpus(550, "9.0")
    machine.nvcc("12.4.131")
    nvcc = machine.nvcc(path=machine.folder / "other toolkit/nvcc")
    assert toolchain.before_downloads({"CUDACXX": nvcc}) == Kernels(nvcc, "13.0.88", (90,))
    machine.gpus(580, "9.0")
    assert "/absent did not run" in toolchain.before_downloads({"CUDACXX": "/absent"}).reason


@pytest.mark.parametrize(
    ("nvcc", "reason"),
    [
        (dict(version="11.5.119"), "too old"),
        (dict(version="12.0.140", error="error: unsupported GNU version"), "unsupported GNU"),
    ],
)
def test_an_unusable_nvcc_gives_way_to_the_wheels_if_they_can_run(machine, nvcc, reason):
    machine.nvcc(**nvcc)
    machine.gpus(580, "8.6")
    assert toolchain.before_downloads({}) == NeedsWheels()
    machine.gpus(550, "8.6")
    assert_refused(reason)


@pytest.mark.parametrize(("file", "reason"), [("bin/c++", "g++"), ("Python.h", "headers")])
def test_a_missing_host_tool_is_named_before_any_download(machine, file, reason):
    machine.gpus(580, "8.6")
    (machine.folder / file).unlink()
    assert_refused(reason)


def test_other_systems_get_no_kernels(machine, monkeypatch):
    machine.nvcc()
    monkeypatch.setattr(sys, "platform", "darwin")
    assert_refused("need Linux")


def test_a_gpu_that_is_too_old_downloads_nothing(machine):
    machine.gpus(580, "7.5")
    assert "sm_75" in toolchain.before_downloads({}).reason


def test_a_gpu_newer_than_nvcc_gets_the_newest_ptx(machine):
    machine.gpus(570, "12.0", "7.5")
    machine.nvcc("12.4.131", newest=90)
    assert toolchain.before_downloads({}).architectures == (90,)
    with pytest.raises(BuildError, match=r"asks for 100, 120.*knows 80, 86, 89, 90"):
        toolchain.before_downloads({"JAX_EXT_ARCHS": "all"})


@given(
    st.lists(st.integers(80, 129), min_size=1, max_size=4),
    st.sampled_from(["{}{}", "{}.{}", "sm_{}{}", "sm_{}{}a", "{}.{}+PTX", "{}{}-real"]),
    st.sampled_from([";", ",", " ", ", "]),
)
def test_every_spelling_of_architectures(numbers, spelling, separator):
    text = separator.join(spelling.format(*divmod(number, 10)) for number in numbers)
    assert toolchain.parse_architectures(text) == tuple(sorted(set(numbers)))


def test_named_architectures_outrank_the_gpu(machine):
    machine.gpus(580, "9.0")
    machine.nvcc()
    assert toolchain.before_downloads({"JAX_EXT_ARCHS": "8.6"}).architectures == (86,)


@pytest.mark.parametrize(
    ("name", "value"),
    [("JAX_EXT_ARCHS", word) for word in ("8", "8.6.1", "hopper", "7.5")]
    + [("JAX_EXT_CUDA", "maybe")],
)
def test_a_wrong_setting_is_named(machine, name, value):
    with pytest.raises(BuildError, match=f"{name} .*'{value}'"):
        toolchain.before_downloads({name: value})
