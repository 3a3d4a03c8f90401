"""Photographs with their cameras, and the scene that holds them."""

import dataclasses
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ext.scenes._cameras import Cameras

MAX_PIXELS = 2**31 - 1  # pixels are indexed in int32


class Batch(NamedTuple):
    """Random rays from `Views.draw`.

    Attributes:
        origins: Where each ray starts.
        directions: Unit vectors.
        colors: RGBA from 0 to 1. The colour is not multiplied by alpha.
        view: The index of each ray's photograph.
    """

    origins: Annotated[Array, "rays 3"]
    directions: Annotated[Array, "rays 3"]
    colors: Annotated[Array, "rays 4"]
    view: Annotated[Array, "rays"]


class Runs(NamedTuple):
    """Masks, as the runs of neighbouring rows of `Views.pixels` that they keep.

    A kept pixel's rank is the number of kept pixels before it, so a random rank is a random kept
    pixel. Masks have few runs, so this is far smaller than a list of those pixels.
    """

    starts: Any  # [R]: the first row of each run
    ranks: Any  # [R + 1]: the rank of that row, and then the number of kept pixels
    view_ranks: Any  # [V + 1]: the same for each view
    views: Any  # the views that keep any pixel


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Views:
    """Photographs of any sizes, each with its camera, as a pytree. Build them with `create`.

    The arrays start on the host. Move them once, with `jax.device_put(views)`, and pass the result
    to a jitted function as an argument.

    Attributes:
        cameras: The `Cameras`. `dataclasses.replace` can swap in others of the same sizes.
        pixels: Every image in turn, row by row, as uint8 RGBA.
        offsets: Where each image starts in `pixels`.
        runs: The masks in a private form, or None. Read them with `mask`.
        names: A tuple with each photograph's name. It is static.
    """

    cameras: Cameras
    pixels: Annotated[Any, "pixels 4"]
    offsets: Annotated[Any, "views"]
    runs: Runs | None
    names: tuple[str, ...] = dataclasses.field(metadata=dict(static=True))

    @classmethod
    def create(
        cls,
        cameras: Cameras,
        images: Sequence[Annotated[Any, "height width channels"]],
        *,
        masks: Sequence[Annotated[Any, "height width"] | None] | None = None,
        names: Sequence[str] | None = None,
    ) -> "Views":
        """Views from arrays on the host.

        Args:
            cameras: One camera for each photograph.
            images: uint8 RGB or RGBA images, each of its camera's size.
            masks: For each image, an array that is true at the pixels to use, or None to use all.
            names: A name for each image. The default is "0", "1" and so on.

        Returns:
            Views that hold a copy of the pixels, on the host.

        Raises:
            ValueError: If a count, a shape or a dtype is wrong, or there are 2**31 pixels or more.
        """
        names = [str(i) for i in range(len(cameras))] if names is None else names
        masks = [None] * len(cameras) if masks is None else masks
        for what, given in dict(images=images, masks=masks, names=names).items():
            if len(given) != len(cameras):
                raise ValueError(f"Views: there are {len(cameras)} cameras but {len(given)} {what}")
        pixels, slots = allocate(cameras)
        for name, image, mask, slot in zip(names, images, masks, slots, strict=True):
            image, size = np.asarray(image), slot.shape[:2]
            if image.dtype != np.uint8 or image.shape not in ((*size, 3), (*size, 4)):
                raise ValueError(
                    f"Views: image {name} must be uint8 of shape {size} with 3 or 4 channels, "
                    f"not {image.dtype} of shape {image.shape}"
                )
            if mask is not None and np.shape(mask) != size:
                raise ValueError(f"Views: mask {name} must be {size}, not {np.shape(mask)}")
            slot[..., 3], slot[..., : image.shape[2]] = 255, image
        return assemble(cameras, pixels, [mask_edges(mask) for mask in masks], names)

    def __len__(self) -> int:
        """The number of photographs."""
        return len(self.names)

    def image(self, view: int) -> Annotated[np.ndarray, "height width 4"]:
        """The photograph at index `view`, on the host, as float32 RGBA from 0 to 1."""
        return self._stored(view) / np.float32(255)

    def mask(self, view: int) -> Annotated[np.ndarray, "height width"] | None:
        """True at the usable pixels of photograph `view`, or None if no photograph has a mask."""
        start, height, width = self._extent(view)
        if self.runs is None:
            return None
        starts, ranks = np.asarray(self.runs.starts) - start, np.asarray(self.runs.ranks)
        own = (starts >= 0) & (starts < height * width)
        changes = np.zeros(height * width + 1, np.int8)
        changes[starts[own]], changes[(starts + np.diff(ranks))[own]] = 1, -1
        return changes[:-1].cumsum(dtype=np.int8).astype(bool).reshape(height, width)

    def draw(self, key: Array, n: int) -> Batch:
        """Rays through the centres of random pixels. They are differentiable in the cameras.

        Every view is equally likely, and so is every pixel that its mask keeps.

        Args:
            key: A JAX random key.
            n: How many rays to draw, with replacement. It is static.

        Returns:
            The rays, with their colours and the index of their photographs.

        Raises:
            ValueError: If the masks leave no pixel to draw.
        """
        return _jitted_draw(self, key, n)

    def _extent(self, view: int) -> tuple[int, int, int]:
        view = range(len(self))[view]
        height, width = np.asarray(self.cameras.sizes)[view].tolist()
        return int(np.asarray(self.offsets)[view]), height, width

    def _stored(self, view: int) -> np.ndarray:
        start, height, width = self._extent(view)
        return np.asarray(self.pixels[start : start + height * width]).reshape(height, width, 4)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Scene:
    """A capture, moved so that +z is up and the part worth detail lies in `[-1, 1]^3`.

    Attributes:
        train: The `Views` to train on.
        test: The held-out `Views`.
        points: The capture's sparse points. There may be none.
        point_colors: Their RGB from 0 to 1.
        to_world: The similarity transform from these coordinates back to the file's, in float64.
            Keep it on the host, since JAX would round it to float32.
    """

    train: Views
    test: Views
    points: Annotated[Any, "points 3"] = dataclasses.field(
        default_factory=lambda: np.zeros((0, 3), np.float32)
    )
    point_colors: Annotated[Any, "points 3"] = dataclasses.field(
        default_factory=lambda: np.zeros((0, 3), np.float32)
    )
    to_world: Annotated[Any, "4 4"] = dataclasses.field(default_factory=lambda: np.eye(4))

    @property
    def unbounded(self) -> bool:
        """Whether the images show surroundings: their borders are neither clear nor one colour."""
        return self._surroundings()[0]

    @property
    def backdrop(self) -> Annotated[np.ndarray, "3"] | None:
        """The plain RGB colour at the borders of opaque images, or None if there is none."""
        return self._surroundings()[1]

    def _surroundings(self) -> tuple[bool, np.ndarray | None]:
        images = map(self.train._stored, range(len(self.train)))
        border = np.concatenate([e for x in images for e in (x[0], x[-1], x[:, 0], x[:, -1])]) / 255
        typical = np.median(border, 0)
        if typical[3] < 0.5:
            return False, None
        if (np.abs(border - typical).max(1) < 0.03).mean() > 0.8:
            return False, typical[:3].astype(np.float32)
        return True, None


