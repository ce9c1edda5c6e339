"""The rule for payloads: what is read back equals what was published, or it is refused.

The exceptions are what a model's exclusions, serializers and validators ask for, and `Any`.
"""

import dataclasses
import enum
import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from datetime import datetime
from typing import Any

from pydantic import BaseModel, RootModel, Secret, SecretBytes, SecretStr
from pydantic_core import SchemaSerializer, from_json, to_json

from unibus._codec.events import is_record
from unibus._codec.explaining import InvalidPayload
from unibus._codec.shape import SEQUENCES, Node, Shape, children

MASK = "**********"
"""What pydantic writes in place of a secret."""
SECRETS = SecretStr, SecretBytes, Secret
_SEQUENCES = SEQUENCES | {"arguments"}  # A named tuple, in older versions of pydantic.
_ANY: Node = {"type": "any"}
_VALIDATING = "custom_init", "post_init", "strip_whitespace", "to_lower", "to_upper"
_MISSING = object()
_ANY_VALUE = SchemaSerializer({"type": "any"})


class _Leeway(enum.IntEnum):
    """How far a model has asked for a value to change."""

    NONE = enum.auto()
    VALIDATOR = enum.auto()
    """To another value of its type. Most validators only check, so they excuse no more."""
    SERIALIZER = enum.auto()


def require_equal(shape: Shape, sent: Any, got: Any) -> None:
    """Raise `InvalidPayload` for the first difference that the model did not ask for."""
    if not (shape.plain_equality and is_equal(sent, got)):
        _Comparison(shape).compare([shape.root], _Leeway.NONE, sent, got, "")


def require_written(sent: Any, got: Any, path: str = "", *, numbers: bool = True) -> None:
    """Where a value may change, it still must not lose a secret, a NaN or an infinity."""
    arrived = [leaf for _, leaf in _leaves(got, path)]
    revealed = (each.get_secret_value() if isinstance(each, SECRETS) else each for each in arrived)
    texts = {each for each in revealed if isinstance(each, str | bytes) and each}
    not_finite = sum(map(_is_not_finite, arrived))
    for place, leaf in _leaves(sent, path):
        if isinstance(leaf, SECRETS) and texts & {MASK, MASK.encode(), str(leaf)}:
            raise _refused(
                place,
                "is a secret, and would arrive as asterisks. To send it, encrypt the topic, or "
                "use a plain type or a field_serializer that calls get_secret_value(). To keep it "
                "back, exclude it.",
            )
        if numbers and _is_not_finite(leaf) and (not_finite := not_finite - 1) < 0:
            raise _refused(
                place,
                "is NaN or infinite, which JSON has no number for. Send None, or use a float "
                'field of a model that has ser_json_inf_nan="strings".',
            )


def is_equal(sent: Any, got: Any) -> bool:
    """False also for what, like an array, has no plain answer."""
    try:
        if isinstance(sent, datetime):
            # In the hour that a zone repeats, `==` is false even for the same instant.
            return not sent - got
        return bool(sent == got)
    except Exception:
        return False


