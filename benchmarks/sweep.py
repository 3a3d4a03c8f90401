"""Look for cliffs: run each op beside plain JAX on seeded shapes, with default options.

A case fails if it takes more than 1.1 times the GPU time of the best plain form and more than 5
microseconds longer, or more than 1.3 times its own at the next width that is a multiple of 16. The
exit status is 1 if any does. The likeliest cliffs come first, so a short run is of use too.
"""

import argparse
import collections
import dataclasses
import importlib
import itertools
import json
import os
import re
import sys
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent import futures
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks.sweep_cases import Case, Contest, NoData
from benchmarks.sweep_timing import LONG_MICROS, Program, time_on_gpu
from jax_ext import default_implementation

FAMILIES = sorted(path.parent.name for path in Path(__file__).parent.glob("*/sweep.py"))
MOST_RATIO, SLACK_MICROS, MOST_WIDTH_RATIO = 1.1, 5, 1.3
PASSING = ("ok", "skipped")
_WAVE_SECONDS = 15  # after which what has compiled is timed, while the rest goes on compiling

Row = dict[str, Any]


def verdict(ours: float, plain: float | None, rounder: float | None) -> str:
    """From GPU times. `plain` is None where every plain form ran out of memory."""
    if plain is not None and ours > max(MOST_RATIO * plain, plain + SLACK_MICROS):
        return "cliff"
    return "width" if rounder is not None and ours > MOST_WIDTH_RATIO * rounder else "ok"


def _in_turn(lists: Iterable[Sequence[Any]]) -> Iterator[Any]:
    return (x for row in itertools.zip_longest(*lists) for x in row if x is not None)


def cases(families: Sequence[str], rounds: int, seed: int, small: bool) -> dict[str, Case]:
    """By name, in the order to run. A family's shapes do not depend on which others are chosen."""
    stages = collections.defaultdict(list)
    for family in families:
        module = importlib.import_module(f"benchmarks.{family}.sweep")
        rng = np.random.default_rng([seed, zlib.crc32(family.encode())])
        last = getattr(module, "LAST", []) if rounds else []
        for stage, drawn in enumerate(
            [module.KNOWN, *(module.draw(rng) for _ in range(rounds)), last]
        ):
            sized = [case.within(module.SMALL) if small else case for case in drawn]
            stages[stage].append([(f"{family}.{case.name}", case) for case in sized])
    return dict(pair for lists in stages.values() for pair in _in_turn(lists))


@dataclasses.dataclass
class Compiled:
    """Programs that take the same arguments. Ours is the first."""

    make: Callable[[], Sequence[Any]]
    programs: list[Program]


def _out_of_memory(error: Exception) -> bool:
    return "RESOURCE_EXHAUSTED" in str(error) or "out of memory" in str(error).lower()


def _compile(contest: Contest, with_plain: bool) -> Compiled:
    inputs = jax.jit(contest.inputs).trace(*contest.given)
    program = lambda fn: Program(jax.jit(fn).lower(*inputs.out_info).compile())
    programs = [program(contest.ours)]
    for form in contest.plain if with_plain else ():
        try:
            programs.append(program(form))
        except jax.errors.JaxRuntimeError as error:
            if not _out_of_memory(error):
                raise
    make = inputs.lower().compile()
    return Compiled(lambda: make(*contest.given), programs)


def compile_case(case: Case) -> list[Compiled]:
    """The case, and then ours alone at the rounder width, if there is one."""
    rounder = [_compile(other.contest(), False)] if (other := case.rounder()) else []
    return [_compile(case.contest(), True), *rounder]


def _time_by_wall(compiled: Compiled) -> None:
    """Plain forms that run out of memory are dropped."""
    args, (ours, *plain) = jax.block_until_ready(compiled.make()), compiled.programs
    ours.time_by_wall(args)
    for program in plain:
        try:
            program.time_by_wall(args)
        except jax.errors.JaxRuntimeError as error:
            if not _out_of_memory(error):
                raise
            compiled.programs.remove(program)


def _row(name: str, own: Compiled, rounder: Compiled | None = None) -> Row:
    ours, *forms = own.programs
    plain = min(forms, key=lambda program: program.gpu, default=None)
    times = ours.gpu, plain and plain.gpu, rounder and rounder.programs[0].gpu
    row = dict(zip(("gpu", "plain_gpu", "rounder_gpu"), times, strict=True))
    row |= dict(wall=ours.wall, plain_wall=plain and plain.wall)
    return dict(case=name, verdict=verdict(*times), **row, kernels=ours.kernels)


def measure(wave: dict[str, futures.Future]) -> Iterator[Row]:
    """Times cases that have compiled. One that fails is reported, and the others go on."""
    ready = {}
    for name, future in wave.items():
        try:
            for compiled in future.result():
                _time_by_wall(compiled)
            ready[name] = future.result()
        except NoData as error:
            yield dict(case=name, verdict="skipped", reason=str(error))
        except Exception as error:
            yield dict(case=name, verdict="error", reason=f"{type(error).__name__}: {error}"[:500])
    short = lambda compiled: [p for p in compiled.programs if p.wall < LONG_MICROS]
    jobs = [(x.make, short(x)) for parts in ready.values() for x in parts if short(x)]
    if jobs and jax.default_backend() == "gpu":
        time_on_gpu(jobs)
    yield from (_row(name, *parts) for name, parts in ready.items())


def _is_disturbed(row: Row) -> bool:
    """Whether XLA's autotuner ran on the GPU during the timing."""
    return any("RedzoneAllocator" in name for name in row.get("kernels", ()))


def _needs_second_timing(row: Row) -> bool:
    """A stall behind the autotuner looks like a long call, and would make a cliff or hide one."""
    times = (row.get(name) or 0 for name in ("gpu", "plain_gpu", "rounder_gpu"))
    return row["verdict"] in ("cliff", "width") or max(times) >= LONG_MICROS


