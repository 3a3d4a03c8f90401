"""Timing many compiled programs quickly: a few calls each, and one run of the profiler for all."""

import dataclasses
import functools
import itertools
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.timing import Event, busy_micros, gpu_events, micros_by_kernel

LONG_MICROS = 20_000  # beside which the host's time is nothing, so the profiler is not needed
_RUN_MICROS, _MOST_CALLS, _PROFILED_CALLS = 2000, 20, 3


@dataclasses.dataclass
class Program:
    """`gpu` is the time that the GPU is busy. Without a GPU, and in a long call, it is `wall`."""

    compiled: Callable
    wall: float | None = None
    gpu: float | None = None
    kernels: dict[str, float] = dataclasses.field(default_factory=dict)  # the time in each

    def note(self, events: Sequence[Event]) -> None:
        """From the events of `_PROFILED_CALLS` calls."""
        self.gpu = busy_micros(events) / _PROFILED_CALLS
        self.kernels = micros_by_kernel(events, _PROFILED_CALLS)

    def run(self, args: Sequence[Any], calls: int) -> float:
        """Microseconds for each of some back-to-back calls."""
        start = time.perf_counter()
        for _ in range(calls):
            result = self.compiled(*args)
        jax.block_until_ready(result)
        return 1e6 * (time.perf_counter() - start) / calls

    def time_by_wall(self, args: Sequence[Any]) -> None:
        """Keeps the time from an earlier try if that was shorter."""
        micros = self.run(args, 1)  # also loads the kernels
        if micros < 50 * LONG_MICROS:
            micros = self.run(args, 1)
        if micros < LONG_MICROS:
            calls = min(_MOST_CALLS, 1 + int(_RUN_MICROS / micros))
            micros = min(self.run(args, calls) for _ in range(2))
        self.wall = self.gpu = min(micros, self.wall or micros)


@functools.cache
def _marker() -> tuple[Callable[[], Any], frozenset[str]]:
    """A call that stands out among the events, since nothing else takes cube roots; its kernels."""
    x, root = jnp.ones(1), jax.jit(jnp.cbrt)
    mark = lambda: root(x).block_until_ready()
    mark()
    return mark, frozenset(name for _, _, name in gpu_events(mark))


def between(events: Sequence[Event], markers: Collection[str]) -> list[Sequence[Event]]:
    """The events from each marker to the next."""
    marks = [place for place, (_, _, name) in enumerate(events) if name in markers]
    return [events[first + 1 : last] for first, last in itertools.pairwise(marks)]


# What makes the arguments, and the programs that take them.
Job = tuple[Callable[[], Sequence[Any]], Sequence[Program]]


def time_on_gpu(jobs: Sequence[Job]) -> None:
    """Sets `gpu` of each program. Only one job's arguments are alive at a time."""
    mark, markers = _marker()
    timed = [program for _, programs in jobs for program in programs]

    def work() -> None:
        for make, programs in jobs:
            args = jax.block_until_ready(make())
            for program in programs:
                program.run(args, 1)  # for the caches, and a CUDA graph's new addresses
                mark()
                program.run(args, _PROFILED_CALLS)
                mark()
            del args

    spans = between(gpu_events(work), markers)
    if len(spans) == 2 * len(timed) - 1:
        for program, events in zip(timed, spans[::2], strict=True):
            program.note(events)
        return
    print("The profiler's markers do not add up; profiling one program at a time.", flush=True)
    for make, programs in jobs:
        args = jax.block_until_ready(make())
        for program in programs:
            events = gpu_events(functools.partial(program.run, args, _PROFILED_CALLS))
            if not events:
                raise RuntimeError("the profiler saw nothing on the GPU; is CUPTI installed?")
            program.note(events)
