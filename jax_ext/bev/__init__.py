"""From camera features to a bird's-eye view (BEV), by pooling or by deformable attention.

`frustum_points` and `to_cells` find the grid cell of each feature pixel at each depth, and
`lift_splat` sums the depth-weighted features into those cells, as in Lift-Splat-Shoot, BEVDepth and
BEVFusion. `voxel_pool` does the same for arbitrary points. `deformable_attention` goes the other
way, as in BEVFormer: queries on the ground sample the cameras' feature maps.

Channels come last. Cells and grid sizes are given as `(x, y, z)`, and pooled grids are
`[batch, Y, X, channels]` or `[batch, Z, Y, X, channels]`.
"""

from jax_ext.bev._attention import deformable_attention
from jax_ext.bev._cells import Plan, plan
from jax_ext.bev._geometry import frustum_points, to_cells
from jax_ext.bev._lift_splat import lift_splat
from jax_ext.bev._pool import voxel_pool, voxel_unpool

__all__ = [
    "Plan",
    "deformable_attention",
    "frustum_points",
    "lift_splat",
    "plan",
    "to_cells",
    "voxel_pool",
    "voxel_unpool",
]
