"""Rewrite the tables and the chart in docs/ from benchmarks/results/. The chart needs matplotlib.

A table stands between `<!-- KIND: PATTERN -->` and `<!-- end -->`. The pattern picks its workloads.
"""

import argparse
import re
from pathlib import Path
from typing import Any

from benchmarks import chart, figures
from benchmarks.figures import Contest, Row
from benchmarks.report import OURS, timing_of

DOCS = Path(__file__).parents[1] / "docs"
PAGE, CHART = DOCS / "performance.md", DOCS / "speedups.svg"
TABLE = re.compile(r"(<!-- (times|memory|runs): (.*?) -->\n)(?s:.*?)(<!-- end -->)")


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 10 else f"{value:.1f}"


def _markdown(head: list[str], rows: list[list[str]], align: str = "--:") -> str:
    lines = [head, ["---", *[align] * (len(head) - 1)], *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _time(row: Row | None) -> str:
    if row is None:
        return ""
    return _number(timing_of(row).micros) + "ʷ" * ("gpu_micros" not in row) + "ˢ" * row["stated"]


def times(contests: dict[str, Contest]) -> str:
    others = list(dict.fromkeys(x for contest in contests.values() for x in contest if x != OURS))
    rows = []
    for workload, contest in contests.items():
        floor, lead = contest[OURS].get("floor_micros"), figures.over_fastest(contest)
        cells = [_time(contest[OURS]), _number(floor) if floor else ""]
        cells += [_time(contest.get(name)) for name in others]
        rows.append([f"`{workload}`", *cells, f"{lead[0]:.2f}" if lead else ""])
    head = ["Workload", OURS, "Floor", *others, "Speed-up"]
    used = [column for column in zip(head, *rows, strict=True) if any(column[1:])]
    head, *rows = map(list, zip(*used, strict=True))
    return _markdown(head, rows)


def memory(contests: dict[str, Contest]) -> str:
    names = [OURS, "plain JAX"]
    size = lambda row: _number(row.get("temporary_bytes", 0) / 2**20)
    rows = [[f"`{name}`", *(size(contest[x]) for x in names)] for name, contest in contests.items()]
    return _markdown(["Workload", *names], rows)


def sources(runs: dict[str, dict[str, Any]]) -> str:
    rows = []
    for name, run in runs.items():
        versions = ", ".join(f"{package} {number}" for package, number in run["versions"].items())
        how = f"Stated. {run['method']}" if "method" in run else run.get("note", "Measured.")
        rows.append([f"`{name}`", run["device"], run.get("commit", ""), versions, how])
    return _markdown(["File", "Card", "Commit", "Versions", "How"], rows, "---")


def with_tables(page: str, runs: dict[str, dict[str, Any]]) -> str:
    contests = figures.contests(runs)

    def table(match: re.Match) -> str:
        opening, kind, pattern, closing = match.groups()
        write = dict(times=times, memory=memory, runs=sources)[kind]
        given = runs if kind == "runs" else contests
        chosen = {name: value for name, value in given.items() if re.search(pattern, name)}
        text = write(chosen) if chosen else "None of these has been measured yet.\n"
        return f"{opening}\n{text}\n{closing}"

    return TABLE.sub(table, page)


def main() -> None:
    argparse.ArgumentParser(prog="python -m benchmarks.publish", description=__doc__).parse_args()
    runs = figures.runs()
    PAGE.write_text(with_tables(PAGE.read_text("utf-8"), runs), "utf-8")
    chart.draw(figures.contests(runs), CHART)


if __name__ == "__main__":
    main()
