"""Reading messages without consuming any: tailing a topic, and looking for a key or an id."""

import asyncio
import contextlib
import functools
import itertools
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from dataclasses import dataclass
from datetime import datetime

from unibus import Bus, ConfigError, DeadLetter, UnibusError, Unsupported
from unibus._admin import KeyStatus, operations
from unibus._admin.groups import directory
from unibus._api.message import Message, received
from unibus._codec import wire
from unibus.driver import Delivery, gather_or_cancel

_AT_ONCE = 8


@contextlib.asynccontextmanager
async def tailing(
    bus: Bus, topic: str, show: Callable[[Message[bytes]], Awaitable[None]]
) -> AsyncIterator[None]:
    """Open and run a bus that has no handlers, and pass on a topic's new messages one by one."""
    async with bus:
        await operations(bus).topic(topic)  # Subscribing to a misspelt name would create it.
        operations(bus).observe()

        @bus.subscribe(topic, group=None, concurrency=1, prefetch=128)
        async def tail(message: Message[bytes]) -> None:
            await show(message)

        async with bus.running():
            yield


@dataclass(frozen=True)
class FoundPublished:
    message: Message[bytes]
    """Its `time` and `partition` are its place in the topic."""
    partition: int | None
    broker: str | None
    """On a bus with several brokers, the one that has it."""


@dataclass
class Place:
    """A group's dead letters or, without a group, a topic's history."""

    topic: str
    group: str | None
    broker: str | None = None
    read: int = 0
    oldest: datetime | None = None
    """In a history, when the oldest message that was read had been published."""
    problem: str | None = None
    """Why it was not searched, or not to its end."""

    @property
    def label(self) -> str:
        if self.group is not None:
            return f"the dead letters of {self.topic}/{self.group}"
        return f"the history of {self.topic}{f' on {self.broker}' if self.broker else ''}"


async def scope(
    bus: Bus, topic: str | None, group: str | None, known: Iterable[tuple[str, str]] = ()
) -> tuple[list[tuple[str, str]], list[str]]:
    """The groups and the topics to search: one group, one topic, or the whole namespace.

    `known` are groups from an application's code, which serve where the broker cannot list any.
    """
    if topic is not None and group is not None:
        await bus.stats(topic, group)
        return [(topic, group)], [topic]
    if topic is not None:
        await operations(bus).topic(topic)
    groups = set(known)
    try:
        listed = await directory(bus)
    except Unsupported:
        if not groups:
            raise
        listed = {}
    groups |= {(info.topic, info.group) for infos in listed.values() for info in infos}
    topics = [topic] if topic else [*listed, *(name for name, _ in groups)]
    return [g for g in groups if topic in (None, g[0])], topics


@dataclass
class Search:
    """With both a key and an id, a message must have both. A mended one has its old id too.

    `limit` bounds what is kept from each place. One that fails, or that `timeout` cuts short, has
    a `problem`.
    """

    bus: Bus
    key: str | None = None
    id: str | None = None
    limit: int = 100
    timeout: float = 20.0

    def __post_init__(self) -> None:
        if not (self.key or self.id) or "" in (self.key, self.id):
            raise ConfigError("Say what to look for, with --key or --id.")
        self.dead: list[DeadLetter] = []
        self.aside: list[KeyStatus] = []
        self.published: list[FoundPublished] = []
        self.places: list[Place] = []
        """Everywhere that it looked or could not look."""
        self._engine, self._few_at_once = operations(self.bus), asyncio.Semaphore(_AT_ONCE)

    async def run(
        self, groups: Iterable[tuple[str, str]] = (), topics: Iterable[str] = (), since: float = 0.0
    ) -> None:
        """Add the groups' dead letters and keys aside, and the topics' histories from `since`."""
        deadline = asyncio.get_running_loop().time() + self.timeout
        history = functools.partial(self._history, since, self.bus.now())
        work = [self._bounded(Place(*name), self._group, deadline) for name in sorted(set(groups))]
        for topic, broker in itertools.product(sorted(set(topics)), self._engine.brokers()):
            work.append(self._bounded(Place(topic, None, broker), history, deadline))
        await gather_or_cancel(work)
        self.dead.sort(key=lambda entry: entry.failed_at)
        self.published.sort(key=lambda p: p.message.time.timestamp() if p.message.time else 0)

    async def _bounded(
        self, place: Place, search: Callable[[Place], Awaitable[None]], deadline: float
    ) -> None:
        self.places.append(place)
        try:
            async with asyncio.timeout_at(deadline), self._few_at_once:
                await search(place)
        except TimeoutError:
            place.problem = f"The {self.timeout:g} s ran out after {place.read:,} of its messages."
        except UnibusError as error:
            place.problem = str(error)

    async def _group(self, place: Place) -> None:
        assert place.group is not None

        # Noted as they come, so that what was found outlasts the deadline.
        def note(entry: DeadLetter) -> bool:
            place.read += 1
            if wanted := self._wants(entry.key, entry.id, entry.edited_from):
                self.dead.append(entry)
            return wanted

        keys = await self._engine.keys_aside(place.topic, place.group)
        self.aside += [each for each in keys if self._wants(each.key, each.id)]
        letters = self.bus.dead_letters(place.topic, place.group)
        if len(await letters.list(self.limit, where=note)) == self.limit:
            place.problem = f"It stopped at {self.limit} matches."

    async def _history(self, since: float, began: datetime, place: Place) -> None:
        matches, limit = 0, self._engine.settings.max_body_bytes

        def note(delivery: Delivery) -> bool:
            nonlocal matches
            headers, body = wire.unwrapped(delivery.headers, delivery.body, limit)
            when = wire.parse_time(headers.get(wire.TIME))
            if old := when is None or when <= began:
                place.read += 1
                place.oldest = min(filter(None, (place.oldest, when)), default=None)
            id = headers.get(wire.ID) or delivery.broker_id or ""
            if self._wants(headers.get(wire.KEY), id):
                message = received(body, id, place.topic, headers, body)
                found = FoundPublished(message, delivery.partition, place.broker)
                self.published.append(found)
                if (matches := matches + 1) == self.limit:
                    raise UnibusError(f"It stopped at {self.limit} matches.")
            return old

        await self._engine.read_history(place.broker, place.topic, since, note)

    def _wants(self, key: str | None, *ids: str | None) -> bool:
        return self.key in (None, key) and (self.id is None or self.id in ids)
