"""Imports run one way: nodes, then bench, then kernel, then its jit."""

import ast
import sys

import pytest
from checkout import ROOT


def imports(path):
    """Each import as a dotted name; ours start with a dot, from the repository's root."""
    package = path.relative_to(ROOT).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = ["", *package[: len(package) + 1 - node.level]] if node.level else []
            yield from (".".join([*base, *filter(None, [node.module]), alias.name]) for alias in node.names)


def outside(folder, allowed):
    paths = [path for path in (ROOT / folder).rglob("*.py") if path.name != "__main__.py"]
    assert paths
    return [f"{path.relative_to(ROOT)}: {name}" for path in paths for name in imports(path) if not allowed(name)]


@pytest.mark.parametrize(
    ("folder", "below"),
    [("kernel/jit", (".kernel.jit",)), ("kernel", (".kernel",)), ("bench", (".bench", ".kernel"))],
)
def test_a_layer_imports_only_itself_and_those_below(folder, below):
    assert outside(folder, lambda name: not name.startswith(".") or name.startswith(below)) == []


def test_the_kernel_needs_only_torch():
    others = outside("kernel", lambda name: name.split(".")[0] in {"", "torch", *sys.stdlib_module_names})
    # Imported only when a program asks to register with diffusers.
    assert [line for line in others if "backend.py: diffusers." not in line] == []


@pytest.mark.parametrize("folder", ["bench", "kernel", "nodes"])
def test_the_pack_never_imports_itself_by_name(folder):
    assert outside(folder, lambda name: name.split(".")[0] != "int8_attention") == []
