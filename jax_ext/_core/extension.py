"""Loading the compiled module and registering its handlers with XLA. Starts no back end."""

import functools
import importlib
import importlib.util
import re
from types import ModuleType

import jax
import jaxlib.version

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
            f"in the older jaxlib {running}. Upgrade jax, or reinstall jax_ext."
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


def runs_on(capability: int, built: tuple[int, ...]) -> bool:
    """Machine code runs on later GPUs of its own generation, and PTX on any later GPU."""
    return capability >= built[-1] or any(a <= capability < a // 10 * 10 + 10 for a in built)


@functools.cache
def _gpu_capabilities() -> frozenset[int]:
    try:
        devices = jax.local_devices(backend="cuda")
    except RuntimeError:  # lowering for CUDA on a machine that has no GPU
        return frozenset()
    return frozenset(int(d.compute_capability.replace(".", "")) for d in devices)


def obstacle(target: str | None = None) -> str | None:
    """Why the kernels, or the one named, cannot run on this machine's GPUs; None if they can."""
    if native is None:
        return "jax_ext was installed without CUDA kernels; reinstall it with nvcc on the PATH"
    if target is not None and target not in native.handlers:
        return f"the compiled module has no {target}, so it is out of date; reinstall jax_ext"
    for capability in _gpu_capabilities():
        if not runs_on(capability, architectures()):
            return (
                f"jax_ext's kernels were built for sm_{native.architectures} but this GPU is "
                f"sm_{capability}; on sm_80 or later, reinstall with JAX_EXT_ARCHS={capability}"
            )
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
