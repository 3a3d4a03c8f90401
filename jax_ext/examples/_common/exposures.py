"""Each photograph's exposure and white balance, learned as `[V, 3]` logarithms.

A scene is stored with those of the mean photograph.
"""

from typing import Any

import jax
import numpy as np


def log_gains(learned: Any) -> Any:
    return learned - learned.mean(0)


def mixed(learned: Any, shares: np.ndarray | None) -> np.ndarray:
    """`[3]`: the gains of a view that takes `shares` `[V]` from the photographs, or their mean."""
    if shares is None:
        return np.ones(3, np.float32)
    return np.exp(shares @ log_gains(jax.device_get(learned))).astype(np.float32)
