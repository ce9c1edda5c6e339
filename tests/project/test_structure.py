"""Modules keep out of each other's private names, and few lie loose."""

import ast
import re
from pathlib import Path

import pytest

from unibus import driver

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


def imported(tree, paths):
    """Those of the paths that are, or lie in, what a module imports from."""
    modules = {node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)}
    stems = tuple(f"{module.replace('.', '/')}{end}" for module in modules for end in (".py", "/"))
    return [path for path in paths if path.partition("/")[2].startswith(stems)]


def inherited_names(tree, sources):
    """What a class uses on `self` and has from a base class in one of the sources."""
    classes = {c.name: c for source in sources for c in source.body if isinstance(c, ast.ClassDef)}
    for child in (node for node in tree.body if isinstance(node, ast.ClassDef)):
        bases = filter(None, (classes.get(ast.unparse(base)) for base in child.bases))
        names = {name for base in bases for name in defined_names(base)}
        for node in ast.walk(child):
            match node:
                case ast.Attribute(value=ast.Name(id="self"), attr=name) if name in names:
                    yield name, node.lineno


def test_no_module_uses_a_private_name_of_another():
    trees = {
        path.relative_to(ROOT).as_posix(): ast.parse(path.read_bytes())
        for folder in ("src", "adapters")
        for path in (ROOT / folder).rglob("*.py")
    }
    del trees[MOTO_PATCHES]
    found = []
    for path, tree in trees.items():
        if not (borrowed := set(borrowed_names(tree))):
            continue
        sources = [trees[each] for each in imported(tree, trees) if not CLIENTS.fullmatch(each)]
        if CLIENTS.fullmatch(path):
            ours = {name for source in sources for name in defined_names(source)}
            borrowed = [(name, line) for name, line in borrowed if name in ours]
        else:
            borrowed -= set(inherited_names(tree, sources))
        found += [f"{path}:{line}: {name}" for name, line in borrowed]
    assert found == []


def test_adapters_import_only_what_the_port_exports():
    imports = [
        (node.module, alias.name)
        for folder in ("adapters", "examples/redis_adapter/src")
        for path in (ROOT / folder).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "unibus"
        for alias in node.names
    ]
    ports = [name for module, name in imports if module != "unibus.driver.invocation"]
    assert ports
    assert [name for name in ports if not hasattr(driver, name)] == []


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


def test_no_queue_class_is_bound_before_gevent_can_replace_it():
    paths = [path for folder in ("src", "adapters") for path in (ROOT / folder).rglob("*.py")]
    assert [path.name for path in paths if "from queue import" in path.read_text("utf-8")] == []
