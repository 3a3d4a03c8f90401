"""Each public module exports just what it lists, and the reference describes all of it."""

import importlib
from pathlib import Path

import pytest

FAMILIES = ("rays", "fields", "splats", "scatter", "bev", "sparse", "pixels", "points", "boxes")
MODULES = (*FAMILIES, "scenes")
REFERENCE = Path(__file__).parents[2] / "docs" / "reference.md"


@pytest.mark.parametrize("name", MODULES)
def test_nothing_is_public_by_accident(name):
    module = importlib.import_module(f"jax_ext.{name}")
    assert {key for key in vars(module) if not key.startswith("_")} == set(module.__all__)


@pytest.mark.parametrize("name", [*MODULES, "nnx"])
def test_the_reference_uses_every_public_name(name):
    text = REFERENCE.read_text()
    public = importlib.import_module(f"jax_ext.{name}").__all__
    assert [key for key in public if f"{name}.{key}" not in text] == []
