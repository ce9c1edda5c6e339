"""What a model needs, read once from its pydantic core schema, and JSON rewritten to suit it."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from decimal import Decimal
from typing import Any, TypeAlias

from pydantic import BaseModel, RootModel

Node: TypeAlias = Mapping[str, Any]
Path: TypeAlias = tuple[str | int, ...]

_INNER = (
    *("schema", "items_schema", "keys_schema", "values_schema", "extras_schema", "json_schema"),
    *("lax_schema", "arguments_schema", "choices", "steps", "fields", "definitions"),
)
_RECORDS = frozenset({"model-fields", "typed-dict", "dataclass-args"})
SEQUENCES = frozenset({"list", "set", "frozenset", "tuple", "named-tuple", "deque", "generator"})
LONG_NUMBER = re.compile(rb"(?<![\w.\"])(?:[0-9.]{17}|[0-9.]{1,16}[eE][-+]?[0-9]+(?![\w\"-]))")
"""Finds every number that a float may not hold exactly, and little else."""

_MISSING = object()


@dataclass(frozen=True)
class Field:
    name: str
    written: str
    """The key that it is serialised under."""
    read: tuple[Path, ...]
    """Where validation looks for it."""
    node: Node


def children(node: Node) -> list[Node]:
    found: list[Any] = []
    for name in _INNER:
        if (inner := node.get(name)) is None:
            continue
        if isinstance(inner, dict):
            inner = inner.values() if name in ("fields", "choices") else [inner]
        found += [each[0] if isinstance(each, tuple) else each for each in inner]
    return [each for each in found if isinstance(each, dict)]


class Shape:
    """A model's fields and references, and what reading and comparing its values must heed."""

    def __init__(self, schema: Node) -> None:
        self.root = schema["schema"] if schema["type"] == "definitions" else schema
        self.references: dict[str, Node] = {}
        self.records: dict[int, list[Field]] = {}
        """The fields of each model, dataclass or typed dict, by the `id` of its node."""
        self.closed: set[int] = set()
        """The records that would refuse or keep a key that they do not know."""
        self.names: set[object] = set()
        """The words of the model itself, which an error may show."""
        self.has_decimals = False
        self.numeric_keys = False
        self.plain_equality = True
        """`==` looks at every field."""
        for node, config in _walk(schema, {}):
            self._note(node, config)
        every = [field for record in self.records.values() for field in record]
        moved = [field for field in every if (field.written,) not in field.read]
        self.renamed = bool(moved)
        """Some field is written under a key that validation does not look at."""
        self.by_name = any(all(len(path) > 1 for path in field.read) for field in moved)

    @property
    def chooses_member(self) -> bool:
        """Whether it is a union that says how to choose, as by a discriminator."""
        node = self.unwrapped(self.root)
        return node["type"] == "tagged-union" or node.get("mode") == "left_to_right"

    def unwrapped(self, node: Node) -> Node:
        """A schema without what merely wraps it: a class, a default, a validator or a reference."""
        while "schema_ref" in node or "schema" in node:
            node = self.references[node["schema_ref"]] if "schema_ref" in node else node["schema"]
        return node

    def _note(self, node: Node, config: Node) -> None:
        kind = node.get("type", "")
        self.names.update((kind, getattr(node.get("cls"), "__name__", kind)))
        self.has_decimals |= kind == "decimal"
        if "ref" in node:
            self.references[node["ref"]] = node
        if kind in _RECORDS:
            self._note_fields(node, config)
        elif kind == "tagged-union":
            self.names.update(node["choices"])
        elif kind == "dict":
            self.numeric_keys |= node.get("keys_schema", {}).get("type") != "str"
        elif kind == "model":
            self.plain_equality &= node["cls"].__eq__ in (BaseModel.__eq__, RootModel.__eq__)
        elif kind == "dataclass":
            # The `__eq__` that `dataclasses` writes has no file.
            code = getattr(node["cls"].__eq__, "__code__", None)
            self.plain_equality &= code is not None and code.co_filename.startswith("<")
            self.plain_equality &= all(field.compare for field in fields(node["cls"]))

    def _note_fields(self, node: Node, config: Node) -> None:
        listed = node["fields"]
        named = listed.items() if isinstance(listed, dict) else [(f["name"], f) for f in listed]
        record = self.records[id(node)] = []
        for name, field in named:
            written = field.get("serialization_alias") or name
            read = _paths(name, field.get("validation_alias"), config)
            record.append(Field(name, written, read, field))
            self.names.update((name, written, *(part for path in read for part in path)))
        extra = node.get("extra_behavior") or config.get("extra_fields_behavior")
        if extra in ("allow", "forbid"):
            self.closed.add(id(node))


