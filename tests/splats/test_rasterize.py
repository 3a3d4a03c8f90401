"""The rasteriser against gsplat's results and a dense oracle, and on inputs that broke others."""

import functools

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

from jax_ext import splats
from tests.splats import oracles, scenes
from tests.support import assert_close, both_paths, data_path, precision_of

IDENTITY = dict(viewmat=np.eye(4), K=[[32, 0, 16], [0, 32, 16], [0, 0, 1]])


def blobs(means, scale=0.05, opacity=0.8):
    """Round white Gaussians before a camera of 32 x 32 pixels."""
    count = len(means)
    arrays = dict(means=means, quats=np.eye(4)[[0] * count], scales=np.full((count, 3), scale))
    arrays |= dict(opacities=np.full(count, opacity), colors=np.ones((count, 3)), **IDENTITY)
    return {name: np.float32(x) for name, x in arrays.items()}


@functools.partial(jax.jit, static_argnums=1)
def _with_gradients(x, options):
    def score(x):
        found = splats.rasterize(**x, **dict(options))
        return jnp.sin(found.color).sum() + found.depth.sum(), found

    return jax.grad(score, has_aux=True)(x)[::-1]


def with_gradients(x, width=32, height=32, capacity=64, **options):
    options |= dict(width=width, height=height, capacity=capacity)
    return _with_gradients(x, tuple(options.items()))


@both_paths
@pytest.mark.parametrize("mode", ["classic", "antialiased"])
def test_it_agrees_with_gsplat(mode, implementation):
    saved = dict(np.load(data_path("splat_vectors.npz")))
    names = dict(
        zip(scenes.GAUSSIANS, ["means", "quats", "scales", "opacities", "sh"], strict=True)
    )
    gaussians = {own: saved[name] for own, name in names.items()}
    options = dict(sh_degree=3, antialiased=mode == "antialiased", implementation=implementation)

    def score(gaussians, viewmats, offsets):
        one = functools.partial(splats.rasterize, width=64, height=48, capacity=2000, **options)
        mapped = jax.vmap(lambda **camera: one(**gaussians, **camera))
        found = mapped(viewmat=viewmats, K=saved["Ks"], offsets=offsets)
        images = dict(colour=found.color, alpha=found.opacity, depth=found.expected_depth)
        total = sum((saved[f"weight_{name}"] * y).sum() for name, y in images.items())
        return total, images | dict(radii=found.radii)

    run = jax.jit(jax.grad(score, (0, 1, 2), has_aux=True))
    gradients, found = run(gaussians, saved["viewmats"], np.zeros((2, 200, 2), np.float32))
    found |= {f"grad_{name}": gradients[0][own] for own, name in names.items()}
    found |= dict(grad_viewmats=gradients[1], grad_means2d=gradients[2])
    assert_close(found, {name: saved[f"{mode}_{name}"] for name in found}, 1e-4)


@both_paths
@pytest.mark.parametrize("degree", [None, 0, 2, 4])
@hypothesis.given(draw=st.integers(0, 2**16), size=st.sampled_from([0.2, 3, 30]))
def test_random_scenes_equal_the_oracle(degree, draw, size, implementation):
    shape = (2,) if degree is None else (25, 3)
    x = scenes.draw32(np.random.default_rng(draw), 70, 37, 21, shape, size)
    options = dict(width=37, height=21, sh_degree=degree, background=0.5, antialiased=degree == 2)
    found = splats.rasterize(**x, **options, capacity=420, implementation=implementation)
    assert_close(found[:5], oracles.rasterize(**x, **options), 1e-4)


def test_float64_to_second_order():
    x = scenes.draw(np.random.default_rng(0), 9, 17, 5)
    direction = np.random.default_rng(1).normal(size=(9, 3))
    moved = lambda t: x | dict(means=x["means"] + t * direction, width=17, height=5)
    exact = lambda t: (oracles.rasterize(**moved(t))[0] ** 2).sum()
    loss = lambda t: (splats.rasterize(**moved(t), capacity=18).color ** 2).sum()
    with precision_of("float64"):
        found = jax.jit(lambda t: jax.jvp(jax.value_and_grad(loss), (t,), (1.0,)))(0.0)
        with pytest.raises(ValueError, match="no float64"):
            splats.rasterize(**moved(0), capacity=18, implementation="cuda")
    behind, here, ahead = map(exact, (-1e-5, 0, 1e-5))
    slope, curvature = (ahead - behind) / 2e-5, (ahead - 2 * here + behind) / 1e-10
    np.testing.assert_allclose(np.ravel(found), [here, slope, slope, curvature], 1e-5)


@both_paths
def test_half_precision_is_drawn_in_float32(implementation):
    x = scenes.draw32(np.random.default_rng(0), 30, 32, 32)
    x |= {name: x[name].astype(jnp.bfloat16) for name in scenes.GAUSSIANS}
    found = splats.rasterize(**x, width=32, height=32, capacity=120, implementation=implementation)
    assert found.color.dtype == jnp.bfloat16
    assert_close(found[:5], oracles.rasterize(**x, width=32, height=32), 4e-3)


@both_paths
@pytest.mark.hostile
def test_none_in_view_and_one_tile(implementation):
    found, gradients = with_gradients(blobs([[0, 0, -1], [9, 0, 1]]), implementation=implementation)
    assert not any(np.any(y) for y in jax.tree.leaves((found, gradients)))
    x = blobs([[0.25, 0.25, 1], [9, 0, 1]])
    found, _ = with_gradients(x, implementation=implementation)
    assert found.opacity.max() > 0.7
    assert_close(found[:5], oracles.rasterize(**x, width=32, height=32))


