"""From cameras to a bird's-eye view: by pooling frustums, or by deformable attention."""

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