class _Comparison:
    """Walks two values beside the schemas that may describe them, which are several in a union.

    A path names fields only. A position or a key is "[]", since it comes from the payload.
    """

    def __init__(self, shape: Shape) -> None:
        self._shape = shape

    def compare(self, nodes: list[Node], leeway: _Leeway, sent: Any, got: Any, path: str) -> None:
        if type(sent) in (str, int, float, bool, type(None)) and is_equal(sent, got):
            return
        nodes, leeway = self._resolve(nodes, leeway, got)
        if any(node["type"] == "any" for node in nodes):
            require_written(sent, got, path)
        elif is_record(sent) and is_record(got):
            self._records(nodes, leeway, sent, got, path)
        elif isinstance(sent, Mapping) and isinstance(got, Mapping):
            self._mappings(nodes, leeway, sent, got, path)
        elif _are_alike_collections(sent, got):
            members = [children(node) for node in nodes if node["type"] in _SEQUENCES]
            if isinstance(sent, set | frozenset):
                sent, got = sorted(sent - got, key=repr), sorted(got - sent, key=repr)
            for index, pair in enumerate(zip(sent, got, strict=True)):
                inner = [each[min(index, len(each) - 1)] for each in members if each]
                self.compare(inner, leeway, *pair, f"{path}[]")
        elif not (is_equal(sent, got) or _are_nan(sent, got) or isinstance(sent, Iterator)):
            _require_excused(leeway, sent, got, path)

    def _resolve(self, nodes: list[Node], leeway: _Leeway, got: Any) -> tuple[list[Node], _Leeway]:
        """The schemas within unions and wrappers that `got` may be of, and what they ask for."""
        found, widest = [], leeway
        for node in nodes:
            asked, inner = max(leeway, _asked_by(node)), children(node)
            if "schema_ref" in node:
                inner = [self._shape.references[node["schema_ref"]]]
            if node["type"] in ("model", "dataclass"):
                cores = [node] if isinstance(got, _origin(node["cls"])) else []
            elif not inner or self._holds_values(node):
                cores = [node]
            else:
                cores, asked = self._resolve(inner, asked, got)
            if cores:
                found += cores
                widest = max(widest, asked)
        return found, widest

    def _holds_values(self, node: Node) -> bool:
        records = self._shape.records
        return node["type"] in _SEQUENCES or "values_schema" in node or id(node) in records

    def _records(self, nodes: list[Node], leeway: _Leeway, sent: Any, got: Any, path: str) -> None:
        if _origin(type(sent)) is not _origin(type(got)):
            raise _changed(sent, got, path)
        inner = [node["schema"] for node in nodes if node["type"] in ("model", "dataclass")]
        if isinstance(sent, RootModel):
            self.compare(inner, leeway, sent.root, got.root, path)
        else:
            self._mappings(*self._resolve(inner, leeway, got), _fields(sent), _fields(got), path)

    def _mappings(self, nodes: list[Node], leeway: _Leeway, sent: Any, got: Any, path: str) -> None:
        """The fields of a record, or the entries of a dict."""
        records = [node for node in nodes if id(node) in self._shape.records]
        fields = {f.name: f.node for node in records for f in self._shape.records[id(node)]}
        keys = [node["keys_schema"] for node in nodes if "keys_schema" in node]
        values = [node["values_schema"] for node in nodes if "values_schema" in node]
        values += [node.get("extras_schema", _ANY) for node in records]
        # JSON keeps their order, so a key that changed is the next that was not sent.
        new_keys = (key for key in got if key not in sent and key not in fields)
        for key, value in sent.items():
            if key not in fields:
                new = key if key in got else next(new_keys, _MISSING)
                self.compare(keys, leeway, key, new, f"{path}[]")
                self.compare(values, leeway, value, got.get(new, _MISSING), f"{path}[]")
            elif not _is_excluded(fields[key], value):
                self.compare([fields[key]], leeway, value, got.get(key, _MISSING), _dot(path, key))


def _asked_by(node: Node) -> _Leeway:
    if _is_users(node.get("serialization", {}).get("function")):
        return _Leeway.SERIALIZER
    config = node.get("config", {})
    if any(node.get(name) or config.get(f"str_{name}") for name in _VALIDATING):
        return _Leeway.VALIDATOR
    validates = node["type"].startswith("function-") and _is_users(node["function"]["function"])
    return _Leeway.VALIDATOR if validates else _Leeway.NONE


def _is_users(function: object) -> bool:
    """Pydantic has functions of its own in a schema, as for secrets and sequences."""
    module = str(getattr(function, "__module__", ""))
    return function is not None and not module.startswith("pydantic.")


def _is_excluded(field: Node, value: Any) -> bool:
    condition = field.get("serialization_exclude_if")
    return bool(field.get("serialization_exclude") or (condition and condition(value)))


def _require_excused(leeway: _Leeway, sent: Any, got: Any, path: str) -> None:
    require_written(sent, got, path, numbers=leeway is not _Leeway.SERIALIZER)
    # A validator first sees an empty default when it is read back. Bytes change by their encoding.
    validated = sent is None or is_equal(sent, "") or type(sent) is type(got) is not bytes
    if leeway < (_Leeway.VALIDATOR if validated else _Leeway.SERIALIZER):
        raise _changed(sent, got, path)


