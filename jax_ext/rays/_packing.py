"""Which samples of a packed array belong to which ray."""

import dataclasses
import functools
from typing import Annotated

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_ext._core import checks, faults
from jax_ext._core.checks import INT32_MAX
from jax_ext._core.containers import container
from jax_ext._core.operation import operation


@container
@dataclasses.dataclass(frozen=True)
class Packing:
    """The run of consecutive samples that each ray owns in a packed array.

    Make one with a `from_*` constructor, or take it from `march`. The constructors repair invalid
    input, so that no sample has two owners. A repair raises `ValueError` outside `jit` and is an
    error under `checkify`; under plain `jit` the repaired packing is used. Samples that no ray owns
    are padding, and a ray that runs past the end of an array is cut there.

    Attributes:
      starts: the index of each ray's first sample, as int32.
      counts: the number of samples of each ray, as int32.
      order: the rays that have samples, by ascending start, followed by -1s. It is None if all rays
        are already in that order.

    Examples:
      >>> Packing.from_counts([2, 0, 3]).starts.tolist()
      [0, 2, 2]
    """

    starts: Annotated[Array, "rays"]
    counts: Annotated[Array, "rays"]
    order: Annotated[Array, "rays"] | None = None

    @property
    def num_rays(self) -> int:
        """The number of rays, including those with no samples."""
        return self.counts.shape[-1]

    @classmethod
    @operation("counts")
    def from_counts(cls, counts: Annotated[ArrayLike, "rays"]) -> "Packing":
        """Packs rays back to back, starting at sample 0. This needs no sort.

        Args:
          counts: the number of samples of each ray.

        Returns:
          The packing.

        Raises:
          TypeError: if the array does not hold integers.
          ValueError: if its shape is wrong or, outside `jit`, if a count is negative or the total
            passes `2**31 - 1`.
        """
        op = "Packing.from_counts"
        counts = checks.indices(op, "counts", counts)
        checks.shape(op, "counts", counts, ["R"])
        return _checked(op, *_back_to_back(counts))

    @classmethod
    @operation("ray_ids")
    def from_ray_ids(cls, ray_ids: Annotated[ArrayLike, "samples"], num_rays: int) -> "Packing":
        """Builds a packing from the ray of each sample, like nerfacc's `ray_indices`.

        Args:
          ray_ids: the ray of each sample. A ray's samples must be adjacent, but the rays may come
            in any order. An id out of range, such as -1, marks padding.
          num_rays: the number of rays; static.

        Returns:
          The packing.

        Raises:
          TypeError: if the array does not hold integers.
          ValueError: if its shape is wrong or, outside `jit`, if a ray's samples are not adjacent.
        """
        op = "Packing.from_ray_ids"
        ray_ids = checks.indices(op, "ray_ids", ray_ids)
        checks.shape(op, "ray_ids", ray_ids, ["N"])
        return _checked(op, *_first_runs(ray_ids, checks.static_int(op, "num_rays", num_rays)))

    @classmethod
    @operation("info")
    def from_packed_info(cls, info: Annotated[ArrayLike, "rays 2"]) -> "Packing":
        """Builds a packing from nerfacc's `packed_info`.

        Args:
          info: a row of (start, count) for each ray.

        Returns:
          The packing.

        Raises:
          TypeError: if the array does not hold integers.
          ValueError: if its shape is wrong or, outside `jit`, if rays overlap, or a start or count
            is negative or too large.
        """
        op = "Packing.from_packed_info"
        info = checks.indices(op, "info", info)
        checks.shape(op, "info", info, ["R", 2], "with rows of (start, count)")
        return _checked(op, *_without_overlaps(info[:, 0], info[:, 1]))

    @classmethod
    @operation("rays_a")
    def from_rays_a(cls, rays_a: Annotated[ArrayLike, "rays 3"]) -> "Packing":
        """Builds a packing from ngp_pl's `rays_a`. Results are indexed by ray, not by row.

        Args:
          rays_a: rows of (ray, start, count), in any order. A row is ignored if its ray is
            negative, or not below the number of rows.

        Returns:
          The packing.

        Raises:
          TypeError: if the array does not hold integers.
          ValueError: if its shape is wrong or, outside `jit`, if a ray has two rows, rays overlap,
            or a start or count is negative or too large.
        """
        op = "Packing.from_rays_a"
        rays_a = checks.indices(op, "rays_a", rays_a)
        checks.shape(op, "rays_a", rays_a, ["R", 3], "with rows of (ray, start, count)")
        return _checked(op, *_first_rows(rays_a))


