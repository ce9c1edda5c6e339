"""What a model needs, read once from its pydantic core schema."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

Node: TypeAlias = Mapping[str, Any]
Path: TypeAlias = tuple[str | int, ...]

_INNER = (
    *("schema", "items_schema", "keys_schema", "values_schema", "extras_schema", "json_schema"),
    *("lax_schema", "arguments_schema", "choices", "steps", "fields", "definitions"),
)
_RECORDS = frozenset({"model-fields", "typed-dict", "dataclass-args"})
_JSON_SCALARS = frozenset({"none", "bool", "int", "float", "str"})
_KEYS = frozenset({"str", "int", "uuid", "enum", "date"})
_FAITHFUL = frozenset(
    {
        *_JSON_SCALARS,
        *_RECORDS,
        *("decimal", "uuid", "date", "time", "datetime", "timedelta", "bytes", "literal", "enum"),
        *("list", "tuple", "set", "frozenset", "dict", "nullable", "default", "tagged-union"),
        *("model", "dataclass", "model-field", "typed-dict-field", "dataclass-field", "union"),
        *("definitions", "definition-ref"),
    }
)
"""Kinds of schema whose valid values come back equal. Any other kind is checked."""
_RULES = "multiple_of", "max_digits", "decimal_places", "pattern", "now_op", "tz_constraint"
"""The constraints that `guard` does not test."""
_ONE_WAY = ("serialization", "serialization_exclude", "serialization_exclude_if", "init_only")
_OWN_CODE = ("custom_init", "post_init", "strip_whitespace", "to_lower", "to_upper")
_FORMATS = ("ser_json_bytes", "ser_json_timedelta", "ser_json_temporal", "ser_json_inf_nan")


@dataclass(frozen=True)
class Field:
    name: str
    written: str
    """The key that it is serialised under."""
    read: tuple[Path, ...]
    """Where validation looks for it."""
    schema: Node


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
    """The ways in which a model's values can differ from what is read back from their JSON."""

    def __init__(self, schema: Node) -> None:
        self.root = schema
        self.references: dict[str, Node] = {}
        self.records: dict[int, list[Field]] = {}
        """The fields of each model, dataclass or typed dict, by the `id` of its node."""
        self.closed: set[int] = set()
        """The records that would refuse or keep a key that they do not know."""
        self.names: set[object] = set()
        """The words of the model itself, which an error may show."""
        self.excluded: set[str] = set()
        self.kinds: set[str] = set()
        self.has_rules = False
        """A value that passes its guard can still be invalid."""
        self.one_way = False
        """It may be meant to write what it cannot read."""
        self.lossy = False
        """A valid value can come back as another."""
        self.numeric_keys = False
        self.needs_options = False
        """Serialising it depends on `by_alias` or `round_trip`."""
        for node, config in _walk(schema, {}):
            self._note(node, config)
        top = schema["schema"] if schema["type"] == "definitions" else schema
        top = self.references.get(top.get("schema_ref", ""), top)
        self.trusted = top["type"] == "model" and top.get("revalidate_instances") in (None, "never")
        """Validating an instance would do nothing."""
        fields = [field for record in self.records.values() for field in record]
        moved = [field for field in fields if (field.written,) not in field.read]
        self.renamed = bool(moved)
        """Some field is written under a key that validation does not look at."""
        self.by_name = any(all(len(path) > 1 for path in field.read) for field in moved)
        self.lossy |= self.one_way or self.renamed

    def _note(self, node: Node, config: Node) -> None:
        kind = node.get("type", "")
        self.kinds.add(kind)
        self.needs_options |= bool(node.get("serialization_alias") or node.get("computed_fields"))
        self.names.update((kind, getattr(node.get("cls"), "__name__", kind)))
        if "ref" in node:
            self.references[node["ref"]] = node
        if kind in _RECORDS:
            self._note_fields(node, config)
        elif kind == "tagged-union":
            self.names.update(node["choices"])
            self.lossy |= callable(node["discriminator"])
        elif kind == "union":
            self.lossy |= any(choice["type"] not in _JSON_SCALARS for choice in children(node))
        elif kind == "dict":
            keys = node.get("keys_schema", {"type": "any"})["type"]
            self.lossy |= keys not in _KEYS
            self.numeric_keys |= keys != "str"
        elif kind in ("literal", "enum"):
            values = node.get("expected") or [member.value for member in node["members"]]
            self.lossy |= not all(type(value) in (str, int, bool) for value in values)
        elif kind == "default" and node.get("default", ...) is None:
            # As in `count: int = None`.
            self.one_way |= node["schema"]["type"] not in ("nullable", "any", "none")
        self.has_rules |= any(node.get(rule) is not None for rule in (*_RULES, "version"))
        self.has_rules |= any(name.startswith("str_") for name in config)
        self.one_way |= any(node.get(name) for name in _ONE_WAY) or node.get("init") is False
        self.one_way |= kind.startswith("function-") or kind in ("json", "is-instance")
        self.one_way |= any(name in config for name in _FORMATS[:3])
        self.lossy |= kind not in _FAITHFUL or any(node.get(name) for name in _OWN_CODE)
        self.lossy |= any(name in config for name in _FORMATS)

    def _note_fields(self, node: Node, config: Node) -> None:
        listed = node["fields"]
        named = listed.items() if isinstance(listed, dict) else [(f["name"], f) for f in listed]
        fields = self.records[id(node)] = []
        for name, field in named:
            written = field.get("serialization_alias") or name
            read = _paths(name, field.get("validation_alias"), config)
            fields.append(Field(name, written, read, field["schema"]))
            self.names.update((name, written, *(part for path in read for part in path)))
            if field.get("serialization_exclude") or field.get("serialization_exclude_if"):
                self.excluded.add(name)
        extra = node.get("extra_behavior") or config.get("extra_fields_behavior")
        if extra in ("allow", "forbid"):
            self.closed.add(id(node))
        self.lossy |= extra == "allow"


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
