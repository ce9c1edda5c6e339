"""Messages and batches as users see them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from datetime import datetime
from functools import cached_property
from typing import Any, Generic, TypedDict, TypeVar, cast, overload

from pydantic import BaseModel

from unibus._codec import wire
from unibus._util.validators import Duration
from unibus.errors import ConfigError, InvalidMessage, UnibusError

T = TypeVar("T")


class _Lost:
    """The field `Message.lost`, which notes whether anybody has found it true."""

    def __get__(self, message: object, owner: object = None) -> bool:
        if message is None or not vars(message)["lost"]:
            return False
        vars(message)["_seen_lost"] = True
        return True

    def __set__(self, message: object, value: bool) -> None:
        vars(message)["lost"] = value


def seen_lost(message: "Message[Any]") -> bool:
    """Whether a handler may have stopped early, because it found `lost` true."""
    return "_seen_lost" in vars(message)


@dataclass(kw_only=True)
class Message(Generic[T]):
    """A received message. Annotate a handler's argument as `Message[T]` to get one."""

    payload: T
    id: str = ""
    topic: str = ""
    group: str | None = None
    key: str | None = None
    route: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict)
    """The publisher's own headers, without unibus's metadata."""
    body: bytes = field(default=b"", repr=False)
    source: str = ""
    """The publisher's `source` setting. With `id`, it identifies the message."""
    type: str = ""
    """The event's name, which is the CloudEvents `type`. The topic's name if it has none."""
    attempt: int = 1
    time: datetime | None = None
    """When it was published. None if another producer did not say."""
    lost: bool = cast("bool", _Lost())
    """True once another worker may have this message. A long plain handler should stop then."""
    stopping: bool = False
    """True once the worker has begun to stop. A long handler has `grace` to save its place."""
    edited_from: str | None = None
    """If this is a dead letter that somebody has mended, the id that it was published with."""


@dataclass
class Outgoing(Generic[T]):
    """A payload with the options of `publish`, for `publish_many`."""

    payload: T
    _: KW_ONLY
    key: str | None = None
    id: str | None = None
    headers: dict[str, str] = field(default_factory=dict)
    route: str | None = None
    delay: Duration | None = None
    at: datetime | None = None
    ttl: Duration | None = None
    priority: int | None = None
    type: str | None = None
    slot: str | None = None
    max_wait: Duration | None = None

    def __post_init__(self) -> None:
        # A copy, so that middleware can add to it without touching the caller's.
        if self.headers is None or isinstance(self.headers, (dict, Mapping)):
            self.headers = dict(self.headers or {})


@dataclass
class Relayed(Outgoing[T]):
    """Another producer's event, which keeps some of its own metadata. Empty text removes one."""

    metadata: Mapping[str, str] = field(default_factory=dict)


class PublishOptions(TypedDict, total=False):
    """The keyword arguments of `Bus.publish`, for type checkers."""

    key: str | None
    id: str | None
    headers: Mapping[str, str] | None
    route: str | None
    delay: Duration | None
    at: datetime | None
    ttl: Duration | None
    priority: int | None
    type: str | None
    slot: str | None
    max_wait: Duration | None


def identified(item: Outgoing[Any]) -> Outgoing[Any]:
    """Give an item an id, unless it has one."""
    if item.id is None:
        item.id = wire.new_id()
    return item


def outgoing_items(items: Iterable[Any]) -> list[Outgoing[Any]]:
    """The items of `publish_many`, as `Outgoing`s with ids. The caller's own are left alone."""
    if isinstance(items, str | bytes | Mapping | BaseModel):
        raise InvalidMessage(f"publish_many takes many payloads, not one {type(items).__name__}.")
    return [identified(replace(i) if isinstance(i, Outgoing) else Outgoing(i)) for i in items]


def received(
    payload: T, id: str, topic: str, headers: Mapping[str, str], body: bytes
) -> Message[T]:
    """A message from headers in the wire format."""
    return Message(
        payload=payload,
        id=id,
        topic=topic,
        key=headers.get(wire.KEY),
        route=headers.get(wire.ROUTE),
        headers=wire.user_headers(headers),
        body=body,
        source=headers.get(wire.SOURCE, ""),
        type=headers.get(wire.TYPE) or topic,
        time=wire.parse_time(headers.get(wire.TIME)),
        edited_from=headers.get(wire.EDITED),
    )


class Batch(Sequence[Message[T]]):
    """What a handler annotated `Batch[T]` gets: a sequence of valid messages.

    Returning acknowledges all but those passed to `fail`. Raising fails them all.
    """

    _sources: Sequence[Any] = ()

    def __init__(self, messages: Iterable[Message[T]]) -> None:
        vars(self)["_messages"] = list(messages)

    @cached_property
    def _messages(self) -> list[Message[T]]:
        return [source.message() for source in self._sources]

    @cached_property
    def _errors(self) -> dict[int, Exception | None]:
        # By identity, since two messages can be equal and can even share an id.
        return dict.fromkeys(map(id, self._messages))

    @property
    def payloads(self) -> list[T]:
        return [s.argument(False) for s in self._sources] or [m.payload for m in self._messages]

    def fail(self, message: Message[T], error: Exception | str = "the handler failed it") -> None:
        """Retry one message, or with a `Reject` send it to the dead letters."""
        if id(message) not in self._errors:
            raise ConfigError(
                f"fail() takes a message of this batch, not a {type(message).__name__}."
            )
        self._errors[id(message)] = error if isinstance(error, Exception) else UnibusError(error)

    def error(self, message: Message[T]) -> Exception | None:
        """What a message has been failed with, if anything."""
        return self._errors.get(id(message))

    def __len__(self) -> int:
        return len(self._sources or self._messages)

    def __iter__(self) -> Iterator[Message[T]]:
        return iter(self._messages)

    @overload
    def __getitem__(self, index: int) -> Message[T]: ...

    @overload
    def __getitem__(self, index: slice) -> Sequence[Message[T]]: ...

    def __getitem__(self, index: int | slice) -> Message[T] | Sequence[Message[T]]:
        return self._messages[index]


def lazy_batch(attempts: Sequence[Any]) -> Batch[Any]:
    """Many handlers read only the payloads, and a `Message` costs as much as validating one."""
    batch: Batch[Any] = Batch.__new__(Batch)
    batch._sources = attempts
    return batch
