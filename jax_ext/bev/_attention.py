"""Multi-scale deformable attention."""

from collections.abc import Sequence
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_ext._core import checks, segments, sharding
from jax_ext._core.checks import Implementation
from jax_ext._core.gradients import Differentiable
from jax_ext._core.kernel import Arrays, Kernel
from jax_ext._core.operation import operation

_MOST_LEVELS = 32


def _by_sample(locations: Array, weights: Array, levels: tuple[int, ...]) -> tuple[Any, ...]:
    """What to scan over: the level, the locations and the weights of each of the L * P samples."""
    heights, widths = np.array(levels, np.int32).reshape(-1, 2).T
    starts = np.cumsum(heights * widths, dtype=np.int32) - heights * widths
    level = tuple(np.repeat(x, weights.shape[-1]) for x in (starts, heights, widths))
    first = lambda x: jnp.moveaxis(jax.lax.collapse(x, 2, 4), 2, 0)
    return level, first(locations), first(weights)


def _taps(level: Sequence[Array], location: Array, weight: Array) -> tuple[Array, Array]:
    """The four pixels round each sample `[Q, H]`: their gains, and their rows among `[S * H]`.

    Both are `[4, Q, H]`. A pixel outside the level has gain 0 and row -1.
    """
    start, height, width = level
    x, y = location[..., 0] * width - 0.5, location[..., 1] * height - 0.5
    near = (x >= -1) & (x < width) & (y >= -1) & (y < height)
    x, y, weight = jnp.where(near, x, -2), jnp.where(near, y, -2), jnp.where(near, weight, 0)
    left, top, heads = jnp.floor(x), jnp.floor(y), weight.shape[1]
    gains, rows = [], []
    for down, right in np.ndindex(2, 2):
        i, j = left.astype(np.int32) + right, top.astype(np.int32) + down
        inside = (i >= 0) & (i < width) & (j >= 0) & (j < height)
        share = (x - left if right else 1 - (x - left)) * (y - top if down else 1 - (y - top))
        gains.append(jnp.where(inside, weight * share, 0))
        row = (start + j * width + i) * heads + np.arange(heads, dtype=np.int32)[None]
        rows.append(jnp.where(inside, row, -1))
    return jnp.stack(gains), jnp.stack(rows)


def _forward(
    value: Array, locations: Array, weights: Array, levels: tuple[int, ...], **_: Any
) -> Arrays:
    """One sample of every query at a time, so that memory is a few times that of the result."""
    table = segments.for_sums(jax.lax.collapse(value, 0, 2))

    @jax.checkpoint
    def sampled(sample: Any) -> Array:
        gains, rows = _taps(*sample)
        found: Any = sum(gains[i, ..., None] * segments.read_rows(table, rows[i]) for i in range(4))
        return found

    zeros = sharding.vary_like(jnp.zeros((*weights.shape[:2], value.shape[2]), table.dtype), table)
    add = lambda out, sample: (out + sampled(sample), None)
    return dict(out=jax.lax.scan(add, zeros, _by_sample(locations, weights, levels))[0])


def _backward(
    value: Array, locations: Array, weights: Array, d_out: Array, levels: tuple[int, ...], **_: Any
) -> Arrays:
    """Adds into one gradient of `value`. Autodiff would make a whole one for each sample."""
    table, d_out = jax.lax.collapse(value, 0, 2), segments.for_sums(d_out)[None]

    def step(d_table: Array, sample: Any) -> tuple[Array, Any]:
        level, *moving = sample
        gains, pull, rows = jax.vjp(lambda *x: _taps(level, *x), *moving, has_aux=True)
        dots = (segments.read_rows(table, rows) * d_out).sum(-1)
        return d_table.at[rows].add(gains[..., None] * d_out, **segments.DROP), pull(dots)

    zeros = sharding.vary_like(jnp.zeros(table.shape, d_out.dtype), table)
    d_table, found = jax.lax.scan(step, zeros, _by_sample(locations, weights, levels))
    d_locations, d_weights = (jnp.moveaxis(x, 0, 2) for x in found)
    return dict(d_value=d_table, d_locations=d_locations, d_weights=d_weights)


