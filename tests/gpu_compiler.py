"""XLA's real GPU compiler, for two H100s, on a machine that needs no GPU.

It comes with JAX's CUDA plugin. If that is not installed, JAX_EXT_GPU_COMPILER names a folder that
holds it, as `pip install --no-deps --target` makes one from jax-cuda13-pjrt and jax-cuda13-plugin.
JAX looks for plugins only once, so the compiler runs in a process of its own: see `run`.
"""

import functools
import importlib
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import pytest
from jax.experimental import topologies
from jax.sharding import AxisType, Mesh, NamedSharding

import jax_ext

H100 = """
gpu_device_info {
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 registers_per_core_limit: 65536 registers_per_block_limit: 65536
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  memory_bandwidth: 3352320000000 l2_cache_size: 52428800 device_memory_size: 84978434048
  cuda_compute_capability { major: 9 minor: 0 }
}
platform_name: "CUDA"
dnn_version_info { major: 9 minor: 10 }
device_description_str: "NVIDIA H100 80GB HBM3"
"""


def _plugin_is_installed():
    return any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13))


def _unavailable(reason):
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def run(job):
    """`job()`, in a process where `compiled` works. It is a top-level function that returns JSON.

    Starting that process takes seconds, so compile many programs in one job, from a fixture.
    """
    folder = os.environ.get("JAX_EXT_GPU_COMPILER")
    if not _plugin_is_installed() and not (folder and Path(folder, "jax_plugins").is_dir()):
        _unavailable(
            "needs JAX's CUDA plugin: install it, or name its folder in JAX_EXT_GPU_COMPILER"
        )
    if not jax_ext.has_kernels():
        _unavailable("needs the compiled kernels")
    settings = dict(JAX_SKIP_CUDA_CONSTRAINTS_CHECK="1", JAX_PLATFORMS="cpu")
    with tempfile.NamedTemporaryFile("r") as answer:
        done = subprocess.run(
            [sys.executable, "-m", __name__, job.__module__, job.__name__, answer.name],
            cwd=Path(__file__).parents[1],
            env=os.environ | settings,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        return json.load(answer)


@functools.cache
def _devices():
    return topologies.get_topology_desc("", "cuda", target_config=H100, topology="1x1x2").devices


def compiled(fn, args, specs, *, devices=2, axis_type=AxisType.Auto):
    """Within a job: the optimised HLO of `fn(*args)`.

    `args` hold arrays or their types, and `specs` a `PartitionSpec` for each, over the axis "x".
    """
    mesh = Mesh(_devices()[:devices], "x", axis_types=(axis_type,))

    def placed(x, spec):
        dtype = jax.dtypes.canonicalize_dtype(x.dtype)
        return jax.ShapeDtypeStruct(x.shape, dtype, sharding=NamedSharding(mesh, spec))

    return jax.jit(fn).lower(*jax.tree.map(placed, args, specs)).compile().as_text()


if __name__ == "__main__":
    module, name, answer = sys.argv[1:]
    if not _plugin_is_installed():
        sys.path.append(os.environ["JAX_EXT_GPU_COMPILER"])
    jax.devices()  # loads the plugins
    Path(answer).write_text(json.dumps(getattr(importlib.import_module(module), name)()))
