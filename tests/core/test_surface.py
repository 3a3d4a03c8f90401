"""Each public module exports just what it lists, and has what its page of the reference needs."""

import importlib
import inspect
import pkgutil
import re
import tomllib
from pathlib import Path

import pytest

import jax_ext

ROOT = Path(__file__).parents[2]
NAMES = {module.name for module in pkgutil.iter_modules(jax_ext.__path__)} - {"examples"}
every_module = pytest.mark.parametrize("name", sorted(x for x in NAMES if x[0] != "_"))


def exported(name):
    module = importlib.import_module(f"jax_ext.{name}")
    return {key: getattr(module, key) for key in module.__all__}


@every_module
def test_nothing_is_public_by_accident(name):
    public = {key for key in vars(importlib.import_module(f"jax_ext.{name}")) if key[0] != "_"}
    assert public == set(exported(name))


@every_module
def test_every_public_name_reaches_the_reference(name):
    assert f"::: jax_ext.{name}\n" in (ROOT / "docs" / "api" / f"{name}.md").read_text()
    assert [key for key, value in exported(name).items() if not value.__doc__] == []


@every_module
def test_every_array_of_a_function_is_annotated_with_its_shape(name):
    functions = {key: f for key, f in exported(name).items() if inspect.isroutine(f)}
    bare = [
        f"{key}({argument})"
        for key, function in functions.items()
        for argument, annotation in inspect.get_annotations(function).items()
        if re.match(r"[^[]*(Array|ndarray)", text := str(annotation)) and "Annotated" not in text
    ]
    assert bare == []


def test_the_version_is_the_same_everywhere():
    assert (
        tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
        == jax_ext.__version__
    )
    assert f"\n## {jax_ext.__version__}\n" in (ROOT / "CHANGELOG.md").read_text("utf-8")
