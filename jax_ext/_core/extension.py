"""Loading the compiled module and registering its handlers with XLA. Starts no back end."""

import functools
import importlib
import importlib.util
import re
from types import ModuleType

import jax
import jaxlib.version

from jax_ext._core import installation

_MODULE = "_jax_ext_kernels"


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


def _load() -> ModuleType | None:
    # Only a module that is absent means "no kernels": one that fails to import must say why.
    if importlib.util.find_spec(_MODULE) is None:
        return None
    module = importlib.import_module(_MODULE)
    running = jaxlib.version.__version__
    if _release(module.jaxlib_version) > _release(running):
        raise ImportError(
            f"jax_ext's kernels were built against jaxlib {module.jaxlib_version} and cannot load "
            f"in the older jaxlib {running}. Upgrade jax, or rebuild the kernels with "
            f"{installation.rebuild_command()}."
        )
    for name, capsule in module.handlers.items():
        jax.ffi.register_ffi_target(name, capsule, platform="CUDA")
        jax.ffi.register_ffi_target_as_batch_partitionable(name)
    return module


native = _load()


def has_kernels() -> bool:
    """Whether this installation holds CUDA kernels. Without them every op runs as plain jnp."""
    return native is not None


def architectures() -> tuple[int, ...]:
    """The compute capabilities that were compiled, such as 90. The last comes with PTX."""
    return tuple(map(int, native.architectures.split(","))) if native else ()


def _has_machine_code(capability: int, built: tuple[int, ...]) -> bool:
    return any(arch <= capability < arch // 10 * 10 + 10 for arch in built)


def runs_on(capability: int, built: tuple[int, ...]) -> bool:
    """Machine code runs on later GPUs of its own generation, and PTX on any later GPU."""
    return capability >= built[-1] or _has_machine_code(capability, built)


@functools.cache
def _gpu_capabilities() -> frozenset[int]:
    try:
        devices = jax.local_devices(backend="cuda")
    except RuntimeError:  # lowering for CUDA on a machine that has no GPU
        return frozenset()
    return frozenset(int(d.compute_capability.replace(".", "")) for d in devices)


def _out_of_date(lacking: str) -> str:
    return (
        f"the compiled module has no {lacking}, so it is out of date. "
        f"Run {installation.rebuild_command()}."
    )


def _gpu_obstacle(module: ModuleType, capability: int) -> str | None:
    """Why a GPU of this capability, or its driver, cannot run the module's kernels."""
    if capability < 80:
        return f"jax_ext's kernels need a GPU of sm_80 or later, but this one is sm_{capability}."
    if not runs_on(capability, architectures()):
        return (
            f"jax_ext's kernels were built for sm_{module.architectures} but this GPU is "
            f"sm_{capability}. Run {installation.rebuild_command(capability)}."
        )
    if not hasattr(module, "driver_version"):
        return _out_of_date("driver_version")

    # Machine code needs a driver of nvcc's major version. PTX needs its minor version too.
    major, minor = divmod(module.driver_version() // 10, 100)
    compiler = _release(module.nvcc_version)[:2]
    mismatch = (
        f"jax_ext's kernels were built with CUDA {module.nvcc_version}, but the NVIDIA driver "
        f"supports only CUDA {major}.{minor}"
    )
    if major < compiler[0]:
        return (
            f"{mismatch}. Upgrade the driver (CUDA 13 needs 580), or put the nvcc of CUDA {major} "
            f"on the PATH and run {installation.rebuild_command()}."
        )
    if (major, minor) < compiler and not _has_machine_code(capability, architectures()):
        return (
            f"{mismatch}, so it cannot compile their PTX for sm_{capability}. "
            f"Upgrade the driver, or run {installation.rebuild_command(capability)}."
        )
    return None


def obstacle(target: str | None = None) -> str | None:
    """Why the kernels, or the one named, cannot run on this machine's GPUs; None if they can."""
    if native is None:
        return (
            f"jax_ext was installed without CUDA kernels. {installation.why_no_kernels()} "
            f"To build them, run {installation.rebuild_command()}."
        )
    if target is not None and target not in native.handlers:
        return _out_of_date(target)
    for capability in sorted(_gpu_capabilities()):
        if found := _gpu_obstacle(native, capability):
            return found
    return None


def default_implementation() -> str:
    """What `implementation=None` runs on JAX's default device: "cuda" or "jnp"."""
    on_gpu = jax.default_backend() == "gpu" and bool(_gpu_capabilities())
    return "cuda" if on_gpu and obstacle() is None else "jnp"


def export_checks() -> list[jax.export.DisabledSafetyCheck]:
    """The `disabled_checks` with which `jax.export.export` accepts this library's custom calls.

    The program then runs wherever the same version of `jax_ext` has been imported, with kernels.
    """
    names = native.handlers if native else ()
    return [jax.export.DisabledSafetyCheck.custom_call(name) for name in names]
