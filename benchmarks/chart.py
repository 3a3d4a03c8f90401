"""Draw the README's chart of speed-ups from the benchmarks' JSON. Needs matplotlib."""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt

from benchmarks.report import OURS, by_contender

BARS = {  # family: {workload: label}
    "rays": {
        "distortion_loss large": "distortion_loss with gradient",
        "render large": "render with gradient",
        "march chair": "march",
        "hash_encode 2**21": "hash_encode with gradient",
        "ngp training step": "Instant-NGP training step",
    },
    "scatter": {
        "segment_sum uniform width 128 float32": "segment_sum, uniform ids",
        "segment_sum zipf width 128 bfloat16": "segment_sum, skewed ids, bfloat16",
    },
    "sparse": {
        "sparse map lidar": "kernel map",
        "sparse conv lidar 64 float16 forward": "sparse conv",
        "sparse conv lidar 64 float16 with gradients": "sparse conv with gradients",
        "sparse U-Net step one sweep": "sparse U-Net training step",
    },
    "bev": {
        "voxel_pool with gradient, BEVDepth float32, from cells": "voxel_pool with gradient",
        "lift_splat with gradients, BEVDepth float32, from cells": "lift_splat with gradients",
    },
    "pixels": {
        "subtract 7680x3840": "packed subtract",
        "blend 2 of 7680x3840": "multi-band blend",
    },
}


def over_fastest_peer(rows, workload):
    """The speed-up, and the name of that peer."""
    peers = [row for row in rows if row["workload"] == workload and row["contender"] != OURS]
    ours = by_contender(rows, OURS).get(workload)
    if not (ours and peers):
        raise SystemExit(f"error: the figures lack {workload!r}, or a peer for it")
    best = min(peers, key=lambda row: row["micros"])
    return best["micros"] / ours["micros"], best["contender"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("json", type=Path)
    parser.add_argument("picture", type=Path)
    args = parser.parse_args()
    results = json.loads(args.json.read_text())

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "chart", "font.size": 9})
    figure, axes = plt.subplots(figsize=(7.5, 4.4), layout="constrained")
    for family, labels in BARS.items():
        found = [over_fastest_peer(results["rows"], workload) for workload in labels]
        bars = axes.barh(list(labels.values()), [factor for factor, _ in found], label=family)
        axes.bar_label(bars, [f"{factor:.1f}x {peer}" for factor, peer in found], padding=4)
    axes.axvline(1, color="black", linewidth=0.7)
    axes.invert_yaxis()
    axes.margins(x=0.22, y=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel(f"Speed-up over the fastest peer, on an {results['device']}")
    axes.legend(frameon=False, loc="center right")
    figure.savefig(args.picture, metadata={"Date": None} if args.picture.suffix == ".svg" else None)


if __name__ == "__main__":
    main()
