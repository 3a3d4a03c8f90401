"""Which of their kernels the handlers of convolutions may choose among."""

import os
from typing import Any

GROUPS = ("plain", "fitted", "patches", "wgmma")  # tests leave some out, to reach the others


def strategy(**_: Any) -> str:
    """The `strategy` attribute of a call, which names the groups of kernels that it may use.

    "plain" is the fixed tilings. "fitted" is split-K, tiles in steps of 16 channels, and kernels
    for very few channels. "patches" is the kernel that runs a small layer in one launch. "wgmma" is
    Hopper's own kernels. JAX_EXT_WGMMA=0 leaves those out, so that an H100 can test and time what
    other GPUs run.
    """
    left_out = "wgmma" if os.environ.get("JAX_EXT_WGMMA") == "0" else None
    return " ".join(group for group in GROUPS if group != left_out)
