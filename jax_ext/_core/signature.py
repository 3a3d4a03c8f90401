"""The static description of one call of a kernel."""

import dataclasses
from collections.abc import Hashable
from typing import Any

from jax_ext._core.checks import Implementation


@dataclasses.dataclass(frozen=True)
class Signature:
    """Everything about a call but its arrays; the one parameter of each primitive.

    Every array starts with `batch_ndim` batch axes. All but tables go on with `row_ndim` row axes.
    """

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    batch_ndim: int
    row_ndim: int
    implementation: Implementation
    attributes: tuple[tuple[str, Hashable], ...]
    in_parts: bool = False  # the rows are already cut into one batch element for each device

    @property
    def attrs(self) -> dict[str, Any]:
        return dict(self.attributes)

    @property
    def options(self) -> dict[str, Any]:
        """The keywords that call another kernel on the same axes, path and attributes."""
        axes = dict(batch_ndim=self.batch_ndim, row_ndim=self.row_ndim)
        return dict(**axes, implementation=self.implementation, **self.attrs)

    def replace(self, **changes: Any) -> "Signature":
        return dataclasses.replace(self, **changes)