def run(chosen: dict[str, Case], seconds: float, jobs: int) -> Iterator[list[Row]]:
    """Compiles and times in turns, since XLA tunes on the GPU while it compiles.

    A long compilation is not waited for, and may disturb a timing. So a doubtful case is timed
    again in the next wave, and that verdict stands unless the autotuner shows in it.
    """
    deadline, waiting = time.monotonic() + seconds, iter(chosen.items())
    pool, compiling = futures.ThreadPoolExecutor(jobs), {}
    doubted: dict[str, Row] = {}
    while (left := deadline - time.monotonic()) > 0:
        for name, case in itertools.islice(waiting, max(3 * jobs - len(compiling), 0)):
            compiling[name] = pool.submit(compile_case, case)
        if not compiling:
            break
        futures.wait(compiling.values(), min(left, _WAVE_SECONDS))
        # Those that have not started wait for the next wave, or they would disturb the timing.
        postponed = [name for name, future in compiling.items() if future.cancel()]
        waiting = itertools.chain([(name, chosen[name]) for name in postponed], waiting)
        futures.wait([f for f in compiling.values() if not f.cancelled()], _WAVE_SECONDS / 3)
        wave = {name: compiling.pop(name) for name, f in list(compiling.items()) if f.done()}
        rows = list(measure({n: f for n, f in wave.items() if not f.cancelled()}))
        settled = []
        for row in rows:
            is_final = doubted.pop(row["case"], None) and not _is_disturbed(row)
            if is_final or not _needs_second_timing(row):
                settled.append(row)
            else:
                doubted[row["case"]], compiling[row["case"]] = row, wave[row["case"]]
        yield settled
    yield list(doubted.values())
    pool.shutdown(wait=False, cancel_futures=True)


def describe(row: Row) -> str:
    if "reason" in row:
        return f"{row['verdict']:7} {row['case']}: {row['reason'].splitlines()[0]}"
    columns = ("gpu", "plain_gpu", "rounder_gpu", "wall", "plain_wall")
    times = "".join(f"{row[name]:10.1f}" if row[name] else f"{'-':>10}" for name in columns)
    ratio = f"{row['gpu'] / row['plain_gpu']:7.2f}" if row["plain_gpu"] else f"{'-':>7}"
    return f"{row['verdict']:7}{ratio}{times}  {row['case']}"


def _arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    add = parser.add_argument
    add("families", nargs="*", help=f"any of {', '.join(FAMILIES)}; all by default")
    add("--match", default="", help="only cases whose names match this pattern")
    add("--rounds", type=int, default=8, help="random cases of each op, after the known ones")
    add("--seed", type=int, default=0, help="of the random cases")
    add("--seconds", type=float, default=float("inf"), help="start no case after this long")
    add("--jobs", type=int, default=min(os.cpu_count() or 1, 16), help="compiling threads")
    add("--json", type=Path, help="write the figures here as they come")
    add("--resume", type=Path, help="leave out the cases that passed in this earlier --json")
    add("--small", action="store_true", help="tiny sizes, to try the sweep itself")
    add("--list", action="store_true", help="name the cases, and run none")
    args = parser.parse_args(argv)
    if unknown := set(args.families) - set(FAMILIES):
        parser.error(f"no family {', '.join(unknown)}; choose from {', '.join(FAMILIES)}")
    if args.jobs < 1 or min(args.rounds, args.seed) < 0:
        parser.error("--jobs must be positive, and --rounds and --seed not negative")
    try:
        pattern = re.compile(args.match)
    except re.error as error:
        parser.error(f"--match is not a regular expression: {error}")
    found = cases(args.families or FAMILIES, args.rounds, args.seed, args.small)
    args.cases = {name: case for name, case in found.items() if pattern.search(name)}
    if not args.cases:
        parser.error(f"no case matches {args.match!r}; see --list")
    try:
        earlier = json.loads(args.resume.read_text())["rows"] if args.resume else []
        args.passed = [r for r in earlier if r["verdict"] == "ok" and r["case"] in args.cases]
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"--resume: {args.resume} is not the JSON of a sweep: {error!r}")
    return args


def main(argv: Sequence[str] | None = None) -> int:
    args = _arguments(argv)
    rows, done = args.passed, {row["case"] for row in args.passed}
    chosen = {name: case for name, case in args.cases.items() if name not in done}
    if args.list:
        print("\n".join(chosen))
        return 0
    facts = dict(
        device=jax.devices()[0].device_kind,
        jax=jax.__version__,
        implementation=default_implementation(),
        seed=args.seed,
    )
    print(", ".join(f"{name} {value}" for name, value in facts.items()))
    titles = "".join(f"{x:>10}" for x in ("GPU us", "plain", "rounder", "wall us", "plain"))
    print(f"{'ratio':>14}{titles}", flush=True)
    for wave in itertools.chain(
        [[]], run(chosen, args.seconds, args.jobs)
    ):  # a bad path fails early
        rows += wave
        for row in wave:
            print(describe(row), flush=True)
        if args.json:
            args.json.write_text(json.dumps(facts | dict(rows=rows), indent=1) + "\n")

    failed = [row for row in rows if row["verdict"] not in PASSING]
    counts = collections.Counter(row["verdict"] for row in rows)
    counts["not reached"] = len(args.cases) - len(rows)
    print("", *map(describe, failed), ", ".join(f"{n} {x}" for x, n in counts.items()), sep="\n")
    return int(bool(failed))


if __name__ == "__main__":
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.9")
    status = main()
    sys.stdout.flush()
    os._exit(status)  # a compiling thread cannot be stopped, and may take minutes more
