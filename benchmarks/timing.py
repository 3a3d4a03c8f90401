"""How one contender is timed."""

import dataclasses
import itertools
import re
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import jax
import numpy as np

Event = tuple[float, float, str]  # start and end in microseconds, and the kernel's name

# A call this short may be bound by the host, whose speed wanders. Its best of three tries counts.
HOST_BOUND_MICROS = 200


@dataclasses.dataclass
class Timing:
    """The time of one call by each clock that can see it."""

    wall_micros: float | None = None
    gpu_micros: float | None = None  # the time that the GPU is busy, by a profiler
    temporary_bytes: int | None = None

    @property
    def micros(self) -> float:
        return self.gpu_micros or self.wall_micros


def speedup(ours: Timing, other: Timing) -> float | None:
    """By GPU time if both have one, or else by wall time. None if they share no clock."""
    if ours.gpu_micros and other.gpu_micros:
        return other.gpu_micros / ours.gpu_micros
    return ours.wall_micros and other.wall_micros and other.wall_micros / ours.wall_micros


def wall_micros(call: Callable[[], Any], wait: Callable[[Any], Any]) -> float:
    """The median time per call over five runs of back-to-back calls, about 30 ms each."""

    def seconds(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            result = call()
        wait(result)
        return (time.perf_counter() - start) / calls

    seconds(1)
    once = seconds(1)
    calls = int(np.clip(0.03 / once, 1, 200))
    return 1e6 * (once if once > 0.2 else float(np.median([seconds(calls) for _ in range(5)])))


def gpu_events(work: Callable[[], Any]) -> list[Event]:
    """All that the GPU does during `work`, by JAX's profiler."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = options.host_tracer_level = 0
    options.enable_hlo_proto = False  # or it would copy out every live program
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            work()
        profile = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
        planes = [plane for plane in profile.planes if plane.name.startswith("/device:GPU")]
        lines = [line for plane in planes for line in plane.lines if line.name.startswith("Stream")]
        return sorted((e.start_ns / 1e3, e.end_ns / 1e3, e.name) for x in lines for e in x.events)


def busy_micros(events: Iterable[Event]) -> float:
    """The time that sorted events cover. Kernels may overlap."""
    busy = reached = 0.0
    for start, end, _ in events:
        busy, reached = busy + max(0, end - max(start, reached)), max(reached, end)
    return busy


def micros_by_kernel(events: Iterable[Event], calls: int) -> dict[str, float]:
    """The time of one call in each kernel, by its name without namespaces or parameters."""
    found: dict[str, float] = {}
    for start, end, name in events:
        short = re.sub(r"void |(\w+|\(anonymous namespace\))::|\(.*", "", name)[:100]
        found[short] = found.get(short, 0) + (end - start) / calls
    return found


class Jax:
    """A jitted function, to be lowered, compiled and then measured.

    `iterations` divides the times of a function that loops.
    """

    def __init__(self, fn: Callable, *args: Any, iterations: int = 1, **compiler_options: Any):
        self.fn, self.args, self.iterations, self.options = fn, args, iterations, compiler_options
        self.kernels: dict[str, float] = {}  # after `measure`, the microseconds in each

    def lower(self) -> None:
        """Traces the function under the caller's mesh and settings. Any thread may then compile."""
        self.args = jax.device_put(self.args)
        self._lowered = jax.jit(self.fn).lower(*self.args)

    def compile(self) -> None:
        self._compiled = self._lowered.compile(self.options or None)

    def measure(self) -> Timing:
        args, compiled = self.args, self._compiled
        timed = lambda: wall_micros(lambda: compiled(*args), jax.block_until_ready)
        wall = timed()
        if wall < HOST_BOUND_MICROS:
            wall = min(wall, timed(), timed())
        timing = Timing(wall / self.iterations, None, compiled.memory_analysis().temp_size_in_bytes)
        if jax.default_backend() == "gpu":
            calls = int(np.clip(1e5 / wall, 1, 10))

            def work() -> None:
                for _ in range(calls):
                    jax.block_until_ready(compiled(*args))

            events = gpu_events(work)
            if not events:
                raise RuntimeError("the profiler saw nothing on the GPU; is CUPTI installed?")
            bounds = np.linspace(0, len(events), calls + 1).round().astype(int)  # calls are alike
            each = [busy_micros(events[first:end]) for first, end in itertools.pairwise(bounds)]
            timing.gpu_micros = float(np.median(each)) / self.iterations
            self.kernels = micros_by_kernel(events, calls * self.iterations)
        return timing


class Torch:
    """A PyTorch peer. Its GPU time comes from PyTorch's profiler.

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
        with torch.profiler.profile(activities=activities) as profile:
            for _ in range(self.calls):
                call()
            torch.cuda.synchronize()
        busy = sum(event.self_device_time_total for event in profile.key_averages())
        del call
        torch.cuda.empty_cache()
        return Timing(wall, busy / self.calls)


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
