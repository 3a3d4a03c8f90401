"""The scratch memory of a custom call. A handler may not allocate, so it is one more result.

Its size is stated only in C++: the compiled module runs the handler with no device and a workspace
that counts what is taken from it (cuda/common/dry_run.h).
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from jax_ext._core import extension, sharding

Types = Mapping[str, Any]  # abstract values by name


def _bytes_for(
    batch: int, target: str, operands: Types, results: Types, attrs: Mapping[str, Any]
) -> int:
    """What the handler takes on a device that holds `batch` of the call's batch elements."""
    batch_ndim = attrs["batch_ndim"]
    leading = [batch, *[1] * batch_ndim][:batch_ndim]

    def described(types: Types) -> list[tuple[str, str, list[int]]]:
        return [(n, t.dtype.name, [*leading, *t.shape[batch_ndim:]]) for n, t in types.items()]

    plain = {n: x if isinstance(x, str) else x.tolist() for n, x in attrs.items()}
    assert extension.native is not None
    try:
        return extension.native.workspace_bytes(
            target, described(operands), described(results), plain
        )
    except RuntimeError as error:  # a limit of the handler's, which a real run would hit too
        raise ValueError(f"{target.removeprefix('jax_ext_')}: {error}") from None


def result_type(
    target: str, operands: Types, results: Types, attrs: Mapping[str, Any], devices: int
) -> Any:
    """The type of the scratch result, or None. `attrs` are encoded as for the custom call.

    It has the batch axes, so that it is sharded with them, over any divisor of `devices`.
    """
    first, batch_ndim = next(iter(operands.values())), int(attrs["batch_ndim"])
    batch_shape = first.shape[:batch_ndim]
    shards = {-(-math.prod(batch_shape) // n) for n in range(1, devices + 1) if devices % n == 0}
    each = max(-(-_bytes_for(batch, target, operands, results, attrs) // batch) for batch in shards)
    if each == 0:
        return None
    spec = tuple(first.sharding.spec)[:batch_ndim]
    placed = sharding.sharded_as(first.sharding.mesh, spec, batch_ndim + 1)
    shape = (*batch_shape, -(-each // 4))
    return first.update(shape=shape, dtype=np.dtype(np.uint32), weak_type=False, sharding=placed)
