"""Which of their kernels the handlers of convolutions may choose among."""

import os
from typing import Any, Literal

FITTED = True  # tests clear this, to run the fixed tilings on inputs that would be split


def strategy(**_: Any) -> Literal["plain", "fitted", "wgmma"]:
    """The `strategy` attribute of a call.

    "plain" has only the fixed tilings. "fitted" adds split-K, tiles in steps of 16 channels, and
    kernels for very few channels. "wgmma" adds Hopper's own kernels, where the GPU is one.
    JAX_EXT_WGMMA=0 leaves those out, so that an H100 can test and time what other GPUs run.
    """
    if not FITTED:
        return "plain"
    return "fitted" if os.environ.get("JAX_EXT_WGMMA") == "0" else "wgmma"
