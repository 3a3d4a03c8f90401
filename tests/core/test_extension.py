"""Loading the compiled module, and what happens without one that suits."""

import importlib.machinery
import subprocess
import sys
import types

import jax
import numpy as np
import pytest

import jax_ext
from jax_ext import __main__ as self_check
from jax_ext._core import extension, installation, lowering
from tests.support import cuda_text


def fake_module(
    jaxlib_version="0.10.2", architectures="80", handlers=(), nvcc="13.0.88", cuda=13000
):
    module = types.ModuleType("_jax_ext_kernels")
    module.__spec__ = importlib.machinery.ModuleSpec(module.__name__, None)
    module.jaxlib_version, module.architectures = jaxlib_version, architectures
    module.handlers = dict.fromkeys(handlers)
    module.nvcc_version, module.driver_version = nvcc, lambda: cuda
    return module


def test_importing_starts_no_back_end():
    # Only a process whose back end has not started may still choose its devices.
    code = "import jax, jax_ext; jax.config.update('jax_num_cpu_devices', 3)"
    code += "; print(len(jax.devices('cpu')), 'flax' in __import__('sys').modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "3 False\n"


def test_headers_newer_than_jaxlib_are_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "_jax_ext_kernels", fake_module("0.100.0.dev1"))
    with pytest.raises(ImportError, match=r"built against jaxlib 0\.100\.0.*Upgrade jax"):
        extension._load()


def test_a_module_that_fails_to_import_says_why(monkeypatch, tmp_path):
    (tmp_path / "broken_kernels.py").write_text("raise ImportError('undefined symbol')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(extension, "_MODULE", "broken_kernels")
    with pytest.raises(ImportError, match="undefined symbol"):
        extension._load()


@pytest.mark.parametrize(
    ("gpu", "built", "runs"),
    [(86, (80, 90), True), (120, (90,), True), (80, (86,), False), (90, (80, 100), False)],
)
def test_which_gpus_a_build_serves(gpu, built, runs):
    assert extension.runs_on(gpu, built) == runs


@pytest.mark.parametrize(
    ("native", "reason"),
    [
        (None, "without CUDA kernels"),
        (fake_module(), "out of date"),
        (fake_module(architectures="90", handlers=["jax_ext_cumsum"]), "JAX_EXT_ARCHS=86"),
        (fake_module(handlers=["jax_ext_cumsum"], cuda=12040), r"only CUDA 12\.4.*needs 580"),
    ],
)
def test_a_gpu_without_kernels_warns_once_or_refuses(monkeypatch, native, reason):
    monkeypatch.setattr(extension, "native", native)
    monkeypatch.setattr(extension, "_gpu_capabilities", lambda: {86})
    lowering._warn_once.cache_clear()
    jax.clear_caches()
    with pytest.warns(RuntimeWarning, match=reason) as caught:
        texts = [cuda_text(jax_ext.rays.cumsum, np.ones(n, np.float32)) for n in (3, 4)]
    assert len(caught) == 1
    assert "custom_call" not in "".join(texts)
    with pytest.raises(RuntimeError, match=reason):
        cuda_text(lambda x: jax_ext.rays.cumsum(x, implementation="cuda"), np.ones(3, np.float32))


@pytest.mark.parametrize(
    ("gpus", "nvcc", "cuda", "reason"),
    [
        ({86}, "12.4.131", 13000, None),
        ({86}, "12.8.93", 12040, None),  # machine code needs only the major version
        ({90}, "12.8.93", 12080, None),
        ({90}, "12.8.93", 12040, "cannot compile their PTX for sm_90"),
        ({75, 86}, "13.0.88", 13000, "this one is sm_75"),
        (set(), "13.0.88", 0, None),  # lowering for a GPU elsewhere
    ],
)
def test_which_drivers_a_build_serves(monkeypatch, gpus, nvcc, cuda, reason):
    monkeypatch.setattr(extension, "native", fake_module(nvcc=nvcc, cuda=cuda))
    monkeypatch.setattr(extension, "_gpu_capabilities", lambda: gpus)
    assert reason in extension.obstacle() if reason else extension.obstacle() is None


def test_the_self_check_says_why_there_are_no_kernels(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["jax_ext"])
    monkeypatch.setattr(self_check, "_CHECKS", {})
    monkeypatch.setattr(extension, "native", None)
    monkeypatch.setattr(installation, "why_no_kernels", lambda: "There was no C++ compiler.")
    assert self_check._main() == 0
    printed = capsys.readouterr().out
    assert "There was no C++ compiler." in printed
    assert installation.rebuild_command() in printed


def test_the_self_check_passes():
    printed = subprocess.check_output([sys.executable, "-m", "jax_ext"], text=True)
    assert f"jax {jax.__version__}" in printed
    assert ("built for sm_" in printed) == jax_ext.has_kernels()
    assert printed.count(" ok ") == 9


@pytest.mark.parametrize("wrong", [1.001, np.nan])
def test_the_self_check_fails_on_a_mismatch(monkeypatch, capsys, wrong):
    monkeypatch.setattr(sys, "argv", ["jax_ext"])
    monkeypatch.setattr(self_check, "_CHECKS", {"op": lambda rng, **_: ([wrong], [1.0])})
    assert self_check._main() == 1
    assert "MISMATCH" in capsys.readouterr().out


@pytest.mark.gpu
def test_an_exported_program_runs_after_a_round_trip():
    x = np.arange(4, dtype=np.float32)
    fn = jax.jit(lambda x: jax_ext.rays.cumsum(x, implementation="cuda"))
    exported = jax.export.export(fn, disabled_checks=jax_ext.export_checks())(x)
    assert jax.export.deserialize(exported.serialize()).call(x).tolist() == [0, 1, 3, 6]
