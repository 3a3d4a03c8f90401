"""The published tables and chart say what the files of results say."""

from xml.etree import ElementTree

import pytest

from benchmarks import chart, figures, publish
from benchmarks.report import OURS, Report
from benchmarks.timing import Jax

RUNS = figures.runs()
REMEDY = "run python -m benchmarks.publish"


def run(*rows, **facts):
    return facts | dict(rows=[dict(workload="w", contender=name) | row for name, row in rows])


def test_the_tables_are_those_of_the_results():
    page = publish.PAGE.read_text("utf-8")
    assert publish.with_tables(page, RUNS) == page, REMEDY


def test_no_figure_is_left_out_of_the_tables():
    page, names = publish.PAGE.read_text("utf-8"), figures.contests(RUNS)
    assert [name for name in names if f"`{name}`" not in page and not name.endswith(" x10")] == []


def test_the_chart_is_that_of_the_results():
    texts = [text.text for text in ElementTree.parse(publish.CHART).iterfind(".//{*}text")]
    labels, _, captions = zip(*chart.bars(figures.contests(RUNS)), strict=True)
    assert [text for text in texts if text in chart.BARS.values()] == list(labels), REMEDY
    assert texts[-len(captions) :] == list(captions), REMEDY


@pytest.mark.parametrize(
    ("ours", "other", "expected"),
    [
        (dict(gpu_micros=2, wall_micros=4), dict(gpu_micros=6, wall_micros=40), (3, "x")),
        (dict(gpu_micros=2, wall_micros=4), dict(wall_micros=2), (0.5, "x")),
        (dict(wall_micros=4), dict(gpu_micros=6), None),
        (dict(gpu_micros=2), dict(wall_micros=40), None),
    ],
)
def test_both_sides_are_compared_by_the_same_clock(ours, other, expected):
    contest = figures.contests({"a": run((OURS, ours), ("x", other))})["w"]
    assert figures.over_fastest(contest) == expected


def test_a_measured_figure_displaces_a_stated_one_and_a_repeated_one_is_refused():
    stated, measured = run((OURS, dict(gpu_micros=1)), method="?"), run((OURS, dict(gpu_micros=2)))
    assert figures.contests({"a": stated, "b": measured})["w"][OURS]["gpu_micros"] == 2
    with pytest.raises(ValueError, match="b repeats 'w'"):
        figures.contests({"a": measured, "b": measured})


def test_a_run_can_be_published(tmp_path):
    report = Report()
    report.compare("double", Jax(lambda x: 2 * x, 1.0), {"plain JAX": Jax(lambda x: x + x, 1.0)})
    figures.write(tmp_path / "run.json", dict(device="this one"), report.rows)
    page = publish.with_tables("<!-- times: ^d -->\nstale\n<!-- end -->", figures.runs(tmp_path))
    assert "| Workload | jax_ext | plain JAX | Speed-up |" in page
    assert "| `double` | " in page and "stale" not in page