def _changed(sent: Any, got: Any, path: str) -> InvalidPayload:
    becomes = f"is a {type(sent).__name__} and would arrive as a {type(got).__name__}."
    if got is _MISSING:
        text = "would not arrive. Declare it in the model, with the type of its keys."
    elif is_record(got) and isinstance(sent, _origin(type(got))):
        text = f"{becomes} Name its class in the model, or give it @event if it is the payload."
    elif is_record(sent) and is_record(got):
        text = f"{becomes} Give each member of the union a Literal field that tells it apart."
    elif type(sent) is not type(got):
        text = f"{becomes} Annotate it with the one type that it has."
    elif isinstance(sent, bytes):
        text = "would arrive still encoded. Give the model a val_json_bytes like ser_json_bytes."
    else:
        text = "would arrive with another value. Give it a serializer and a validator that keep it."
    return _refused(path, text)


def _refused(path: str, text: str) -> InvalidPayload:
    return InvalidPayload(f'the field "{path}" {text}' if path else f"the payload {text}")


def _leaves(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    if is_record(value):
        declared = type(value).model_fields if isinstance(value, BaseModel) else None
        for name, each in _fields(value).items():
            if declared is not None and name not in declared:
                yield from _leaves(each, f"{path}[]")
            elif declared is None or not declared[name].exclude:
                yield from _leaves(each, _dot(path, name))
    elif isinstance(value, Mapping | list | tuple | set | frozenset | deque):
        for each in [*value, *value.values()] if isinstance(value, Mapping) else value:
            yield from _leaves(each, f"{path}[]")
    else:
        yield path, value


def _fields(record: Any) -> dict[str, Any]:
    if not isinstance(record, BaseModel):
        names = [field.name for field in dataclasses.fields(record)]
        return {name: getattr(record, name) for name in names if hasattr(record, name)}
    declared = type(record).model_fields
    return {n: v for n, v in vars(record).items() if n in declared} | (record.model_extra or {})


def _dot(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _origin(cls: type) -> type:
    """`Box` for `Box[int]`."""
    return getattr(cls, "__pydantic_generic_metadata__", {}).get("origin") or cls


def _are_alike_collections(sent: Any, got: Any) -> bool:
    kinds = list, tuple, deque, set | frozenset
    return any(isinstance(sent, k) and isinstance(got, k) for k in kinds) and len(sent) == len(got)


def _are_nan(sent: Any, got: Any) -> bool:
    return type(sent) is type(got) and not (is_equal(sent, sent) or is_equal(got, got))


def _is_not_finite(value: object) -> bool:
    return isinstance(value, float) and not math.isfinite(value)


def with_secrets(write: Callable[..., bytes], payload: Any, **options: Any) -> bytes:
    """What a serializer's `to_json` gives, with each secret's value in place of its asterisks.

    Pydantic has no such option. Its dump to Python has the same shape, and keeps the secrets.
    """
    body = write(payload, **options)
    if not any(isinstance(leaf, SECRETS) for _, leaf in _leaves(payload, "")):
        return body
    own = getattr(write, "__self__", None)
    serializer = own if isinstance(own, SchemaSerializer) else _ANY_VALUE
    return to_json(_unmasked(from_json(body), serializer.to_python(payload, **options)))


def _unmasked(written: Any, dumped: Any) -> Any:
    """Where the shapes differ a mask stays, and reading the body back then refuses it."""
    if isinstance(dumped, SECRETS) and written in (MASK, str(dumped)):
        value = dumped.get_secret_value()
        return from_json(with_secrets(to_json, value, by_alias=True, round_trip=True))
    if isinstance(written, dict) and isinstance(dumped, dict) and len(written) == len(dumped):
        return dict(zip(written, map(_unmasked, written.values(), dumped.values()), strict=True))
    is_collection = isinstance(dumped, list | tuple | set | frozenset | deque)
    if isinstance(written, list) and is_collection and len(written) == len(dumped):
        return list(map(_unmasked, written, dumped))
    return written
