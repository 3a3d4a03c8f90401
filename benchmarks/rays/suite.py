"""Value and gradient of `distortion_loss` and `render`, in float32; then sampling."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.rays import frames, peers, plain_jax, sampling, workloads
from benchmarks.timing import Jax, Torch, with_grad
from jax_ext import rays

# op: (its differentiated inputs, the fewest bytes per sample, plain JAX packed and dense)
OPS = {
    "distortion_loss": (["weights"], 28, plain_jax.distortion, plain_jax.dense_distortion),
    "render": (["sigmas", "colors"], 64, plain_jax.render, plain_jax.dense_render),
}
ITERATIONS = 200


def ours(op):
    if op == "render":
        return lambda *args: rays.render(*args)[:4]
    return rays.distortion_loss


def in_a_loop(step, count):
    """Each iteration works on the last one's gradients, so nothing can be hoisted or dropped."""

    def loop(*args):
        shapes = jax.eval_shape(step, *args)
        first = jax.tree.map(lambda s: jnp.zeros(s.shape, s.dtype), shapes)

        def body(_, carried):
            # The barrier ties the inputs to the last results without changing or copying them.
            inputs, _ = jax.lax.optimization_barrier((args[:count], carried))
            return step(*inputs, *args[count:])

        return jax.lax.fori_loop(0, ITERATIONS, body, first)

    return loop


def packed(report, case):
    host = workloads.rays(case)
    r = jax.device_put(host)
    packing = rays.Packing.from_counts(r["counts"])
    for op, (inputs, floor, plain, _) in OPS.items():
        args, count = [r[name] for name in (*inputs, "deltas", "ts")], len(inputs)
        own = with_grad(ours(op), count)

        def compare(name, time, extra, args=args, count=count, own=own, plain=plain, floor=floor):
            form = lambda scan: time(
                with_grad(partial(plain, scan), count), *args, r["starts"], r["ray_ids"]
            )
            others = {
                "plain JAX": [form(scan) for scan in plain_jax.SCANS],
                "plain JAX, accurate": form(plain_jax.scan_by_flags),
            }
            report.compare(name, time(own, *args, packing), others | extra, floor * r["ts"].size)

        compare(f"{op} {case}", Jax, {"nerfacc": Torch(partial(peers.nerfacc_step, op, host), 3)})
        if case == "step":
            looped = lambda fn, *a, count=count: Jax(
                in_a_loop(fn, count), *a, iterations=ITERATIONS
            )
            compare(f"{op} step, in a loop", looped, {})
        elif report.wants(name := f"{op} {case} x10"):
            larger = [jnp.concatenate([x] * 10) for x in args]
            counts = jnp.tile(r["counts"], 10) if case == "large" else r["counts"] * 10
            contender = Jax(own, *larger, rays.Packing.from_counts(counts))
            report.compare(name, contender, {}, 10 * floor * r["ts"].size)


def dense(report):
    r = jax.device_put(workloads.dense_rays())
    for op, (inputs, floor, _, plain) in OPS.items():
        args, count = [r[name] for name in (*inputs, "deltas", "ts")], len(inputs)
        own, floor = ours(op), floor * r["ts"].size
        peer = {"plain JAX": Jax(with_grad(plain, count), *args)}
        report.compare(f"{op} dense", Jax(with_grad(own, count), *args), peer, floor)
        report.compare(f"{op} dense, vmap", Jax(with_grad(jax.vmap(own), count), *args), {}, floor)


def frame(report, spare=5000):
    """Rays in pixel order. Those on a disc that covers 2% of the frame have 24 samples each."""
    counts = frames.disc(1080, 1920, 0.02, 24)
    starts = np.cumsum(counts) - counts
    ray_ids = np.repeat(np.arange(counts.size + 1), [*counts, spare])
    sigmas, deltas, ts, *colors = np.random.default_rng(0).random((6, ray_ids.size), np.float32)
    args = sigmas, np.stack(colors, -1), deltas / 9, ts
    for suffix, wrap in [("", lambda f: f), (" with gradients", lambda f: with_grad(f, 2))]:
        own = Jax(wrap(ours("render")), *args, rays.Packing.from_counts(counts))
        plain = [partial(plain_jax.render, scan) for scan in plain_jax.SCANS]
        forms = [Jax(wrap(form), *args, starts, ray_ids) for form in plain]
        report.compare(f"render 1080p frame{suffix}", own, {"plain JAX": forms})


def run(report):
    named = lambda case, *endings: [f"{op} {case}{end}" for op in OPS for end in ("", *endings)]
    for case in workloads.RAY_CASES:
        if report.wants(*named(case, ", in a loop", " x10")):
            packed(report, case)
    if report.wants(*named("dense", ", vmap")):
        dense(report)
    if report.wants("render 1080p frame", "render 1080p frame with gradients"):
        frame(report)
    sampling.run(report)