def _walk(node: Node, config: Node) -> Iterator[tuple[Node, Node]]:
    config = node.get("config", config)
    yield node, config
    for child in children(node):
        yield from _walk(child, config)


def _paths(name: str, alias: Any, config: Node) -> tuple[Path, ...]:
    if alias is None or config.get("validate_by_alias") is False:
        return ((name,),)
    choices: Any = [[alias]] if isinstance(alias, str) else alias
    paths = tuple(map(tuple, choices if isinstance(choices[0], list) else [choices]))
    return (*paths, (name,)) if config.get("validate_by_name") else paths


class _Number(float):
    """A float that remembers how it was spelled."""

    def __init__(self, text: str) -> None:
        self.text = text


def rewritten(shape: Shape, body: bytes) -> bytes:
    """Pydantic ignores a field under its serialisation alias, and takes a number for a `Decimal`
    through a float. Only a model with such an alias, or a body with a long number, comes here."""
    try:
        data = json.loads(body.decode(), parse_float=_Number)
        return json.dumps(_rewrite(shape, shape.root, data), ensure_ascii=False).encode()
    except (ValueError, ArithmeticError, RecursionError):
        return body  # Pydantic says what is wrong with it.


def _rewrite(shape: Shape, node: Node, value: Any) -> Any:
    if not isinstance(value, dict | list | _Number):
        return value
    kind, inner = node.get("type"), children(node)
    if kind == "decimal":
        inexact = isinstance(value, _Number) and Decimal(repr(value)) != Decimal(value.text)
        return value.text if inexact and isinstance(value, _Number) else value
    if kind == "definition-ref":
        return _rewrite(shape, shape.references[node["schema_ref"]], value)
    if id(node) in shape.records:
        return _rewrite_record(shape, node, value) if isinstance(value, dict) else value
    if kind in ("union", "tagged-union"):
        return _rewrite(shape, max(inner, key=lambda choice: _fit(shape, choice, value)), value)
    if kind in SEQUENCES:
        if not (inner and isinstance(value, list)):
            return value
        return [_rewrite(shape, inner[min(n, len(inner) - 1)], v) for n, v in enumerate(value)]
    if "values_schema" in node:
        if not isinstance(value, dict):
            return value
        return {key: _rewrite(shape, node["values_schema"], v) for key, v in value.items()}
    return _rewrite(shape, inner[0], value) if inner else value


def _rewrite_record(shape: Shape, node: Node, given: dict[str, Any]) -> dict[str, Any]:
    fields, record = shape.records[id(node)], dict(given)
    taken = {path[0] for field in fields for path in field.read}
    for field in fields:
        path = next((path for path in field.read if _at(given, path) is not _MISSING), None)
        if path is not None:
            _at(record, path[:-1])[path[-1]] = _rewrite(shape, field.node, _at(given, path))
        elif field.written in given and field.written not in taken:
            # Otherwise it stays as well, for a validator of the user's that looks for it.
            if id(node) in shape.closed:
                record.pop(field.written, None)
            key = next((str(each[0]) for each in field.read if len(each) == 1), field.name)
            record[key] = _rewrite(shape, field.node, given[field.written])
    return record


def _at(value: Any, path: Path) -> Any:
    for part in path:
        if not isinstance(value, dict | list):
            return _MISSING
        try:
            value = value[part]  # type: ignore[index]
        except (LookupError, TypeError):
            return _MISSING
    return value


def _fit(shape: Shape, node: Node, value: Any) -> float:
    """How likely a member of a union is to be the one that a value was written as."""
    node = shape.unwrapped(node)
    kind = node.get("type")
    if kind in ("union", "tagged-union"):
        return max(_fit(shape, choice, value) for choice in children(node))
    if isinstance(value, _Number):
        return kind == "decimal"
    if isinstance(value, list):
        inner = children(node) if kind in SEQUENCES else []
        return 1 + (_fit(shape, inner[0], value[0]) if value else 0) if inner else 0
    if not isinstance(value, dict) or id(node) not in shape.records:
        return 0.5 if isinstance(value, dict) and kind == "dict" else 0
    fields, known = shape.records[id(node)], 0
    for field in fields:
        for path in (*field.read, (field.written,)):
            if (found := _at(value, path)) is not _MISSING:
                if found not in shape.unwrapped(field.node).get("expected", [found]):
                    return 0
                known += 1
                break
    return known + 1 / (2 + len(fields))
