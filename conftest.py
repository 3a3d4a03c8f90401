"""Set-up for the tests and the doctests."""

import contextlib
import gc
import importlib.metadata
import os
import zlib

# Before JAX starts: tests share the GPU between workers, shard over several host devices, and
# spend their time compiling tiny programs rather than running them.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
os.environ["XLA_FLAGS"] = (
    "--xla_cpu_parallel_codegen_split_count=1 --xla_gpu_autotune_level=0 "
    + os.getenv("XLA_FLAGS", "")
)
if importlib.metadata.version("jaxlib").startswith("0.10."):  # later ones lack this flag
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"

import hypothesis
import jax
import pytest

from jax_ext._core import extension
from tests.conformance.offsets import at_offsets

SAMPLED_ONE_IN = 5

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=8,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--large", action="store_true", help="also test buffers of several GiB")
    parser.addoption(
        "--thorough", action="store_true", help="skip no check that this machine can run"
    )
    parser.addoption("--offsets", action="store_true", help="misalign every kernel's buffers")
    parser.addoption("--seeds", type=int, default=2, help="runs of each test that takes `seed`")


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(metafunc.config.getoption("--seeds")))


def pytest_configure():
    gc.set_threshold(200_000)  # tracing makes many short-lived objects
    jax.config.update("jax_include_full_tracebacks_in_locations", False)
    if jax.default_backend() == "cpu":
        jax.config.update("jax_disable_most_optimizations", True)


def pytest_runtest_setup(item):
    for name in ("large", "thorough"):
        if item.get_closest_marker(name) and not item.config.getoption(name):
            pytest.skip(f"needs --{name}")
    sampled = item.get_closest_marker("sampled") and not item.get_closest_marker("gpu")
    left_out = sampled and zlib.crc32(item.name.encode()) % SAMPLED_ONE_IN
    if left_out and not item.config.getoption("thorough"):
        pytest.skip("needs --thorough")
    if item.get_closest_marker("gpu") and extension.default_implementation() != "cuda":
        if jax.default_backend() == "gpu":
            pytest.fail(f"there is a GPU, but {extension.obstacle()}")
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session", autouse=True)
def _misaligned_buffers(pytestconfig):
    with at_offsets() if pytestconfig.getoption("offsets") else contextlib.nullcontext():
        yield


@pytest.fixture(scope="module", autouse=True)
def _forget_compiled_programs():
    """Thousands of live executables would run the process out of memory maps."""
    yield
    jax.clear_caches()
