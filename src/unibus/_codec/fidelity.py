"""Finding out whether a payload arrives as it was published, and saying so if it does not."""

from __future__ import annotations

import dataclasses
import math
import re
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import BaseModel, Secret, SecretBytes, SecretStr

from unibus._codec.explaining import InvalidPayload
from unibus._util.logs import log

_SECRETS = SecretStr, SecretBytes, Secret
_NOT_JSON = re.compile(rb'"[^"\\]*(?:\\.[^"\\]*)*"|NaN|Infinity')
_AS_JSON = {b"NaN": b'"NaN"', b"Infinity": b"1e999"}
_MISSING = object()


class Changes:
    """Warns of each field of one topic that arrives changed, once."""

    def __init__(self, topic: str) -> None:
        self._topic = topic
        self._warned: set[str] = set()

    def warn(self, path: str, text: str) -> None:
        if path not in self._warned:
            self._warned.add(path)
            fields = {"topic": self._topic, "field": path}
            log.warning('Topic "%s": %s %s', self._topic, _named(path), text, extra=fields)

    def compare(self, sent: Any, got: Any, excluded: set[str]) -> None:
        """Warn of every difference. Raises `InvalidPayload` if a NaN or an infinity is lost."""
        for path, ours, theirs, owner in list(_differences(sent, got, "", None)):
            if path.rpartition(".")[2] in excluded:
                self.warn(path, _EXCLUDED)
            elif _is_not_finite(ours):
                raise _not_finite(path)
            else:
                self.warn(path, _what_happens(ours, theirs, owner))

    def inspect_untyped(self, payload: Any) -> None:
        """The same for plain data, which has no model to read it back with."""
        for path, value in _leaves(payload, ""):
            if isinstance(value, float) and math.isnan(value):
                raise _not_finite(path)
            if isinstance(value, _SECRETS):
                self.warn(path, _SECRET)


def valid_json(body: bytes) -> bytes:
    """A body with NaN and the infinities, which JSON lacks, in forms that read back as those."""
    if not (_has(body, b"NaN") or _has(body, b"Infinity")):
        return body
    return _NOT_JSON.sub(lambda match: _AS_JSON.get(match[0], match[0]), body)


def may_be_changed(body: bytes) -> bool:
    """Whether a body has what a NaN or a secret turns into."""
    return _has(body, b"NaN") or _has(body, b"**********")


def _has(body: bytes, word: bytes) -> bool:
    # Looking for one byte is many times faster than looking for a word.
    return word[0] in body and body.find(word) >= 0


def refuse_not_finite(payload: Any, excluded: set[str]) -> None:
    for path, value in _leaves(payload, ""):
        if _is_not_finite(value) and path.rpartition(".")[2] not in excluded:
            raise _not_finite(path)


def is_record(value: object) -> bool:
    """Whether a class, or an instance, is a pydantic model or a dataclass."""
    cls = value if isinstance(value, type) else type(value)
    return issubclass(cls, BaseModel) or dataclasses.is_dataclass(cls)


_EXCLUDED = (
    "is excluded from the body, so handlers get its default. Remove the exclusion to send it, or "
    "make it a private attribute."
)
_SECRET = (
    "is a secret, so handlers get asterisks. To send it, use a plain type, or a field_serializer "
    "that calls get_secret_value()."
)


def _what_happens(sent: Any, got: Any, owner: type | None) -> str:
    ours, theirs = type(sent).__name__, type(got).__name__
    if got is _MISSING:
        if owner is None:
            return "does not arrive under its key. Give the model the type of the keys."
        return (
            f"belongs to the subclass {owner.__name__}, so it is lost. Name that class in the "
            "model, or give it @event if it is the whole payload."
        )
    if isinstance(sent, _SECRETS):
        return _SECRET
    if is_record(sent) and isinstance(sent, type(got)):
        return (
            f"is a {ours} and arrives as its base, {theirs}. Name that class in the model, or give "
            "it @event if it is the whole payload."
        )
    if is_record(sent) and is_record(got):
        return (
            f"is a {ours} and arrives as a {theirs}. Give each member of the union a Literal "
            "field that tells it apart."
        )
    if ours != theirs:
        return f"is a {ours} and arrives as a {theirs}. Annotate it with the one type that it has."
    if isinstance(sent, bytes):
        return "arrives still encoded. Give the model a val_json_bytes like its ser_json_bytes."
    return (
        "arrives with another value. Make the model's validators and aliases read what its "
        "serializers write."
    )


def _differences(
    sent: Any, got: Any, path: str, owner: type | None
) -> Iterator[tuple[str, Any, Any, type | None]]:
    """Paths name fields only: a position or a key is "[]", since it comes from the payload."""
    if got is _MISSING:
        yield path, sent, got, owner
    elif is_record(sent) and is_record(got) and isinstance(sent, _origin(type(got))):
        ours, theirs = _fields(sent), _fields(got)
        if _origin(type(sent)) is not _origin(type(got)) and ours.keys() == theirs.keys():
            yield path, sent, got, None
        for name, value in ours.items():
            inner = f"{path}.{name}" if path else name
            yield from _differences(value, theirs.get(name, _MISSING), inner, type(sent))
    elif isinstance(sent, Mapping) and isinstance(got, Mapping):
        for key, value in sent.items():
            yield from _differences(value, got.get(key, _MISSING), f"{path}[]", None)
    elif isinstance(sent, list | tuple | deque) and type(sent) is type(got):
        if len(sent) != len(got):
            yield path, sent, got, None
        for pair in zip(sent, got, strict=False):
            yield from _differences(*pair, f"{path}[]", None)
    elif not (isinstance(sent, Iterator) or is_equal(sent, got) or (sent != sent and got != got)):
        yield path, sent, got, None


def is_equal(sent: Any, got: Any) -> bool:
    """False also for what, like an array, has no plain answer."""
    try:
        return bool(sent == got)
    except Exception:
        return False


def _leaves(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    if is_record(value):
        for name, each in _fields(value).items():
            yield from _leaves(each, f"{path}.{name}" if path else name)
    elif isinstance(value, Mapping | list | tuple | set | frozenset | deque):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(each, f"{path}[]")
    else:
        yield path, value


def _fields(record: Any) -> dict[str, Any]:
    if not isinstance(record, BaseModel):
        names = [field.name for field in dataclasses.fields(record)]
        return {name: getattr(record, name) for name in names if hasattr(record, name)}
    fields = {n: v for n, v in vars(record).items() if n in type(record).model_fields}
    return fields | {"(extra)": record.model_extra} if record.model_extra else fields


def _origin(cls: type) -> type:
    """`Box` for `Box[int]`."""
    return getattr(cls, "__pydantic_generic_metadata__", {}).get("origin") or cls


def _is_not_finite(value: object) -> bool:
    return isinstance(value, float) and not math.isfinite(value)


def _not_finite(path: str) -> InvalidPayload:
    return InvalidPayload(
        f"{_named(path)} is NaN or infinite, which JSON has no number for. Send None, or use a "
        'float field of a model that has ser_json_inf_nan="strings".'
    )


def _named(path: str) -> str:
    return f'the field "{path}"' if path else "the payload"
