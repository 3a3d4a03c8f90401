"""The balls round the cameras that the splat example keeps empty."""

import jax
import numpy as np

from jax_ext import splats
from jax_ext.examples._common.capture import Stage
from jax_ext.examples.splat import _hollows
from jax_ext.scenes import Cameras


def hollows_for(points):
    cameras = Cameras.look_at([[8, 0, 0], [-8, 0, 0]], focal=50, size=(8, 8))
    return _hollows.of(Stage(cameras, np.float32(points).reshape(-1, 3), np.ones(3), np.eye(4)))


def test_a_ball_stops_at_a_surface_that_its_camera_does_not_see():
    subject, floor = [[0, 0, 0]] * 50, [[8, 0, -2]] * 50
    np.testing.assert_allclose(
        hollows_for(subject + floor), [[8, 0, 0, 2], [-8, 0, 0, 8]], atol=1e-5
    )


def test_only_opacity_between_a_camera_and_the_subject_is_penalised():
    means = np.float32([[0, 0, 0], [4, 0, 0], [-3, 1, 0], [30, 0, 0]])
    gaussians = splats.Gaussians.from_points(means, np.ones((4, 3)), capacity=5)
    penalised = lambda points: jax.grad(_hollows.penalty, 1)(hollows_for(points), gaussians)
    gradients = penalised([[0, 0, 0]])
    assert (gradients.logit_opacities > 0).tolist() == [False, True, True, False, False]
    assert not gradients.means.any()
    assert not penalised([]).logit_opacities.any()
