"""Time jax_ext, plain JAX and the PyTorch libraries on the same inputs."""

import argparse
import importlib
import json
import os
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU
os.environ.setdefault("JAX_EXT_TRIAL_KERNELS", "1")

import jax

from benchmarks.report import Report

SUITES = sorted(path.parent.name for path in Path(__file__).parent.glob("*/suite.py"))
# The modules that each name runs. "ngp" gathers the parts of Instant-NGP from several suites.
MODULES = {name: [f"{name}.suite"] for name in SUITES} | {
    "ngp": ["fields.suite", "rays.sampling", "nerf.suite"]
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(MODULES)}; all by default")
    parser.add_argument("--match", default="", help="only workloads that match this pattern")
    parser.add_argument("--contenders", default="", help="only contenders that match this pattern")
    parser.add_argument(
        "--kernels", action="store_true", help="list the time in each of our kernels"
    )
    parser.add_argument("--json", type=Path, help="also write the figures here")
    args = parser.parse_args()
    if unknown := set(args.suites) - set(MODULES):
        parser.error(f"no suite {', '.join(unknown)}; choose from {', '.join(MODULES)}")

    report = Report(args.match, args.contenders, args.kernels)
    facts = dict(
        device=jax.devices()[0].device_kind,
        jax=jax.__version__,
        copy_terabytes_per_second=round(report.bytes_per_micro / 1e6, 3),
    )
    print(", ".join(f"{name} {value}" for name, value in facts.items()))
    try:
        for module in dict.fromkeys(m for suite in args.suites or SUITES for m in MODULES[suite]):
            importlib.import_module(f"benchmarks.{module}").run(report)
        report.finish()
    finally:
        if args.json:
            args.json.write_text(json.dumps(facts | dict(rows=report.rows), indent=1) + "\n")


if __name__ == "__main__":
    main()
