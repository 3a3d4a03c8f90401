"""A program that was written for an earlier release still finds all that it names.

Each release's folder also has the examples from its docs, which run as doctests. Never edit them.
"""

import json
from pathlib import Path

import pytest

from tests.releases.surface import surface

RECORDS = sorted(Path(__file__).parent.glob("v*/surface.json"))


def breaks(old, new):
    """How calls that fitted the parameters `old` could fail, or mean something else, with `new`."""
    old, new = ([text.split(" ", 2) for text in parameters] for parameters in (old, new))
    now = {name: (place, kind, default) for place, (name, kind, *default) in enumerate(new)}
    for place, (name, kind, *default) in enumerate(old):
        if name not in now:
            yield f"{name} is gone"
        elif kind.startswith("POSITIONAL") and now[name][:2] != (place, kind):
            yield f"{name} has moved"
        elif default and default != now[name][2]:
            yield f"the default of {name} has changed"
    for name, kind, *default in new:
        if not (default or kind.startswith("VAR") or name in [p[0] for p in old]):
            yield f"{name} is new and required"


@pytest.mark.parametrize("record", RECORDS, ids=lambda path: path.parent.name)
def test_every_released_call_still_fits(record):
    released, current = json.loads(record.read_text()), surface()
    assert sorted(released.keys() - current.keys()) == []
    assert [
        (name, why) for name, old in released.items() for why in breaks(old, current[name])
    ] == []


def test_each_kind_of_break_is_noticed():
    a, b, c = "a POSITIONAL_OR_KEYWORD", "b POSITIONAL_OR_KEYWORD 1", "c KEYWORD_ONLY"
    assert list(breaks([a, b], [a, b, f"{c} None"])) == []
    assert list(breaks([a, b], [a, c])) == ["b is gone", "c is new and required"]
    assert list(breaks([a, b], [b, a])) == ["a has moved", "b has moved"]
    assert list(breaks([b], [b.replace("1", "2")])) == ["the default of b has changed"]
