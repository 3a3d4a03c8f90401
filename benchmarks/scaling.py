"""Check, in the benchmarks' JSON, that ten times the size costs at most twelve times as much."""

import argparse
import json
import sys
from pathlib import Path

from benchmarks.report import OURS, by_contender

LIMIT = 12
LEAST_BYTES = 2**20  # below which temporaries are mostly alignment


def growth(rows):
    """`{workload: (time, memory)}`, as factors, for each that also ran at ten times the size."""
    ours = by_contender(rows, OURS)
    memory = lambda row: max(row["temporary_bytes"] or 0, LEAST_BYTES)
    return {
        name: (large["micros"] / small["micros"], memory(large) / memory(small))
        for name, small in ours.items()
        if (large := ours.get(f"{name} x10"))
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("json", type=Path)
    found = growth(json.loads(parser.parse_args().json.read_text())["rows"])
    for name, (time, memory) in found.items():
        print(f"{name:60} time {time:5.1f}x  temporaries {memory:5.1f}x")
    if not found:
        sys.exit("error: no workload was run at both sizes")
    if over := [name for name, factors in found.items() if max(factors) > LIMIT]:
        sys.exit(f"more than {LIMIT} times: {'; '.join(over)}")


if __name__ == "__main__":
    main()
