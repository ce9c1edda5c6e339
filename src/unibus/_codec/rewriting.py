"""JSON that pydantic would misread, rewritten so that it reads it right.

Pydantic ignores a field under its serialisation alias, and takes a number for a `Decimal` through a
float. Only a model with such an alias, or a body with a long number, comes here.
"""

from __future__ import annotations

import json
import re
from decimal import Decimal
from typing import Any

from unibus._codec.shape import SEQUENCES, Node, Path, Shape, children

LONG_NUMBER = re.compile(rb"(?<![\w.\"])(?:[0-9.]{17}|[0-9.]{1,16}[eE][-+]?[0-9]+(?![\w\"-]))")
"""Finds every number that a float may not hold exactly, and little else."""

_MISSING = object()


class _Number(float):
    """A float that remembers how it was spelled."""

    text: str

    @classmethod
    def parse(cls, text: str) -> _Number:
        number = cls(text)
        number.text = text
        return number


def rewritten(shape: Shape, body: bytes) -> bytes:
    try:
        data = json.loads(body.decode(), parse_float=_Number.parse)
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
