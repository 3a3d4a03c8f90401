"""How one contender is timed."""

import collections
import contextlib
import dataclasses
import fcntl
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

# A call this short may be bound by the host, whose speed wanders. Its best of three tries counts.
HOST_BOUND_MICROS = 200


@dataclasses.dataclass
class Timing:
    micros: float
    temporary_bytes: int | None = None
    wall_micros: float | None = None  # where `micros` counts kernels alone


@contextlib.contextmanager
def gpu_to_ourselves() -> Iterator[None]:
    """Benchmarks in several processes may compile at once, but they take turns to be timed."""
    with open(Path(tempfile.gettempdir()) / f"jax_ext_benchmarks_{os.getuid()}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def wall_micros(call: Callable[[], Any], wait: Callable[[Any], Any]) -> float:
    """The median time per call over five runs of back-to-back calls, about 30 ms each."""

    def seconds(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            result = call()
        wait(result)
        return (time.perf_counter() - start) / calls

    with gpu_to_ourselves():
        seconds(1)
        once = seconds(1)
        calls = int(np.clip(0.03 / once, 1, 200))
        return 1e6 * (once if once > 0.2 else float(np.median([seconds(calls) for _ in range(5)])))


class Jax:
    """A jitted function, by wall time. `iterations` divides that of a function that loops."""

    def __init__(self, fn: Callable, *args: Any, iterations: int = 1, **compiler_options: Any):
        self.fn, self.args, self.iterations, self.options = fn, args, iterations, compiler_options

    def measure(self) -> Timing:
        self.args = jax.device_put(self.args)
        self.compiled = jax.jit(self.fn).lower(*self.args).compile(self.options or None)
        timed = lambda: wall_micros(lambda: self.compiled(*self.args), jax.block_until_ready)
        micros = timed()
        if micros < HOST_BOUND_MICROS:
            micros = min(micros, timed(), timed())
        return Timing(micros / self.iterations, self.compiled.memory_analysis().temp_size_in_bytes)

    def events(self, calls: int) -> list[tuple[float, float, str]]:
        """After `measure`: the start, end and name of all that the GPU does, by the profiler."""
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = options.host_tracer_level = 0
        with gpu_to_ourselves(), tempfile.TemporaryDirectory() as folder:
            with jax.profiler.trace(folder, profiler_options=options):
                for _ in range(calls):
                    jax.block_until_ready(self.compiled(*self.args))
            file = next(Path(folder).rglob("*.xplane.pb"))
            return sorted(
                (event.start_ns / 1e3, (event.start_ns + event.duration_ns) / 1e3, event.name)
                for plane in jax.profiler.ProfileData.from_file(str(file)).planes
                for line in (plane.lines if plane.name.startswith("/device:GPU") else ())
                for event in (line.events if line.name.startswith("Stream") else ())
            )

    def kernels(self, calls: int = 5) -> dict[str, float]:
        """Microseconds in each GPU kernel."""
        totals: dict[str, float] = collections.defaultdict(float)
        for start, end, name in self.events(calls):
            totals[name] += (end - start) / calls / self.iterations
        return totals


class JaxOnGpu(Jax):
    """A jitted function, by the time that the GPU is busy. Without one, by wall time."""

    def measure(self, calls: int = 10) -> Timing:
        wall = super().measure()
        if jax.default_backend() != "gpu":
            return wall
        busy = reached = 0.0
        for start, end, _ in self.events(calls):  # kernels may overlap
            busy, reached = busy + max(0, end - max(start, reached)), max(reached, end)
        return Timing(busy / calls / self.iterations, wall.temporary_bytes, wall.micros)


class Torch:
    """A PyTorch peer, by the time in its kernels alone, which leaves out Python's overhead.

    `prepare` imports the peer, moves its inputs and returns the function to time.
    """

    def __init__(self, prepare: Callable[[], Callable[[], Any]], calls: int = 10):
        self.prepare, self.calls = prepare, calls

    def measure(self) -> Timing:
        import torch

        call = self.prepare()
        call()  # may compile or tune
        wall = wall_micros(call, lambda _: torch.cuda.synchronize())
        activities = [torch.profiler.ProfilerActivity.CUDA]
        with gpu_to_ourselves(), torch.profiler.profile(activities=activities) as profile:
            for _ in range(self.calls):
                call()
            torch.cuda.synchronize()
        busy = sum(event.self_device_time_total for event in profile.key_averages())
        del call
        torch.cuda.empty_cache()
        return Timing(busy / self.calls, wall_micros=wall)


class Host:
    """Anything that has finished when it returns, by wall time. `prepare` is as for `Torch`."""

    def __init__(self, prepare: Callable[[], Callable[[], Any]]):
        self.prepare = prepare

    def measure(self) -> Timing:
        call, times = self.prepare(), [0.0]
        while len(times) < 6 and sum(times) < 1:
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
        return Timing(1e6 * min(times[1:]))


def with_grad(fn: Callable, differentiated: int) -> Callable:
    """Forward and backward. The cotangent is the output, so that neither is optimised away."""

    def both(*args: Any) -> Any:
        out, pull = jax.vjp(lambda *x: fn(*x, *args[differentiated:]), *args[:differentiated])
        return out, pull(out)

    return both
