"""What a JAX user can write without this library. Sums are in float32."""

import jax
import jax.numpy as jnp


def pool(features, cells, grid):
    (nx, ny, nz), batch, channels = grid, len(cells), features.shape[-1]
    x, y, z = jnp.moveaxis(cells.reshape(batch, -1, 3), -1, 0)
    inside = (x >= 0) & (x < nx) & (y >= 0) & (y < ny) & (z >= 0) & (z < nz)
    size = batch * ny * nx
    ids = jnp.where(inside, (jnp.arange(batch)[:, None] * ny + y) * nx + x, size)
    rows = features.reshape(-1, channels).astype(jnp.float32)
    return jax.ops.segment_sum(rows, ids.ravel(), size).astype(features.dtype)


def lift(depth, context):
    return depth[..., None] * context[:, :, None]


def splat(depth, context, cells, grid):
    return pool(lift(depth, context), cells, grid)


def splat_stored(depth, context, cells, grid):
    return pool(jax.lax.optimization_barrier(lift(depth, context)), cells, grid)


def splat_and_gradients(depth, context, cells, grid):
    """The backward pass by hand, which is faster than autodiff's."""
    out = splat(depth, context, cells, grid)
    lifted = jax.ShapeDtypeStruct((*depth.shape, context.shape[-1]), depth.dtype)
    (g,) = jax.linear_transpose(lambda x: pool(x, cells, grid), lifted)(out)
    g = jax.lax.optimization_barrier(g)
    return out, (g * context[:, :, None]).sum(-1), (g * depth[..., None]).sum(2)