_Repaired = tuple[Packing, dict[str, Array]]  # and whether each fault, by its message, was found

_NEGATIVE = "a start or count is negative"
_TOO_FAR = "the rays run past sample 2**31 - 1"


def _checked(op: str, packing: Packing, repairs: dict[str, Array]) -> Packing:
    for message, found in repairs.items():
        faults.refuse_if(found, f"{op}: {message}")
    return packing


@jax.jit
def _back_to_back(counts: Array) -> _Repaired:
    sizes = jnp.maximum(counts, 0).astype(jnp.uint32)
    ends = jnp.cumsum(sizes)
    # The first sum to pass int32 still fits uint32; later ones may have wrapped.
    rays = jnp.arange(counts.size)
    too_far = rays >= jnp.where(ends > INT32_MAX, rays, counts.size).min(initial=counts.size)
    ends = jnp.where(too_far, INT32_MAX, ends).astype(jnp.int32)
    starts = jnp.pad(ends, (1, 0))[:-1]
    return Packing(starts, ends - starts), {_NEGATIVE: (counts < 0).any(), _TOO_FAR: too_far.any()}


def _ordered(starts: Array, counts: Array) -> tuple[Array, Array]:
    """The rays by ascending start with empty ones last as -1, and the starts in that order."""
    rays = jnp.where(counts > 0, jnp.arange(counts.size, dtype=jnp.int32), -1)
    keys, order = jax.lax.sort_key_val(jnp.where(counts > 0, starts, INT32_MAX), rays)
    return order, keys


def _least(values: Array, bins: Array, size: int) -> Array:
    """The least value in each bin, or INT32_MAX. Bins out of range are dropped."""
    return jax.ops.segment_min(values.astype(jnp.int32), bins, size)


@jax.jit
def _without_overlaps(starts: Array, counts: Array) -> _Repaired:
    negative = (starts < 0) | (counts < 0)
    starts, wanted = jnp.maximum(starts, 0), jnp.where(negative, 0, counts)
    fitting = jnp.minimum(wanted, INT32_MAX - starts)
    order, keys = _ordered(starts, fitting)
    following = jnp.pad(keys, (0, 1), constant_values=INT32_MAX)[1:]
    counts = jnp.minimum(fitting, _least(following - keys, order, counts.size))
    return Packing(starts, counts, order), {
        _NEGATIVE: negative.any(),
        _TOO_FAR: (fitting < wanted).any(),
        "two rays overlap, but a sample can have only one owner": (counts < fitting).any(),
    }


@jax.jit
def _first_rows(rays_a: Array) -> _Repaired:
    rays, starts, counts = rays_a.T
    size, rows = len(rays), jnp.arange(len(rays))
    real = (rays >= 0) & (rays < size)
    # A row with samples outranks one without, so that rows of zeros can serve as padding.
    ranks = jnp.where(counts != 0, rows, rows + size)
    best = _least(ranks, rays, size)
    chosen = real & (best[jnp.where(real, rays, 0)] == ranks) if size else real
    by_ray = lambda x: jax.ops.segment_sum(jnp.where(chosen, x, 0), rays, size)
    packing, found = _without_overlaps(by_ray(starts), by_ray(counts))
    return packing, found | {"a ray has more than one row": (real & ~chosen & (counts != 0)).any()}


@functools.partial(jax.jit, static_argnums=1)
def _first_runs(ray_ids: Array, num_rays: int) -> _Repaired:
    ray_ids = jnp.where((ray_ids >= 0) & (ray_ids < num_rays), ray_ids, -1)
    around, places = jnp.pad(ray_ids, 1, constant_values=-1), jnp.arange(ray_ids.size)
    heads = jnp.where(ray_ids != around[:-2], ray_ids, -1)
    tails = jnp.where(ray_ids != around[2:], ray_ids, -1)
    starts, lasts = _least(places, heads, num_rays), _least(places, tails, num_rays)
    seen = starts < INT32_MAX
    counts = jnp.where(seen, lasts - starts + 1, 0)
    starts = jnp.where(seen, starts, jax.lax.cummax(jnp.where(seen, starts + counts, 0)))
    message = "a ray's samples must be adjacent, but a ray id comes back after another"
    split = (heads >= 0).sum() > seen.sum()
    return Packing(starts, counts, _ordered(starts, counts)[0]), {message: split}
