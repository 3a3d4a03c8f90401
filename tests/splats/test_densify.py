"""Both strategies of densification, and what they do to an optimiser's state."""

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import strategies as st
from scipy.special import comb, logit

from jax_ext import splats
from tests.splats import scenes
from tests.support import assert_close

KEY = jax.random.key(0)


def labelled(opacities, scales=0.001):
    """Gaussians whose colour is their slot, with Adam's moments all 1. Opacity 0 is a free slot."""
    opacities, count = np.float32(opacities), len(opacities)
    g = splats.Gaussians(
        means=np.zeros((count, 3)),
        quats=np.eye(4)[[0] * count],
        log_scales=np.log(np.broadcast_to(scales, count))[:, None].repeat(3, 1),
        logit_opacities=logit(np.where(opacities > 0, opacities, 0.5)),
        harmonics=np.arange(count)[:, None, None].repeat(3, 2),
        mask=opacities > 0,
    )
    g = jax.tree.map(lambda x: jnp.asarray(x, np.float32), g)
    return g, jax.tree.map(jnp.ones_like, optax.scale_by_adam().init(g))


def sources(g):
    return np.where(g.alive, g.harmonics[:, 0, 0], -1).astype(int).tolist()


def statistics(gradients):
    return splats.Statistics(2 * jnp.float32(np.array(gradients)), jnp.full(len(gradients), 2.0))


def test_densify_clones_the_small_splits_the_large_and_prunes():
    g, state = labelled([0.5, 0.5, 0.5, 0.001, 0.5, 0], [0.001, 0.1, 0.1, 0.1, 9, 1])
    found, state, dropped = splats.densify(
        KEY, g, state, statistics([1e-3, 1e-2, 1e-4, 1, 1, 1]), max_scale=1
    )
    assert sources(found) == [0, 1, 2, 1, 0, -1] and dropped == 0
    assert_close(found.scales[:5, 0], np.array([0.001, 0.1 / 1.6, 0.1, 0.1 / 1.6, 0.001]))
    assert found.means.any(1).tolist() == [False, True, False, True, False, False]
    assert state.mu.quats[:, 0].tolist() == state.nu.logit_opacities.tolist() == [1, 0, 1, 0, 0, 0]
    assert state.count == 1


def test_the_halves_of_a_split_are_drawn_from_their_parent():
    g, state = labelled([0.5] * 2000 + [0] * 2000, 1.0)
    turned = jnp.float32(np.tile([1, 0, 0, 1], (4000, 1)))  # x becomes y
    g = g.replace(quats=turned, log_scales=g.log_scales + np.log(np.float32([4, 1, 2])))
    found = splats.densify(KEY, g, state, statistics([1] * 4000))[0]
    np.testing.assert_allclose(found.means.std(0), [1, 4, 2], 0.05)


@hypothesis.given(draw=st.integers(0, 2**16), share=st.sampled_from([0, 0.3, 0.8, 1]))
def test_the_neediest_get_the_free_slots(draw, share):
    rng = np.random.default_rng(draw)
    alive, needs = rng.random(40) < share, 4e-4 * rng.random(40)
    found, _, dropped = jax.jit(splats.densify)(KEY, *labelled(0.5 * alive), statistics(needs))
    wanting = [i for i in np.argsort(-needs) if alive[i] and needs[i] > 2e-4]
    served = wanting[: (~alive).sum()]
    assert sorted(i for i in sources(found) if i >= 0) == sorted([*np.flatnonzero(alive), *served])
    assert dropped == len(wanting) - len(served)


def test_statistics_of_a_batch_equal_those_of_its_views():
    rng = np.random.default_rng(0)
    radii = rng.integers(0, 2, (3, 5, 1)).repeat(2, 2)
    each, start = rng.normal(size=(3, 5, 2)) * radii, splats.Statistics.zeros(5)
    lengths = np.linalg.norm(each * [20, 5], axis=2)
    assert_close(start.updated(each / 3, radii, 40, 10), (lengths.sum(0), radii[..., 0].sum(0)))
    assert_close(start.updated(each[0], radii[0], 40, 10), (lengths[0], radii[0, :, 0]))


@pytest.mark.parametrize(
    ("step", "count", "opacity"),
    [(500, 1, 0.5), (600, 2, 0.5), (601, 1, 0.5), (3000, 2, 0.01), (15_000, 1, 0.5)],
)
def test_the_adaptive_schedule(step, count, opacity):
    call = jax.jit(splats.Adaptive())
    g, state, left = call(step, KEY, *labelled([0.5, 0]), statistics([1, 0]))
    assert g.alive.sum() == count and left.views.any() == (count == 1)
    assert g.opacities[0] == pytest.approx(opacity, 1e-5)
    assert state.mu.logit_opacities[0] == (step != 3000) and state.mu.means[0, 0] == 1