_attend = Differentiable(
    Kernel(
        "deformable_attention",
        lambda value, weights, **_: {"out": ((*weights.shape[:2], value.shape[2]), value.dtype)},
        _forward,
        indexed=lambda value, **_: value.shape[0] * value.shape[1],
    ),
    wrt=["value", "locations", "weights"],
    reference=_backward,
)


def _level_sizes(op: str, level_shapes: Any) -> tuple[int, ...]:
    """`(h, w, h, w, ...)`."""
    try:
        pairs = [(height, width) for height, width in level_shapes]
    except (TypeError, ValueError):
        raise ValueError(
            f"{op}: level_shapes is {level_shapes!r}, but must be ((h, w), ...)"
        ) from None
    checks.static_int(op, "the number of levels", len(pairs), 1, _MOST_LEVELS)
    return tuple(checks.static_int(op, "a size in level_shapes", n, 1) for p in pairs for n in p)


@operation("value", "locations", "weights")
def deformable_attention(
    value: Annotated[ArrayLike, "batch pixels heads channels"],
    level_shapes: Sequence[Sequence[int]],
    locations: Annotated[ArrayLike, "batch queries heads levels points 2"],
    weights: Annotated[ArrayLike, "batch queries heads levels points"],
    *,
    deterministic: bool = False,
    implementation: Implementation = None,
) -> Annotated[Array, "batch queries heads channels"]:
    """Computes a weighted sum of bilinear samples of feature maps, for each query and head.

    This is the multi-scale deformable attention of Deformable DETR (Zhu et al., 2021), which
    BEVFormer uses. Sums are in at least float32, and no sampled value is stored. Gradients reach
    `value`, `locations` and `weights`.

    Args:
      value: The pixels of each level in turn, row by row.
      level_shapes: The static size of each level, `((h, w), ...)`. There may be up to 32 levels,
        and their pixels must add up to those of `value`.
      locations: Where to sample, as `(x, y)` from 0 to 1 across the level. The centre of pixel `i`
        is at `(i + 0.5) / size`, and pixels outside the level are 0. A location with NaN or inf is
        padding. Its dtype does not affect the result's, so keep it in float32.
      weights: The attention weights, already normalised. With a half-precision `value`, cast them
        to its dtype, or they will promote the result.
      deterministic: Whether the kernels must give the same bits on every run, for gradients too.
      implementation: `"cuda"` runs the CUDA kernels and `"jnp"` runs plain jnp. `None` runs the
        kernels where it can.

    Returns:
      The sums, in the dtype that `value` and `weights` promote to.

    Raises:
      ValueError: If the shapes do not agree with each other and with `level_shapes`.
      TypeError: If `level_shapes` is traced, or does not hold integers.

    Examples:
      >>> value = jnp.array([2.0, 4.0]).reshape(1, 2, 1, 1)
      >>> middle = jnp.full((1, 1, 1, 1, 1, 2), 0.5)
      >>> deformable_attention(value, ((1, 2),), middle, jnp.ones((1, 1, 1, 1, 1))).item()
      3.0
    """
    op = "deformable_attention"
    value, weights = checks.floats(op, value=value, weights=weights)
    (locations,) = checks.floats(op, locations=locations)
    levels = _level_sizes(op, level_shapes)
    pixels = sum(h * w for h, w in zip(levels[::2], levels[1::2], strict=True))
    checks.shape(op, "value", value, ["B", pixels, "H", "C"], "to match level_shapes")
    wanted = [value.shape[0], "Q", value.shape[2], len(levels) // 2, "P"]
    checks.shape(op, "weights", weights, wanted, "to match value and level_shapes")
    checks.shape(op, "locations", locations, [*weights.shape, 2], "to match weights")
    wide = checks.accumulator(value.dtype)
    return _attend(
        dict(value=value, locations=locations.astype(wide), weights=weights.astype(wide)),
        implementation=implementation,
        batch_ndim=1,
        levels=levels,
        deterministic=checks.deterministic(op, deterministic),
    )["out"]
