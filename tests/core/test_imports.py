"""The rules that keep the families apart, and JAX's internals in one file."""

import ast
import re
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[2] / "jax_ext"
INTERNALS = re.compile(
    r"jax\.(_\w+|core|extend|interpreters|lib)(\.|$)(?<!jax\.__version__)(?<!jax\.__file__)"
    r"|jaxlib\.(?!version)|.*\.manual_axis_type"
)


def names_used(source):
    """The dotted name of each import, and of each attribute reached through one."""
    nodes, imported = list(ast.walk(ast.parse(source))), {}
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), "imports must be absolute"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            imported |= {alias.asname or alias.name: prefix + alias.name for alias in node.names}
    chains = (ast.unparse(node).partition(".") for node in nodes if isinstance(node, ast.Attribute))
    return {*imported.values(), *(f"{imported.get(head, head)}.{rest}" for head, _, rest in chains)}


def private_to_another(family, name):
    package, *parts = name.split(".")
    if package != "jax_ext" or not parts or parts[0] == family:
        return False
    if family == "_core":  # which every family builds on, so it may use none
        return True
    return parts[0] != "_core" and any(re.match("_[^_]", part) for part in parts)


def offences(is_forbidden):
    files = {path.relative_to(PACKAGE): path.read_text() for path in PACKAGE.rglob("*.py")}
    used = ((path, name) for path, source in files.items() for name in names_used(source))
    return [f"{path}: {name}" for path, name in used if is_forbidden(path, name)]


def test_a_family_uses_another_only_through_its_public_names():
    assert offences(lambda path, name: private_to_another(path.parts[0], name)) == []


def test_one_file_knows_the_internals_of_jax():
    assert offences(lambda path, name: path.name != "_jax.py" and INTERNALS.match(name)) == []


@pytest.mark.parametrize(
    "source",
    [
        "from jax_ext.scatter._plan import Plan",
        "from jax_ext.scatter import _plan",
        "from jax_ext import scatter as s; s._plan.kept",
        "from jax._src import core",
        "from jax import interpreters",
        "import jax; jax.__version_info__",
    ],
)
def test_the_rules_catch_an_offence(source):
    assert any(private_to_another("bev", n) or INTERNALS.match(n) for n in names_used(source))
