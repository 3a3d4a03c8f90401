"""The files of figures in benchmarks/results/, from which the docs' tables and chart are made.

A file has the facts of one run, and its `rows`. A file with a `method` holds stated figures: these
benchmarks did not measure them, and the method says how they were obtained.
"""

import json
from pathlib import Path
from typing import Any

from benchmarks.report import OURS, timing_of
from benchmarks.timing import speedup

FOLDER = Path(__file__).parent / "results"

Row = dict[str, Any]
Contest = dict[str, Row]  # the rows of one workload, by contender


def write(path: Path, facts: dict[str, Any], rows: list[Row]) -> None:
    """With one row to a line, so that a diff shows which figures moved."""
    head = "".join(f" {json.dumps(key)}: {json.dumps(value)},\n" for key, value in facts.items())
    body = ",\n".join(f"  {json.dumps(row)}" for row in rows)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f'{{\n{head} "rows": [\n{body}\n ]\n}}\n')


def runs(folder: Path = FOLDER) -> dict[str, dict[str, Any]]:
    return {path.name: json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))}


def contests(found: dict[str, dict[str, Any]]) -> dict[str, Contest]:
    """Each workload for which we have a figure. A measured figure displaces a stated one."""
    merged: dict[str, Contest] = {}
    for name, run in sorted(found.items(), key=lambda item: "method" in item[1]):
        for row in run["rows"]:
            row = row | dict(stated="method" in run)
            kept = merged.setdefault(row["workload"], {}).setdefault(row["contender"], row)
            if kept is not row and kept["stated"] == row["stated"]:
                raise ValueError(f"{name} repeats {row['workload']!r}; delete the older figure")
    return {workload: contest for workload, contest in merged.items() if OURS in contest}


def over_fastest(contest: Contest) -> tuple[float, str] | None:
    """Our least speed-up, and over whom."""
    ours, found = timing_of(contest[OURS]), []
    for name, row in contest.items():
        if name != OURS and (factor := speedup(ours, timing_of(row))):
            found.append((factor, name))
    return min(found, default=None)
