"""Comparing contenders on a workload, and printing and keeping the figures."""

import dataclasses
import re
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.timing import Jax, Timing, Torch, speedup

OURS = "jax_ext"


@dataclasses.dataclass
class Report:
    """A family's `run(report)` calls `compare` once for each workload that it `wants`."""

    match: str = ""
    contenders: str = ""
    kernels: bool = False
    rows: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    _waiting: list[tuple] = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        block = jnp.ones(1 << (28 if jax.default_backend() == "gpu" else 22), jnp.float32)
        self.bytes_per_micro = 2 * block.nbytes / Jax(lambda x: x + 1, block).measure().micros

    def wants(self, *workloads: str) -> bool:
        """Ask before making large inputs."""
        return any(re.search(self.match, name) for name in workloads)

    def compare(
        self, workload: str, ours: Any, peers: dict[str, Any], floor_bytes: float = 0
    ) -> None:
        """Time ours and each peer. A peer given as a list of forms is credited with its fastest."""
        if not self.wants(workload):
            return
        for name, forms in {OURS: ours, **peers}.items():
            if re.search(self.contenders, name):
                job = (workload, name, forms, floor_bytes / self.bytes_per_micro)
                self._waiting.append(job) if isinstance(forms, Torch) else self._time(*job)

    def finish(self) -> None:
        """Time the PyTorch peers. They come last, since their profiler may slow later launches."""
        while self._waiting:
            self._time(*self._waiting.pop(0))

    def _time(self, workload: str, name: str, forms: Any, floor: float) -> None:
        try:
            timings = [form.measure() for form in (forms if isinstance(forms, list) else [forms])]
        except ModuleNotFoundError as error:
            print(f"{workload:44} {name:22} not run: {error}", flush=True)
            return
        timing = min(timings, key=lambda timing: timing.micros)
        figures = dataclasses.asdict(timing) | dict(floor_micros=floor if name == OURS else None)
        figures = {key: round(value, 1) for key, value in figures.items() if value}
        self.rows.append(dict(workload=workload, contender=name) | figures)
        own = by_contender(self.rows, OURS).get(workload)
        print(f"{workload:44} {name:22} {_describe(timing, own, floor)}", flush=True)
        if self.kernels and name == OURS and isinstance(forms, Jax):
            for kernel, micros in forms.kernels.items():
                print(f"    {micros:9.1f} us  {kernel}", flush=True)


def by_contender(rows: list[dict[str, Any]], name: str) -> dict[str, dict[str, Any]]:
    return {row["workload"]: row for row in rows if row["contender"] == name}


def timing_of(row: dict[str, Any]) -> Timing:
    return Timing(*(row.get(field.name) for field in dataclasses.fields(Timing)))


def _describe(timing: Timing, ours: dict[str, Any] | None, floor: float) -> str:
    clocks = dict(GPU=timing.gpu_micros, wall=timing.wall_micros)
    parts = [f"{clock} {micros:9.1f} us" for clock, micros in clocks.items() if micros]
    if ours and (factor := speedup(timing_of(ours), timing)):
        parts.append(f"{factor:7.2f}x")
    if floor:
        parts.append(f"{floor / timing.micros:4.0%} of floor speed")
    if timing.temporary_bytes is not None:
        parts.append(f"temp {timing.temporary_bytes / 2**20:.1f} MiB")
    return "  ".join(parts)
