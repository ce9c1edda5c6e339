"""Topics."""

from __future__ import annotations

import re
import uuid
from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from enum import Enum
from typing import TYPE_CHECKING, Any, Generic, Literal, TypedDict, TypeVar, Unpack, overload

from pydantic import BaseModel

from unibus._codec import BINARY, JSON, JsonBytes, explain
from unibus._codec.encoding import CodecWriter, JsonWriter
from unibus._codec.events import EventTypes, name_of
from unibus._codec.explaining import without_values
from unibus._codec.model import AnyCodec
from unibus._util.text import suggest
from unibus._util.validators import Duration, checked_name, count, seconds
from unibus.driver import TopicSpec, digest
from unibus.errors import CodecUnavailable, ConfigError, InvalidMessage, PublishRefused

if TYPE_CHECKING:
    from typing_extensions import TypeForm

T = TypeVar("T")

Encoded = tuple[bytes, str, str | None, str, Mapping[str, str] | None]
"""A body, its content type, its key, its type, and any further headers."""

Encrypted = bool | Literal["migrating"] | None

MAX_PARTITIONS = 1024
_RAW = (bytes, bytearray, memoryview)


class _Options(TypedDict, Generic[T], total=False):
    """The keyword arguments of `Topic`, for type checkers."""

    key: str | Callable[[T], str] | None
    ordered: bool
    partitions: int
    retention: Duration
    durable: bool
    groups: Iterable[str] | None
    codec: AnyCodec | None
    encrypted: Encrypted


class Topic(Generic[T]):
    """A named stream of messages of one type, or of a union of types.

    `key` is the name of a field, or a function of the payload. On an `ordered` topic, messages
    with one key are handled one at a time, in publish order. With `durable=False` a message
    may be lost, and the broker takes its fastest path. Whoever uses it declares its `groups`,
    so that they miss nothing. With `groups=[]`, nothing is kept for a first group.
    """

    @overload
    def __init__(
        self: Topic[Any], name: str, model: None = ..., **options: Unpack[_Options[Any]]
    ) -> None: ...

    @overload
    def __init__(self, name: str, model: type[T], **options: Unpack[_Options[T]]) -> None: ...

    @overload
    def __init__(self, name: str, model: TypeForm[T], **options: Unpack[_Options[T]]) -> None: ...

    @overload
    def __init__(
        self: Topic[Any], name: str, model: object, **options: Unpack[_Options[Any]]
    ) -> None: ...

    def __init__(
        self,
        name: str,
        model: Any = None,
        *,
        key: str | Callable[[Any], str] | None = None,
        ordered: bool = False,
        partitions: int = 8,
        retention: Duration = timedelta(days=7),
        durable: bool = True,
        groups: Iterable[str] | None = None,
        codec: AnyCodec | None = None,
        encrypted: Encrypted = None,
    ) -> None:
        self.name = checked_name(name, "topic")
        self.model = model
        self.key = key
        self.ordered = bool(ordered)
        self.partitions = count(partitions, f'Topic "{name}": partitions')
        self.retention = seconds(retention, f'Topic "{name}": retention')
        self.durable = bool(durable)
        if isinstance(groups, str) or not isinstance(groups, Iterable | None):
            raise ConfigError(f'Topic "{name}": groups must be a list of names.')
        self.groups = None if groups is None else tuple(checked_name(g, "group") for g in groups)
        self.codec = codec
        self.encrypted = encrypted
        if not (encrypted is None or isinstance(encrypted, bool) or encrypted == "migrating"):
            raise ConfigError(f'Topic "{name}": encrypted must be True, False or "migrating".')
        if ordered and not durable:
            raise ConfigError(f'Topic "{name}": an ordered topic has to be durable.')
        if partitions > MAX_PARTITIONS:
            raise ConfigError(f'Topic "{name}": partitions can be at most {MAX_PARTITIONS}.')
        if not (key is None or isinstance(key, str) or callable(key)):
            raise ConfigError(f'Topic "{name}": key must be the name of a field, or a function.')
        self._writer = (
            JsonWriter(model, name, reveals=bool(encrypted))
            if codec is None
            else CodecWriter(model, codec, name)
        )
        for cls in self._writer.types.classes if isinstance(key, str) else ():
            # The member of a union may be one that is only read, unless it is an event.
            if issubclass(cls, BaseModel) and (cls is model or name_of(cls)):
                _require_field(name, cls, str(key))
        early = self.durable and self.groups != ()
        self._spec = TopicSpec(
            name, self.ordered, self.partitions, self.retention, self.durable, keeps_early=early
        )

    def __repr__(self) -> str:
        return f"Topic({self.name!r}{', ordered=True' if self.ordered else ''})"


