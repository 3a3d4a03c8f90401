"""Which of their kernels the handlers of maps and convolutions may choose among."""

import os
from typing import Any, Literal

from jax_ext._core import trial


def strategy(**_: Any) -> Literal["plain", "fitted", "wgmma"]:
    """The `strategy` attribute of a call.

    "plain" keeps to the kernels that are not on trial. "fitted" adds the faster maps, split-K and
    tiles in steps of 16 channels. "wgmma" adds Hopper's own kernels, where the GPU is one.
    JAX_EXT_WGMMA=0 leaves those out, so that an H100 can test and time what other GPUs run.
    """
    if not trial.enabled():
        return "plain"
    return "fitted" if os.environ.get("JAX_EXT_WGMMA") == "0" else "wgmma"
