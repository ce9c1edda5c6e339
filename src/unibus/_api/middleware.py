"""The base of users' own middleware."""

import inspect
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

from unibus._api.dead_letter import DeadLetter
from unibus._api.message import Message, Outgoing
from unibus._api.topic import Topic
from unibus.errors import ConfigError, PublishRefused

T = TypeVar("T")

CallNext: TypeAlias = Callable[[], Awaitable[None]]
HandleFunction: TypeAlias = Callable[[Sequence[Message[Any]], CallNext], Awaitable[None]]


class Middleware:
    """Steps around handling and publishing. Override any of the methods.

    `handle` and `publish` get a sequence, which has one item unless the call is for a batch.
    """

    async def handle(self, messages: Sequence[Message[Any]], call_next: CallNext) -> None:
        """Wrap a handler, after validation and dedup.

        Raising fails the attempt. Returning acknowledges, whether or not the handler ran.
        """
        await call_next()

    async def publish(
        self, topic: Topic[Any], messages: Sequence[Outgoing[Any]], call_next: CallNext
    ) -> None:
        """Wrap `publish` or `publish_many`, before validation. The messages may be changed.

        Raise to refuse them. Retries, dead letters and redrives do not come through here.
        """
        await call_next()

    def publish_headers(self, topic: Topic[Any], message: Outgoing[Any]) -> Mapping[str, str]:
        """Headers to add to a message, before any `publish` step. Those that it has already win.

        A plain call in the publisher's context, so it suits `Outbox.add` too. Raise to refuse.
        """
        return {}

    async def dead_letter(self, entry: DeadLetter) -> None:
        """Called once a dead letter is stored, whatever its cause. For alerts.

        It has 30 s, and holds up no message. Its own failure is logged and changes nothing.
        """


class _Function(Middleware):
    def __init__(self, function: HandleFunction) -> None:
        self._function = function

    async def handle(self, messages: Sequence[Message[Any]], call_next: CallNext) -> None:
        await self._function(messages, call_next)


def checked_middleware(items: Iterable[Middleware | HandleFunction]) -> tuple[Middleware, ...]:
    """Middleware objects, from those and from bare functions."""
    checked: list[Middleware] = []
    for item in items:
        if isinstance(item, Middleware):
            checked.append(item)
        elif any(map(inspect.iscoroutinefunction, (item, type(item).__call__))):
            checked.append(_Function(item))
        else:
            raise ConfigError(
                f"{item!r} is not middleware. Pass an instance of a Middleware subclass, or an "
                "async function of (messages, call_next)."
            )
    return tuple(checked)


def overriding(items: Iterable[Middleware], method: str) -> list[Middleware]:
    """Those that have a step of their own, so that the others cost nothing."""
    inherited = getattr(Middleware, method)
    return [item for item in items if getattr(type(item), method) is not inherited]


def add_headers(
    chain: Sequence[Middleware], topic: Topic[Any], messages: Sequence[Outgoing[Any]]
) -> None:
    for middleware in chain:
        for message in messages:
            # Headers that are no mapping are refused when the message is validated.
            if isinstance(message.headers, dict):
                message.headers = {**middleware.publish_headers(topic, message), **message.headers}


async def publish_through(
    chain: Sequence[Middleware],
    topic: Topic[Any],
    messages: Sequence[Outgoing[Any]],
    send: Callable[[], Awaitable[T]],
) -> T:
    """Call `send` inside the middleware. No middleware can turn a failure into a success."""
    if not chain:
        return await send()
    results: list[T] = []
    failure: Exception = PublishRefused(f"Refused: {type(chain[0]).__name__} did not pass it on.")

    async def call_next() -> None:
        nonlocal failure
        try:
            results.append(await publish_through(chain[1:], topic, messages, send))
        except Exception as error:
            failure = error
            raise

    await chain[0].publish(topic, messages, call_next)
    if not results:
        raise failure
    return results[-1]