def _require_field(topic: str, model: type[BaseModel], key: str) -> None:
    if not (key in model.model_fields or hasattr(model, key) or model.model_config.get("extra")):
        hint = suggest(key, model.model_fields)
        raise ConfigError(f'Topic "{topic}": {model.__name__} has no field "{key}".{hint}')


def spec_of(topic: Topic[Any]) -> TopicSpec:
    """A topic as the port knows it."""
    return topic._spec


def types_of(topic: Topic[Any]) -> EventTypes:
    """A topic's events. `types_of(topic).class_of(headers)` tells what a message is."""
    return topic._writer.types


def from_json(topic: Topic[Any], body: bytes, name: str | None) -> Any:
    """The payload that some JSON spells, whatever the topic's codec. `name` is its type."""
    return topic._writer.from_json(body, name)


def encodes_async(topic: Topic[Any]) -> bool:
    """Whether its payloads need `encode_async`."""
    return isinstance(topic._writer, CodecWriter) and topic._writer.is_async


def encode(
    topic: Topic[Any], payload: Any, key: str | None, name: str | None, headers: Mapping[str, str]
) -> Encoded:
    """Validate and serialise a payload. `key`, `name` (its type) and `headers` are the user's."""
    if isinstance(payload, _RAW):
        label = topic.codec.content_type if topic.codec else BINARY
        label = JSON if isinstance(payload, JsonBytes) else label
        return bytes(payload), label, key, name or topic.name, None
    if topic.codec is not None and encodes_async(topic):
        raise ConfigError(
            f'The codec of "{topic.name}" is async, and outbox.add cannot wait for it. Give the '
            "codec a plain encode, or add the bytes of `await codec.encode(...)`, with their key."
        )
    try:
        payload, body, label, name, added = topic._writer.write(payload, name, headers)
    except Exception as error:
        # Not chained: pydantic's own message quotes the payload.
        raise _refusal(topic, error) from None
    if key is None and topic.key is not None:
        key = _key_of(topic.name, payload, topic.key)
    return body, label, key, name, added


async def encode_async(
    topic: Topic[Any], payload: Any, key: str | None, name: str | None, headers: Mapping[str, str]
) -> Encoded:
    """The same for a topic whose codec is async."""
    if isinstance(payload, _RAW) or not isinstance(topic._writer, CodecWriter):
        return encode(topic, payload, key, name, headers)
    try:
        payload, body, label, name, added = await topic._writer.write_async(payload, name, headers)
    except Exception as error:
        raise _refusal(topic, error) from None
    if key is None and topic.key is not None:
        key = _key_of(topic.name, payload, topic.key)
    return body, label, key, name, added


def _refusal(topic: Topic[Any], error: Exception) -> PublishRefused:
    reason = explain(error)
    if isinstance(error, CodecUnavailable):
        return PublishRefused(f'Refused: a message for "{topic.name}" was not sent. {reason}')
    return InvalidMessage(f'Cannot publish to "{topic.name}": {reason}')


def _key_of(topic: str, payload: Any, source: str | Callable[[Any], str]) -> Any:
    try:
        if not isinstance(source, str):
            return source(payload)
        value = payload[source] if isinstance(payload, Mapping) else getattr(payload, source)
    except Exception as error:
        reason = f"it has no {source!r}" if isinstance(source, str) else without_values(error)
        raise InvalidMessage(
            f'Cannot publish to "{topic}": no key in the payload ({reason}).'
        ) from None
    if isinstance(value, Enum):
        value = value.value
    return str(value) if isinstance(value, int | uuid.UUID) else value


def encryption_record(name: str) -> Topic[Any]:
    """The empty topic whose existence says that a topic is encrypted."""
    return Topic(f"{name[:150].rstrip('.')}.encrypted-{digest(name)}", partitions=1, groups=[])


def is_encryption_record(name: str) -> bool:
    return re.search(r"\.encrypted-[0-9a-f]{16}$", name) is not None


def reply_topic(name: str, *, encrypted: Encrypted = None) -> Topic[Any]:
    """Where the replies to a topic's requests go."""
    name = f"{name[:150].rstrip('.')}.replies-{digest(name)}"
    topic = Topic(name, partitions=1, retention=600, durable=False, encrypted=encrypted)
    assert isinstance(topic._writer, JsonWriter)
    topic._writer.names_classes = True
    return topic
