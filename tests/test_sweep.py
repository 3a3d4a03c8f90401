"""The sweep for cliffs: its rule, its command, and that the contenders compute the same thing."""

import json

import jax
import numpy as np
import pytest

from benchmarks import sweep, sweep_timing
from benchmarks.sweep_cases import ORDERS, Case, Contest, NoData, indices, noise
from tests.support import assert_close

# Sizes that choose between the forms of an op. Each value is tried with one op at least.
VARIANTS = ("layout", "kernel", "stride")


def examples():
    """A small float32 case of each op, with gradients if it has them, and one of each variant.

    Only the first that each function builds runs without `--thorough`.
    """
    drawn = sweep.cases(sweep.FAMILIES, rounds=8, seed=0, small=True)
    seen = set()
    for name, case in sorted(drawn.items(), key=lambda pair: not pair[1].sizes.get("grad")):
        variants = {(case.build, size, case.sizes[size]) for size in VARIANTS if size in case.sizes}
        if not (traits := {case.build, (case.build, case.op), *variants}) <= seen:
            marks = [pytest.mark.thorough] if case.build in seen else []
            seen |= traits
            case = case.replace(dtype="float32") if "dtype" in case.sizes else case
            yield pytest.param(case, id=f"{name.split('.')[0]}.{case.name}", marks=marks)


@pytest.mark.parametrize("case", list(examples()))
def test_the_contenders_agree(case):
    try:
        contest = case.contest()
    except NoData as error:
        pytest.skip(str(error))
    with jax.default_matmul_precision("highest"):
        args = jax.jit(contest.inputs)(*contest.given)
        ours = jax.tree.leaves(jax.jit(lambda *x: contest.view(contest.ours(*x)))(*args))
        assert contest.plain
        assert all(np.any(np.asarray(y)) for y in ours)
        for form in contest.plain:
            plain = jax.jit(lambda *x, form=form: contest.plain_view(form(*x)))(*args)
            assert_close(jax.tree.leaves(plain), ours, contest.tolerance)


@pytest.mark.parametrize(
    ("times", "verdict"),
    [
        ((109, 100, None), "ok"),
        ((111, 100, None), "cliff"),
        ((14.9, 10, None), "ok"),
        ((15.1, 10, 100), "cliff"),
        ((129, 500, 100), "ok"),
        ((131, 500, 100), "width"),
        ((131, None, None), "ok"),
    ],
)
def test_the_rule(times, verdict):
    assert sweep.verdict(*times) == verdict


def test_widths_are_held_against_the_next_multiple_of_16():
    rounder = [Case(noise, width=width).rounder() for width in (1, 81, 96)]
    assert [case and case.sizes["width"] for case in rounder] == [16, 96, None]


def test_a_seed_gives_the_same_shapes_whichever_families_are_chosen():
    names = lambda families, seed: [
        n for n in sweep.cases(families, 2, seed, False) if n[:4] == "rays"
    ]
    assert names(["rays"], 0) == names(["bev", "rays"], 0) != names(["rays"], 1)


def test_indices_have_their_patterns():
    ids = {order: np.asarray(indices(order, 20_000, 100)) for order in ORDERS}
    shares = {order: np.bincount(x, minlength=100) / 20_000 for order, x in ids.items()}
    assert all(len(x) == 100 for x in shares.values())
    assert (np.diff(ids["sorted"]) >= 0).all()
    assert (
        max(shares["uniform"].max(), shares["sorted"].max()) < 0.02 < 0.1 < shares["skewed"].max()
    )


EVENTS = [(0, 9, "inputs"), (10, 11, "mark"), (12, 18, "a"), (15, 21, "b"), (22, 23, "mark")]
EVENTS += [(24, 99, "inputs"), (100, 101, "mark"), (102, 108, "c"), (110, 111, "mark")]


