"""What a codec looks like."""

import inspect
from collections.abc import Awaitable, Callable
from typing import Any, Protocol, TypeAlias


class Codec(Protocol):
    """Controls a topic's exact bytes, in place of JSON.

    Either method may be `async`, and may have a parameter named `headers`: a dict that `decode`
    can read and `encode` can add to. Either raises `CodecUnavailable` for a temporary failure.
    """

    @property
    def content_type(self) -> str: ...

    def encode(self, payload: Any, /) -> bytes | Awaitable[bytes]:
        """Serialise a payload that has passed the topic's model."""

    def decode(self, body: bytes, /) -> Any:
        """Parse a body. The handler's annotation validates the result. Raising dead-letters it."""


class _EncodesHeaders(Protocol):
    @property
    def content_type(self) -> str: ...

    def encode(self, payload: Any, /, *, headers: dict[str, str]) -> bytes | Awaitable[bytes]: ...

    @property
    def decode(self) -> Callable[..., Any]: ...


class _DecodesHeaders(Protocol):
    @property
    def content_type(self) -> str: ...

    def encode(self, payload: Any, /) -> bytes | Awaitable[bytes]: ...

    def decode(self, body: bytes, /, *, headers: dict[str, str]) -> Any: ...


AnyCodec: TypeAlias = Codec | _EncodesHeaders | _DecodesHeaders


def takes_headers(codec: AnyCodec, method: str) -> bool:
    """False also for a method that is missing, as in a codec that only reads."""
    try:
        return "headers" in list(inspect.signature(getattr(codec, method)).parameters)[1:]
    except (AttributeError, TypeError, ValueError):  # A function in C may have no signature.
        return False


def is_async(codec: AnyCodec, method: str) -> bool:
    function: Any = getattr(codec, method, None)
    return any(map(inspect.iscoroutinefunction, (function, inspect.unwrap(function))))


async def resolved(result: Any) -> Any:
    """What a method gave. A plain decorator on an async one may have awaited it already."""
    return await result if inspect.isawaitable(result) else result
