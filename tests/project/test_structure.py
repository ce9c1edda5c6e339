"""Modules keep out of each other's private names, and few lie loose."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# Where a client library or the emulator is worked around, its private names may be used.
CLIENTS = re.compile(r"adapters/\w+/client/.*")
MOTO_PATCHES = "src/unibus/testing/containers/moto_server.py"
PACKAGES = {path.name for path in ROOT.glob("src/unibus/_*") if path.is_dir()}
# Documented, in spite of the underscore.
PUBLIC = re.compile(r"os\._exit|sys\._getframe|.*\._(replace|asdict|fields)")


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def defined_names(tree):
    """What a module defines: functions, classes, variables, and attributes of its own objects."""
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name):
                yield name
            case ast.ClassDef(name=name) | ast.Name(id=name, ctx=ast.Store()):
                yield name
            case ast.Attribute(value=ast.Name(id="self" | "cls"), attr=name, ctx=ast.Store()):
                yield name


def borrowed_names(tree):
    """Each private name that a module uses and does not define, with its line."""
    own = set(defined_names(tree))
    for node in ast.walk(tree):
        match node:
            case ast.Import() | ast.ImportFrom():
                for alias in node.names:
                    parts = f"{getattr(node, 'module', '')}.{alias.name}".split(".")
                    yield from (
                        (n, node.lineno) for n in parts if is_private(n) and n not in PACKAGES
                    )
            case (
                ast.Attribute(attr=name)
                | ast.Call(
                    func=ast.Name(id="getattr" | "setattr" | "hasattr"),
                    args=[_, ast.Constant(value=str(name)), *_],
                )
            ):
                if is_private(name) and name not in own and not PUBLIC.fullmatch(ast.unparse(node)):
                    yield name, node.lineno


def test_no_module_uses_a_private_name_of_another():
    trees = {
        path.relative_to(ROOT).as_posix(): ast.parse(path.read_bytes())
        for folder in ("src", "adapters")
        for path in (ROOT / folder).rglob("*.py")
    }
    del trees[MOTO_PATCHES]
    ours = {
        name
        for path, tree in trees.items()
        if not CLIENTS.fullmatch(path)
        for name in defined_names(tree)
    }
    assert [
        f"{path}:{line}: {name}"
        for path, tree in trees.items()
        for name, line in borrowed_names(tree)
        if name in ours or not CLIENTS.fullmatch(path)
    ] == []


def test_at_most_twelve_modules_lie_loose():
    assert len(list(ROOT.glob("src/unibus/*.py"))) <= 12


@pytest.mark.parametrize(
    ("source", "found"),
    [
        ("from other import _name", ["_name"]),
        ("import other._inner", ["_inner"]),
        ("bus._engine.open()", ["_engine"]),
        ("other._name = 1", ["_name"]),
        ("getattr(other, '_name')", ["_name"]),
        ("from unibus._engine.runtime import Runtime", []),
        ("self._name = twin._name; twin.__class__", []),
    ],
)
def test_the_check_tells_borrowed_names_from_own(source, found):
    assert [name for name, _ in borrowed_names(ast.parse(source))] == found