@both_paths
@pytest.mark.hostile
def test_a_broken_gaussian_is_unseen(implementation):
    good = blobs([[0, 0, 2], [0, 0, 1]])
    wanted = with_gradients(
        good | dict(opacities=np.float32([0.8, 0])), implementation=implementation
    )
    spoilers = [(name, value) for name in scenes.GAUSSIANS for value in (np.nan, np.inf, -np.inf)]
    for name, value in [*spoilers, ("quats", 0), ("scales", 1e30), ("opacities", -1)]:
        x = good | {name: good[name].copy()}
        x[name].reshape(2, -1)[1, 0] = value
        assert_close(with_gradients(x, implementation=implementation), wanted)


@both_paths
def test_an_off_centre_principal_point_is_a_crop(implementation):
    x = blobs(np.random.default_rng(0).uniform([-0.1, -0.4, 1], [0.4, 0.1, 1.5], (20, 3)))
    options = dict(capacity=80, implementation=implementation)
    whole = splats.rasterize(**x, width=32, height=32, **options)
    x["K"][0, 2] -= 11
    assert_close(splats.rasterize(**x, width=21, height=20, **options).color, whole.color[:20, 11:])


@both_paths
@pytest.mark.hostile
@pytest.mark.parametrize("channels", [1, 5, 33, 257])
def test_any_number_of_channels(channels, implementation):
    x = scenes.draw32(np.random.default_rng(channels), 12, 20, 7, (channels,))
    found, gradients = with_gradients(x, 20, 7, implementation=implementation)
    assert_close(found[:5], oracles.rasterize(**x, width=20, height=7), 3e-5)

    def exact(name, step):
        color, _, depth, *_ = oracles.rasterize(**x | {name: x[name] + step}, width=20, height=7)
        return np.sin(color).sum() + depth.sum()

    for name in ("scales", "colors"):
        step = 1e-8 * np.random.default_rng(0).normal(size=x[name].shape)
        change = (exact(name, step) - exact(name, -step)) / 2
        assert np.vdot(gradients[name], step) == pytest.approx(change, rel=1e-3)


@both_paths
def test_antialiasing_gives_a_tiny_gaussian_the_gradient_of_its_area(implementation):
    x = blobs([[0, 0, 1]], scale=0.003)
    options = dict(width=32, height=32, capacity=4, antialiased=True, implementation=implementation)
    light = lambda scales: splats.rasterize(**x | dict(scales=scales), **options).opacity.sum()
    total, gradient = jax.jit(jax.value_and_grad(light))(x["scales"])
    assert (gradient * x["scales"]).sum() == pytest.approx(2 * float(total), rel=0.02)


@both_paths
def test_a_needle_across_a_large_image_keeps_its_shape(implementation):
    x = blobs([[0, 0, 1]]) | dict(K=np.float32([[999, 0, 150], [0, 999, 150], [0, 0, 1]]))
    x |= dict(quats=np.float32([[0.92, 0, 0, 0.38]]), scales=np.float32([[30, 1e-5, 1e-5]]))
    found = splats.rasterize(**x, width=300, height=300, capacity=60, implementation=implementation)
    assert found.dropped == 0  # its box covers all 361 tiles
    assert_close(found.opacity, oracles.rasterize(**x, width=300, height=300)[1], 1e-3)


@both_paths
@pytest.mark.hostile
def test_an_overflow_drops_the_farthest_and_ties_go_by_index(implementation):
    x = blobs([[0, 0, z] for z in (3, 1, 2, 1, 4)], scale=0.2)
    x["colors"] = np.eye(5, dtype=np.float32)
    options = dict(width=32, height=32, implementation=implementation)
    assert splats.rasterize(**x, **options, capacity=0).dropped == 20
    with pytest.warns(RuntimeWarning, match="8 pairs .* capacity=20 is needed"):
        found = splats.rasterize(**x, **options, capacity=12)
    x["opacities"][[0, 4]] = 0
    assert_close(found[:4], oracles.rasterize(**x, width=32, height=32)[:4])


@both_paths
def test_the_count_saturates_past_int32(implementation):
    x = blobs(np.tile([0, 0, 1], (4400, 1)), scale=1e4)
    options = dict(width=2**16, height=2**11, on_overflow="ignore", implementation=implementation)
    count = jax.jit(lambda x: splats.rasterize(**x, **options, capacity=100).dropped)
    assert count(x) == 2**31 - 1
    x["opacities"][4000:] = 0
    assert count(x) == 4000 * 2**19 - 100


@both_paths
@pytest.mark.hostile
def test_deterministic_gradients_equal_the_others_and_repeat(implementation):
    x = scenes.draw32(np.random.default_rng(0), 300, 45, 35, size=6)
    run = functools.partial(with_gradients, x, 45, 35, 1500, implementation=implementation)
    first = run(deterministic=True)
    assert first[0].dropped == 0
    assert_close(first, run(), 1e-4)
    assert_close(run(deterministic=True), first, 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(width=0), "width is 0"),
        (dict(height=2**17), "height is 131072"),
        (dict(near=0), "near is 0"),
        (dict(sh_degree=5), "sh_degree is 5"),
        (dict(capacity=-1), "capacity is -1"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=f"rasterize: {message}"):
        splats.rasterize(**blobs([[0, 0, 1]]), **dict(width=8, height=8, capacity=8) | options)
