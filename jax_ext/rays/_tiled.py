"""What the kernels that scan along rays share: their operands, tile plans and argument checks.

A tile is the range of samples that one thread block takes. The plan is a hidden result of a forward
kernel that holds the tiles' boundaries and the prefix of each tile's scans, so that the backward
kernel need not find them again. cuda/rays/layout.cuh has the details.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from jax_ext._core import checks
from jax_ext._core.checks import Implementation
from jax_ext._core.gradients import Differentiable
from jax_ext._core.kernel import Arrays, Kernel, Shapes
from jax_ext.rays._packing import Packing
from jax_ext.rays._segments import Dense, Packed

# Upper bounds on the sizes in cuda/rays/layout.cuh, whose handlers check them.
_LEAST_TILE = 768
_PLAN_WORDS_PER_TILE = 16


class RayOp:
    """A differentiable kernel over dense or packed samples.

    `shapes` and `reference` are as for `Kernel`, but get a first argument in place of the packing:
    the shape of a per-ray scalar, and a `Dense` or `Packed`. `wrt[0]` has the shape `[N]`.
    The `rules`, such as `strategy`, serve both directions.
    """

    def __init__(
        self,
        name: str,
        shapes: Callable[..., Shapes],
        reference: Callable[..., Arrays],
        wrt: Sequence[str],
        optional: Collection[str] = (),
        **rules: Any,
    ):
        self._shapes, self._reference, self._lead = shapes, reference, wrt[0]
        forward = Kernel(name, self._with_plan, self._run_reference, optional=optional, **rules)
        backward = lambda **keywords: self._run.autodiff(reverse_mode=True, **keywords)
        self._run: Differentiable = Differentiable(
            forward, wrt, saved=["plan"], reference=backward, **rules
        )

    def __call__(
        self,
        op: str,
        operands: Mapping[str, Any],
        packing: Packing | None,
        implementation: Implementation,
        **attrs: Any,
    ) -> Arrays:
        checks.implementation(op, implementation)
        layout = {} if packing is None else vars(packing)
        layout = {
            n: checks.indices(op, f"packing.{n}", x) for n, x in layout.items() if x is not None
        }
        batch_ndim = operands[self._lead].ndim - 1
        return self._run(
            {**operands, **layout}, implementation=implementation, batch_ndim=batch_ndim, **attrs
        )

    def _tiles(self, keywords: Mapping[str, Any]) -> int:
        """At most how many tiles need a plan. Short dense rays need none."""
        samples = keywords[self._lead].shape[0]
        return samples // _LEAST_TILE + 2 if "starts" in keywords or samples > _LEAST_TILE else 0

    def _with_plan(self, **keywords: Any) -> Shapes:
        per_ray = keywords["starts"].shape if "starts" in keywords else ()
        words = self._tiles(keywords) * _PLAN_WORDS_PER_TILE
        plan = ((words,), jnp.uint32) if words else None
        return {**self._shapes(per_ray, **_own(keywords)), "plan": plan}

    def _run_reference(self, reverse_mode: bool = False, **keywords: Any) -> Arrays:
        rays = Dense()
        if "starts" in keywords:
            rays = Packed(
                keywords["starts"], keywords["counts"], len(keywords[self._lead]), reverse_mode
            )
        plan = jnp.zeros(self._tiles(keywords) * _PLAN_WORDS_PER_TILE, jnp.uint32)
        return self._reference(rays, **_own(keywords)) | {"plan": plan}


def _own(keywords: Mapping[str, Any]) -> dict[str, Any]:
    return {name: x for name, x in keywords.items() if name not in ("starts", "counts", "order")}


def check_samples(op: str, name: str, x: Array, packing: Packing | None) -> None:
    """`x` holds one value for each sample."""
    if packing is None:
        checks.shape(op, name, x, [..., "S"], "with the samples of a ray on the last axis")
    elif not isinstance(packing, Packing):
        raise TypeError(
            f"{op}: packing is a {type(packing).__name__}, but must be None or a Packing, "
            "such as Packing.from_ray_ids makes"
        )
    else:
        checks.shape(op, name, x, [*packing.starts.shape[:-1], "N"], "to go with a packing")
        for field, array in vars(packing).items():
            if array is not None:
                checks.shape(op, f"packing.{field}", array, packing.starts.shape)
    checks.static_int(op, f"the number of samples in {name}", x.shape[-1])


def broadcast(op: str, name: str, x: Array, shape: Sequence[int], like: str) -> Array:
    pairs = zip(x.shape[::-1], shape[::-1], strict=False)
    if x.ndim > len(shape) or any(have not in (1, want) for have, want in pairs):
        raise ValueError(
            f"{op}: {name} has shape {x.shape}, but must broadcast to {tuple(shape)}, "
            f"the shape of {like}"
        )
    return jnp.broadcast_to(x, shape)
