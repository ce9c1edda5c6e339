"""Whether all that one JSON Schema lets a writer send is accepted by a reader's.

It covers the schemas that pydantic makes. A writer is taken to send only the fields that it
declares. Where the answer cannot be computed, as for two different patterns, it is no.
"""

import json
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, TypeAlias

Schema: TypeAlias = Mapping[str, Any] | bool
_Atom: TypeAlias = Mapping[str, Any]
"""A schema with at most one type and one constant, and no references or alternatives on top."""

_TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
_SIZES = {"string": "Length", "array": "Items", "object": "Properties"}


@dataclass(frozen=True)
class Gap:
    """Something that the writer may send and the reader refuses."""

    path: tuple[str, ...]
    subject: str
    writer: str = "allowed"
    reader: str = "refused"

    @property
    def field(self) -> str:
        return "".join(s if s.startswith("[") else f".{s}" for s in self.path).removeprefix(".")

    def explain(self, writer_time: str, reader_time: str) -> str:
        """A sentence. One of the times is "before", and the other "now"."""
        states = {writer_time: self.writer, reader_time: self.reader}
        return f"{self.subject} was {states['before']} and is now {states['now']}"


def follow(document: Mapping[str, Any], node: Any) -> Any:
    """What a reference points to, or else the node itself."""
    if not (isinstance(node, Mapping) and "$ref" in node):
        return node
    target = document
    for step in node["$ref"].removeprefix("#/").split("/"):
        target = target[step.replace("~1", "/").replace("~0", "~")]
    return follow(document, target)


class Comparison:
    """Compares schemas of the writer's document with schemas of the reader's."""

    def __init__(self, writers: Mapping[str, Any], readers: Mapping[str, Any]) -> None:
        self._writers = writers
        self._readers = readers
        self._known: dict[str, list[Gap]] = {}

    def gaps(self, writer: Schema, reader: Schema) -> list[Gap]:
        pair = json.dumps([writer, reader])
        if pair not in self._known:
            # A model that contains itself is taken to fit while it is being compared.
            self._known[pair] = []
            accepted = list(_atoms(self._readers, reader))
            found = [g for a in _atoms(self._writers, writer) for g in self._best(a, accepted)]
            self._known[pair] = list(dict.fromkeys(found))
        return self._known[pair]

    def _best(self, writer: _Atom, readers: list[_Atom]) -> list[Gap]:
        """No gaps if any alternative takes the writer's, and otherwise those of the nearest."""
        kind = writer.get("type")
        fitting = {None, kind, "number" if kind == "integer" else kind}
        candidates = [reader for reader in readers if reader.get("type") in fitting]
        if "const" in writer:
            value = writer["const"]
            candidates = [each for each in candidates if each.get("const", value) == value]
        if not candidates:
            return [Gap((), _named(writer))]
        if "const" not in writer and all("const" in each for each in candidates):
            values = ", ".join(json.dumps(each["const"]) for each in candidates)
            return [Gap((), f"a value other than {values}")]
        candidates = [each for each in candidates if "const" in writer or "const" not in each]
        results = [(reader, list(self._compare(writer, reader))) for reader in candidates]
        title = writer.get("title")
        _, gaps = min(results, key=lambda r: (bool(r[1]), r[0].get("title") != title, len(r[1])))
        titles = {reader.get("title") for reader, _ in results}
        if gaps and kind == "object" and title not in titles and len(titles) > 1:
            return [Gap((), f"the variant {title}")]
        return gaps

    def _compare(self, writer: _Atom, reader: _Atom) -> Iterator[Gap]:
        kind = writer.get("type")
        if reader.get("type") is None or "const" in reader:
            return
        if kind in ("integer", "number"):
            yield from _numbers(writer, reader)
        if kind in _SIZES:
            yield from _sizes(writer, reader, _SIZES[kind])
        if kind == "string":
            yield from _strings(writer, reader)
        if kind == "array":
            yield from self._arrays(writer, reader)
        if kind == "object":
            yield from self._objects(writer, reader)

    def _within(self, step: str, writer: Schema, reader: Schema) -> Iterator[Gap]:
        return (replace(gap, path=(step, *gap.path)) for gap in self.gaps(writer, reader))

    def _arrays(self, writer: _Atom, reader: _Atom) -> Iterator[Gap]:
        if reader.get("uniqueItems") and not writer.get("uniqueItems"):
            yield Gap((), "a repeated item")
        (sent, sent_rest), (taken, taken_rest) = _items(writer), _items(reader)
        fixed, most = max(len(sent), len(taken)), writer.get("maxItems", math.inf)
        for index in range(min(fixed, most)):
            sent_item = sent[index] if index < len(sent) else sent_rest
            taken_item = taken[index] if index < len(taken) else taken_rest
            yield from self._within(f"[{index}]", sent_item, taken_item)
        if most > fixed:
            yield from self._within("[]", sent_rest, taken_rest)

    def _objects(self, writer: _Atom, reader: _Atom) -> Iterator[Gap]:
        sent, taken = writer.get("properties", {}), reader.get("properties", {})
        sent_rest, taken_rest = _others(writer, "properties" not in writer), _others(reader, True)
        for name in reader.get("required", ()):
            if name not in writer.get("required", ()):
                yield Gap((name,), "it", "optional" if name in sent else "absent", "required")
        for name, schema in sent.items():
            if name not in taken and taken_rest is False:
                yield Gap((name,), "it", "declared", "forbidden as an extra field")
            else:
                yield from self._within(name, schema, taken.get(name, taken_rest))
        if sent_rest is False:
            return
        # A model that merely tolerates extra fields is not taken to send any particular one.
        if "properties" not in writer:
            for name in taken:
                yield from self._within(name, sent_rest, taken[name])
        if taken_rest is False:
            yield Gap((), "an extra field")
        else:
            yield from self._within("*", sent_rest, taken_rest)
        if "propertyNames" in reader or "patternProperties" in reader:
            yield from self._within("(keys)", _keys(writer), _keys(reader))


