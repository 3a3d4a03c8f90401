"""What users get by default. The other tests switch the kernels on trial on."""

import re

import pytest

from tests.conformance.entry import entries
from tests.support import cuda_text, custom_calls, needs_kernels

ON_TRIAL = re.compile(
    "splat_|knn|ball_query|farthest_points|curve_order|box_iou|aligned_iou|nms|points_in_boxes"
    "|ssim|deformable_attention|segment_moments|segment_product|sparse_depthwise"
)


@pytest.fixture(autouse=True)
def _no_kernels_on_trial(monkeypatch):
    """No program traced with them is still cached: conftest.py clears JAX between modules."""
    monkeypatch.delenv("JAX_EXT_TRIAL_KERNELS")


def on_trial(kernels):
    return [name for name in kernels if ON_TRIAL.match(name)]


def calls_of(entry, implementation):
    function = entry.with_gradients(entry.function(implementation))
    return custom_calls(cuda_text(function, entry.draw()))


@needs_kernels
@entries(lambda entry: on_trial(entry.kernels))
def test_no_kernel_on_trial_runs_by_default(entry):
    assert on_trial(calls_of(entry, None)) == []


@needs_kernels
@entries(lambda entry: entry.kernels and not on_trial(entry.kernels))
def test_handlers_accept_the_default_strategies(entry):
    """Lowering runs each handler's host code, which refuses a call that lacks an attribute."""
    calls = calls_of(entry, "cuda")
    assert calls
    assert on_trial(calls) == []
