"""Everything that a program can name: functions, classes, members, arguments and flags.

At a release, record it with `python -m tests.releases.surface > tests/releases/vX_Y/surface.json`.
"""

import contextlib
import dataclasses
import importlib
import inspect
import io
import json
import pkgutil
import re
import sys
from unittest import mock

import jax_ext
from jax_ext import examples


def _parameters(value):
    """Each as `"name kind"`, or `"name kind default"`. Other values than functions have none."""
    try:
        parameters = inspect.signature(value).parameters.values()
    except (TypeError, ValueError):
        return []
    default = lambda p: [] if p.default is p.empty else [re.sub(" at 0x\\w+", "", repr(p.default))]
    return [" ".join([p.name, p.kind.name, *default(p)]) for p in parameters]


def _members(cls):
    fields = (
        [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    )
    own = [name for base in cls.__mro__ if "jax_ext" in base.__module__ for name in vars(base)]
    return [name for name in [*fields, *own] if name[0] != "_" or name == "__call__"]


def _flags(example):
    main, printed = importlib.import_module(f"jax_ext.examples.{example}").main, io.StringIO()
    with (
        mock.patch.object(sys, "argv", [example, "--help"]),
        contextlib.redirect_stdout(printed),
        contextlib.suppress(SystemExit),
    ):
        main()
    return re.findall(r"^  (--[\w-]+)", printed.getvalue(), re.MULTILINE)


def _public_modules(package):
    return [m.name for m in pkgutil.iter_modules(package.__path__) if not m.name.startswith("_")]


def surface():
    families = [f"jax_ext.{name}" for name in _public_modules(jax_ext) if name != "examples"]
    found = {f"{name} {flag}": [] for name in _public_modules(examples) for flag in _flags(name)}
    for module in map(importlib.import_module, ["jax_ext", *families]):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            found[path] = _parameters(value.__init__ if hasattr(value, "iter_modules") else value)
            if inspect.isclass(value):
                found |= {
                    f"{path}.{m}": _parameters(getattr(value, m, None)) for m in _members(value)
                }
    return found


if __name__ == "__main__":
    lines = [f" {json.dumps(name)}: {json.dumps(x)}" for name, x in sorted(surface().items())]
    print("{\n" + ",\n".join(lines) + "\n}")
