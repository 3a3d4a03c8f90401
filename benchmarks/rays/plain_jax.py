"""The fastest forms that we know without this library."""

import jax
import jax.numpy as jnp
from jax import lax


def scan_by_cumsum(x, starts, ray_ids):
    """Exclusive scan per ray. Fast, but loses digits as the batch grows."""
    before = jnp.cumsum(x) - x
    return before - before[starts[ray_ids]]


def scan_by_flags(x, starts, ray_ids):
    """Exclusive scan per ray, accurate."""
    first = jnp.arange(x.size) == starts[ray_ids]
    step = lambda a, b: (jnp.where(b[1], b[0], a[0] + b[0]), a[1] | b[1])
    return lax.associative_scan(step, (x, first))[0] - x


def ray_total(scan, x, starts, ray_ids):
    """Sum per ray. The cumsum form avoids atomics, which crawl on one long ray."""
    if scan is not scan_and_total_by_cumsum:
        return jax.ops.segment_sum(x, ray_ids, starts.size, indices_are_sorted=True)
    running = jnp.concatenate([jnp.zeros_like(x[:1]), jnp.cumsum(x, 0)])
    return jnp.diff(running[jnp.append(starts, len(x))], axis=0)


@jax.custom_vjp
def scan_and_total_by_cumsum(x, starts, ray_ids):
    """scan_by_cumsum with a backward pass that needs no atomics."""
    return scan_by_cumsum(x, starts, ray_ids)


def reverse_scan(saved, g):
    starts, ray_ids = saved
    running = jnp.cumsum(g)
    return running[jnp.append(starts[1:], g.size)[ray_ids] - 1] - running, None, None


scan_and_total_by_cumsum.defvjp(lambda x, *where: (scan_by_cumsum(x, *where), where), reverse_scan)


def distortion(scan, w, deltas, ts, starts, ray_ids):
    w_before, wt_before = scan(w, starts, ray_ids), scan(w * ts, starts, ray_ids)
    terms = 2 * w * (ts * w_before - wt_before) + w * w * deltas / 3
    return ray_total(scan, terms, starts, ray_ids)


def render(scan, sigmas, colors, deltas, ts, starts, ray_ids):
    """Colour, opacity, depth and distortion of each ray."""
    tau = sigmas * deltas
    w = jnp.exp(-scan(tau, starts, ray_ids)) * -jnp.expm1(-tau)
    total = lambda x: ray_total(scan, x, starts, ray_ids)
    loss = distortion(scan, w, deltas, ts, starts, ray_ids)
    return total(w[:, None] * colors), total(w), total(w * ts), loss


def dense_distortion(w, deltas, ts):
    before = lambda x: jnp.cumsum(x, -1) - x
    return (2 * w * (ts * before(w) - before(w * ts)) + w * w * deltas / 3).sum(-1)


def dense_render(sigmas, colors, deltas, ts):
    tau = sigmas * deltas
    w = jnp.exp(tau - jnp.cumsum(tau, -1)) * -jnp.expm1(-tau)
    return (
        (w[..., None] * colors).sum(-2),
        w.sum(-1),
        (w * ts).sum(-1),
        dense_distortion(w, deltas, ts),
    )


SCANS = (scan_by_cumsum, scan_and_total_by_cumsum)  # the fast ones
