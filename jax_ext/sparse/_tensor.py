"""Features together with their coords, and with the kernel maps that were built for those rows."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_ext._core import _jax, checks, faults
from jax_ext._core.checks import Implementation, OnOverflow, PerAxis
from jax_ext._core.containers import STATIC, container
from jax_ext._core.operation import operation
from jax_ext.sparse import _geometry, _maps, _ranks
from jax_ext.sparse._cells_reference import inside
from jax_ext.sparse._dense import to_dense
from jax_ext.sparse._geometry import Ints
from jax_ext.sparse._maps import KernelMap

_OP = "SparseTensor"


@operation("features", "coords", "offset")
def _first_rows(
    features: ArrayLike,
    coords: ArrayLike,
    shape: Ints,
    offset: Any,
    on_overflow: OnOverflow,
    implementation: Implementation,
) -> dict[str, Array]:
    """The arrays of a new tensor, in which every kind of padding looks the same."""
    checks.implementation(_OP, implementation)
    (features,) = checks.floats(_OP, features=features)
    coords = _geometry.coordinates(_OP, coords, shape)
    checks.shape(_OP, "features", features, [len(coords), "C"], "to match coords")
    if offset is not None:
        offset = checks.indices(_OP, "offset", offset)
        checks.shape(_OP, "offset", offset, [len(shape)][: offset.ndim], "or one number")
        coords = coords + jnp.pad(jnp.broadcast_to(offset, len(shape)), (1, 0))[None]
    real = inside(coords, shape)
    message = (
        f"{{count}} rows of coords lie outside shape={shape} and became padding; offset= moves "
        "negative coords into the grid, and a batch of -1 marks padding that is meant"
    )
    faults.warn_if(_OP, ((coords[:, 0] >= 0) & ~real).sum(), on_overflow, message)
    first = _ranks.find(coords, coords, shape, implementation)
    valid = first == jnp.arange(len(coords), dtype=jnp.int32)
    _maps.report_duplicates(_OP, (real & ~valid).sum(), on_overflow)
    return dict(
        features=jnp.where(valid[:, None], features, 0),
        coords=jnp.where(valid[:, None], coords, -1),
        valid=valid,
        dropped=jnp.zeros_like(valid.sum(dtype=jnp.int32)),
    )


@container
@dataclasses.dataclass(frozen=True, eq=False, init=False)
class SparseTensor:
    """Features on the occupied cells of a grid, which the layers of `jax_ext.nnx` take and return.

    A tensor is a pytree. It carries the kernel maps that were built for its rows, so that layers
    share them automatically. It also carries a static history of the strided layers, prunes and
    unions that made its rows. Combining tensors of different histories is an error while tracing.

    Args:
      features: The float features of each row.
      coords: The integer cell of each row, such as `(batch, z, y, x)`, in any order. A row with a
        coordinate that is negative or outside `shape` is padding, and so is a row that repeats an
        earlier one.
      shape: The size of the grid: two to four static ints, such as `(Z, Y, X)`.
      offset: An int, or one for each axis, to add to the spatial coords. Use it to bring negative
        coords into the grid.
      on_overflow: `"warn"` reports repeated rows, and rows outside the grid whose batch is not
        negative, with a warning outside `jit` and an error under `checkify`. `"ignore"` does not.
      implementation: `None` runs the CUDA kernels on an NVIDIA GPU and jnp elsewhere. `"cuda"` or
        `"jnp"` forces one of the two.

    Attributes:
      features: The features of each row, with 0 for padding.
      coords: The int32 cell of each row, `offset` included, with -1 for padding.
      valid: False for the rows that are padding.
      dropped: The number of rows that did not fit a capacity on the way to this tensor.
      shape: The static size of the grid.

    Raises:
      TypeError: If an argument has the wrong type or dtype.
      ValueError: If an argument has the wrong shape or value.

    Examples:
      >>> x = SparseTensor([[-1.0], [2.0], [9.0]], [[0, 0, 0], [0, 1, 1], [-1, -1, -1]], (2, 2))
      >>> (x + x.map(jnp.abs)).to_dense(batch_size=1)[0, ..., 0].tolist()
      [[0.0, 0.0], [0.0, 4.0]]
    """

    features: Annotated[Array, "rows channels"]
    coords: Annotated[Array, "rows 1+rank"]
    valid: Annotated[Array, "rows"]
    dropped: Annotated[Array, ""]
    _within: dict[str, KernelMap] = dataclasses.field(repr=False)  # the submanifold maps
    _origin: KernelMap | None = dataclasses.field(repr=False)  # the map that made these rows
    shape: Ints = dataclasses.field(metadata=STATIC)
    _history: tuple[str, ...] = dataclasses.field(repr=False, metadata=STATIC)

    def __init__(
        self,
        features: Annotated[ArrayLike, "rows channels"],
        coords: Annotated[ArrayLike, "rows 1+rank"],
        shape: Sequence[int],
        *,
        offset: Annotated[ArrayLike, "#rank"] | Sequence[int] | None = None,
        on_overflow: OnOverflow = "warn",
        implementation: Implementation = None,
        **_fields: Any,
    ):
        if "_history" in _fields:  # from JAX or `dataclasses.replace`, with nothing to check
            vars(self).update(_fields, features=features, coords=coords, shape=shape)
            return
        if _fields:
            raise TypeError(f"{_OP} has no argument {min(_fields)!r}")
        grid = _geometry.grid_shape(_OP, shape)
        arrays = _first_rows(features, coords, grid, offset, on_overflow, implementation)
        vars(self).update(arrays, shape=grid, _within={}, _origin=None, _history=())

    def map(self, f: Callable[..., ArrayLike], *others: "SparseTensor") -> "SparseTensor":
        """Applies a function to the features, and keeps the rows.

        Args:
          f: Takes this tensor's features, `[rows, channels]`, followed by those of `others`. It
            returns floats with as many rows and any number of channels.
          *others: Tensors that have the same rows as this one.

        Returns:
          A tensor on the same rows. Its padding stays 0.

        Raises:
          ValueError: If the tensors do not have the same rows, or `f` changes their number.
        """
        return self._combine("SparseTensor.map", f, others)

    def __add__(self, other: "SparseTensor") -> "SparseTensor":
        """Adds two tensors that have the same rows. `union` adds tensors whose rows differ.

        Args:
          other: A tensor with the same rows and channels.

        Returns:
          A tensor on the same rows.

        Raises:
          ValueError: If the rows or the channels differ. Under plain `jit`, coords that differ only
            in their values cannot raise, and give NaN features instead.
        """
        if not isinstance(other, SparseTensor):
            return NotImplemented
        op = "SparseTensor +"
        wanted = ["N", self.features.shape[-1]]
        checks.shape(op, "the right operand", other.features, wanted, "to match the left")
        return self._combine(op, jnp.add, [other])

    def to_dense(
        self,
        batch_size: int,
        *,
        on_overflow: OnOverflow = "warn",
        implementation: Implementation = None,
    ) -> Annotated[Array, "batch_size *shape channels"]:
        """Writes each row to its cell in a dense grid of zeros.

        Args:
          batch_size: The number of scans in the result. Rows with a higher batch index are left
            out.
          on_overflow: `"warn"` reports rows past `batch_size` with a warning outside `jit` and an
            error under `checkify`. `"ignore"` does not.
          implementation: `None` runs the CUDA kernels on an NVIDIA GPU and jnp elsewhere. `"cuda"`
            or `"jnp"` forces one of the two.

        Returns:
          The grid, with channels last.

        Raises:
          ValueError: If the grid would have `2**31` cells or more.
        """
        options: dict[str, Any] = dict(on_overflow=on_overflow, implementation=implementation)
        return to_dense(self.features, self.coords, self.shape, batch_size, **options)

    # The rest is for this family's ops and layers.

    def _combine(self, op: str, f: Callable[..., Any], others: Sequence[Any]) -> "SparseTensor":
        within, dropped = self._within, self.dropped
        for other in others:
            check_tensor(op, "an operand", other)
            if (other._history, other.shape) != (self._history, self.shape):
                raise ValueError(
                    f"{op}: the tensors must have the same rows, but one is {self._describe()} "
                    f"and another is {other._describe()}. InverseConv returns to earlier rows, "
                    "and union adds tensors whose rows differ."
                )
            if len(other.valid) != len(self.valid):
                raise ValueError(
                    f"{op}: the tensors must have the same rows, but their capacities are "
                    f"{len(self.valid)} and {len(other.valid)}"
                )
            within, dropped = other._within | within, jnp.maximum(dropped, other.dropped)
        features = f(self.features, *(other.features for other in others))
        (features,) = checks.floats(op, **{"the result": features})
        checks.shape(op, "the result", features, [len(self.valid), "C"], "to keep the rows")
        for other in others:
            features = self._require_same_coords(op, other.coords, features)
        with _jax.standard_promotion():
            features = jnp.where(self.valid[:, None], features, 0)
        return dataclasses.replace(self, features=features, dropped=dropped, _within=within)

    def _describe(self) -> str:
        steps = " after " + ", then ".join(self._history) if self._history else " as it was built"
        return f"on a grid of {self.shape}{steps}"

    @_jax.standard_promotion()
    def _require_same_coords(self, op: str, coords: Array, features: Array) -> Array:
        """`features`, if `coords` are this tensor's own.

        Two scans, or two prunes of one, have equal histories, so only their values tell them
        apart. That is an error outside `jit` and under `checkify`. Elsewhere nothing can be
        raised, and the features become NaN.
        """
        if coords is self.coords:
            return features
        moved = (coords != self.coords).any()
        faults.refuse_if(moved, f"{op}: the rows must be the same, but their coords differ")
        return jnp.where(moved, jnp.nan, features)

    def _with_features(self, features: Array) -> "SparseTensor":
        """For features that are 0 in padding already."""
        return dataclasses.replace(self, features=features)

    def _with_rows(
        self, step: str, features: Array, coords: Array, valid: Array, dropped: Array, **rest: Any
    ) -> "SparseTensor":
        """A tensor whose rows `step` made from these, and of which it dropped `dropped`."""
        rest = dict(_history=(*self._history, step), _origin=None, _within={}) | rest
        total = self.dropped + jnp.minimum(dropped, checks.INT32_MAX - self.dropped)
        return dataclasses.replace(
            self, features=features, coords=coords, valid=valid, dropped=total, **rest
        )

    def _through(self, step: str, kernel_map: KernelMap, features: Array) -> "SparseTensor":
        """The output of a map that has rows of its own."""
        rows = kernel_map.coords, kernel_map.valid, kernel_map.dropped
        return self._with_rows(step, features, *rows, shape=kernel_map.shape, _origin=kernel_map)

    def _with_submanifold_map(
        self, op: str, kernel_size: PerAxis, dilation: PerAxis, implementation: Implementation
    ) -> tuple["SparseTensor", KernelMap]:
        """This tensor carrying that map, which is built only if it is new, and the map."""
        geometry = _geometry.submanifold(op, self.shape, kernel_size, dilation)
        key = f"kernel_size={geometry.kernel_size}, dilation={geometry.dilation}"
        if key in self._within:
            return self, self._within[key]
        options: dict[str, Any] = dict(on_overflow="ignore", implementation=implementation)
        new = _maps.submanifold_map(
            self.coords, self.shape, kernel_size, dilation=dilation, **options
        )
        return dataclasses.replace(self, _within=self._within | {key: new}), new

    def _back_onto(
        self,
        op: str,
        onto: "SparseTensor",
        run: Callable[[Array, KernelMap], Array],
        implementation: Implementation,
        **window: Any,
    ) -> "SparseTensor":
        """`run(features, kernel_map)` over an inverse map, from these rows to those of `onto`."""
        if window["stride"] is None:
            kernel_map = self._origin_from(op, onto, window["kernel_size"]).inverse()
        else:
            kernel_map = self._map_from(op, onto, implementation, window).inverse()
        features = onto._require_same_coords(op, kernel_map.coords, run(self.features, kernel_map))
        dropped = jnp.maximum(self.dropped, onto.dropped)
        return dataclasses.replace(onto, features=features, dropped=dropped)

    def _origin_from(self, op: str, onto: "SparseTensor", kernel_size: Ints) -> KernelMap:
        """The map that made these rows, which must have started from those of `onto`."""
        advice = "With stride=, the layer builds a map of its own between any two tensors."
        source = self._origin and self._origin._input
        start = source and (self._history[:-1], source.shape, len(source.valid))
        if self._origin is None or start != (onto._history, onto.shape, len(onto.valid)):
            raise ValueError(
                f"{op}: x must be one strided layer on from onto, but x is {self._describe()}, "
                f"and onto is {onto._describe()}. {advice}"
            )
        if self._origin.kernel_size != kernel_size:
            raise ValueError(
                f"{op}: kernel_size is {kernel_size}, but the layer that it undoes has "
                f"{self._origin.kernel_size}. {advice}"
            )
        return self._origin

    def _map_from(
        self, op: str, onto: "SparseTensor", implementation: Implementation, window: dict[str, Any]
    ) -> KernelMap:
        """A new map from the rows of `onto` to these, whatever made them."""
        geometry = _geometry.strided(op, onto.shape, **window)
        if self.shape not in (geometry.out_shape, geometry.without_expansion().out_shape):
            raise ValueError(
                f"{op}: x is on a grid of {self.shape}, but this kernel, stride, padding and "
                f"dilation lead from the {onto.shape} of onto to {geometry.out_shape}"
            )
        geometry = geometry._replace(out_shape=self.shape)
        rows = dict(out_coords=self.coords, valid=self.valid, dropped=jnp.zeros_like(self.dropped))
        return _maps.link(op, onto.coords, rows, geometry, "ignore", implementation)


def check_tensor(op: str, name: str, x: Any) -> None:
    if not isinstance(x, SparseTensor):
        raise TypeError(f"{op}: {name} is a {type(x).__name__}, but must be a SparseTensor")
    checks.shape(op, f"{name}.valid", x.valid, ["N"], "(use vmap for stacked tensors)")


def over_map(
    op: str, x: SparseTensor, kernel_map: KernelMap, run: Callable[[Array], Array]
) -> SparseTensor:
    """`run(x.features)` on the output rows of a map, which must start from those of `x`."""
    features, source = run(x.features), kernel_map._input or kernel_map
    if source.shape != x.shape:
        raise ValueError(
            f"{op}: kernel_map was built for a grid of {source.shape}, but the tensor is "
            f"{x._describe()}"
        )
    features = x._require_same_coords(
        op, jnp.where(source.valid[:, None], source.coords, -1), features
    )
    if kernel_map._input is None:
        return x._with_features(features)
    out = x._through(f"a map of kernel_size={kernel_map.kernel_size}", kernel_map, features)
    return dataclasses.replace(out, coords=jnp.where(out.valid[:, None], out.coords, -1))


@operation("tensors")
def concatenate(tensors: Sequence[SparseTensor]) -> SparseTensor:
    """Concatenates the channels of tensors that have the same rows, as a skip connection does.

    Args:
      tensors: A list of at least one tensor.

    Returns:
      A tensor on the same rows, with the channels of them all.

    Raises:
      TypeError: If `tensors` is not a list of `SparseTensor`.
      ValueError: If the tensors do not have the same rows.

    Examples:
      >>> x = SparseTensor([[1.0]], [[0, 0, 0, 0]], (1, 1, 1))
      >>> concatenate([x, x + x]).features.tolist()
      [[1.0, 2.0]]
    """
    op = "concatenate"
    if not isinstance(tensors, Sequence) or not tensors:
        raise TypeError(f"{op}: tensors must be a list of at least one SparseTensor")
    check_tensor(op, "an operand", tensors[0])
    return tensors[0]._combine(op, lambda *parts: jnp.concatenate(parts, 1), tensors[1:])