def _atoms(document: Mapping[str, Any], schema: Schema) -> Iterator[_Atom]:
    node = follow(document, schema)
    if isinstance(node, bool):
        yield from [{}] if node else []
        return

    def without(word: str) -> dict[str, Any]:
        return {name: value for name, value in node.items() if name != word}

    if word := next((word for word in ("anyOf", "oneOf", "allOf") if word in node), None):
        # Pydantic's only allOf has one member: a reference with something beside it.
        for member in node[word]:
            for atom in _atoms(document, member):
                yield from _atoms(document, {**without(word), **atom})
    elif "enum" in node or "const" in node:
        for value in [node["const"]] if "const" in node else node["enum"]:
            yield {"type": _TYPES[type(value)], "const": value}
    elif isinstance(node.get("type"), list):
        yield from ({**node, "type": kind} for kind in node["type"])
    else:
        yield node


def _named(atom: _Atom) -> str:
    if atom.get("type") == "null":
        return "null"
    if "const" in atom:
        return f"the value {json.dumps(atom['const'])}"
    names = {None: "any value", "integer": "an integer", "array": "an array", "object": "an object"}
    return names.get(atom.get("type"), f"a {atom.get('type')}")


def _items(atom: _Atom) -> tuple[list[Schema], Schema]:
    """The schemas of the leading items, and that of the rest."""
    items = atom.get("items", True)
    return (items, atom.get("additionalItems", True)) if isinstance(items, list) else ([], items)


def _others(atom: _Atom, default: bool) -> Schema:
    """The schema of the fields that are not declared by name."""
    patterns = list(atom.get("patternProperties", {}).values())
    others: Schema = {"anyOf": patterns} if patterns else atom.get("additionalProperties", default)
    return others


def _keys(atom: _Atom) -> Schema:
    names = atom.get("propertyNames", {})
    pattern = "|".join(atom.get("patternProperties", ()))
    return {"allOf": [names], "type": "string"} | ({"pattern": pattern} if pattern else {})


def _numbers(writer: _Atom, reader: _Atom) -> Iterator[Gap]:
    whole = writer.get("type") == "integer"
    limits = (1, "minimum", ("at least", "above")), (-1, "maximum", ("at most", "below"))
    for sign, word, signs in limits:
        sent, taken = (_bound(atom, word, sign, whole) for atom in (writer, reader))
        if sent < taken:
            texts = (_bound_text(atom, word, signs) for atom in (writer, reader))
            yield Gap((), f"the {'lower' if sign > 0 else 'upper'} limit", *texts)
    if step := reader.get("multipleOf"):
        own = writer.get("const", writer.get("multipleOf", 1 if whole else None))
        if own is None or Fraction(str(own)) % Fraction(str(step)):
            yield Gap((), f"a value that is no multiple of {step}")


def _bound(atom: _Atom, word: str, sign: int, whole: bool) -> tuple[float, bool]:
    """A limit and whether it is exclusive, turned so that greater is stricter."""
    bounds = [(-math.inf, False)]
    for name, exclusive in (("const", False), (word, False), (f"exclusive{word.title()}", True)):
        if name in atom and math.isfinite(limit := sign * atom[name]):
            nearest = math.floor(limit) + 1 if exclusive else math.ceil(limit)
            bounds.append((nearest, False) if whole else (limit, exclusive))
    return max(bounds)


def _bound_text(atom: _Atom, word: str, signs: tuple[str, str]) -> str:
    names = {"const": "exactly", word: signs[0], f"exclusive{word.title()}": signs[1]}
    texts = (f'"{text} {atom[name]}"' for name, text in names.items() if name in atom)
    return next(texts, "absent")


def _sizes(writer: _Atom, reader: _Atom, unit: str) -> Iterator[Gap]:
    least, most = f"min{unit}", f"max{unit}"
    if "const" in writer:
        writer = {least: len(writer["const"]), most: len(writer["const"])}
    if writer.get(least, 0) < reader.get(least, 0):
        yield Gap((), "the least length", str(writer.get(least, 0)), str(reader[least]))
    if writer.get(most, math.inf) > reader.get(most, math.inf):
        yield Gap((), "the greatest length", str(writer.get(most, "unlimited")), str(reader[most]))


def _strings(writer: _Atom, reader: _Atom) -> Iterator[Gap]:
    for word in ("pattern", "format"):
        wanted = reader.get(word)
        if wanted in (None, writer.get(word), "password"):
            continue
        if word == "pattern" and "const" in writer and _matches(wanted, writer["const"]):
            continue
        if word == "format" and wanted == "uuid" and writer.get(word, "").startswith("uuid"):
            continue
        own = f'"{writer[word]}"' if word in writer else "free"
        yield Gap((), f"the {word}", own, f'"{wanted}"')


def _matches(pattern: str, text: str) -> bool:
    try:
        return re.search(pattern, text) is not None
    except re.error:
        return False
