"""Every op against its float64 oracle: values, gradients, empty inputs, padding and errors."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.conformance.entry import all_entries, entries, score
from tests.support import CUDA, THOROUGH_JNP, assert_close, both_paths, precision_of

PROBES = 24  # elements of each gradient to compare
STEP = 1e-6


def assert_gradients(entry, inputs, gradients, tolerance):
    """Compare with central differences of the oracle, at random elements and the largest ones."""
    exact = entry.cast(inputs, "float64")
    for name, gradient in gradients.items():
        assert gradient.dtype == inputs[name].dtype
        found = np.asarray(gradient, np.float64).ravel()
        assert np.isfinite(found).all(), name
        random = np.random.default_rng(0).permutation(found.size)[:PROBES]
        probes = np.union1d(random, np.argsort(-np.abs(found))[: PROBES // 3])

        def nudged(index, step, name=name):
            x = exact[name].copy()
            x.flat[index] += step
            return score(entry.expected(exact | {name: x}))

        slopes = [(nudged(i, STEP) - nudged(i, -STEP)) / (2 * STEP) for i in probes]
        assert_close({name: found[probes]}, [np.array(slopes)], max(2 * tolerance, 1e-6), 0.05)


def path_marks(implementation, dtype):
    if implementation == "cuda":
        return CUDA.marks
    if implementation == "jnp":
        return pytest.mark.sampled if dtype == "float32" else THOROUGH_JNP.marks
    return () if dtype == "float32" else pytest.mark.sampled


@pytest.mark.parametrize(
    ("entry", "dtype", "implementation"),
    [
        pytest.param(
            entry,
            dtype,
            path,
            id=f"{family}.{entry.name}-{dtype}-{path}",
            marks=path_marks(path, dtype),
        )
        for family, entry in all_entries()
        for dtype in entry.dtypes
        for path in (None, "jnp", "cuda")
    ],
)
def test_values_and_gradients(entry, dtype, implementation):
    inputs = entry.draw(1, dtype)
    with precision_of(dtype):
        results, gradients = jax.jit(entry.with_gradients(entry.function(implementation)))(inputs)
    floats = {y.dtype.name for y in results if jnp.issubdtype(y.dtype, jnp.floating)}
    assert floats <= {x.dtype.name for x in inputs.values()}
    assert_close(results, entry.expected(inputs), entry.tolerance(dtype))
    assert_gradients(entry, inputs, gradients, entry.tolerance(dtype))


@pytest.mark.sampled
@pytest.mark.filterwarnings("ignore:.*(did not fit|rows of coords):RuntimeWarning")
@both_paths
@entries()
def test_outside_jit_on_numpy_arrays(entry, implementation):
    inputs = entry.draw(2)
    assert_close(entry.function(implementation)(inputs), entry.expected(inputs), entry.tolerance())


@both_paths
@entries(lambda entry: entry.empty)
def test_empty_inputs(entry, implementation):
    run = jax.jit(entry.with_gradients(entry.function(implementation)))
    for empty in entry.empty:
        inputs = entry.draw()
        inputs = entry.cast(inputs | empty(inputs), "float32")
        results, gradients = run(inputs)
        assert_close(results, entry.expected(inputs), entry.tolerance())
        assert_gradients(entry, inputs, gradients, entry.tolerance())


@pytest.mark.parametrize("implementation", [None, THOROUGH_JNP, CUDA])
@entries(lambda entry: entry.padding)
def test_nan_in_padding_is_inert(entry, implementation):
    inputs = entry.draw()
    masks = entry.padding(inputs)
    masks = {name: np.broadcast_to(mask, inputs[name].shape) for name, mask in masks.items()}
    assert all(mask.any() for mask in masks.values())
    poisoned = {
        name: np.where(mask, np.float32("nan"), inputs[name]) for name, mask in masks.items()
    }
    run = jax.jit(entry.with_gradients(entry.function(implementation)))
    results, gradients = run(inputs | poisoned)
    assert_close((results, gradients), run(inputs), entry.tolerance())
    for name in masks.keys() & gradients.keys():
        assert not np.asarray(gradients[name])[masks[name]].any()


@entries(lambda entry: entry.errors)
def test_bad_arguments_are_named(entry):
    inputs = entry.draw()
    for spoil, exception, pattern in entry.errors:
        with pytest.raises(exception, match=pattern):
            jax.eval_shape(entry.function(None), inputs | spoil(inputs))


@entries(lambda entry: entry.kernels)
def test_unknown_implementation_is_refused(entry):
    with pytest.raises(ValueError, match="implementation is 'triton'"):
        jax.eval_shape(entry.function("triton"), entry.draw())


@pytest.mark.parametrize("implementation", [CUDA])
@entries(lambda entry: entry.kernels)
def test_host_threads_do_not_disturb_each_other(entry, implementation):
    run = jax.jit(entry.with_gradients(entry.function(implementation)))
    examples = [entry.draw(seed) for seed in range(4)]
    alone = [jax.device_get(run(inputs)) for inputs in examples]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda inputs: jax.device_get(run(inputs)), examples * 8))
    assert_close(together, alone * 8, entry.tolerance())
