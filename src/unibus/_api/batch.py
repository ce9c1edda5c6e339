"""Several messages for one call of a handler."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar, overload

from unibus._api.message import Message
from unibus.errors import ConfigError, UnibusError

T = TypeVar("T")


class Batch(Sequence[Message[T]]):
    """What a handler annotated `Batch[T]` gets: a sequence of valid messages.

    Returning acknowledges all but those passed to `fail`. Raising fails them all.
    """

    def __init__(self, messages: Iterable[Message[T]]) -> None:
        self._messages = list(messages)
        # By identity, since two messages can be equal and can even share an id.
        self._errors: dict[int, Exception | None] = dict.fromkeys(map(id, self._messages))

    @property
    def payloads(self) -> list[T]:
        return [message.payload for message in self._messages]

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
        return len(self._messages)

    def __iter__(self) -> Iterator[Message[T]]:
        return iter(self._messages)

    @overload
    def __getitem__(self, index: int) -> Message[T]: ...

    @overload
    def __getitem__(self, index: slice) -> Sequence[Message[T]]: ...

    def __getitem__(self, index: int | slice) -> Message[T] | Sequence[Message[T]]:
        return self._messages[index]
