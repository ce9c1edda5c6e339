"""Tailing, publishing to, replaying and deleting what is known only by name."""

import contextlib
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from datetime import UTC, datetime, timedelta
from typing import Literal

from unibus import Bus, ConfigError, Message, NotFound
from unibus._admin import operations
from unibus._util.validators import seconds
from unibus.driver import Stats, TopicSpec

# An age needs its unit, because 20260301 is a date as well as a number.
_AGE = re.compile(r"[0-9.]+ *(ms|s|m|h|d)", re.IGNORECASE)


@contextlib.asynccontextmanager
async def tailing(
    bus: Bus, topic: str, show: Callable[[Message[bytes]], Awaitable[None]]
) -> AsyncIterator[None]:
    """Open and run a bus that has no handlers, and pass on a topic's new messages one by one."""
    async with bus:
        await operations(bus).topic(topic)  # Subscribing to a misspelt name would create it.
        operations(bus).observe()
        operations(bus).never_restore()

        @bus.subscribe(topic, group=None, concurrency=1, prefetch=128)
        async def tail(message: Message[bytes]) -> None:
            await show(message)

        async with bus.running():
            yield


async def destination(bus: Bus, topic: str) -> TopicSpec | None:
    """The topic that a publish would go to, or None if that would have to create it."""
    try:
        return await operations(bus).topic(topic)
    except NotFound:
        if not operations(bus).settings.provision:
            raise
        return None


def replay_start(text: str, name: str) -> datetime | Literal["earliest"]:
    """What `Bus.replay` takes, from what an operator typed into the field called `name`."""
    now = datetime.now(UTC)
    if text.lower() == "earliest":
        return "earliest"
    if _AGE.fullmatch(text):
        return now - timedelta(seconds=min(seconds(text, name), now.timestamp()))
    try:
        when = datetime.fromisoformat(text.upper())
    except ValueError:
        raise ConfigError(
            f"{name} takes a time such as 2026-03-01T09:30Z, an age such as 2h, or earliest, "
            f"not {text!r}."
        ) from None
    if when.tzinfo is None:
        raise ConfigError(f"{name} {text} has no time zone. For UTC, write {when.isoformat()}Z.")
    if when > now:
        raise ConfigError(f"{name} {text} is in the future, and a replay only goes back.")
    return when


async def contents(bus: Bus, topic: str, group: str | None) -> Stats | None:
    """What deleting a group would lose; None for a topic. Raises `NotFound` for a wrong name."""
    if group is not None:
        return await bus.stats(topic, group)
    await operations(bus).topic(topic)
    return None


async def delete(bus: Bus, topic: str, group: str | None) -> None:
    """Remove a group, or a topic with all of its groups. Raises `NotFound` if there was none."""
    missing = None
    try:
        await contents(bus, topic, group)
    except NotFound as error:
        missing = error
    # Even so, because a deletion that was cut short leaves parts that no look-up finds.
    await (bus.delete_topic(topic) if group is None else bus.delete_group(topic, group))
    if missing is not None:
        raise missing
