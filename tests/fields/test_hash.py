"""`hash_encode`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jax_ext import fields, rays
from tests.fields import oracles
from tests.support import (
    TOLERANCE,
    assert_close,
    both_paths,
    cuda_text,
    every_path,
    needs_kernels,
    precision_of,
)

RESOLUTIONS = (3, 4, 61, 3000)  # with 64 rows, the first is dense with no row to spare


@functools.partial(jax.jit, static_argnames=["implementation", "deterministic"])
def with_gradients(table, positions, cotangent, **options):
    encode = functools.partial(fields.hash_encode, resolutions=RESOLUTIONS, **options)
    encoded, pull = jax.vjp(encode, table, positions)
    return encoded, *pull(cotangent)


def draw(seed, dtype=np.float32):
    rng = np.random.default_rng(seed)
    shapes = (4, 64, 2), (50, 3), (50, 8)
    table, steps, cotangent = (rng.normal(size=shape).astype(np.float32) for shape in shapes)
    return table.astype(dtype), 0.5 + np.cumsum(steps / 20, 0), cotangent  # like a ray's samples


def expected(table, positions, cotangent):
    gradient = oracles.hash_table_gradient(table.shape, positions, RESOLUTIONS, cotangent)
    return oracles.hash_encode(table, positions, RESOLUTIONS), gradient


@every_path
@given(seed=st.integers(0, 2**32 - 1))
def test_fine_levels_keep_their_digits(seed, implementation):
    args = draw(seed)
    assert_close(with_gradients(*args, implementation=implementation)[:2], expected(*args), 1e-6)


@every_path
def test_positions_on_the_faces_beyond_them_and_nan(implementation):
    table, positions, cotangent = draw(0)
    positions[:5] = [[0, 0, 0], [1, 1, 1], [-3, 0.3, 7], [np.inf, -np.inf, 1], [0.5, np.nan, 0.5]]
    wanted = expected(table, positions, cotangent)
    cotangent[4] = np.nan
    *found, slopes = with_gradients(table, positions, cotangent, implementation=implementation)
    assert_close(found, wanted)
    moving = [[1, 1, 1], [1, 1, 1], [0, 1, 0], [0, 0, 1], [0, 0, 0]]
    np.testing.assert_array_equal(np.asarray(slopes)[:5] != 0, moving)


@every_path
def test_a_half_table_sums_its_gradient_in_float32(implementation):
    table, positions = jnp.zeros((1, 8, 2), jnp.bfloat16), jnp.zeros((4096, 3))
    total = lambda table: fields.hash_encode(
        table, positions, [1], implementation=implementation
    ).sum()
    gradient = jax.jit(jax.grad(total))(table)
    assert gradient.dtype == jnp.bfloat16 and gradient[0, 0].tolist() == [4096, 4096]


@both_paths
@pytest.mark.parametrize("sorts", [False, True])
def test_deterministic_sums_keep_tiny_huge_and_infinite_terms(implementation, sorts, sorting):
    sorting(sorts)
    table, positions, cotangent = draw(1)
    scales = np.float32([1e-30, 1e30, 1, 1, 1, 1, 1, 0])
    cotangent *= scales
    positions[7:9], cotangent[7:9, 2:6] = (
        0.3,
        [[np.inf, -np.inf, np.inf, np.nan], [1, 1, -np.inf, 1]],
    )
    found = with_gradients(
        table, positions, cotangent, deterministic=True, implementation=implementation
    )[1]
    with np.errstate(invalid="ignore"):
        wanted = expected(table, positions, cotangent)[1]
    for level, feature in np.ndindex(4, 2):
        assert_close(found[level, :, feature], wanted[level, :, feature])


@pytest.mark.gpu
@pytest.mark.parametrize("sorts", [False, True])
def test_deterministic_gradients_have_the_same_bits_on_every_run(sorts, sorting):
    sorting(sorts)
    rng = np.random.default_rng(0)
    args = jax.device_put((draw(0)[0], rng.random((20_001, 3), "f"), rng.random((20_001, 8), "f")))
    runs = [with_gradients(*args, deterministic=True, implementation="cuda")[1] for _ in range(5)]
    assert len({np.asarray(gradient).tobytes() for gradient in runs}) == 1
    assert_close(runs[0], expected(*jax.device_get(args))[1])


@both_paths
def test_an_eikonal_loss_of_vmapped_normals(implementation):
    def eikonal(table, positions, implementation):
        encode = lambda p: fields.hash_encode(table, p, (2, 5), implementation=implementation)
        normals = jax.vmap(jax.grad(lambda p: jnp.tanh(encode(p)).sum()))(positions)
        return ((jnp.linalg.norm(normals, axis=1) - 1) ** 2).mean()

    rng = np.random.default_rng(0)
    table, positions = rng.normal(size=(2, 32, 2)), rng.random((6, 3))
    with precision_of("float64"):
        run = jax.jit(jax.grad(eikonal, (0, 1)), static_argnums=2)
        assert_close(
            run(table, positions, implementation),
            run(table, positions, "jnp"),
            TOLERANCE["float64"],
        )


@both_paths
def test_the_fourth_derivative_of_a_trilinear_cell_is_zero(implementation):
    table = jnp.zeros((1, 8, 1)).at[0, 7].set(1)  # x * y * z
    fn = lambda t: fields.hash_encode(table, jnp.full(3, t), [1], implementation=implementation)[0]
    for _ in range(3):
        fn = jax.jacfwd(fn)
    assert jax.jit(jax.value_and_grad(fn))(0.5) == (6, 0)


@needs_kernels
def test_vmap_over_rays_copies_neither_the_table_nor_its_gradient():
    def loss(table, positions):
        encode = lambda ray: fields.hash_encode(table, ray, (4, 9), implementation="cuda")
        return jax.vmap(encode)(positions).sum()

    text = cuda_text(
        jax.grad(loss), np.ones((2, 1009, 2), np.float32), np.ones((7, 5, 3), np.float32)
    )
    assert "<2x1009x2x" in text and "x2x1009x2x" not in text


@pytest.mark.parametrize(
    ("resolutions", "exception", "pattern"),
    [
        (4, TypeError, "resolutions is 4"),
        ([0], ValueError, "a resolution is 0"),
        ([2.5], TypeError, "a resolution is 2.5"),
        (np.array([2.0]), TypeError, "must be a static integer"),
    ],
)
def test_bad_resolutions_are_named(resolutions, exception, pattern):
    with pytest.raises(exception, match=pattern):
        fields.hash_encode(np.ones((1, 8, 2)), np.ones(3), resolutions)


@pytest.mark.gpu
def test_a_batch_of_tables_with_enough_points_to_sort():
    rng = np.random.default_rng(0)
    tables, positions = rng.random((2, 4, 4096, 2), "f"), rng.random((2, 2**17 + 1, 3), "f") ** 3
    args = (tables, positions, rng.random((2, 2**17 + 1, 8), "f"))
    found = jax.vmap(functools.partial(with_gradients, implementation="cuda"))(*args)
    for k in range(2):
        assert_close([x[k] for x in found[:2]], expected(*(x[k] for x in args)))


def test_rays_has_the_same_function():
    assert rays.hash_encode is fields.hash_encode
