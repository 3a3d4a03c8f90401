"""What the tests of every family share."""

import collections
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ext
from benchmarks.data import DATA

# Parametrizes `implementation`. Without a GPU, None is the fallback behind the primitives, with its
# own backward pass, and "jnp" is the bare reference under autodiff.
CUDA = pytest.param("cuda", marks=pytest.mark.gpu)
THOROUGH_JNP = pytest.param("jnp", marks=pytest.mark.thorough)
every_path = pytest.mark.parametrize("implementation", [None, "jnp", CUDA])
both_paths = pytest.mark.parametrize("implementation", [None, CUDA])
needs_kernels = pytest.mark.skipif(not jax_ext.has_kernels(), reason="built without nvcc")

CASES = 10  # in one random test
FLOATS = ("float16", "bfloat16", "float32", "float64")
TOLERANCE = {"float16": 2e-3, "bfloat16": 1.6e-2, "float32": 1e-5, "float64": 1e-11}


def data_path(name):
    """A file or folder of the real data; skips the test where it is absent."""
    if not (DATA / name).exists():
        pytest.skip(f"no {name} in the data folder; set JAX_EXT_DATA")
    return DATA / name


def precision_of(dtype):
    """A context in which arrays of `dtype` can exist."""
    return jax.enable_x64(jnp.dtype(dtype).itemsize == 8)


def assert_close(actual, expected, tolerance=TOLERANCE["float32"], floor=0.0):
    """Compare pytrees. Integers, NaN and inf match exactly; the rest by relative error in norm.

    In a large array the norm would overlook one unwritten row, so each element must also be within
    `sqrt(tolerance) / 2` of the largest: 0.16% by default, and 6% in bfloat16. That is far above
    the rounding of any one element, even where atomics sum terms that cancel.

    `floor` is the least size to measure against, for results that cancel to nothing.
    """
    paths, _ = jax.tree.flatten_with_path(actual)
    wanted = [expected] if isinstance(actual, jax.Array | np.ndarray) else jax.tree.leaves(expected)
    assert len(paths) == len(wanted), f"{len(paths)} results, but the oracle has {len(wanted)}"
    for (path, got), want in zip(paths, wanted, strict=True):
        where, got, want = jax.tree_util.keystr(path), np.asarray(got), np.asarray(want)
        assert got.shape == want.shape, f"{where}: shape {got.shape}, not {want.shape}"
        if not jnp.issubdtype(got.dtype, jnp.floating):
            np.testing.assert_array_equal(got, want, err_msg=where)
            continue
        got, want = got.astype(np.float64), want.astype(np.float64)
        finite = np.isfinite(want)
        np.testing.assert_array_equal(got[~finite], want[~finite], err_msg=where)
        error, norm = np.linalg.norm(got[finite] - want[finite]), np.linalg.norm(want[finite])
        assert error <= tolerance * max(norm, floor), f"{where}: error {error:.3g}, norm {norm:.3g}"
        bound = tolerance**0.5 / 2 * np.abs(want[finite]).max(initial=floor)
        np.testing.assert_allclose(got, want, rtol=0, atol=bound, err_msg=where)


def assert_paths_agree(fn, draw, tolerance=TOLERANCE["float32"], floor=0.0):
    """`CASES` random cases: `fn(*draw(), implementation=...)` by the kernels and by the reference.

    Every draw has the same shapes, so that each path compiles once.
    """
    kernels, reference = (jax.jit(functools.partial(fn, implementation=i)) for i in ("cuda", "jnp"))
    for _ in range(CASES):
        args = draw()
        assert_close(kernels(*args), reference(*args), tolerance, floor)


def cuda_text(fn, *args):
    """The StableHLO of `fn` lowered for CUDA, which needs no GPU."""
    return jax.jit(fn).trace(*args).lower(lowering_platforms=("cuda",)).as_text()


def custom_calls(text):
    return collections.Counter(re.findall(r"custom_call @jax_ext_(\w+)", text))


def start(seed):
    """The generator and the dtype of a random test."""
    return np.random.default_rng(seed), FLOATS[(seed + 2) % len(FLOATS)]


def cast(dtype, *arrays):
    return [x.astype(jnp.dtype(dtype)) for x in arrays]
