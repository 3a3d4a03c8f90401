"""Ray marching, volume rendering and losses for radiance fields.

`march` places samples along rays through an `OccupancyGrid`, `render` composites them, and `trace`
does both for whole frames. `importance_sample` and `interlevel_loss` serve proposal networks.

The compositing ops take samples in either of two layouts. Dense samples have the shape
`[*batch, samples]`, and a result for each ray has the shape `[*batch]`. Packed samples have the
shape `[samples]` and come with a `Packing`, and a result for each ray has the shape
`[packing.num_rays]`. In the annotations, `*rays` stands for whichever of the two applies. A packed
sample that no ray owns is padding: it gives 0 and gets gradient 0, even if it holds NaN.
"""

from jax_ext.fields import hash_encode
from jax_ext.rays._accumulate import accumulate
from jax_ext.rays._box import intersect_box
from jax_ext.rays._distortion import distortion_loss
from jax_ext.rays._importance import importance_sample
from jax_ext.rays._interlevel import interlevel_loss
from jax_ext.rays._march import march
from jax_ext.rays._occupancy import OccupancyGrid
from jax_ext.rays._packing import Packing
from jax_ext.rays._render import (
    Rendering,
    render,
    render_alpha,
    weights_from_alpha,
    weights_from_density,
)
from jax_ext.rays._samples import Samples, compact
from jax_ext.rays._scan import cumprod, cumsum
from jax_ext.rays._trace import Traced, trace

__all__ = [
    "OccupancyGrid",
    "Packing",
    "Rendering",
    "Samples",
    "Traced",
    "accumulate",
    "compact",
    "cumprod",
    "cumsum",
    "distortion_loss",
    "hash_encode",
    "importance_sample",
    "interlevel_loss",
    "intersect_box",
    "march",
    "render",
    "render_alpha",
    "trace",
    "weights_from_alpha",
    "weights_from_density",
]
