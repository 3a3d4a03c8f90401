"""The switch for kernels that have not yet passed their tests on a GPU.

A program with default options must never depend on one. So an op whose only kernel is on trial
passes `worthwhile=trial.enabled` to its `Kernel`, and runs jnp unless it is asked for
`implementation="cuda"`. An op that already has a proven kernel picks one on trial only if
`enabled()`. Once `scripts/run trust` has passed with a kernel, remove its use of this module.
"""

import os
from typing import Any


def enabled(**sizes: Any) -> bool:
    """Whether JAX_EXT_TRIAL_KERNELS=1 lets kernels on trial run by default."""
    return os.environ.get("JAX_EXT_TRIAL_KERNELS") == "1"