@pytest.mark.parametrize(
    ("traces", "micros"), [([EVENTS], [3, 2]), ([EVENTS[:-1], EVENTS[2:3], EVENTS[:1]], [2, 3])]
)
def test_one_profile_is_split_at_its_markers_or_else_taken_again(traces, micros, monkeypatch):
    traces = iter(traces)
    monkeypatch.setattr(sweep_timing, "_marker", lambda: (lambda: None, {"mark"}))
    monkeypatch.setattr(sweep_timing, "gpu_events", lambda work: (work(), next(traces))[1])
    programs = [sweep_timing.Program(lambda: 0) for _ in range(2)]
    sweep_timing.time_on_gpu([(tuple, [program]) for program in programs])
    assert [program.gpu for program in programs] == micros


def toy(kind):
    """Each form returns the time that it is to be credited with."""
    if kind == "absent":
        raise NoData("no scan")
    quick, slow, broken = lambda x: x + 10, lambda x: x + 100, lambda x: x @ x[1:]
    ours, *plain = dict(fast=[quick, slow], slow=[slow, slow, quick], broken=[broken, quick])[kind]
    return Contest(ours, plain, lambda: (np.zeros(5, np.float32),))


@pytest.fixture
def toys(monkeypatch):
    cases = {kind: Case(toy, kind=kind) for kind in ("broken", "absent", "slow", "fast")}
    monkeypatch.setattr(sweep, "cases", lambda *_: cases)
    monkeypatch.setattr(sweep, "time_on_gpu", lambda jobs: None)
    monkeypatch.setattr(sweep_timing.Program, "run", lambda p, x, calls: p.compiled(*x)[0].item())
    return cases


def test_one_disturbed_timing_makes_no_cliff(toys, monkeypatch):
    delays, time_by_wall = iter([1000]), sweep_timing.Program.time_by_wall

    def disturbed(program, args):
        time_by_wall(program, args)
        program.gpu += next(delays, 0)

    monkeypatch.setattr(sweep_timing.Program, "time_by_wall", disturbed)
    assert sweep.main(["--match", "fast"]) == 0
    assert next(delays, None) is None


@pytest.mark.parametrize("stalled_try", [0, 1])
def test_one_stalled_timing_hides_no_cliff(stalled_try, toys, monkeypatch, tmp_path):
    run, measure, tries = sweep_timing.Program.run, sweep.measure, []
    stall = lambda: 100_000 * (len(tries) - 1 == stalled_try)
    monkeypatch.setattr(sweep, "measure", lambda wave: tries.append(wave) or measure(wave))
    monkeypatch.setattr(sweep_timing.Program, "run", lambda *args: run(*args) + stall())
    assert sweep.main(["--match", "slow", "--json", str(tmp_path / "sweep.json")]) == 1
    (row,) = json.loads((tmp_path / "sweep.json").read_text())["rows"]
    assert (row["gpu"], row["plain_gpu"]) == (100, 10)


def test_the_command(toys, tmp_path, capsys):
    file = str(tmp_path / "sweep.json")
    assert sweep.main(["--jobs", "1", "--json", file]) == 1
    rows = {row["case"]: row for row in json.loads((tmp_path / "sweep.json").read_text())["rows"]}
    assert [rows[name]["verdict"] for name in toys] == ["error", "skipped", "cliff", "ok"]
    assert (rows["slow"]["gpu"], rows["slow"]["plain_gpu"]) == (100, 10)

    capsys.readouterr()
    assert sweep.main(["--resume", file, "--list"]) == 0
    assert capsys.readouterr().out.split() == ["broken", "absent", "slow"]
    assert sweep.main(["--seconds", "0"]) == 0
    assert "4 not reached" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["ray"], "no family ray"),
        (["bev", "--match", "cumsum"], "no case matches"),
        (["--match", "("], "--match"),
        (["--jobs", "0"], "--jobs must be positive"),
        (["bev", "--resume", __file__], "not the JSON of a sweep"),
    ],
)
def test_bad_arguments_are_named(argv, message, capsys):
    with pytest.raises(SystemExit):
        sweep.main(argv)
    assert message in capsys.readouterr().err
