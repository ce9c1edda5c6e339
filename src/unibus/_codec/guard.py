"""A quick test that a payload still is what its model says.

Pydantic trusts an instance, which may have been changed since it was made, and serialises whatever
it finds there. Its own means of noticing cost more than the serialising does. So, as `dataclasses`
does for `__init__`, this writes a function for each model.
"""

from __future__ import annotations

import datetime
import decimal
import itertools
import uuid
from collections.abc import Callable, Iterator
from typing import Any

from unibus._codec.shape import Node, Shape, children

_TYPES: dict[str, type] = {
    **{cls.__name__: cls for cls in (bool, int, str, bytes, list, tuple, set, frozenset, dict)},
    **{cls.__name__: cls for cls in (datetime.date, datetime.time, datetime.datetime)},
    "timedelta": datetime.timedelta,
    "decimal": decimal.Decimal,
    "uuid": uuid.UUID,
    "none": type(None),
    "typed-dict": dict,
}
_BOUNDS = {
    "gt": "{} > {}",
    "ge": "{} >= {}",
    "lt": "{} < {}",
    "le": "{} <= {}",
    "min_length": "len({}) >= {}",
    "max_length": "len({}) <= {}",
}


def guard_for(shape: Shape) -> Callable[[Any], bool]:
    """For a shape that is not lossy. False means only that a payload needs a closer look."""
    source = _Source(shape)
    name = source.function(shape.root)
    exec("\n".join(source.lines), source.scope)
    guard: Callable[[Any], bool] = source.scope[name]
    return guard


class _Source:
    """All that comes from the model enters the code as a constant in `scope`, never as text."""

    def __init__(self, shape: Shape) -> None:
        self.lines: list[str] = []
        self.scope: dict[str, Any] = {}
        self._shape = shape
        self._functions: dict[int, str] = {}
        self._numbers = itertools.count()

    def function(self, node: Node) -> str:
        if id(node) not in self._functions:
            name = self._functions[id(node)] = self._name()
            body = _block("try:", [*self._tests(node, "value"), "return True"])
            self.lines += _block(f"def {name}(value):", [*body, "except Exception: return False"])
        return self._functions[id(node)]

    def _name(self) -> str:
        return f"_{next(self._numbers)}"

    def _constant(self, value: object) -> str:
        self.scope[name := self._name()] = value
        return name

    def _tests(self, node: Node, value: str) -> Iterator[str]:
        kind, inner = node["type"], children(node)
        if cls := _TYPES.get(kind) or node.get("cls"):
            yield f"if type({value}) is not {self._constant(cls)}: return False"
        for rule, test in _BOUNDS.items():
            if node.get(rule) is not None:
                yield _unless(test.format(value, self._constant(node[rule])))
        if kind == "float":
            yield _unless(f"type({value}) is float or type({value}) is int")
            yield _unless(f"{value} - {value} == 0.0")  # NaN for NaN, and for the infinities.
        elif kind == "decimal":
            yield _unless(f"{value}.is_finite()")
        elif kind == "literal":
            yield _unless(f"{value} in {self._constant(node['expected'])}")
        elif kind == "nullable":
            yield from _block(f"if {value} is not None:", list(self._tests(inner[0], value)))
        elif kind in ("union", "tagged-union"):
            yield _unless(" or ".join(f"{self.function(each)}({value})" for each in inner))
        elif kind == "definition-ref":
            yield _unless(f"{self.function(self._shape.references[node['schema_ref']])}({value})")
        elif kind == "model":
            state = "root" if node.get("root_model") else "__dict__"
            yield from self._part(inner[0], f"{value}.{state}")
        elif id(node) in self._shape.records:
            yield from self._fields(node, value)
        elif kind == "dict":
            yield from self._each(node["keys_schema"], value)
            yield from self._each(node["values_schema"], f"{value}.values()")
        elif kind == "tuple" and "variadic_item_index" not in node:
            yield _unless(f"len({value}) == {len(inner)}")
            for index, each in enumerate(inner):
                yield from self._part(each, f"{value}[{index}]")
        elif kind in ("list", "tuple", "set", "frozenset"):
            yield from self._each(inner[0], value) if len(inner) == 1 else ["return False"]
        elif inner:
            yield from self._tests(inner[0], value)

    def _fields(self, node: Node, value: str) -> Iterator[str]:
        for field in self._shape.records[id(node)]:
            name = self._constant(field.name)
            if node["type"] == "dataclass-args":
                yield from self._part(field.schema, f"getattr({value}, {name})")
            elif node["type"] == "typed-dict" and not node["fields"][field.name].get("required"):
                tests = self._part(field.schema, f"{value}[{name}]")
                yield from _block(f"if {name} in {value}:", tests)
            else:
                yield from self._part(field.schema, f"{value}[{name}]")

    def _part(self, node: Node, expression: str) -> list[str]:
        part = self._name()
        return [f"{part} = {expression}", *self._tests(node, part)]

    def _each(self, node: Node, items: str) -> list[str]:
        item = self._name()
        # Python allows only twenty loops within each other.
        if children(node):
            return _block(f"for {item} in {items}:", [_unless(f"{self.function(node)}({item})")])
        return _block(f"for {item} in {items}:", list(self._tests(node, item)))


def _unless(test: str) -> str:
    return f"if not ({test}): return False"


def _block(head: str, body: list[str]) -> list[str]:
    return [head, *(f" {line}" for line in body or ["pass"])]