@pytest.mark.parametrize("copies", [2, 5, 30])
@pytest.mark.parametrize("opacity", [0.3, 0.99])
def test_relocation_follows_the_papers_formula(copies, opacity):
    g, state = splats.relocate(KEY, *labelled([opacity] + [0.001] * (copies - 1), 2.0))
    each = 1 - (1 - opacity) ** (1 / copies)
    terms = [
        comb(i, k) * (-1) ** k * each ** (k + 1) / np.sqrt(k + 1)
        for i in range(copies)
        for k in range(i + 1)
    ]
    assert sources(g) == [0] * copies and not state.mu.means.any()
    np.testing.assert_allclose(g.opacities, each, 1e-4)
    np.testing.assert_allclose(g.scales, 2 * opacity / sum(terms), 1e-4)


def test_relocation_grows_by_opacity_and_leaves_the_rest():
    before, state = labelled([0.9, 0.1] * 500 + [0] * 1000)
    g, state = splats.relocate(KEY, before, state, growth=0.5)
    parents = np.array(sources(g)[1000:1500])
    assert g.alive.sum() == 1500 and (parents % 2 == 0).mean() == pytest.approx(0.9, abs=0.04)
    untouched = np.setdiff1d(np.arange(1000), parents)
    assert_close(g.opacities[untouched], before.opacities[untouched], 0)
    assert np.flatnonzero(state.nu.means[:1500, 0]).tolist() == untouched.tolist()


def test_with_nothing_to_copy_relocation_changes_nothing():
    before = labelled([0.001, 0, 0.002])
    assert_close(splats.relocate(KEY, *before), before, 0)


def test_only_faint_gaussians_are_perturbed():
    g, _ = labelled([0.005] * 3000 + [0.5, 0], 2.0)
    moved = splats.perturb(KEY, g, 0.1).means
    assert moved[:-2].std() == pytest.approx(0.1 * 0.5 * 2**2, rel=0.05)
    assert np.abs(moved[-2:]).max() < 1e-12


def test_a_state_that_cannot_be_mended_is_refused():
    g, _ = labelled([0.5, 0])
    with pytest.raises(TypeError, match="holds no Gaussians"):
        splats.relocate(KEY, g, optax.adam(1.0).init(vars(g)))


def test_other_leaves_and_masked_groups_are_left_alone():
    g, _ = labelled([0.5, 0])
    labels = jax.tree.map(lambda _: "rest", g).replace(means="means")
    optimizer = optax.partition(dict(means=optax.adam(1.0), rest=optax.adam(1.0)), (labels, "rest"))
    state = jax.tree.map(jnp.ones_like, optimizer.init((g, jnp.zeros(2))))
    _, state, _ = splats.densify(KEY, g, state, statistics([1, 0]))
    means, rest = (state.inner_states[name].inner_state[0].mu for name in ("means", "rest"))
    assert means[0].means[:, 0].tolist() == rest[0].quats[:, 0].tolist() == [1, 0]
    assert rest[1].tolist() == [1, 1]


@pytest.mark.parametrize("strategy", ["adaptive", "mcmc"])
def test_a_whole_run_is_one_program_that_grows_and_learns(strategy):
    truth, camera = scenes.trainable(np.random.default_rng(0), 12, degree=0)
    target, optimizer = scenes.picture(truth, camera), splats.adam(60, rate=8)
    g = splats.Gaussians.from_points(truth.means[:6], capacity=16, sh_degree=0)
    schedule = dict(start=5, every=10)

    def step(carried, done):
        g, state, seen = carried

        def loss(g, offsets):
            found = splats.rasterize(*g.activated(), **camera, sh_degree=0, offsets=offsets)
            return ((found.color - target) ** 2).mean(), found.radii

        both = jax.value_and_grad(loss, (0, 1), has_aux=True)
        (error, radii), (gradients, d_offsets) = both(g, jnp.zeros((16, 2)))
        updates, state = optimizer.update(gradients, state)
        g, key = optax.apply_updates(g, updates), jax.random.fold_in(KEY, done)
        if strategy == "mcmc":
            return (*splats.MCMC(60, growth=0.5, **schedule)(done, key, g, state), seen), error
        seen = seen.updated(d_offsets, radii, 16, 16)
        return splats.Adaptive(stop=40, **schedule)(done, key, g, state, seen), error

    start = g, optimizer.init(g), splats.Statistics.zeros(16)
    (g, *_), errors = jax.lax.scan(step, start, jnp.arange(1, 61))
    assert g.alive.sum() > 12 and errors[-1] < errors[0] / 4