def allocate(cameras: Cameras) -> tuple[np.ndarray, list[np.ndarray]]:
    """An unfilled `Views.pixels`, and the `[H, W, 4]` part of it that belongs to each camera."""
    sizes = np.asarray(cameras.sizes, np.int64)
    ends = sizes.prod(1).cumsum()
    if ends[-1] > MAX_PIXELS:
        raise ValueError(f"Views: the images have {ends[-1]:,} pixels, and the limit is 2**31 - 1")
    pixels = np.empty((ends[-1], 4), np.uint8)
    parts = np.split(pixels, ends[:-1])
    return pixels, [part.reshape(*size, 4) for part, size in zip(parts, sizes, strict=True)]


def mask_edges(mask: Any) -> np.ndarray | None:
    """`[R, 2]`: where each run of kept pixels starts and ends."""
    if mask is None:
        return None
    flat = np.asarray(mask, bool).ravel()
    return np.flatnonzero(np.diff(flat, prepend=False, append=False)).reshape(-1, 2)


def assemble(
    cameras: Cameras, pixels: np.ndarray, edges: list[np.ndarray | None], names: Sequence[str]
) -> Views:
    """Views from what `allocate` and `mask_edges` gave."""
    areas = np.asarray(cameras.sizes, np.int64).prod(1)
    offsets, runs = areas.cumsum() - areas, None
    if any(own is not None for own in edges):
        spans = [
            offset + (np.array([[0, area]]) if own is None else own)
            for own, area, offset in zip(edges, areas, offsets, strict=True)
        ]
        counts = np.array([np.diff(own).sum() for own in spans])
        starts, ends = np.concatenate(spans).T
        ranks, view_ranks = (np.append(0, x.cumsum()) for x in (ends - starts, counts))
        runs = Runs(*(x.astype(np.int32) for x in (starts, ranks, view_ranks, counts.nonzero()[0])))
    return Views(cameras, pixels, offsets.astype(np.int32), runs, tuple(names))


def _draw(views: Views, key: Array, n: int) -> Batch:
    first, second = (jax.random.bits(key, (2, n), np.uint32) >> 1).astype(np.int32)
    sizes, runs = views.cameras.sizes, views.runs
    if runs is None:
        view = first % len(views)
        pixel = second % (sizes[:, 0] * sizes[:, 1])[view]
    else:
        if not len(runs.views):
            raise ValueError("Views.draw: the masks leave no pixel to draw")
        view = runs.views[first % len(runs.views)]
        rank = runs.view_ranks[view] + second % jnp.diff(runs.view_ranks)[view]
        run = jnp.searchsorted(runs.ranks, rank, side="right", method="scan_unrolled") - 1
        pixel = runs.starts[run] + (rank - runs.ranks[run]) - views.offsets[view]
    row, column = jnp.divmod(pixel, sizes[view, 1])
    rays = views.cameras.rays(view, jnp.stack([column, row], -1).astype(float) + 0.5)
    colors = views.pixels[views.offsets[view] + pixel].astype(np.float32) / 255
    return Batch(*rays, colors, view)


_jitted_draw = jax.jit(_draw, static_argnums=2)
