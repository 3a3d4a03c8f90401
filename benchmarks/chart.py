"""The README's chart of speed-ups."""

from pathlib import Path

from benchmarks.figures import Contest, over_fastest

BARS = {  # workload: label
    "distortion_loss large": "distortion_loss with gradient",
    "render large": "render with gradients",
    "march chair": "march",
    "hash_encode 2**21": "hash_encode with gradient",
    "mlp 32-64-64-16 2**18 with gradients": "mlp with gradients",
    "rasterize room_1m with gradients": "splats with gradients",
    "segment_sum uniform width 128 float32": "segment_sum, uniform ids",
    "segment_sum zipf width 128 bfloat16": "segment_sum, skewed ids, bfloat16",
    "sparse map lidar": "kernel map",
    "sparse conv lidar 64 float16 with gradients": "sparse conv with gradients, 64 channels",
    "sparse conv lidar 256 float16 with gradients": "the same, 256 channels",
    "sparse conv deepest 256 float16 with gradients": "the same, on 1,204 voxels",
    "sparse U-Net step one sweep": "sparse U-Net training step",
    "voxel_pool with gradient, BEVDepth float32, from cells": "voxel_pool with gradient",
    "lift_splat with gradients, BEVDepth float32, from cells": "lift_splat with gradients",
    "deformable attention with gradients": "deformable attention with gradients",
    "knn, lidar": "knn",
    "rotated IoU, 4,096 x 4,096": "rotated IoU",
    "rotated IoU, 4,096 x 4,096, on one object": "the same, when every pair overlaps",
    "NMS, 4,096": "NMS",
    "subtract 7680x3840": "packed subtract",
    "blend 2 of 7680x3840": "multi-band blend",
}


def bars(contests: dict[str, Contest]) -> list[tuple[str, float, str]]:
    """The label, the length and the caption of each bar that has been measured."""
    found = []
    for workload, label in BARS.items():
        if workload in contests:
            factor, name = over_fastest(contests[workload])
            stated = " (stated)" * contests[workload][name]["stated"]
            found.append((label, factor, f"{factor:.2f}x {name}{stated}"))
    return found


def draw(contests: dict[str, Contest], path: Path) -> None:
    import matplotlib.pyplot as plt

    labels, factors, captions = zip(*bars(contests), strict=True)
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "chart", "font.size": 9})
    figure, axes = plt.subplots(figsize=(7.5, 0.8 + 0.24 * len(labels)), layout="constrained")
    for label, factor, caption in zip(labels, factors, captions, strict=True):
        plain = "plain JAX" in caption or "fallback" in caption
        bar = axes.barh(label, factor - 1, left=1, color="darkgray" if plain else "tab:blue")
        axes.annotate(caption, (1, 0.5), (4, 0), bar[0], "offset points", va="center")
    axes.axvline(1, color="black", linewidth=0.7)
    axes.set(xscale="log", xlim=(min(factors) / 1.2, 12 * max(factors)))
    axes.set_xticks(ticks := [1, 2, 4, 8, 16, 32, 64], [f"{tick:g}x" for tick in ticks])
    axes.minorticks_off()
    axes.invert_yaxis()
    axes.margins(y=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("Speed-up over the fastest alternative: a library (blue) or jnp code (grey)")
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
